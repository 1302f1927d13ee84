"""What `dlimp convert` does for every kind: splits, refusals, stopping and resuming."""

import itertools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import convert, converted, read_back, write, write_npz_episodes

import dlimp as dl
from dlimp._base import storage
from dlimp._base.sources import Handle
from dlimp._cli import main
from dlimp._formats import registry
from dlimp._formats.opening import open_dataset
from dlimp._write.edits import Editor
from dlimp._write.picks import Input, Pick
from dlimp._write.splits import hold_out

FORMATS = ["tfrecord", "rlds"]
HALVES = ["--train-proportion", 0.5]


@pytest.fixture
def source(tmp_path):
    return write_npz_episodes(tmp_path / "My Robot", 6)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that have been converted."""
    names, edit = [], Editor.__call__

    def noting(editor, pick):
        names.append(Path(pick.handle.path).name)
        return edit(editor, pick)

    monkeypatch.setattr(Editor, "__call__", noting)
    return names


def ids(output, split="train"):
    return [int(episode["id"][0]) for episode in read_back(output, split)]


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def is_readable(output):
    try:
        return bool(dl.DLataset.from_path(output, "train"))
    except (OSError, ValueError):
        return False


@given(count=st.integers(1, 120), percent=st.integers(0, 100), seed=st.integers(-5, 5))
def test_holding_out(count, percent, seed):
    def split(root, count):
        one = Input("numpy", root)
        picks = [Pick(one, "train", n, Handle(f"{root}/{n:03d}")) for n in range(count)]
        parts = hold_out({"train": picks}, percent / 100, seed)
        return [[pick.number for pick in parts[name]] for name in ("train", "val")]

    train, val = split("/a", count)
    assert sorted(train + val) == list(range(count)) and train == sorted(train)
    assert len(train) == max(count * percent // 100, percent > 0)
    assert split("/moved", count) == [train, val]
    for more in (1, 4, 50):
        assert set(val) <= set(split("/a", count + more)[1])


def test_the_seed_chooses_the_split(source, output):
    chosen = set()
    for seed in (0, 1, 0):
        assert convert("numpy", source, output, *HALVES, "--seed", seed, "--overwrite") == 0
        assert sorted(ids(output) + ids(output, "val")) == list(range(6))
        chosen.add(tuple(ids(output, "val")))
    assert len(chosen) == 2


@pytest.mark.parametrize("output_format", FORMATS)
def test_overwriting(source, output, capsys, output_format):
    arguments = ("numpy", source, output, "--format", output_format)
    assert convert(*arguments, *HALVES, "--shard-size", 1) == 0
    write(next(output.rglob("*.tfrecord*")).with_name("notes.txt"), "mine")
    before = files(output)
    assert convert(*arguments) == 1
    assert "Pass --overwrite" in capsys.readouterr().err

    write(source / "episode_9.npz", "broken")
    assert convert(*arguments, "--overwrite") == 1
    assert before.items() <= files(output).items()

    (source / "episode_9.npz").unlink()
    assert convert(*arguments, "--overwrite") == 0
    assert ids(output) == list(range(6))
    assert open_dataset(output).splits == ("train",)
    assert len([*output.rglob("*.tfrecord*")]) == len([*output.rglob("notes.txt")]) == 1
    assert {path.name for path in output.rglob(".*")} <= {".dlimp-lock"}


def test_output_that_is_or_holds_the_input_is_refused(source, tmp_path, capsys):
    (tmp_path / "link").symlink_to(source)
    before = files(source)
    for output in (source, tmp_path, tmp_path / "link", source / "sub/.."):
        assert convert("numpy", source, output, "--overwrite") == 1
        assert "is or holds the input" in capsys.readouterr().err
    assert files(source) == before


@pytest.mark.parametrize("output_format", FORMATS)
def test_train_waits_for_val_and_is_not_written_twice(source, tmp_path, reads, output_format):
    flags = [*HALVES, "--format", output_format, "--shard-size", 1]
    assert convert("numpy", source, tmp_path / "whole", *flags) == 0
    first_of_train, _, _, first, _, last = reads
    contents = (source / last).read_bytes()
    write(source / last, "broken")
    assert convert("numpy", source, tmp_path / "out", *flags) == 1
    assert not is_readable(tmp_path / "out")

    write(source / last, contents)
    reads.clear()
    assert convert("numpy", source, tmp_path / "out", *flags) == 0
    # The writer reads one finished episode of each split again, to see that nothing has changed.
    assert reads == [first_of_train, first, last]
    assert files(tmp_path / "out") == files(tmp_path / "whole")


@pytest.mark.parametrize("change", ["flag", "file"])
def test_a_finished_split_is_not_kept_after_a_change(source, output, tmp_path, reads, change):
    assert convert("numpy", source, tmp_path / "whole", *HALVES) == 0
    in_train, in_val = source / reads[0], source / reads[-1]
    write(in_val, "broken")
    assert convert("numpy", source, output, *HALVES) == 1
    flags = [*HALVES, "--on-error", "skip"]
    if change == "flag":
        assert "id" not in converted("numpy", source, output, *flags, "--drop", "id")[0]
    else:
        np.savez(in_train, id=np.full(4, 77), action=np.zeros(4, np.float32))
        assert converted("numpy", source, output, *flags)[0]["id"][0] == 77


@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.filterwarnings("ignore:dlimp. Only the files")
def test_a_stop_at_any_move_leaves_old_data_or_none(source, tmp_path, monkeypatch, output_format):
    old = write_npz_episodes(tmp_path / "old", 2)
    flags = [*HALVES, "--format", output_format, *["--name", "x"] * (output_format == "rlds")]
    assert convert("numpy", source, tmp_path / "whole", *flags) == 0
    move = storage.move
    for stop in itertools.count():
        output, calls = tmp_path / f"out{stop}", itertools.count()

        def move_until_stop(old, new, calls=calls, stop=stop):
            if next(calls) == stop:
                raise KeyboardInterrupt
            move(old, new)

        assert convert("numpy", old, output, *flags) == 0
        before = files(output)
        with monkeypatch.context() as patch:
            patch.setattr(storage, "move", move_until_stop)
            if convert("numpy", source, output, *flags, "--overwrite") == 0:
                break
        shards = {path: data for path, data in before.items() if "tfrecord" in path.name}
        assert shards.items() <= files(output).items() or not is_readable(output)
        assert convert("numpy", source, output, *flags, "--overwrite") == 0
        assert files(output) == files(tmp_path / "whole")
    assert stop > 10


def test_a_linked_folder_is_read_once(tmp_path, output):
    write_npz_episodes(tmp_path / "in/day1", 2)
    (tmp_path / "in/latest").symlink_to("day1")
    (tmp_path / "in/day1/up").symlink_to("..")
    assert len(converted("numpy", tmp_path / "in", output)) == 2


def test_urls(source, output):
    url = f"ram://{output.parent.name}"
    for _ in range(2):
        assert convert("numpy", source, url, *HALVES, "--format", "rlds", "--overwrite") == 0
    assert convert("rlds", url, output) == 0
    assert sorted(ids(output) + ids(output, "val")) == list(range(6))


def test_splits_must_have_the_same_fields(tmp_path, output, capsys):
    source = write_npz_episodes(tmp_path / "in", 1)
    np.savez(source / "other.npz", id=np.zeros(3), action=np.zeros(3, np.float32))
    assert convert("numpy", source, output, *HALVES) == 1
    assert "Key 'id' is" in capsys.readouterr().err
    assert not is_readable(output)


@pytest.mark.parametrize(
    "kind, flags, message",
    [
        ("numpy", ["--drop", "acton"], "--drop 'acton' matches no key. The keys are ['action',"),
        ("numpy", ["--resize", "64"], "matches no image"),
        ("numpy", ["--depth", "2"], "--depth is only for bridgedata"),
        ("numpy", ["--format", "rlds", "--name", "My Robot"], "lower-case"),
        ("numpy", ["--pipeline-option", "a=b"], "needs a --runner"),
        ("hdf5", [], "holds no files that end in .hdf5"),
        ("lerobot", [], "meta/info.json is missing"),
        ("rlds", [], "no RLDS dataset"),
        ("kinetics", [], "neither annotations/train.csv"),
        ("ego4d", [], "manifest.csv"),
    ],
)
def test_a_mistake_is_one_line(source, output, capsys, kind, flags, message):
    assert convert(kind, source, output, *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "dlimp._formats.hdf5", raising=False)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        registry.reader_of("hdf5")


def test_workers_need_tensorflow_only_for_records():
    pytest.importorskip("zarr"), pytest.importorskip("rosbags")
    script = """
import sys
from dlimp._formats import registry
from dlimp._formats.rlds import sink
from dlimp._write import edits, worker
for name in registry.FORMATS.keys() - {"rlds", "tfrecord"}:
    registry.reader_of(name)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.exhaustive
def test_beam_writes_the_same_files(source, tmp_path):
    pytest.importorskip("apache_beam")
    assert convert("numpy", source, tmp_path / "local", "--shard-size", 4) == 0
    options = ["direct_running_mode=multi_processing", "direct_num_workers=2"]
    flags = ["--runner", "DirectRunner", *(f"--pipeline-option={option}" for option in options)]
    assert convert("numpy", source, tmp_path / "beam", "--shard-size", 4, *flags) == 0
    assert files(tmp_path / "beam") == files(tmp_path / "local")


def test_a_dataset_is_looked_after_as_the_guide_says(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/curating.md").read_text()
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", guide, re.DOTALL):
        if language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                flags = ["--workers=0"] if "convert" in command else []
                assert main([*shlex.split(command)[1:], *flags]) == 0, command
        elif language == "csv":
            Path("labels.csv").write_text(code)
        else:
            exec(code, {})

    def seen(path, split):
        episodes = dl.DLataset.from_path(path, split, shuffle=False).as_numpy_iterator()
        return [(e["action"].tobytes(), e["language_instruction"][0][9:]) for e in episodes]

    takes = [f"monday/{n}" for n in range(12) if n not in (2, 5)] + [
        f"tuesday/{n}" for n in range(5)
    ]
    train, val = seen("towels", "train"), seen("towels", "val")
    assert sorted(train + val) == sorted(
        (np.load(f"{t}.npz")["action"].tobytes(), b"towel") for t in takes
    )
    assert len(val) == 3
    train[3:5] = [(action, b"shirt") for action, _ in train[3:5]]
    for path in ("towels-v2", "towels-2.1", "tensorflow_datasets/towels"):
        assert (seen(path, "train"), seen(path, "val")) == (train, val[1:])


def test_the_guide_leads_to_a_batch(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/converting.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("recordings").mkdir()
    for n in range(10):
        np.savez(f"recordings/{n}.npz", image=np.full((5, 8, 8, 3), n, np.uint8), action=[n] * 5)
    for command in re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)[0].splitlines():
        assert main(shlex.split(command, comments=True)[1:]) == 0
    batch = next(iter(dl.Loader(dl.FrameTable.from_path("datasets/my_robot"), 45)))
    assert len(set(batch["action"])) == 9 and (batch["action"] == batch["image"].T).all()
