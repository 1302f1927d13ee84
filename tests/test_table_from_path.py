"""`FrameTable.from_path`, `map`, `save` and `align_datasets`, against the same in TensorFlow."""

import os

import numpy as np
import pytest
import tensorflow as tf
from recordings import write_lerobot
from test_loader import assert_equal, record

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli import main
from dlimp._formats.source import Source
from dlimp._tf.pipeline import buffers


def stream(path, **options):
    return dl.DLataset.from_path(path, shuffle=False, seed=0, lazy=True, **options)


@pytest.mark.filterwarnings("ignore:dlimp")
@pytest.mark.exhaustive_but("*v21-*", "*zarr*", "*bridge*")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("raw/lerobot_v21", {"episodes": [1, 0], "resize": 16, "rotate": 90}),
        ("raw/lerobot_v3", {}),
        ("raw/lerobot_v2", {"keys": ["action", "observation"]}),
        ("raw/zarr/egg.zarr", {}),
        ("raw/maniskill", {}),
        ("rlds/bridge_dataset", {"split": "train[:3]"}),
    ],
)
def test_real_tables_are_those_of_to_table(real_data, name, options):
    table = dl.FrameTable.from_path(real_data / name, **options)
    expected = stream(real_data / name, **options).to_table()
    # This holds the digest of all that they store, which states hold too.
    assert (repr(table), table.name, table.fps) == (repr(expected), expected.name, expected.fps)


def test_a_table_is_built_once_and_is_never_stale(tmp_path, monkeypatch):
    folder, reads, read = record(tmp_path / "a", [3, 4]), [], Source.read
    monkeypatch.setattr(Source, "read", lambda *a, **k: reads.append(1) or read(*a, **k))

    def opened(**options):
        reads.clear()
        # The cache lies inside the dataset, and must not count as a change to it.
        table = dl.FrameTable.from_path(folder, resize=8, cache_dir=folder / "cache", **options)
        return len(table), float(table[0]["action"][0]), bool(reads)

    first = opened()[1]
    assert opened() == (7, first, False)
    assert [opened(episodes=iter([0]))[::2] for _ in range(2)] == [(3, True), (3, False)]
    times, arrays = os.stat(folder / "0.npz"), dict(np.load(folder / "0.npz"))
    np.savez(folder / "0.npz", **{**arrays, "action": -arrays["action"]})
    os.utime(folder / "0.npz", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert opened() == (7, -first, True)
    np.savez(folder / "2.npz", **arrays)
    assert opened() == (10, -first, True) and not opened()[2]
    for name in ("*.images", "frames.table"):
        for file in folder.rglob(name):
            file.write_bytes(b"damaged")
        assert opened() == (10, -first, name == "frames.table")
    assert main(["cache", "--clear", "--cache-dir", str(folder / "cache")]) == 0
    assert not [*folder.rglob("*.table")]


def test_a_damaged_episode_is_named_or_skipped_aloud(tmp_path):
    folder = record(tmp_path / "a", [3, 4, 5])
    (folder / "1.npz").write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"Episode 1 .*1.npz.* on_error='skip'"):
        dl.FrameTable.from_path(folder)
    for message in ("Skipped 1 of 3", "leaves out 1 damaged"):
        with pytest.warns(UserWarning, match=message):
            assert len(dl.FrameTable.from_path(folder, on_error="skip")) == 8
    with pytest.raises(TypeError, match="its Loader takes seed="):
        dl.FrameTable.from_path(folder, seed=0)


def test_map_and_align_give_what_pipelines_give(tmp_path):
    folders = [record(tmp_path / "a", [9, 4, 12]), record(tmp_path / "b", [7], 2, depth=False)]

    def standard(episode):
        episode = T.rename_keys(episode, {"observation/rgb": "image", "target": "action"})
        return {**episode, "busy": T.non_idle(episode["state"], min_run=2, trim=1)}

    tables = [dl.FrameTable.from_path(folder, resize=8) for folder in folders]
    tables = [table.map(lambda e: None if len(e["text"]) == 4 else standard(e)) for table in tables]
    pipelines = [stream(f, resize=8).filter(lambda e: e["_len"][0] != 4) for f in folders]
    pipelines = dl.align_datasets([one.traj_map(standard) for one in pipelines])
    for table, pipeline in zip(dl.align_datasets(tables), pipelines, strict=True):
        assert repr(table) == repr(pipeline.to_table())
    assert [table.name for table in tables] == ["a", "b"]


def test_map_takes_plain_values_and_keeps_gaps(tmp_path):
    np.savez(tmp_path / "0.npz", action=np.arange(4.0), frame_index=[0, 1, 50, 51])
    table = dl.FrameTable.from_path(tmp_path).map(
        lambda e: {"a": [*e["action"]], "task": "öl", "n": 2}
    )
    batch = next(iter(dl.Loader(table, 4, shuffle=False, window={"a": [1]})))
    assert batch["_mask"]["a"].ravel().tolist() == [True, False, True, False]
    assert (batch["task"].tolist(), batch["n"].tolist()) == (["öl".encode()] * 4, [2] * 4)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda e: {**e, "action": e["action"][1:]}, ValueError, "episode 0, key 'action' is"),
        (lambda e: {**e, f"x{e['_len'][0]}": 1}, ValueError, "episode 1 and the first has key"),
        (lambda e: None, ValueError, "no frames"),
        (lambda e: [e], TypeError, "a dict or None"),
        (lambda e: {**e, "x": None}, ValueError, "'x' must hold numbers"),
        (lambda e: e["lost"], KeyError, "lost"),
    ],
)
def test_mistakes_in_a_map(tmp_path, fn, error, message):
    with pytest.raises(error, match=message):
        dl.FrameTable.from_path(record(tmp_path / "a", [3, 4])).map(fn)


def test_a_saved_table_keeps_its_contents_name_rate_and_checks(tmp_path):
    root = write_lerobot(tmp_path / "arm", "v3.0", [3, 4])
    table = dl.FrameTable.from_path(root, resize=8, name="left").map(lambda episode: episode)
    table.save(tmp_path / "saved")
    saved = dl.FrameTable.open(tmp_path / "saved")
    assert (repr(saved), saved.name, saved.fps) == (repr(table), "left", dl.describe(root)["fps"])
    assert_equal(*(dl.Loader(one, 3, seed=0, epochs=1) for one in (saved, table)))
    write_lerobot(root, "v3.0", [4, 3])
    with pytest.raises(ValueError, match="has changed since"):
        dl.FrameTable.open(tmp_path / "saved")


def test_a_table_of_decoded_video_holds_references(tmp_path):
    root = write_lerobot(tmp_path, "v3.0", [30, 40])
    episodes = dl.DLataset.from_path(root, shuffle=False, seed=0)
    episodes = episodes.traj_map(lambda e: tf.nest.map_structure(lambda value: value[::2], e))
    table = episodes.to_table()
    assert table._store.size("strings") < 100 * len(table)
    assert_equal(
        map(table.episode, range(2)),
        episodes.map(lambda e: {k: e[k] for k in e if k != "_seed"}).as_numpy_iterator(),
    )


def test_a_stream_that_would_not_fit_is_refused_at_once(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path, "v3.0", [30, 40])
    # A frame takes 12 kB, and `flatten` holds all 70.
    monkeypatch.setattr(buffers, "_memory", lambda: 2 * 12_400 * 100)
    frames = dl.DLataset.from_path(root).flatten()
    for fitting in (frames.shuffle(20), stream(root).flatten().shuffle(10_000).fetch()):
        assert len(list(fitting)) == 70
    with pytest.raises(ValueError, match=r"shuffle would hold about 1.7 MB.*FrameTable.from_path"):
        frames.shuffle(10_000)
    monkeypatch.setattr(buffers, "_memory", lambda: 12_400 * 100)
    with pytest.raises(ValueError, match="flatten would hold"):
        dl.DLataset.from_path(root).flatten()
