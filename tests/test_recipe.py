import io
import json
import subprocess
import sys
from pathlib import Path

import forks
import numpy as np
import pytest
import tensorflow as tf
from factories import OPENVLA, encode, gap, noise
from numpy.testing import assert_allclose
from PIL import Image
from scipy.spatial.transform import Rotation

import dlimp as dl
from dlimp import transforms as T

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests/fixtures/recipe-v1.json"
TO, KEYS = {"action": "obs/state"}, ["action", "obs/state"]
READ = {"seed": 0, "window": {"action": range(4), "obs/state": [-1, 0, 1]}, "where": "keep"}
IMAGES = {"size": (20, 24), "fit": "pad", "augment": {"image": OPENVLA}}
RELATIVE = [{"to": TO, "mask": [True, True]}, {"to": TO, "poses": {0: "quat_xyzw"}}]
# Makes every import fail but those of NumPy, Pillow and Python's own library.
BARE = """
import sys
class Bare:
    def find_spec(name, path=None, target=None):
        if name.split(".")[0] not in {*sys.stdlib_module_names, "dlimp", "numpy", "PIL"}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Bare)
"""


def recording(robot, seed, length):
    random = np.random.default_rng(seed)

    def values():
        if robot == 0:
            return np.float32(random.normal(2, 3, (length, 3)))
        turns = Rotation.from_rotvec(random.normal(1, 0.2, (length, 3))).as_quat()
        return np.float32(np.c_[random.normal(size=(length, 3)), turns, random.random(length)])

    shape = [(30, 50, 3), (44, 28, 3)][robot]
    obs = {"state": values(), "image": [encode(noise(*shape, seed=n)) for n in range(length)]}
    obs |= {"wrist_image": obs["image"], "force": random.random((length, 2))} if robot else {}
    return {"obs": obs, "action": values(), "keep": np.arange(length) % 3 > 0}


RECORDINGS = [[recording(0, 0, 9), recording(0, 1, 6)], [recording(1, 2, 30)]]


@pytest.fixture(scope="module")
def tables():
    robots = dl.align_datasets([dl.DLataset.from_episodes(r, seed=0) for r in RECORDINGS])
    return [robot.to_table() for robot in robots]


def frames_of(tables, *weights, **options):
    return dl.DLataset.from_tables(tables, *weights, epochs=1, **READ | options)


def fitted(tables, keys=KEYS, per_offset=False, **steps):
    steps = {"images": IMAGES, "relative": RELATIVE, "normalize": {"mode": "quantile"}} | steps
    frames = frames_of(tables, [9, 1][: len(tables)], shard=(1, 2))
    return dl.Recipe(**steps).with_statistics(frames, keys, progress=False, per_offset=per_offset)


def test_statistics_are_each_datasets_own_after_the_relative_step(tables):
    first, second = fitted(tables).statistics
    chunks = [
        episode["action"][t : t + 4] - episode["obs"]["state"][t] * [1, 1, 0]
        for episode in RECORDINGS[0]
        for t in np.flatnonzero(episode["keep"])
    ]
    assert_allclose(first["action"]["q99"], np.quantile(np.concatenate(chunks), 0.99, 0), rtol=1e-6)
    assert_allclose(first["action"]["mean"], np.concatenate(chunks).mean(0), atol=1e-6)
    assert (first["num_transitions"], first["num_trajectories"]) == (10, 2)
    assert second["num_transitions"] == 20 and second["action"]["mean"][6] > 0.9


@pytest.mark.exhaustive_but("steps2", "steps4")
@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"per_offset": True, "keys": [*KEYS, "obs/force"], "normalize": {"eps": 1e-6}},
        {"relative": {"to": TO}, "normalize": {"mask": {"action": [False] + [True] * 7}}},
        {"normalize": [{"mode": "bounds", "clip": True}, None]},
        {"relative": [None, {"to": TO, "mask": [True]}], "images": None},
    ],
)
def test_the_robot_sees_what_eval_gave_and_gets_its_actions_back(tables, steps, tmp_path):
    recipe = fitted(tables, **steps)
    recipe.save(tmp_path / "recipe.json")
    loaded = dl.Recipe.load(tmp_path / "recipe.json")
    assert loaded.statistics == recipe.statistics
    batch = next(frames_of(tables).batch(30).map(loaded.eval).iterator())
    for row, frame in enumerate(frames_of(tables).frame_map(recipe.eval).iterator()):
        robot, now = frame["_dataset_index"], frame["_frame_index"]
        episode = RECORDINGS[robot][frame["_traj_index"]]
        steps = np.clip(now + np.arange(-1, 4), 0, len(episode["keep"]) - 1)
        obs = {key: values[now] for key, values in episode["obs"].items()}
        obs["state"] = np.float64(episode["obs"]["state"][steps[:3]])
        if row % 2 and not isinstance(frame["obs"]["image"], bytes):
            obs["image"] = np.asarray(Image.open(io.BytesIO(obs["image"])))
        seen = loaded.observation({"obs": obs}, dataset=robot)
        assert seen["obs"].keys() == frame["obs"].keys()
        for key, value in frame["obs"].items():
            if isinstance(value, bytes):
                assert seen["obs"][key] == value
                continue
            assert (seen["obs"][key].dtype, seen["obs"][key].shape) == (value.dtype, value.shape)
            assert gap(seen["obs"][key], value) <= (1 if "image" in key else 1e-5), key
        for key, flags in seen["_present"].items():
            assert flags.tolist() == frame["_present"][key].tolist()

        assert_allclose(batch["action"][row], frame["action"], atol=1e-6)
        assert not frame["action"][:, ~frame["_present"]["action"]].any()
        commands = loaded.action(frame["action"], {"obs": obs}, dataset=robot)
        assert_allclose(commands, episode["action"][steps[1:]], atol=2e-5)


def test_train_is_the_steps_in_turn(tables):
    recipe = fitted(tables[1:], relative=RELATIVE[1])
    (statistics,) = recipe.statistics

    def by_hand(frame):
        frame = statistics.normalize(T.relative(frame, **RELATIVE[1]), "quantile")
        return T.process_images(frame, **IMAGES)

    shared = dl.Recipe(
        images=IMAGES, relative=RELATIVE[1], normalize={"mode": "quantile"}, statistics=statistics
    )
    expected, *others = (
        next(frames_of(tables[1]).frame_map(fn).batch(5).iterator())
        for fn in (by_hand, recipe.train, shared.train)
    )
    for ours in others:
        tf.nest.map_structure(np.testing.assert_array_equal, ours, expected)


def test_given_statistics_tell_the_widths(tables):
    given = [dl.compute_statistics(dl.DLataset.from_episodes(r), KEYS) for r in RECORDINGS]
    recipe = dl.Recipe(normalize={}, statistics=given)
    frame = next(frames_of(tables, [1, 0], window=None).map(recipe.eval).iterator())
    episode, now = RECORDINGS[0][frame["_traj_index"]], frame["_frame_index"]
    raw = {"obs/state": episode["obs"]["state"][now]}
    assert_allclose(
        recipe.observation(raw, dataset=0)["obs/state"], frame["obs"]["state"], atol=1e-6
    )
    commands = recipe.action({"action": frame["action"]}, raw, dataset=0)
    assert_allclose(commands["action"], episode["action"][now], atol=1e-5)
    with pytest.warns(UserWarning, match="taken for padding"):
        assert recipe.action(np.zeros((5, 32)), raw, dataset=0).shape == (5, 3)


@pytest.mark.parametrize("method", ["lanczos3", "bilinear", "bicubic", "lanczos5"])
@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_pixels_on_the_robot(kernels, method, fit):
    frame = {
        "image": noise(2, 90, 160, 3),
        "jpeg_image": encode(noise(33, 21, 3), "JPEG"),
        "depth_image": np.uint16(noise(90, 160, 1)) * 200,
    }
    for augment in (None, OPENVLA):
        images = {"size": (40, 44), "fit": fit, "method": method, "augment": augment}
        recipe = dl.Recipe(images=images)
        seen, expected = recipe.observation(frame), recipe.eval(frame)
        for key in frame:
            assert seen[key].dtype == expected[key].dtype and gap(seen[key], expected[key]) <= 2, (
                key
            )


def test_the_robot_repeats_how_images_were_prepared(tmp_path):
    pixels = noise(3, 60, 100, 3)
    np.savez(tmp_path / "take.npz", image=pixels, action=np.ones((3, 2)))
    options = {"shuffle": False, "seed": 0, "lazy": True, "image_format": "raw"}
    table = dl.DLataset.from_path(tmp_path, resize=32, fit="crop", **options).to_table()
    frames = dl.DLataset.from_tables(table, shuffle=False, epochs=1)
    recipe = dl.Recipe(images={"size": (24, 24), "fit": "pad", "augment": OPENVLA}, normalize={})
    recipe.with_statistics(frames, "action", progress=False).save(tmp_path / "recipe.json")
    recipe = dl.Recipe.load(tmp_path / "recipe.json")
    expected = next(frames.map(recipe.eval).iterator())["image"]
    assert gap(recipe.observation({"image": pixels[0]})["image"], expected) <= 1


def test_mistakes_in_training(tables):
    recipe, absolute = fitted(tables), fitted(tables, per_offset=True, relative=None)
    without_index = frames_of(tables).map(lambda f: {k: f[k] for k in f if k != "_dataset_index"})
    for frames, fn, message in [
        (frames_of(tables).map(recipe.eval), recipe.train, "'action' is relative already"),
        (frames_of(tables, window={"action": range(5)}), recipe.train, "another horizon"),
        (without_index, recipe.train, "frames need '_dataset_index'"),
        (frames_of(tables), dl.Recipe(normalize={}).train, "has no statistics"),
        (
            frames_of(tables).map(lambda f: {**f, "action": tf.pad(f["action"], [[0, 0], [0, 1]])}),
            dl.Recipe(normalize={}, statistics=absolute.statistics[1]).train,
            r"'action' has shape \(4, 9\)",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            frames.map(fn)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a dataset that the recipe lacks"):
        list(frames_of([*tables, tables[0]]).map(recipe.train))
    for frames, message in [
        (frames_of(tables).map(recipe.eval), "relative already"),
        (dl.DLataset.from_tables(tables), "epochs=1"),
        (frames_of(tables, [1, 0]).take(3), "no frame of dataset 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            recipe.with_statistics(frames, KEYS, progress=False)
    with pytest.raises(ValueError, match="several robots within one dataset"):
        dl.Recipe().with_statistics(without_index, KEYS, progress=False)
    for steps, message in [
        ({"images": {"sizes": 3}}, "images must be a dict of some of"),
        ({"images": {"fit": "letterbox"}}, "fit must be"),
        ({"images": {"size": [8]}}, r"size is a side or \(height, width\)"),
        ({"images": {"size": {"image": [8.0, 8.0]}}}, "whole numbers"),
        ({"images": {"augment": {"augment_order": "random_hue"}}}, "must list"),
        ({"images": {"augment": {"augment_order": ["random_resized_crop"]}}}, "scale and a ratio"),
        ({"normalize": {"clip": "false"}}, "clip is true or false"),
        ({"relative": {"mask": [True]}}, "needs `to`"),
        ({"normalize": {"mode": "q99"}}, "mode is one of"),
        ({"relative": RELATIVE, "normalize": [{}]}, "one entry for each dataset"),
    ]:
        with pytest.raises(ValueError, match=message):
            dl.Recipe(**steps)


def test_mistakes_on_the_robot(tables, tmp_path):
    recipe, image = fitted(tables), noise(30, 50, 3)
    good = {"obs/state": np.zeros((3, 3)), "obs/image": image}
    for raw, dataset, message in [
        (good, None, "for 2 robots"),
        (good, 2, "from 0 to 1"),
        (good, 1, r"'obs/state' has shape \(3, 3\), but in dataset 1 it ends in \(8,\)"),
        (good | {"obs/state": np.zeros((2, 3))}, 0, r"offsets \[-1, 0, 1\]"),
        (good | {"obs/state": np.full(3, np.nan)}, 0, "NaN"),
        (good | {"obs/image": image / 255}, 0, "'obs/image' is float64"),
        (good | {"obs/image": image.transpose(2, 0, 1)}, 0, r"uint8 \[H, W, 3\]"),
        (good | {"obs/image": b"text"}, 0, "holds no image"),
        ({"obs/state": np.zeros(3)}, 0, "obs/image"),
    ]:
        with pytest.raises(ValueError, match=message):
            recipe.observation(raw, dataset=dataset)
    with pytest.raises(ValueError, match="not its result"):
        recipe.action(np.zeros((4, 8)), recipe.observation(good, dataset=0), dataset=0)
    with pytest.raises(ValueError, match=r"relative to 'obs/state'\. Add that to raw"):
        recipe.action(np.zeros((4, 8)), {}, dataset=0)
    with pytest.raises(ValueError, match=r"'action' has shape \(4, 2\)"):
        recipe.action(np.zeros((4, 2)), good, dataset=0)
    with pytest.raises(ValueError, match="another robot or horizon"):
        fitted(tables, per_offset=True).action(np.zeros((5, 8)), good, dataset=0)
    with pytest.raises(ValueError, match="images cannot be saved"):
        dl.Recipe(images={"match": lambda *_: True}).save(tmp_path / "r.json")

    stored = json.loads(FIXTURE.read_text())
    for content, message in [
        (stored | {"format_version": 3}, "Upgrade"),
        ({key: stored[key] for key in stored if key != "images"}, "set it to null"),
        (stored | {"normalize": {"mask": ["false"]}}, "not text"),
        (stored | {"statistics": {"state": {"mean": [0], "std": [-1]}}}, "negative std"),
        (stored | {"frames": stored["frames"] | {"padded": {"state": [2.0]}}}, "whole numbers"),
        (stored | {"frames": None}, "is damaged"),
        (stored["statistics"][0], "no recipe"),
    ]:
        (tmp_path / "r.json").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=rf"r\.json.*{message}"):
            dl.Recipe.load(tmp_path / "r.json")


def bare_python(script, *arguments):
    result = subprocess.run([sys.executable, "-c", BARE + script, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def test_version_1_loads_with_numpy_and_pillow_alone():
    script = """
import json, numpy as np, dlimp as dl
recipe = dl.Recipe.load(sys.argv[1])
raw = {"state": [[0.0], [3.0]], "image": np.full((2, 8, 3), 200, np.uint8)}
seen = recipe.observation(raw, dataset=0)
commands = recipe.action([[-1, 0], [1, 0]], raw, dataset=0)
print(json.dumps([seen["state"].tolist(), seen["image"][:, 0, 0].tolist(), commands.tolist()]))
"""
    state, column, commands = json.loads(bare_python(script, FIXTURE))
    # States of 0 to 2, with actions that lie 1 to 2 beyond them.
    assert (state, column, commands) == ([[-1, 0], [2, 0]], [0, 200, 0, 0], [[4], [5]])


def test_cotraining_on_real_data_and_the_way_back(real_data, tmp_path):
    datasets = [real_data / "raw" / name for name in ("lerobot_v2", "lerobot_v3")]
    result = forks.run(ROOT / "examples/cotrain.py", *datasets, "--output", tmp_path, "--steps", 60)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[-2] < 0.8 * losses[0] and "held out" in result.stdout
    lines = bare_python((ROOT / "examples/on_the_robot.py").read_text(), tmp_path).splitlines()
    assert {line[:7] for line in lines} == {"robot 0", "robot 1"} and "at 20 Hz" in lines[0]
    assert max(float(line.split()[-1]) for line in lines) < 1e-5
