"""Data that was written again at the same size is noticed. A copy is the same data."""

import io
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tensorflow as tf
from factories import F, assert_same, encode, firsts, noise, table_of, write_with_tfds
from recordings import CAMERA, frame_numbers, numbered_frame, write_lerobot, write_numbered_clip

import dlimp as dl
from dlimp._base import storage
from dlimp._cli import main
from dlimp._formats.records import digests, framing


def write(folder, negated=()):
    """Six episodes in two shards."""
    image = encode(noise(200, 200, 3))
    episodes = [
        {"action": np.float32([1, n + 2]) * (-1 if n in negated else 1), "image": [image] * 2}
        for n in range(6)
    ]
    return dl.write_rlds(
        episodes, folder, name="arm", shard_episodes=3, overwrite=True, progress=False
    )


def sizes(folder):
    return [path.stat().st_size for path in sorted(Path(folder).glob("*-of-*"))]


@pytest.mark.exhaustive_but("negated2")
@pytest.mark.parametrize("negated", [range(6), [0], [4]])
def test_a_table_and_a_state_refuse_other_actions(tmp_path, negated):
    folder = write(tmp_path / "data")
    before = sizes(folder)
    dl.DLataset.from_rlds(folder, shuffle=False, lazy=True).to_table(tmp_path / "table")
    streams = [dl.DLataset.from_rlds(folder, seed=0, lazy=lazy) for lazy in (False, True)]
    states = [stream.iterator().state_dict() for stream in streams]

    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert sizes(write(tmp_path / "data", negated)) == before
    with pytest.raises(ValueError, match=r"arm-train.* has changed since"):
        dl.FrameTable.open(tmp_path / "table")
    assert len(dl.FrameTable.open(tmp_path / "table", root=copy)) == 12
    for lazy, stream, state in zip((False, True), streams, states, strict=True):
        for same_path in (stream, dl.DLataset.from_rlds(folder, seed=0, lazy=lazy)):
            with pytest.raises(ValueError, match="from other data"):
                same_path.iterator(prefetch=0).load_state_dict(state)
        dl.DLataset.from_rlds(copy, seed=0, lazy=lazy).iterator().load_state_dict(state)


@pytest.mark.exhaustive_but("5")
@pytest.mark.parametrize("changed", [0, 5, 9])
def test_a_state_refuses_other_array_records(tmp_path, changed):
    def load(name, negated):
        """Records of a block and a half each, so that block headers fall everywhere."""
        values = [np.float32(np.random.default_rng(n).normal(size=25_000)) for n in range(10)]
        episodes = [{"steps": [{"x": -x if n == negated else x}]} for n, x in enumerate(values)]
        features = F.FeaturesDict(
            {"steps": F.Dataset({"x": F.Tensor(shape=(25_000,), dtype=np.float32)})}
        )
        builder = write_with_tfds(tmp_path / name, {"train": episodes}, features, 1, "array_record")
        return dl.DLataset.from_rlds(builder, seed=0).iterator()

    state = load("a", None).state_dict()
    load("same", None).load_state_dict(state)
    with pytest.raises(ValueError, match="from other data"):
        load("b", changed).load_state_dict(state)


def test_only_the_checksums_are_read(tmp_path, monkeypatch):
    folder = write(tmp_path / "data")
    dl.DLataset.from_rlds(folder, shuffle=False, lazy=True).to_table(tmp_path / "table")
    read = []

    class Counted(io.FileIO):
        def read(self, size=-1):
            read.append(size)
            return super().read(size)

    monkeypatch.setattr(framing, "open_binary", Counted)
    dl.FrameTable.open(tmp_path / "table")
    assert min(read) > 0 and sum(read) < 32 * 6
    # There each record would take a request. This opens nothing.
    assert digests.of_shards(["gs://bucket/shard"]) == [None]


def test_an_index_within_one_tick_of_the_clock(tmp_path, monkeypatch):
    folder = write(tmp_path)
    stamps, stamp = {}, storage.stamp
    monkeypatch.setattr(storage, "stamp", lambda path: stamps.setdefault(path, stamp(path)))
    monkeypatch.setattr(storage, "_TICK_SECONDS", 1000)
    for negated, expected in [((), [1] * 6), ([1], [1, -1, 1, 1, 1, 1])]:
        write(tmp_path, negated)
        assert firsts(dl.DLataset.from_rlds(folder, shuffle=False, lazy=True), "action") == expected


def test_building_a_table_again_within_one_tick_of_the_clock(tmp_path, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), os.utime(file, (5, 5))))
    for first in (0, 0, 7):
        assert_same(table_of(3, first=first, path=tmp_path)[:]["x"], first + np.arange(3))


def write_arrays(path, first):
    """Actions and frames both count from `first`."""
    numbers = first + np.arange(3)
    arrays = {"action": np.float32(numbers), "image": np.stack([*map(numbered_frame, numbers)])}
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npz":
        return np.savez(path, **arrays)
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.exhaustive_but("npz-prepared", "hdf5-copied")
@pytest.mark.parametrize("images", ["prepared", "lazy", "copied"])
@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_a_table_refuses_a_dataset_that_was_written_again(tmp_path, capsys, suffix, images):
    write_arrays(path := tmp_path / f"data/0.{suffix}", 0)
    options = {"prepared": {"resize": 32}, "lazy": {}, "copied": {"keys": "action"}}[images]
    options |= {"shuffle": False, "seed": 0, "lazy": images != "copied"}
    episodes = dl.DLataset.from_path(path.parent, **options)
    episodes.to_table(table := tmp_path / "table")
    os.utime(path, (5, 5))
    assert dl.FrameTable.open(table)[:]["action"].tolist() == [0, 1, 2]
    write_arrays(path, 10)
    with pytest.raises(ValueError, match=rf"0\.{suffix} has changed since"):
        dl.FrameTable.open(table)
    assert main(["verify", str(table)]) and f"0.{suffix}" in "".join(capsys.readouterr())
    if images != "lazy":
        shutil.rmtree(path.parent)
        assert dl.FrameTable.open(table)[:]["action"].tolist() == [0, 1, 2]


def test_a_table_of_images_that_were_prepared_from_records_does_too(tmp_path):
    folder = write(tmp_path / "data")
    options = {"shuffle": False, "seed": 0, "lazy": True, "resize": 8}
    dl.DLataset.from_path(folder, **options).to_table(tmp_path / "table")
    write(tmp_path / "data", [4])
    with pytest.raises(ValueError, match=r"arm-train.* has changed since"):
        dl.FrameTable.open(tmp_path / "table")


@pytest.mark.exhaustive_but("skip")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_stream_never_pairs_old_rows_with_new_frames(tmp_path, on_error):
    root = write_lerobot(tmp_path, "v3.0", [3, 3])
    episodes = dl.DLataset.from_path(root, shuffle=False, on_error=on_error)
    assert firsts(episodes, "index") == [0, 3]
    write_numbered_clip(root / f"films/{CAMERA}/0/0.mp4", range(10, 16))
    with pytest.raises(tf.errors.OpError, match=r"0\.mp4 has changed since"):
        list(episodes)
    (episode, _) = dl.DLataset.from_path(root, shuffle=False).iterator()
    assert frame_numbers(episode["observation"]["images"]["top"]) == [10, 11, 12]


def test_an_open_table_never_pairs_them_either(tmp_path):
    write_arrays(path := tmp_path / "data/0.hdf5", 0)
    table = dl.DLataset.from_path(path, shuffle=False, seed=0, lazy=True).to_table()
    batches = dl.DLataset.from_tables(table, shuffle=False, epochs=1).batch(3)
    os.chmod(path, 0o600)
    assert frame_numbers(next(batches.iterator())["image"]) == [0, 1, 2]
    write_arrays(path, 10)
    with pytest.raises(tf.errors.OpError, match=r"0\.hdf5 has changed since"):
        list(batches)


def test_clearing_the_cache_under_a_job(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    folder = write(tmp_path / "data")
    prepared = dl.DLataset.from_path(folder, shuffle=False, seed=0, lazy=True, resize=8)
    frames = dl.DLataset.from_tables(prepared.to_table(), epochs=1)
    indexed = dl.DLataset.from_path(folder, lazy=True)
    assert main(["cache", "--clear"]) == 0
    for dataset in (frames, prepared, indexed):
        with pytest.raises(tf.errors.OpError, match=r"(?i)cache --clear.* load the dataset again"):
            list(dataset)
