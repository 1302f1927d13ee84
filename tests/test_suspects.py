"""`dlimp verify` lists failed takes and no sound ones, in a form that `convert` takes."""

import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pytest
from factories import flip_byte, record_starts
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from recordings import FPS, convert, decoded, read_back, write, write_clip, write_zarr

import dlimp as dl
from dlimp._base.episodes import from_leaves, leaves
from dlimp._cli import main
from dlimp._tools.suspects import Suspects, summarised

TEXT = "language_instruction"


@pytest.fixture
def suspects(capsys):
    """Runs the command, and returns the reasons by episode."""

    def run(path, *flags, status=0):
        capsys.readouterr()
        assert main(["verify", *map(str, [path, *flags])]) == status
        said = capsys.readouterr()
        assert status or re.fullmatch(r"No faults\. Checked .*\n", said.out)
        found = re.findall(r"suspect: (?:(\w+) )?episode (\d+): (.*)\.", said.err)
        return {f"{split}:{n}" if split else int(n): reasons for split, n, reasons in found}

    return run


def take(seed, length=12):
    """A smooth motion, and a camera that follows it."""
    random = np.random.default_rng(seed)
    state = np.sin(np.linspace(0, 3, length)[:, None] + random.uniform(0, 6, 3))
    scene = random.integers(40, 255, (8, 8, 1), np.uint8).repeat(4, 0).repeat(4, 1).repeat(3, 2)
    image = np.stack([np.roll(scene, step, 0) for step in range(length)])
    return {"state": state, "action": state / 2, "image": image, TEXT: f"take {seed}"}


@pytest.fixture(scope="module")
def takes(request):
    if request.param == "generated":
        return [take(seed) for seed in range(12)]
    folder = request.getfixturevalue("real_data") / "rlds/bridge_dataset"
    return [
        {
            "state": episode["observation/state"],
            "action": episode["action"],
            "image": decoded(episode["observation/image_0"]),
            TEXT: episode[TEXT][0].decode(),
        }
        for episode in read_back(folder)[:12]
    ]


def with_failures(takes):
    random, takes = np.random.default_rng(0), [dict(one) for one in takes]
    takes[1]["image"] = takes[1]["image"][[0] * len(takes[1]["image"])]
    takes[2]["image"] = random.integers(0, 8, takes[2]["image"].shape, np.uint8)
    for key in ("state", "action"):
        values = takes[3][key]
        takes[3][key] = (values[0] + random.normal(0, 1e-4, values.shape)).astype(values.dtype)
    takes[4]["action"] = takes[4]["action"].copy()
    takes[4]["action"][5, 1] += 20 * np.ptp(takes[4]["action"][:, 1])
    takes[5] = {key: value if key == TEXT else value[:2] for key, value in takes[5].items()}
    takes[6][TEXT] = ""
    takes[7] = takes[0]
    return takes


PLANTED = {
    1: r"camera '.+' is frozen in steps 0-\d+( while the robot moves)?",
    2: r"camera '.+' is black or missing throughout",
    3: "nothing moves",
    4: r"action\[1\] jumps at step [56]",
    5: r"it has 2 steps, and the median is 1[02]",
    6: "the instruction is empty",
    7: "a duplicate of episode 0",
}


def save(takes, path, form="npz"):
    path.mkdir(parents=True)
    if form == "hdf5":
        with h5py.File(path / "demos.hdf5", "w") as file:
            for n, one in enumerate(takes):
                channels_first = {"image": one["image"].transpose(0, 3, 1, 2)}
                file.create_group(f"data/demo_{n}").update(one | channels_first)
    elif form == "zarr":
        joined = {k: np.concatenate([one[k] for one in takes]) for k in takes[0] if k != TEXT}
        ends = np.cumsum([len(one["state"]) for one in takes])
        return write_zarr(path / "a.zarr", joined, ends, **{k: {"chunks": "auto"} for k in joined})
    elif form.startswith("lib"):
        save_lerobot(takes, path, codec=form)
    elif form == "video":
        for n, one in enumerate(takes):
            write_clip(path / f"{n:02}.mp4", one["image"])
    else:
        for n, one in enumerate(takes):
            np.savez(path / f"{n:02}.npz", **one)
    if form in ("tfrecord", "rlds"):
        assert convert("numpy", path, path.with_name(form), "--format", form) == 0
        return path.with_name(form)
    return path


def save_lerobot(takes, path, codec):
    episodes, tasks = "", ""
    for n, one in enumerate(takes):
        steps = np.arange(len(one["state"]))
        columns = {key: one[key].tolist() for key in ("state", "action")}
        columns |= {"timestamp": steps / FPS, "frame_index": steps}
        columns |= dict.fromkeys(("episode_index", "task_index"), steps * 0 + n)
        write(path / f"{n}.parquet", pa.table(columns))
        write_clip(path / f"image/{n}.mp4", one["image"], codec)
        episodes += json.dumps({"episode_index": n, "length": len(steps)}) + "\n"
        tasks += json.dumps({"task_index": n, "task": one[TEXT]}) + "\n"
    features = {
        key: {"dtype": "video" if key == "image" else "float32", "shape": takes[0][key].shape[1:]}
        for key in ("state", "action", "image")
    }
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000, "features": features}
    info["data_path"] = "{episode_index}.parquet"
    info["video_path"] = "{video_key}/{episode_index}.mp4"
    write(path / "meta/info.json", info)
    write(path / "meta/episodes.jsonl", episodes)
    write(path / "meta/tasks.jsonl", tasks)


@pytest.mark.exhaustive_but("generated-*", "bridge-rlds")
@pytest.mark.parametrize(
    ("takes", "form"),
    [("generated", form) for form in ("npz", "libx264")]
    + [("bridge", form) for form in ("hdf5", "zarr", "tfrecord", "rlds", "libsvtav1", "video")],
    indirect=["takes"],
)
def test_each_failure_is_found_and_can_be_excluded(takes, tmp_path, suspects, form):
    source = save(with_failures(takes), tmp_path / "in", form)
    found = suspects(source, "--suspects", tmp_path / "bad.txt")
    not_stored = {"zarr": {6}, "video": {3, 4, 6}}.get(form, set())
    assert found.keys() == PLANTED.keys() - not_stored
    for number, reasons in found.items():
        assert re.fullmatch(PLANTED[number], reasons)
    assert convert("auto", source, tmp_path / "out", "--exclude", tmp_path / "bad.txt") == 0
    assert dl.describe(tmp_path / "out")["num_episodes"] == len(takes) - len(found)
    assert suspects(tmp_path / "out") == {}


@pytest.mark.parametrize(
    "name",
    [
        "rlds/mt_opt_rlds",
        "rlds/robomimic_mh",
        "rlds/d4rl_mujoco_hopper",
        "tfrecords",
        "raw/hdf5/hopper_medium_replay-v1.hdf5",
        "raw/hdf5/lift_low_dim.hdf5",
        # Its episodes share one motion, and differ only in their point clouds.
        "raw/zarr/egg.zarr",
    ],
)
def test_real_samples_are_not_suspect(real_data, suspects, name):
    assert suspects(real_data / name) == {}


def found_among(episodes):
    """Goes by the numbers and text alone."""
    watcher = Suspects()
    for number, episode in enumerate(episodes):
        watcher.add(("train", number), summarised(episode, {}))
    return {number: reasons for (_, number), reasons in watcher.found().items()}


@pytest.mark.filterwarnings("ignore:dlimp")
@pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v21"])
def test_real_motion_is_not_suspect_however_few_the_episodes(real_data, name):
    from dlimp._formats.opening import open_dataset

    source = open_dataset(real_data / "raw" / name).source(keys=["*action*", "*state*"])
    episodes = [source.read(number) for number in range(len(source))]
    for start in range(len(episodes)):
        for stop in range(start + 1, len(episodes) + 1):
            assert found_among(episodes[start:stop]) == {}


def test_bridge_has_only_its_own_duplicates(real_data, suspects):
    folder = real_data / "rlds/bridge_dataset"
    train, val = ([e["action"].tobytes() for e in read_back(folder, s)] for s in ("train", "val"))
    assert suspects(folder) == {
        f"val:{n}": f"a duplicate of episode {train.index(one)} of train"
        for n, one in enumerate(val)
    }


def test_cameras_that_fail_midway_or_in_every_episode(tmp_path, suspects):
    takes = [take(seed) for seed in range(3)]
    for one in takes:
        one["padding"], one["capped"] = one["image"] * 0, one["image"] // 32
    takes[0]["image"][4:] = takes[0]["image"][4]
    takes[1]["image"][8:] = 0
    capped = "camera 'capped' is black or missing throughout"
    assert suspects(save(takes, tmp_path / "in")) == {
        0: f"{capped}; camera 'image' is frozen in steps 4-11 while the robot moves",
        1: f"{capped}; camera 'image' is black or missing in 4 of 12 steps, first at 8",
        2: capped,
    }


def test_what_only_looks_like_a_failure(tmp_path, suspects):
    takes = [take(seed, 40) for seed in range(10)]
    # A pause, an angle that wraps, a gripper that closes, and padding.
    for key in ("state", "action", "image"):
        takes[1][key][:20] = takes[1][key][20]
    takes[2]["action"][:, 0] = np.angle(np.exp(1j * np.linspace(3, 3.3, 40)))
    takes[3]["action"][:, 2] = np.arange(40) > 20
    takes[4]["action"] += 5
    takes[4]["action"][-1] = 0
    # One motion in another scene, and a dataset that is labelled only in part.
    takes[5] = takes[0] | {"image": takes[5]["image"]}
    for one in takes[6:]:
        one[TEXT] = ""
    assert suspects(save(takes, tmp_path / "in")) == {}


def test_an_angle_that_flickers_is_at_rest():
    takes = [take(seed) for seed in range(5)]
    takes[2]["state"] = np.resize([3.1415, -3.1415], (12, 3))
    assert found_among(from_leaves(leaves(one)) for one in takes) == {2: ["nothing moves"]}


@pytest.mark.filterwarnings("error")
@given(
    st.lists(
        arrays(
            st.sampled_from(["f2", "f8", "i8", "?"]),
            array_shapes(max_dims=2, min_side=0, max_side=8),
        ),
        max_size=6,
    )
)
def test_any_numbers_can_be_judged(actions):
    episodes = [from_leaves([(("action",), one)]) for one in actions]
    assert set(found_among(episodes)) <= set(range(len(actions)))


@pytest.fixture
def splits(tmp_path):
    """Episode 5 of train and 1 of val are at rest."""
    takes = [take(seed) for seed in range(10)]
    for number, one in enumerate(takes):
        one["state"] *= number not in (5, 7)
        one["id"] = np.full(12, number)
        split = tmp_path / "in" / ("train" if number < 6 else "val")
        split.mkdir(parents=True, exist_ok=True)
        np.save(split / f"{number}.npy", one)
    return tmp_path / "in"


def ids(folder):
    return [[int(e["id"][0]) for e in read_back(folder, split)] for split in ("train", "val")]


@pytest.mark.exhaustive_but("numpy")
@pytest.mark.parametrize("form", ["numpy", "tfrecord", "rlds"])
def test_splits_and_slices_are_numbered_as_convert_counts(splits, tmp_path, suspects, form):
    source, listing = splits, tmp_path / "bad.txt"
    if form != "numpy":
        source = tmp_path / form
        assert convert("numpy", splits, source, "--format", form, "--shard-size", 2) == 0
    both = dict.fromkeys(["train:5", "val:1"], "nothing moves")
    for split in ["all"] if form == "tfrecord" else ["all", "val[1:]+train[3:]"]:
        assert suspects(source, "--split", split) == both
    assert list(suspects(source, "--split", "val", "--suspects", listing)) == ["val:1"]
    assert suspects(source, "--suspects", listing) == both
    assert (
        re.sub(" @.*", "", listing.read_text())
        == "train:5  # nothing moves\nval:1  # nothing moves\n"
    )
    assert convert("auto", source, tmp_path / "out", "--exclude", listing) == 0
    assert ids(tmp_path / "out") == [[0, 1, 2, 3, 4], [6, 8, 9]]


@pytest.mark.exhaustive_but("rlds")
@pytest.mark.parametrize("form", ["tfrecord", "rlds"])
def test_faulty_episodes_are_listed_too(splits, tmp_path, suspects, form):
    source, listing = tmp_path / form, tmp_path / "bad.txt"
    assert convert("numpy", splits, source, "--format", form, "--shard-size", 2) == 0
    shards = sorted(
        path for path in source.rglob("*.tfrecord*") if "val" not in path.parts[-2] + path.name
    )
    if form == "rlds":
        shards[0].unlink()
    else:
        for start in record_starts(shards[0])[:2]:
            flip_byte(shards[0], start + 50)
    flip_byte(shards[1], record_starts(shards[1])[1] + 50)
    found = suspects(source, "--split", "all", status=1)
    assert list(found) == ["train:5", "val:1"]
    assert suspects(source, "--suspects", listing, status=1) == found
    listed = [line.split()[0] for line in listing.read_text().splitlines()]
    assert listed == ["train:0", "train:1", "train:3", "train:5", "val:1"]
    assert convert("auto", source, tmp_path / "out", "--exclude", listing, "--skip-missing") == 0
    assert ids(tmp_path / "out") == [[2, 4], [6, 8, 9]]


def test_a_list_replaces_only_a_list(tmp_path, suspects, capsys):
    source, listing = save([take(0)], tmp_path / "in"), write(tmp_path / "bad.txt", "0  # old\n")
    assert suspects(source, "--suspects", listing) == {}
    assert convert("auto", source, tmp_path / "out", "--exclude", listing) == 0
    recording = (source / "00.npz").read_bytes()
    assert main(["verify", str(source), "--suspects", str(source / "00.npz")]) == 1
    assert "is no list of suspects" in capsys.readouterr().err
    assert (source / "00.npz").read_bytes() == recording
