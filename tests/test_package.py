"""The package as a user meets it: imports, the command, the example and the docs."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import forks
import pytest
from recordings import write_lerobot

from dlimp._cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These import no TensorFlow as they load, apart from the parsers of records.
CORE = ["_base", "_numeric", "_media", "_formats", "_write", "_prepared", "_statistics"]
CORE += ["_recipe", "_table", "_jax"]
FRONT = ["_native", "_tf", "utils", "augmentations", "transforms", "dataset"]
LAYERS = [*CORE, *FRONT, "_tools", "torch", "jax", "_lerobot", "lerobot", "_cli"]
PARSERS = re.compile(r"_formats/(records|rlds|tfrecords)/|_write/pipelines")
WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "tensorflow_datasets", "tree", "absl"]))
"""


def python(*arguments, **environment):
    result = forks.run(*arguments, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The environment of a user who has run `dlimp demo`, and what it printed."""
    home = tmp_path_factory.mktemp("home")
    environment = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")}
    return environment, python("-m", "dlimp", "demo", "--seconds", 0.1, **environment)


def test_demo_generates_a_dataset(demo):
    assert "256 episodes" in demo[1]
    assert re.search(r"[1-9][\d,]* frames/s", demo[1])


@pytest.mark.exhaustive_but("native")
def test_demo_names_its_kernels(builder, kernels, capsys):
    assert main(["demo", str(builder.data_dir), "--seconds", "0.1"]) == 0
    expected = "native" if kernels == "native" else "TensorFlow fallbacks (DLIMP_NATIVE=0)"
    assert f"Image kernels: {expected}" in capsys.readouterr().out


def test_demo_reports_a_mistake_in_one_line(builder, capsys):
    assert main(["demo", str(builder.data_dir), "--split", "test"]) == 1
    assert re.fullmatch(r"dlimp: .* has no split 'test'.*\n", capsys.readouterr().err)


def assert_learns(*arguments, **environment):
    output = python(ROOT / "examples/train_jax.py", *arguments, "--steps", 150, **environment)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.7 * losses[0]
    return output


def test_the_example_learns_the_demo_task(demo):
    assert_learns(**demo[0])


@pytest.mark.exhaustive
def test_the_example_survives_a_kill(demo, tmp_path):
    expected = assert_learns(**demo[0]).splitlines()
    arguments = [ROOT / "examples/train_jax.py", "--steps", "150", "--checkpoints", tmp_path]
    with forks.start(*arguments, env=os.environ | demo[0], stdout=subprocess.PIPE) as run:
        assert [run.stdout.readline().rstrip() for _ in range(4)] == expected[:4]
        run.kill()
    resumed = python(*arguments, **demo[0]).splitlines()[1:]
    assert 0 < len(resumed) <= 8 and resumed == expected[-len(resumed) :]


@pytest.mark.exhaustive_but("*hopper")
@pytest.mark.parametrize("name", ["rlds/bridge_dataset", "rlds/d4rl_mujoco_hopper"])
def test_the_example_learns_real_data(real_data, name):
    assert_learns(real_data / name)


@pytest.mark.exhaustive
def test_the_example_trains_on_lerobot_in_place(real_data):
    arguments = [real_data / "raw/lerobot_v3", "--steps", 10, "--batch-size", 8]
    output = python(ROOT / "examples/train_jax.py", *arguments)
    assert "8 episodes; the policy sees observation/images/top" in output
    assert len(re.findall(r"loss \d", output)) == 10


def test_the_lerobot_guide(real_data, tmp_path):
    snippets = re.findall(r"```py\n(.*?)```", (ROOT / "docs/lerobot.md").read_text(), re.DOTALL)
    has_torch = os.environ.get("CI") or importlib.util.find_spec("torch")
    script = "\n".join(snippet for snippet in snippets if has_torch or "torch" not in snippet)
    script = script.replace("hf://datasets/OWNER/NAME", str(real_data / "raw/lerobot_v3"))
    printed = python("-c", f"{script}\nprint(*batch['_mask']['action'].shape)", HOME=str(tmp_path))
    assert printed == "32 16\n"


def test_the_octo_style_example(real_data):
    folders = [real_data / "rlds" / name for name in ("bridge_dataset", "robomimic_mh")]
    output = python(ROOT / "examples/octo_style.py", *folders)
    assert "image_wrist (32, 2, 64, 64, 3) on 4 devices" in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_snippets_run(page, demo, tmp_path):
    script = tmp_path / "snippets.py"
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    script.write_text(
        "\n".join([f"import os; os.chdir({str(tmp_path)!r})", *snippets, "print('ran')"])
    )
    assert python(script, **demo[0]).endswith("ran\n")


def test_importing_is_lazy_and_changes_no_tensorflow_setting():
    script = """
import os, sys
import dlimp._cli
assert "tensorflow" not in sys.modules
import tensorflow as tf
environment = dict(os.environ)
from dlimp import *
assert "tensorflow_datasets" not in sys.modules
assert dict(os.environ) == environment and tf.compat.v1.random.get_seed(None) == (None, None)
# This raises once the runtime has started.
tf.config.threading.set_intra_op_parallelism_threads(3)
print(tf.config.threading.get_inter_op_parallelism_threads())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr


def imported_layers(source, package):
    """Without those that a function imports on first use."""
    modules = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules += [f"{base}.{alias.name}" for alias in node.names]
    return {module.split(".")[1] for module in modules if module.startswith("dlimp.")}


def test_imports_point_down():
    found = {path.stem for path in ROOT.glob("dlimp/*") if path.suffix in ("", ".py")}
    assert {name for name in found if not name.startswith("__")} == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for path in [*ROOT.glob(f"dlimp/{layer}.py"), *ROOT.glob(f"dlimp/{layer}/**/*.py")]:
            package = ".".join(path.relative_to(ROOT).parent.parts)
            allowed = LAYERS[: rank + 1] + ["_tf"] * bool(PARSERS.search(str(path)))
            allowed += ["lerobot"] * (path.name == "training.py")
            allowed += ["transforms"] * (path.parent.name == "pipeline")
            assert imported_layers(path.read_text(), package) <= set(allowed), path


def test_the_core_and_the_commands_work_without_tensorflow(tmp_path, builder):
    paths = [
        p.relative_to(ROOT) for n in (*CORE, "_tools") for p in ROOT.glob(f"dlimp/{n}/**/*.py")
    ]
    modules = [".".join(p.with_suffix("").parts) for p in paths if not PARSERS.search(str(p))]
    script = f"""{WITHOUT_TENSORFLOW}
import importlib, numpy as np, dlimp as dl, dlimp.jax
from dlimp import transforms as T
from dlimp._cli import main
for module in {modules}:
    importlib.import_module(module)
data, records = sys.argv[1:]
table = dl.FrameTable.from_path(data, resize=16)
names = {{"image": "observation/*", "action": "action"}}
table = table.map(lambda e: T.rename_keys(e, names, keep=False))
table = table.map(lambda e: {{**e, "moving": T.non_idle(e["action"], min_run=1, trim=0)}})
table = dl.align_datasets([table, table.map(lambda e: T.select_keys(e, "image", "moving"))])[0]
jitter = {{"random_brightness": 0.3}}
recipe = dl.Recipe(images={{"size": 16, "augment": jitter}}, normalize={{}})
recipe = recipe.with_statistics(dl.Loader(table, 4), "action", progress=False)
plain, batch = (next(iter(dl.Loader(table, 4, seed=0, recipe=one))) for one in (None, recipe))
assert (recipe.train(plain)["image"] == batch["image"]).all()
on_device = dlimp.jax.augment(plain["image"], plain["_seed"], jitter, key="image")
assert abs(np.int16(on_device) - batch["image"]).max() < 3
table.save("table")
timed = ["demo --seconds=.1", "bench --seconds=.1"]
for command in ["inspect", "verify", "stats", "index", "preview", *timed]:
    assert main([*command.split(), data]) == 0
assert main(["verify", "table"]) == main(["cache"]) == 0 and main(["inspect", records]) == 1
for use in (lambda: dl.DLataset, lambda: T.window, lambda: dl.FrameTable.from_path(records)):
    try:
        use()
    except ImportError as error:
        print(error, file=sys.stderr)
"""
    data = write_lerobot(tmp_path / "data", "v3.0", [9, 12])
    command = [sys.executable, "-c", script, data, builder.data_dir]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("needs TensorFlow. Run: pip install") == 4, result.stderr


def test_private_tensorflow_stays_in_one_package():
    # `DLataset` has to define `_inputs`, as every subclass does.
    private = r"tensorflow\.python|(?<!super\(\))\._(input|variant_tensor|as_serialized|map_func)"
    users = {path for path in ROOT.glob("dlimp/**/*.py") if re.search(private, path.read_text())}
    assert {path.parent.name for path in users} == {"_tf"}


@pytest.mark.parametrize(
    "line", ["import dlimp._cli.options", "from dlimp import _cli", "from .._cli import main"]
)
def test_every_form_of_import_counts(line):
    assert imported_layers(line, "dlimp._base") == {"_cli"}
