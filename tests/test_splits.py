"""Held-out episodes stay held out, wherever a dataset says which they are."""

import json

import h5py
import numpy as np
import pytest
from factories import firsts
from hypothesis import given
from hypothesis import strategies as st
from recordings import convert, read_back, write, write_lerobot

import dlimp as dl
from dlimp._formats.opening import open_dataset


def numbers(path, split=None):
    """The first action of each episode, which is its number."""
    source = open_dataset(path).source(split)
    episodes = (source.read(index, ["action*"]) for index in range(len(source)))
    return [int(episode.columns[0].rows.flat[0]) for episode in episodes]


def by_split(path):
    return {split: numbers(path, split) for split in open_dataset(path).splits}


def write_demos(path, count, first=0, **masks):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for n in range(count):
            file[f"data/demo_{n}/actions"] = np.full((2, 1), first + n, np.float32)
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{n}" for n in demos], "S")
    return path


def write_npz(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(root / name, action=np.full((2, 1), number, np.float32))
    return root


def with_splits(root, splits):
    info = json.loads((root / "meta/info.json").read_text())
    write(root / "meta/info.json", info | {"splits": splits})
    return root


def test_robomimic_masks(tmp_path):
    path = write_demos(tmp_path / "x.hdf5", 5, train=[0, 2, 3], valid=[1, 4], half=[0, 1])
    for split, expected in [("train", [0, 2, 3]), ("val", [1, 4]), ("all", [0, 1, 2, 3, 4])]:
        episodes = dl.DLataset.from_path(path, *[split][: split != "train"], shuffle=False)
        assert firsts(episodes, "actions") == [[n] for n in expected]
    assert numbers(path, "valid[1:]+train[:1]") == [4, 0]
    with pytest.raises(ValueError, match=r"splits are \['train', 'valid'\].*'all' gives"):
        dl.DLataset.from_path(path, "test")


@given(st.sets(st.integers(0, 5), min_size=1), st.sets(st.integers(0, 5), min_size=1))
def test_no_demo_of_a_held_out_list_is_trained_on(tmp_path_factory, train, valid):
    path = write_demos(tmp_path_factory.mktemp("masks") / "x.hdf5", 6, train=train, valid=valid)
    expected = {"train": train - valid, "valid": valid, "unlisted": {*range(6)} - train - valid}
    assert by_split(path) == {name: sorted(own) for name, own in expected.items() if own}


def test_the_masks_of_a_real_file(real_data):
    path = real_data / "raw/hdf5/lift_low_dim.hdf5"
    for split in ("train", "valid"):
        with h5py.File(path) as file:
            listed = [name.decode() for name in file["mask"][split] if name in file["data"]]
            expected = [file["data"][name]["actions"][0].tolist() for name in listed]
        assert (
            firsts(dl.DLataset.from_path(path, split, shuffle=False), "actions") == expected != []
        )


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_splits_of_lerobot(tmp_path, version):
    root = write_lerobot(tmp_path, version, [1] * 5, codec=None)
    for stated, expected in [
        ({"train": "0:3", "val": "3:5"}, {"train": [0, 1, 2], "val": [3, 4]}),
        ({"test": "0:1", "train": "0:5"}, {"train": [1, 2, 3, 4], "test": [0]}),
        ({"Train": "0:2", "Validation": [2, 4]}, {"train": [0, 1, 3], "validation": [2, 4]}),
        # Recorders often leave this behind the episodes.
        ({"train": "0:2"}, {"train": [0, 1, 2, 3, 4]}),
    ]:
        assert by_split(with_splits(root, stated)) == expected
        assert numbers(root, "all") == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"info\.json gives the split 'val' as '80%'"):
        dl.DLataset.from_path(with_splits(root, {"train": "0:4", "val": "80%"}))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/0.npz", "val/0.npz", "val/1.npz"], {"train": [0], "val": [1, 2]}),
        (["0.npz", "Test/0.npz"], {"train": [0], "test": [1]}),
        (["a/training/0.npz", "a/val/0.npz", "b/val/0.npz"], {"train": [0], "val": [1, 2]}),
        (["train.npz", "valid.npz"], {"train": [0], "valid": [1]}),
        (["demo.npz", "test.npz", "valve/0.npz"], {"train": [0, 1, 2]}),
    ],
)
def test_folders_and_files_that_are_named_after_splits(tmp_path, names, expected):
    assert by_split(write_npz(tmp_path, *names)) == expected
    assert sorted(numbers(tmp_path, "all")) == list(range(len(names)))


def test_a_held_out_folder_wins_over_a_mask_and_reads_when_it_is_named(tmp_path):
    write_demos(tmp_path / "train/x.hdf5", 2, train=[0], valid=[1])
    write_demos(tmp_path / "test/x.hdf5", 2, first=2, train=[0, 1])
    assert by_split(tmp_path) == {"train": [0], "valid": [1], "test": [2, 3]}
    assert numbers(tmp_path / "test") == [2, 3]


@pytest.mark.parametrize("to", ["tfrecord", "rlds", "lerobot"])
def test_a_conversion_keeps_the_splits(tmp_path, to):
    path = write_demos(tmp_path / "x.hdf5", 3, train=[0, 2], valid=[1])
    flags = ["--format", to, *["--fps", 10] * (to == "lerobot")]
    assert convert("auto", path, tmp_path / "out", *flags) == 0
    assert by_split(tmp_path / "out") == {"train": [0, 2], "valid": [1]}
    if to != "lerobot":
        assert [e["actions"][0, 0] for e in read_back(tmp_path / "out", "valid")] == [1]


def test_our_own_splits_outlast_an_episode_that_lerobot_records(tmp_path):
    source = write_npz(tmp_path / "in", "train/0.npz", "train/1.npz", "val/0.npz")
    root = tmp_path / "out"
    assert convert("auto", source, root, "--format", "lerobot", "--fps", 10) == 0
    more = write_npz(tmp_path / "more", "train/0.npz", "train/1.npz", "train/2.npz", "3.npz")
    manifest = (root / "meta/dlimp.json").read_text()
    assert convert("auto", more / "3.npz", root, "--format", "lerobot", "--append") == 0
    # LeRobot leaves our file alone, and replaces the splits in its own.
    write(root / "meta/dlimp.json", manifest)
    assert by_split(with_splits(root, {"train": "0:4"})) == {"train": [0, 1, 3], "val": [2]}
