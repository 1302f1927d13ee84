"""`dlimp convert --append`, for every sink."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import warnings

import numpy as np
import pytest
import tensorflow_datasets as tfds
from recordings import convert, decoded, frame_numbers, numbered_frame, write
from recordings import write_numbered_clip as write_clip
from toy_episodes import files_in

import dlimp as dl
from dlimp._base import storage
from dlimp._base.sources import Options
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._media.images import ImageOptions
from dlimp._prepared.cache import Cache
from dlimp._write import inputs, repeats
from dlimp._write.edits import Editor, Edits
from dlimp._write.history import History

LEROBOT = ["--format", "lerobot", "--fps", 10, "--video-codec", "h264"]
SINKS = {
    "tfrecord": [],
    "rlds": ["--format", "rlds"],
    "lerobot 3.0": LEROBOT,
    "lerobot 2.1": [*LEROBOT, "--lerobot-version", "2.1"],
}
every_sink = pytest.mark.parametrize("flags", SINKS.values(), ids=SINKS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def record(folder, numbers, **others):
    """Each day's files count from 0."""
    folder.mkdir(exist_ok=True)
    for place, n in enumerate(numbers, len([*folder.iterdir()])):
        episode = {
            "id": np.full(10, n),
            "action": np.random.default_rng(n).random((10, 2), np.float32),
            "image": np.stack([numbered_frame(n, 16, 32)] * 10),
            "language_instruction": f"task {n}",
        }
        np.savez(folder / f"episode_{place}.npz", **episode | others)
    return folder


def held(output):
    """By split, the episodes' ids, once their other keys are seen to go with those."""
    stored, found = open_dataset(output), {}
    for split in stored.splits:
        source = stored.source(split)
        for number in range(len(source)):
            values = {c.key: c.rows for c in source.read(number).columns}
            found.setdefault(split, []).append(n := int(values["id"][0]))
            assert values["language_instruction"][0] == b"task %d" % n
            assert frame_numbers(values["image"][[0, -1]]) == [n, n]
    return found


@pytest.mark.exhaustive_but("lerobot 2.1")
@every_sink
def test_only_new_episodes_are_written_and_none_moves(tmp_path, out, flags, capsys):
    flags = [*flags, "--append", "--train-proportion", 0.8, "--shard-size", 8]
    source = record(tmp_path / "all", range(20))
    assert convert("numpy", source, out, *flags) == 0
    before = held(out)
    is_data = lambda p: ".tfrecord" in p.name or {"data", "videos"} & {*p.parts}  # noqa: E731
    stamps = {p: p.stat().st_ctime_ns for p in out.rglob("*.*") if p.is_file() and is_data(p)}

    source = record(source, range(20, 24)).rename(tmp_path / "moved")
    assert convert("numpy", source, out, *flags) == 0
    assert "4 of 24 episode(s) are new" in capsys.readouterr().out
    after = held(out)
    assert [len(after["train"]), len(after["val"])] == [19, 5]
    assert all(after[split][: len(ids)] == ids for split, ids in before.items())
    assert sorted(after["train"] + after["val"]) == list(range(24))
    assert stamps == {path: path.stat().st_ctime_ns for path in stamps}

    files = files_in(out)
    assert convert("numpy", source, out, *flags, "--seed", 1) == 0
    assert files_in(out) == files and main(["verify", str(out)]) == 0
    if "rlds" in flags:
        steps = tfds.builder("all", data_dir=out).as_dataset(split="val")
        assert sorted(next(iter(e["steps"]))["id"] for e in steps) == sorted(after["val"])


def test_converting_more_from_scratch_brings_none_back_from_val(tmp_path):
    source, flags = record(tmp_path / "all", range(20)), ["--train-proportion", 0.8]
    assert convert("numpy", source, tmp_path / "20", *flags) == 0
    assert convert("numpy", record(source, range(20, 24)), tmp_path / "24", *flags) == 0
    assert {*held(tmp_path / "20")["val"]} < {*held(tmp_path / "24")["val"]}


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_lerobot_is_as_if_written_at_once(tmp_path, out, version):
    days = [record(tmp_path / name, ids) for name, ids in {"a": [0, 1], "b": [2], "c": [3]}.items()]
    flags = [*LEROBOT, "--lerobot-version", version, "--shard-size", 1, "--workers", 0]
    assert main(["convert", "auto", *map(str, [*days, tmp_path / "whole", *flags])]) == 0
    assert convert("auto", days[0], out, *flags) == 0
    for day in days[1:]:
        # The rate, the version and the codec are the dataset's.
        assert convert("auto", day, out, "--format", "lerobot", "--append") == 0
    ours, whole = files_in(out), files_in(tmp_path / "whole")
    differing = {name for name in whole if ours[name] != whole[name]}
    assert differing <= {"meta/traj_metadata.parquet", "meta/episodes/chunk-000/file-000.parquet"}
    origins = [
        e["traj_metadata"]["converted_from"][0] for e in dl.DLataset.from_path(out, shuffle=False)
    ]
    assert origins == [b"episode_0.npz", b"episode_1.npz", b"b/episode_0.npz", b"c/episode_0.npz"]


@pytest.mark.exhaustive_but("rlds", "lerobot 3.0")
@every_sink
def test_a_stop_at_any_step_leaves_it_whole(tmp_path, flags):
    """The append brings the split val too. Nothing is tidied after a stop, as after a kill."""
    assert convert("numpy", record(tmp_path / "a", [0]), tmp_path / "old", *flags) == 0
    day, flags = record(tmp_path / "b", [1, 2, 3]), [*flags, "--append", "--shard-size", 1]
    append = lambda out: convert("numpy", day, out, *flags, "--train-proportion", 0.75)  # noqa: E731
    clean = shutil.copytree(tmp_path / "old", tmp_path / "clean")
    assert append(clean) == 0
    new, seen, checked = held(clean), [], []
    for stop in itertools.count():
        out, steps = shutil.copytree(tmp_path / "old", tmp_path / str(stop)), itertools.count()

        def stopping(fn, path, *args, steps=steps, stop=stop):
            if storage.exists(path) and next(steps) >= stop:
                raise SystemExit
            return fn(path, *args)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
            for name in ("move", "remove"):
                patch.setattr(storage, name, functools.partial(stopping, getattr(storage, name)))
            append(out)
            break
        visible = {n: data for n, data in files_in(out).items() if "/." not in f"/{n}"}
        if visible not in checked:
            checked.append(visible)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "dlimp")
                warnings.filterwarnings("ignore", ".*its write has not finished")
                seen.append(held(out))
            assert main(["verify", str(out)]) == 0, stop
        assert append(out) == 0
        assert files_in(out) == files_in(clean), stop
    assert seen[0] == {"train": [0]} and seen[-1] == new and stop > 15
    assert all(state in (seen[0], {"train": new["train"]}, new) for state in seen)


@every_sink
def test_other_episodes_may_follow_a_stopped_append(tmp_path, out, flags, monkeypatch):
    assert convert("numpy", record(tmp_path / "a", [0]), out, *flags) == 0
    flags, move = [*flags, "--append", "--shard-size", 1], storage.move

    def stopping(old, new):
        move(old, new)
        if "/." not in new and (".tfrecord" in new or "/data/" in new):
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(storage, "move", stopping)
        convert("numpy", record(tmp_path / "b", [1, 2]), out, *flags)
    for day in (record(tmp_path / "c", [3]), tmp_path / "b"):
        assert convert("numpy", day, out, *flags) == 0
    assert sorted(held(out)["train"]) == [0, 1, 2, 3] and main(["verify", str(out)]) == 0


@pytest.mark.exhaustive_but("rlds", "lerobot 2.1")
@every_sink
def test_only_new_episodes_are_prepared(tmp_path, out, flags, monkeypatch):
    written, write_take = [], Cache.write
    monkeypatch.setattr(Cache, "write", lambda *args: written.append(1) or write_take(*args))
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    for day, total in (([0, 1, 2], 3), ([3, 4], 5)):
        assert convert("numpy", record(tmp_path / str(total), day), out, *flags, "--append") == 0
        episodes = dl.DLataset.from_path(out, shuffle=False, resize=(8, 64)).as_numpy_iterator()
        assert [frame_numbers(e["image"])[0] for e in episodes] == list(range(total))
        assert len(written) == total


def test_an_episode_is_known_by_what_was_recorded(tmp_path, out, capsys):
    assert convert("numpy", record(tmp_path / "a", [0, 1]), out) == 0
    day = record(tmp_path / "b", [1, 2, 2])
    record(day, [0], language_instruction="corrected")
    assert convert("numpy", day, out, "--append") == 0
    assert re.search("Left out 1 episode.*other labels.*b train:3", capsys.readouterr().err)
    assert held(out) == {"train": [0, 1, 2]}


def test_one_motion_may_be_rendered_in_several_ways(tmp_path, out):
    same = {"action": np.random.default_rng(0).random((10, 2))}
    for more in ([0], [1, 2]):
        assert convert("numpy", record(tmp_path / "a", more, **same), out, "--append") == 0
    assert held(out) == {"train": [0, 1, 2]}


def test_without_motion_the_frames_tell_episodes_apart(tmp_path, out):
    still = {"id": np.zeros(10, int), "action": np.linspace([0.0, 1], [1, 2], 10)}
    for day in ([0, 1], [1, 2]):
        source = record(tmp_path / str(day[0]), day, **still, language_instruction="go")
        assert convert("numpy", source, out, "--append") == 0
    for day in ([0, 1], [1, 2]):
        for n in day:
            write_clip(tmp_path / f"clips{day[0]}/{n + day[0]}.mp4", [9, n, 9])
        assert convert("video", tmp_path / f"clips{day[0]}", tmp_path / "films", "--append") == 0
    assert [len(dl.DLataset.from_path(path)) for path in (out, tmp_path / "films")] == [3, 3]


def test_lerobot_recordings_that_grow_and_are_edited(tmp_path, out, capsys):
    """Shared files are written anew, then numbers shift, and then the video is encoded again."""
    recordings, source = record(tmp_path / "raw", range(5)), tmp_path / "lab"
    for flags in (
        ["--episodes", "0-1"],
        ["--episodes", "0-2"],
        ["--episodes", "1-3"],
        ["--crf", 9],
    ):
        assert "Left out" not in capsys.readouterr().err
        assert convert("numpy", recordings, source, *LEROBOT, *flags, "--overwrite") == 0
        assert convert("lerobot", source, out, "--format", "lerobot", "--append") == 0
    assert held(out) == {"train": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("lerobot", "raw/lerobot_v21", {"skip_missing": True}),
        ("zarr", "raw/zarr/egg.zarr", {}),
        ("rosbag", "raw/rosbag", {"topics": {"joints": "/joint_states"}, "rate": 10}),
        ("video", "raw/video", {}),
        ("bridgedata", "raw/bridge_trajectory", {}),
        ("rlds", "rlds/bridge_dataset", {}),
    ],
)
def test_looking_at_an_episode_and_converting_it_agree(real_data, kind, name, options):
    path, options = real_data / name, Options(**options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        [one] = inputs.named(kind, [str(path)], options)
        picks = inputs.contents(one, options, is_chosen_from=False).picks[:4]
        editor = Editor(options, Edits(), ImageOptions("jpeg", 50, {"*": (8, 8)}), False, False)
        assert editor.identify(picks[0]) == editor(picks[0]).identity != ""
        first = [editor.identify(picks[0])]
        sifted = repeats.sift(picks, first, list, History(), editor, 0, appends=True)
        assert sifted.picks == picks[1:]


def test_stored_identities_stay_valid(tmp_path, out):
    moving = np.float32([3, 1, 4, 1, 5, 9, 2, 6, 5, 3])
    record(tmp_path / "a", [0], action=moving)
    record(tmp_path / "a", [1], action=0 * moving)
    assert convert("numpy", tmp_path / "a", out) == 0
    stored = json.loads((out / "train/dlimp-manifest.json").read_text())
    assert stored["identities"] == ["cf0b79870cd19d99-3e09ba95", "7ddad761b33207fc-2f4dfbe7"]


@pytest.mark.exhaustive_but("rlds", "lerobot 3.0")
@every_sink
def test_what_dlimp_did_not_convert_is_extended_by_way_of_a_copy(tmp_path, out, flags, capsys):
    day = record(tmp_path / "a", [0, 1])
    episodes = dl.DLataset.from_path(day, shuffle=False)
    if "lerobot" in flags:
        dl.write_lerobot(episodes, out, fps=10, video_codec="h264", progress=False)
    elif "rlds" in flags:
        dl.write_rlds(episodes, out, name="mine", progress=False)
    else:
        dl.write_tfrecords(episodes, out / "train", progress=False)
    before = files_in(out)
    assert convert("numpy", record(day, [2]), out, *flags, "--append") == 1
    command = capsys.readouterr().err.split("`")[1].replace("NEW", str(tmp_path / "new"))
    assert files_in(out) == before and main([*command.split()[1:], "--workers", "0"]) == 0
    assert convert("numpy", day, tmp_path / "new", *flags[:2], "--append") == 0
    assert held(tmp_path / "new") == {"train": [0, 1, 2]}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([], ["--overwrite"], "Pass only one"),
        ([], ["--format", "rlds"], "Pass --format tfrecord"),
        (LEROBOT, [], "Pass --format lerobot"),
        (["--format", "rlds"], [], "Pass --format rlds"),
        ([], ["--resize", 8], "'image' is .* in the dataset. Resize"),
        (["--drop", "id"], [], "'id' is .* but missing in the dataset"),
        (["--fps", 10], ["--fps", 30], "has 10 frames a second, but --fps has 30"),
        (LEROBOT, [*LEROBOT, "--lerobot-version", "2.1"], "has 3.0, not 2.1"),
        (LEROBOT, [*LEROBOT, "--video-codec", "av1"], "has h264, not av1"),
        (LEROBOT, [*LEROBOT[:2], "--image-format", "png"], "as image and others as h264 video"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, out, capsys, first, second, message):
    assert convert("numpy", record(tmp_path / "a", [0]), out, *first) == 0
    before = files_in(out)
    assert convert("numpy", record(tmp_path / "b", [1]), out, *second, "--append") == 1
    assert re.search(message, capsys.readouterr().err)
    assert {n: data for n, data in files_in(out).items() if "/." not in f"/{n}"} == before


def test_shards_that_others_added_are_left_alone(tmp_path, out, capsys):
    assert convert("numpy", record(tmp_path / "a", [0]), out) == 0
    shutil.copy(out / "train/0.tfrecord", out / "train/1.tfrecord")
    assert convert("numpy", record(tmp_path / "b", [1]), out, "--append") == 1
    assert "not those that dlimp wrote" in capsys.readouterr().err


def test_a_bad_recording_can_be_skipped_day_after_day(tmp_path, out, capsys):
    write(record(tmp_path / "a", [0]) / "broken.npz", "broken")
    for more in ([], [], [1]):
        flags = ["--append", "--on-error", "skip"]
        assert convert("numpy", record(tmp_path / "a", more), out, *flags) == 0
        assert "Skipped 1 episode" in capsys.readouterr().err
    assert held(out) == {"train": [0, 1]}
    assert len(json.loads((out / "train/dlimp-manifest.json").read_text())["skipped"]) == 1


def test_without_a_lock_two_appends_add_nothing_twice(tmp_path, out, monkeypatch, capsys):
    """Some file systems have no locks."""
    assert convert("numpy", record(tmp_path / "a", [0]), out) == 0
    day, sift = record(tmp_path / "b", [1]), repeats.sift

    def overtaken(*arguments, **options):
        monkeypatch.setattr(repeats, "sift", sift)
        assert convert("numpy", day, out, "--append") == 0
        return sift(*arguments, **options)

    monkeypatch.setattr(storage, "lock", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(repeats, "sift", overtaken)
    assert convert("numpy", day, out, "--append") == 1
    assert "Another process has changed" in capsys.readouterr().err
    assert held(out) == {"train": [0, 1]}


@every_sink
def test_a_new_episode_may_lack_a_camera(tmp_path, out, flags):
    assert convert("numpy", record(tmp_path / "a", [200]), out, *flags) == 0
    day = record(tmp_path / "b", [1], image=np.full(10, b""))
    assert convert("numpy", day, out, *flags, "--append") == 0
    old, new = (e["image"] for e in dl.DLataset.from_path(out, shuffle=False).as_numpy_iterator())
    assert frame_numbers(old) == [200] * 10
    assert decoded(new).max() < 3 if "lerobot" in flags else not any(new)
