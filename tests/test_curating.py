"""A dataset that is looked after over days holds each good take once, and as it was meant."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from forms import IS_LONG
from recordings import convert, frame_numbers, numbered_frame, write, write_lerobot
from test_convert_append import LEROBOT, SINKS, held, record
from toy_episodes import files_in

import dlimp as dl
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._write import repeats

FIXTURES = Path(__file__).parent / "fixtures"
BLACK = np.zeros((10, 16, 32, 3), np.uint8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def suspects(dataset, path, reason="black"):
    """The list of `dlimp verify`, once the lines with other reasons are deleted."""
    main(["verify", str(dataset), "--suspects", str(path)])
    kept = [line for line in path.read_text().splitlines(True) if reason in line]
    return write(path, "".join(kept) or "# None")


def all_of(output):
    return sorted(itertools.chain(*held(output).values()))


class Lab:
    """Runs commands, and keeps beside them a plain list of what the dataset should hold."""

    def __init__(self, folder, seed):
        self.random, self.folder = np.random.default_rng(seed), folder
        self.names, self.ids = map(str, itertools.count()), itertools.count(1)
        self.recordings, self.lists = folder / "recordings", []
        self.takes, self.failed, self.listed = {}, set(), set()
        self.dataset, self.flags, self.holds, self.out = self.new(), self.sink(), {}, set()
        self.recordings.mkdir()

    def new(self):
        return self.folder / next(self.names)

    def sink(self):
        return self.pick(list(SINKS.values()))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def record(self):
        """The new day sorts anywhere among the others. Its camera hangs upside down."""
        day = self.recordings / f"{self.pick('abcdefgh')}{next(self.names)}"
        self.takes[day] = list(itertools.islice(self.ids, self.random.integers(1, 4)))
        for n in self.takes[day]:
            is_failed = n > 3 and not self.failed & {n - 1, n - 2} and self.random.random() < 0.4
            self.failed |= {n} if is_failed else set()
            # The arm of a failed take never moves, and every third take replays one motion.
            motion = np.random.default_rng(n % 3 and n).random((9, 2), np.float32) * (not is_failed)
            frames = np.stack([numbered_frame(n, 16, 32)[::-1, ::-1]] * 10)
            record(day, [n], action=motion, image=frames, state=np.r_[motion, motion[-1:]])
        return day

    def verify(self):
        path = suspects(self.recordings, self.new(), "nothing moves")
        order = [n for day in sorted(self.takes, key=natural) for n in self.takes[day]]
        named = {order[int(number)] for number in re.findall(r"(?m)^\d+", path.read_text())}
        assert named <= self.failed
        self.lists.append((path, named))

    def append(self):
        source = self.pick([self.recordings, self.pick(list(self.takes))])
        offered = {n for day in self.takes if source in (day, day.parent) for n in self.takes[day]}
        flags = [*self.flags, "--append", "--train-proportion", 0.7]
        if self.lists and self.random.random() < 0.7:
            path, named = self.pick(self.lists)
            flags += ["--exclude", path]
            self.out |= (named & offered) - self.holds.keys()
        new = offered - self.out - self.holds.keys()
        if new and self.holds and self.random.random() < 0.3:
            assert convert("auto", source, self.dataset, *flags) == 1
        status = convert("auto", source, self.dataset, *flags, "--rotate", 180)
        if not (new or self.holds):
            self.out.clear()
        assert status == (not (new or self.holds))
        self.holds |= dict.fromkeys(new)

    def convert(self, *others, flags=()):
        if self.holds:
            # Further recordings would lack the keys that a format has added.
            added = {"rlds": ["is_*"], "lerobot": ["*index", "timestamp"]}
            globs = added.get(open_dataset(self.dataset).format, [])
            flags = [*flags, *(f"--drop={glob}" for glob in globs)]
            self.flags, earlier, self.dataset = self.sink(), self.dataset, self.new()
            assert convert("auto", earlier, *others, self.dataset, *self.flags, *flags) == 0

    def exclude(self):
        if len(self.holds) > 1:
            split, ids = self.pick(list(held(self.dataset).items()))
            self.out.add(n := self.pick(ids))
            self.convert(flags=["--exclude", f"{split}:{ids.index(n)}"])
            del self.holds[n]

    def merge(self):
        """With another dataset in the same format, of all the recordings, in other splits."""
        if self.holds:
            flags = ["--rotate", 180, "--train-proportion", 0.5, "--seed", self.pick(range(9))]
            other = self.new()
            assert convert("auto", self.recordings, other, *self.flags, *flags) == 0
            theirs = {n: split for split, ids in held(other).items() for n in ids}
            self.convert(other)
            for n in theirs.keys() - self.out:
                self.holds[n] = "val" if "val" in (theirs[n], self.holds.get(n)) else "train"

    def check(self):
        found = held(self.dataset) if self.holds else {}
        assert sorted(itertools.chain(*found.values())) == sorted(self.holds)
        for split, ids in found.items():
            assert all(self.holds[n] in (None, split) for n in ids)
            self.holds |= dict.fromkeys(ids, split)


def natural(day):
    return day.name[0], int(day.name[1:])


@pytest.mark.parametrize("seed", range(16 if IS_LONG else 2))
def test_any_sequence_of_steps_leaves_what_a_plain_list_says(tmp_path, seed):
    lab = Lab(tmp_path, seed)
    steps = ["record", "record", "verify", "append", "append", "exclude", "merge", "convert"]
    for step in ["record", "append", *lab.random.permutation(steps * (1 + IS_LONG)), "append"]:
        getattr(lab, step)()
        lab.check()


@pytest.mark.exhaustive_but("choice1")
@pytest.mark.parametrize("choice", [[], ["--last-action", "zero"]])
def test_a_converted_dataset_still_knows_its_recordings(tmp_path, out, choice, capsys):
    for n in range(3):
        day = record(tmp_path / "day", [n], action=np.random.default_rng(n).random((9, 2)))
    assert convert("auto", day, tmp_path / "first", "--append", *choice) == 0
    assert convert("auto", tmp_path / "first", out, *LEROBOT) == 0
    for source, flags in [(day, choice), (tmp_path / "first", [])]:
        assert convert("auto", source, out, *LEROBOT, "--append", *flags) == 0
        assert "0 of 3 episode(s) are new" in capsys.readouterr().out


@pytest.mark.exhaustive_but("tfrecord", "lerobot 3.0")
@pytest.mark.parametrize("flags", SINKS.values(), ids=SINKS)
def test_one_motion_in_a_new_scene_is_new_and_in_a_new_encoding_is_not(tmp_path, out, flags):
    same = {"action": np.random.default_rng(0).random((10, 2), np.float32)}
    for n in (1, 2):
        assert convert("auto", record(tmp_path / str(n), [n], **same), out, *flags, "--append") == 0
    with np.load(tmp_path / "2/episode_0.npz") as take:
        record(tmp_path / "again", [2], **same, image=take["image"] + 2)
    assert convert("auto", tmp_path / "again", out, *flags, "--append") == 0
    assert held(out) == {"train": [1, 2]}


def test_one_motion_among_other_objects_is_new(tmp_path, out):
    same = {"action": np.random.default_rng(0).random((10, 2))}
    for n in (1, 2):
        day = record(tmp_path / str(n), [0], **same, cube_position=np.full((10, 3), n / 10))
        assert convert("auto", day, out, "--append") == 0
    assert held(out) == {"train": [0, 0]}


def spotted(value, dtype=np.uint8, channels=3):
    frames = np.full((10, 120, 160, channels), 100, dtype)
    frames[:, 33:43, 71:81, 0] = value
    return frames


@pytest.mark.parametrize(
    "scene",
    [
        lambda n: {"image": spotted(100 + 100 * n)},
        lambda n: {"depth": spotted(100 + 900 * n, np.uint16, 1)},
        lambda n: {"object": np.full(10, n)},
    ],
    ids=["a small object", "depth", "a whole number"],
)
def test_one_motion_is_new_for_a_small_difference(tmp_path, out, scene):
    for n in range(2):
        assert convert("auto", record(tmp_path / str(n), [0], **scene(n)), out, "--append") == 0
    assert len(open_dataset(out).source()) == 2


def test_a_key_that_moves_can_be_dropped_later(tmp_path, out):
    day = tmp_path / "day"
    for n in range(3):
        speed, force = np.random.default_rng(9 + n).random((2, 10, 2))
        record(day, [n], speed=speed, force=force)
    assert convert("auto", day, tmp_path / "a", "--exclude", 1, "--drop", "force") == 0
    assert convert("auto", tmp_path / "a", out, "--drop", "speed") == 0
    assert convert("auto", day, out, "--drop", "speed", "--drop", "force", "--append") == 0
    assert held(out) == {"train": [0, 2]}


def test_a_take_stays_out_under_a_new_label_but_its_motion_may_come_again(tmp_path, out):
    assert convert("auto", record(tmp_path / "a", [0, 1]), out, "--exclude", 1) == 0
    relabelled = record(tmp_path / "b", [1], language_instruction="fold")
    replayed = record(tmp_path / "c", [2], action=np.load(relabelled / "episode_0.npz")["action"])
    for day in (relabelled, replayed):
        assert convert("auto", day, out, "--append") == 0
    assert held(out) == {"train": [0, 2]}


def test_copies_that_look_different_stay_in_one_split(tmp_path, out):
    a, b = record(tmp_path / "a", range(6)), record(tmp_path / "b", range(6), image=BLACK + 99)
    assert convert("auto", a, b, out, "--train-proportion", 0.5) == 0
    for source in map(open_dataset(out).source, ("train", "val")):
        ids = [source.read(n, ["id"]).columns[0].rows[0] for n in range(len(source))]
        assert len(ids) == 6 and ids[:3] == ids[3:]


@pytest.mark.parametrize("name", ["val", "Val-1", "dev"])
def test_a_folder_beside_train_stays_held_out(tmp_path, name):
    (root := tmp_path / "day").mkdir()
    train, other = record(root / "train", [0]), record(root / name, [1])
    assert (
        convert("auto", root, tmp_path / "a") == convert("auto", train, other, tmp_path / "b") == 0
    )
    for day in (train, other):
        assert convert("auto", day, tmp_path / "c", "--append") == 0
    for output in "abc":
        assert held(tmp_path / output) == {"train": [0], name.lower(): [1]}


def test_a_list_for_the_recordings_is_refused_for_their_dataset(tmp_path, out, capsys):
    write_day("numpy", day := tmp_path / "day", [1, 2])
    assert convert("auto", day, out) == 0
    assert convert("auto", out, tmp_path / "b", "--exclude", suspects(day, tmp_path / "l.txt")) == 1
    assert "names no episode of this dataset" in capsys.readouterr().err


def test_what_was_taken_out_stays_out_until_it_is_named(tmp_path, out, capsys):
    day = record(tmp_path / "day", [0, 1])
    assert convert("auto", day, out, "--append", "--exclude", 1) == 0
    record(day, [2])
    record(day, [3], image=BLACK)
    write(day / "episode_4.npz", "damaged")
    assert convert("auto", day, out, "--append", "--exclude", "2,4", "--require-camera", "*") == 0
    assert convert("auto", record(day, [5]), out, "--append") == 0
    assert "Left out 4 episode(s) that were taken out before" in capsys.readouterr().err
    assert convert("auto", day, out, "--append", "--episodes", 2, "--exclude", 0) == 0
    assert "--append takes nothing out" in capsys.readouterr().err
    assert held(out) == {"train": [0, 5, 2]}


def test_a_take_stays_out_after_its_video_is_encoded_again(tmp_path, out):
    day, lab = record(tmp_path / "day", [0, 1]), tmp_path / "lab"
    for crf, flags in [(9, ["--exclude", 1]), (20, [])]:
        assert convert("auto", day, lab, *LEROBOT, "--crf", crf, "--overwrite") == 0
        # This makes it a dataset that another tool has recorded.
        (lab / "meta/dlimp.json").unlink()
        assert convert("auto", lab, out, *LEROBOT, "--append", *flags) == 0
    assert held(out) == {"train": [0]}


SWAP = ["--rename", "image=side", "--rename", "side=image"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["--rotate", 180], [], "'image' is made with --rotate 180, but .* with no flag"),
        ([], ["--flip", "side=vertical"], "'side' is made with no flag"),
        (["--bgr", "image"], ["--bgr", "side"], "'image' is made with --bgr"),
        (["--resize", 16, "--fit", "pad"], ["--resize", 16], "made with --fit pad"),
        (SWAP, [], "made with --rename side=image"),
        (["--last-action", "zero"], [], "made with --last-action zero"),
        (["--instruction", "fold"], [], "labelled with --instruction 'fold'"),
        (["--image-format", "png"], [], "Pass --image-format png"),
        (["--rotate", 180], ["--flip", "vertical", "--flip", "horizontal"], None),
        (["--instruction", "fold"], ["--instruction", "stack"], None),
    ],
)
def test_a_forgotten_flag_is_refused(tmp_path, out, capsys, first, second, message):
    monday, friday = (record(tmp_path / str(n), [n], side=BLACK + 9) for n in range(2))
    assert convert("auto", monday, out, *first) == 0
    assert convert("auto", friday, out, "--append", *second) == bool(message)
    if message:
        assert re.search(message, capsys.readouterr().err)
        assert convert("auto", friday, out, "--append", *second, "--allow-other-edits") == 0
    assert len(open_dataset(out).source()) == 2


def test_edits_add_up_over_conversions_and_count_in_a_merge(tmp_path, out, capsys):
    monday, friday = (record(tmp_path / name, [n]) for n, name in enumerate(["monday", "friday"]))
    assert convert("auto", monday, tmp_path / "a", "--flip", "vertical", "--rename", "image=a") == 0
    assert convert("auto", tmp_path / "a", out, "--rotate", 180, "--rename", "a=image") == 0
    assert convert("auto", out, friday, tmp_path / "merged") == 1
    assert "made with --flip horizontal" in capsys.readouterr().err
    assert convert("auto", friday, out, "--append", "--flip", "horizontal") == 0
    source = open_dataset(out).source()
    images = [source.read(n, ["image"]).columns[0].rows[0] for n in range(2)]
    assert frame_numbers(images) == [0, 128]


def test_a_stored_history_and_a_stored_list(tmp_path, capsys):
    out, day = shutil.copytree(FIXTURES / "history-v1/dataset", tmp_path / "out"), tmp_path / "day"
    shutil.copytree(FIXTURES / "history-v1/recordings", day)
    listed = FIXTURES / "history-v1/failed.txt"
    (day / "1.npz").rename(day / "9.npz")
    assert convert("auto", day, out, "--append") == 1
    assert "'image' is made with --rotate 180" in (error := capsys.readouterr().err)
    assert "taken out before: day train:2" in error
    assert convert("auto", day, tmp_path / "new", "--exclude", listed) == 0
    source = open_dataset(tmp_path / "new").source()
    assert [source.read(n, ["action"]).columns[0].rows[0, 0] for n in range(len(source))] == [0, 2]


def write_day(kind, folder, numbers):
    """Take 2 has a covered lens."""
    for n in numbers:
        record(folder, [n], **({"image": BLACK + 1} if n == 2 else {}))
    if kind == "hdf5":
        with h5py.File(folder / "demos.hdf5", "w") as file:
            for place, path in enumerate(sorted(folder.glob("*.npz"))):
                take = dict(np.load(path))
                take["language_instruction"] = str(take["language_instruction"])
                file.create_group(f"data/demo_{place}").update(take)
                path.unlink()


@pytest.mark.parametrize("kind", ["numpy", "hdf5"])
def test_a_list_names_its_episodes_whatever_comes_before_them(tmp_path, kind):
    (root := tmp_path / "recordings").mkdir()
    write_day(kind, root / "monday", [1, 2, 3])
    listed = suspects(root, tmp_path / "failed.txt")
    assert listed.read_text().startswith("1  # ")
    write_day(kind, root / "friday", [4, 5])
    assert convert("auto", root, tmp_path / "a", "--exclude", listed) == 0
    root = root.rename(tmp_path / "moved")
    assert (
        convert("auto", root / "friday", root / "monday", tmp_path / "b", "--exclude", listed) == 0
    )
    assert held(tmp_path / "a") == held(tmp_path / "b") == {"train": [4, 5, 1, 3]}
    assert convert("auto", root / "friday", tmp_path / "c", "--exclude", listed) == 0
    assert held(tmp_path / "c") == {"train": [4, 5]}


@pytest.mark.parametrize("flags", [[], LEROBOT], ids=["tfrecord", "lerobot"])
def test_a_list_outlasts_the_loss_of_an_earlier_episode(tmp_path, flags):
    write_day("numpy", day := tmp_path / "day", [1, 2, 3])
    dataset = tmp_path / "dataset"
    assert convert("auto", day, dataset, *flags) == 0
    listed = suspects(dataset, tmp_path / "failed.txt")
    assert convert("auto", day, dataset, *flags, "--exclude", 0, "--overwrite") == 0
    assert convert("auto", dataset, tmp_path / "out", "--exclude", listed) == 0
    assert held(tmp_path / "out") == {"train": [3]}


def test_a_listed_copy_is_never_taken_for_its_original(tmp_path, out, capsys):
    day = record(tmp_path / "day", [1, 3])
    copy = shutil.copy(day / "episode_0.npz", day / "episode_2.npz")
    listed = suspects(day, tmp_path / "failed.txt", "duplicate")
    assert convert("auto", day, out, "--exclude", listed) == 0
    assert held(out) == {"train": [1, 3]}
    copy.unlink()
    assert convert("auto", day, tmp_path / "other", "--exclude", listed) == 1
    assert "failed.txt, line 1: that episode has moved" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('episode,reason\n1,too dark\n3,"2 cups, none lifted"\n', [0, 2]),
        ("Monday\nLength;Episode Index;Note\n2;1;dark\n0;3,0;\n", [0, 2]),
        ("split\tepisode\ntrain\t1-2\n", [0, 3]),
        ("1,dropped the towel\n3\t2 cups fell\n", [0, 2]),
        ("1 too dark\n2,3\n", [0]),
        ("episode,keep\n1,no\n2,yes\n", "The column 'keep' .* which rows are meant"),
        ("1,2,dark\n", "'dark' is no episode.* header"),
        ("1,2x\n", "'2x' is no episode"),
    ],
)
def test_typed_lists_may_have_other_columns(tmp_path, out, capsys, text, expected):
    flags = ["--exclude", write(tmp_path / "list.csv", text)]
    status = convert("auto", record(tmp_path / "day", range(4)), out, *flags)
    assert re.search(expected, capsys.readouterr().err) if status else all_of(out) == expected


@pytest.mark.exhaustive_but("tfrecord-lerobot*", "rlds-tfrecord", "lerobot*-rlds")
@pytest.mark.parametrize(("old", "new"), [*itertools.permutations(list(SINKS)[:3], 2)])
def test_overwriting_in_another_format(tmp_path, out, capsys, old, new):
    assert convert("auto", record(tmp_path / "a", [0]), out, *SINKS[old]) == 0
    notes, day = write(out / "notes.txt", "mine"), record(tmp_path / "b", [1])
    assert convert("auto", day, out, *SINKS[new]) == 1
    # Its folder may be the home of all the user's RLDS datasets.
    assert convert("auto", day, out, *SINKS[new], "--overwrite") == (old == "rlds")
    if old == "rlds":
        assert "or delete that dataset" in capsys.readouterr().err and all_of(out) == [0]
        return
    assert convert("auto", day, tmp_path / "clean", *SINKS[new]) == 0
    assert files_in(out).keys() == {notes.name, *files_in(tmp_path / "clean")}
    assert all_of(out) == [1]


def test_overwriting_leaves_no_split_and_no_format_behind(tmp_path, out):
    (tmp_path / "a").mkdir()
    record(tmp_path / "a/train", [0]), record(tmp_path / "a/test", [1])
    assert convert("auto", tmp_path / "a", out) == 0
    assert convert("auto", record(tmp_path / "b", [2]), out, "--overwrite") == 0
    assert held(out) == {"train": [2]}
    options = {"overwrite": True, "workers": 0, "progress": False}
    episodes = [dict(np.load(next(record(tmp_path / str(n), [n]).iterdir()))) for n in (3, 4)]
    dl.write_lerobot(episodes[:1], out, fps=10, image_format="png", **options)
    assert not (out / "train").exists()
    dl.write_tfrecords(episodes[1:], out, **options)
    assert all_of(out) == [4]


def test_a_writer_never_replaces_what_it_reads(tmp_path):
    before = files_in(write_lerobot(tmp_path, "v3.0", [2, 2]))
    actions = dl.DLataset.from_path(tmp_path, shuffle=False, seed=0, keys="action")
    frames = dl.DLataset.from_tables(actions.to_table(), shuffle=False, epochs=1)
    hidden = (episode for episode in actions.as_numpy_iterator())
    for episodes in (hidden, actions.map(lambda t: t), actions.iterator(), frames.unflatten()):
        with pytest.raises(ValueError, match="is or holds the input"):
            dl.write_lerobot(episodes, tmp_path, fps=10, overwrite=True, progress=False)
    with pytest.raises(FileExistsError, match="another format"):
        dl.write_rlds([{"action": np.ones((2, 2))}], tmp_path, name="a", overwrite=True)
    assert files_in(tmp_path) == before


def test_numbers_of_tasks_are_not_written_without_their_texts(out):
    episode = {"action": np.ones((2, 2)), "annotation": {"human": np.full(2, 3)}}
    with pytest.raises(ValueError, match="whose texts are not known"):
        dl.write_lerobot([episode], out, fps=10, workers=0, progress=False)


@pytest.mark.filterwarnings("ignore:dlimp")
@pytest.mark.parametrize("flags", [[], LEROBOT], ids=["tfrecord", "lerobot"])
def test_of_two_appends_at_once_one_waits(tmp_path, out, flags, monkeypatch):
    days = [record(tmp_path / str(n), [n, n + 1]) for n in range(2)]
    sift, statuses = repeats.sift, []
    monkeypatch.setattr(repeats, "sift", lambda *a, **k: time.sleep(0.2) or sift(*a, **k))
    threads = [
        threading.Thread(
            target=lambda d=d: statuses.append(convert("auto", d, out, *flags, "--append"))
        )
        for d in days
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert statuses == [0, 0] and all_of(out) == [0, 1, 2]
    assert not [path for path in out.iterdir() if path.name.startswith(".")]


def test_inputs_that_overlap_give_each_episode_once(tmp_path, out, capsys):
    a, b = record(tmp_path / "a", range(6)), record(tmp_path / "b", range(3, 8))
    assert convert("auto", a, b, out, "--train-proportion", 0.5) == 0
    assert "Left out 3 episode(s) that another input holds" in capsys.readouterr().err
    assert all_of(out) == list(range(8))


def test_one_take_under_two_instructions_stays_in_one_split(tmp_path, out):
    a, b = (
        record(tmp_path / "a", range(6)),
        record(tmp_path / "b", range(6), language_instruction="go"),
    )
    assert convert("auto", a, b, out, "--train-proportion", 0.5) == 0
    for source in map(open_dataset(out).source, ("train", "val")):
        ids = [source.read(n, ["id"]).columns[0].rows[0] for n in range(len(source))]
        assert len(ids) == 6 and ids[:3] == ids[3:]


def test_dimensions_with_other_names_are_not_merged(tmp_path, out, capsys):
    for n, names in enumerate(["x,y", "shoulder,elbow"]):
        flags = [*LEROBOT, "--names", f"action={names}"]
        assert convert("auto", record(tmp_path / f"day{n}", [n]), tmp_path / str(n), *flags) == 0
    inputs = tmp_path / "0", tmp_path / "1"
    assert (
        convert("auto", *inputs, out) == convert("auto", *inputs[::-1], *LEROBOT, "--append") == 1
    )
    assert capsys.readouterr().err.count("pass --names 'action=x,y'") == 2
    assert convert("auto", *inputs, out, "--names", "action=a,b,c") == 1
    assert convert("auto", *inputs, out, "--names", "action=a,b") == 0
    assert dl.describe(out)["names"] == {"action": ["a", "b"]}


def test_only_reading_records_imports_tensorflow(tmp_path):
    script = """
import json, sys
from dlimp._cli import main
for command in json.loads(sys.argv[1]):
    assert main(["convert", "auto", *command, "--workers", "0"]) == 0
assert "tensorflow" not in sys.modules
"""
    day, lerobot = str(record(tmp_path / "day", [0, 1])), list(map(str, LEROBOT))
    commands = [[day, "a", *lerobot, "--append", "--exclude", "1"], ["a", "b", "--format", "rlds"]]
    commands += [["a", day, "c"], [day, "c", "--append"]]
    command = [sys.executable, "-c", script, json.dumps(commands)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
