import gc
import os
import pickle
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, copy_of, counting, flip_byte, table_of, without

import dlimp as dl
from dlimp import transforms as T
from dlimp._base import notices
from dlimp._table import store
from dlimp._tf.loaders import tables as table_frames

FIXTURES = Path(__file__).parent / "fixtures"


def assert_matches_streaming(load):
    table = load(lazy=True).to_table()
    episodes = [without(episode, "_seed") for episode in load().iterator()]
    episodes = [T.unflatten_dict(T.flatten_dict(episode, "|"), "|") for episode in episodes]
    assert_same([table.episode(n) for n in range(table.num_episodes)], episodes)
    whole = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *episodes)
    frames = dl.DLataset.from_tables(table, shuffle=False, epochs=1)
    for batches in (frames.batch(len(table)), frames.prefetch(1).batch(len(table))):
        (batch,) = batches.iterator()
        assert_same(without(batch, "_seed", "_dataset_index"), whole)
    assert_same(table[-1], tf.nest.map_structure(lambda value: value[-1], whole))


def test_a_table_holds_what_streaming_gives(builder, kernels):
    assert_matches_streaming(
        lambda **kwargs: dl.DLataset.from_rlds(builder, "all", False, **kwargs)
    )


@pytest.mark.exhaustive_but("False-mt_opt_rlds", "True-bridge_dataset")
@pytest.mark.parametrize(
    "name", ["bridge_dataset", "mt_opt_rlds", "robomimic_mh", "d4rl_mujoco_hopper"]
)
@pytest.mark.parametrize("decode", [False, True])
def test_real_rlds(real_data, name, decode):
    path = real_data / "rlds" / name
    assert_matches_streaming(
        lambda **kwargs: dl.DLataset.from_rlds(path, "all", False, decode_tensors=decode, **kwargs)
    )


def test_real_tfrecords(real_data):
    path = real_data / "tfrecords"
    assert_matches_streaming(lambda **kwargs: dl.DLataset.from_tfrecords(path, False, **kwargs))


def test_indexing():
    table = table_of(2, 0, 3)
    assert (len(table), table.num_episodes) == (5, 3)
    assert [frame["x"] for frame in table] == [0, 1, 2, 3, 4]
    assert table[np.uint8(3)]["_frame_index"] == 1 and table[-5]["x"] == 0
    assert table[[[4, 0], [-1, 1]]]["x"].tolist() == [[4, 0], [4, 1]]
    assert table[::-2]["x"].tolist() == [4, 2, 0]
    assert [table.episode(n)["x"].tolist() for n in (0, 1, -1)] == [[0, 1], [], [2, 3, 4]]
    for outside in (lambda: table[5], lambda: table[[0, -6]], lambda: table.episode(3)):
        with pytest.raises(IndexError):
            outside()
    with pytest.raises(TypeError, match="integers"):
        table["x"]


def test_every_dtype_and_empty_shapes():
    def values(t):
        kinds = (tf.bool, tf.bfloat16, tf.float64, tf.uint64, tf.complex64)
        cast = {kind.name: tf.cast(t["x"], kind) for kind in kinds}
        text = tf.strings.join([tf.as_string(t["x"] % 2), "é\0"])
        return {**cast, "a/b": {"text": text}, "none": tf.zeros([t["_len"][0], 0])}

    episodes = counting(3, 2).traj_map(values)
    table, frames = episodes.to_table(), list(episodes.flatten(num_parallel_calls=1).iterator())
    assert_same(list(table), frames)
    read = dl.DLataset.from_tables(table, shuffle=False, epochs=1).iterator()
    assert_same([without(frame, "_seed", "_dataset_index") for frame in read], frames)


def test_depth_still_decodes_losslessly(builder, tmp_path):
    episodes = dl.DLataset.from_rlds(builder, shuffle=False, lazy=True)
    episodes.to_table(tmp_path)
    frames = dl.DLataset.from_tables(dl.FrameTable.open(tmp_path), shuffle=False)
    ours, theirs = (
        next(dataset.map(lambda f: T.decode_images(f, ["depth", "range"])).iterator())[
            "observation"
        ]
        for dataset in (frames, episodes.fetch().flatten())
    )
    assert ours["depth"].dtype == np.uint16 and ours["range"].dtype == np.float32
    assert_same(ours, theirs)


def test_building_again_replaces_and_a_failure_keeps(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old = table_of(3, path=tmp_path)
    pickled = pickle.dumps(old)
    assert pickle.loads(pickled)[2]["x"] == 2 and repr(pickle.loads(pickled)) == repr(old)
    assert table_of(3, first=7, path=tmp_path)[0]["x"] == 7 and old[0]["x"] == 0
    with pytest.raises(ValueError, match="built again"):
        pickle.loads(pickled)
    with pytest.raises(tf.errors.InvalidArgumentError):
        counting(1, 3).traj_map(lambda t: T.pad(t, 2)).to_table(tmp_path)
    assert dl.FrameTable.open(tmp_path)[0]["x"] == 7
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["frames.table", "notes.txt"]


def test_ranks_that_build_at_once_share_one_file(tmp_path):
    def build(_):
        table = episodes.to_table(tmp_path)
        return repr(table), (tmp_path / "frames.table").stat().st_ino

    episodes = counting(3, 4)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(build, range(8)))) == 1


def test_a_temporary_table_lasts_as_long_as_its_readers():
    table = table_of(3)
    file, frames = table._store.path, dl.DLataset.from_tables(table, shuffle=False)
    del table
    gc.collect()
    assert file.exists() and next(frames.iterator(prefetch=0))["x"] == 0
    # Older TensorFlow holds on to a dataset's functions, so this half takes a table with none.
    unread = table_of(3)._store.path
    gc.collect()
    assert not unread.exists()


def test_a_moved_dataset(builder, tmp_path):
    folder, _ = copy_of(builder, tmp_path / "old/robot/1.0.0")
    table = dl.DLataset.from_rlds(folder, shuffle=False, lazy=True).to_table(tmp_path / "table")
    expected = table[:]
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(FileNotFoundError, match=r"robot-train.*root="):
        dl.FrameTable.open(tmp_path / "table")
    for root in ("new", "new/robot", "new/robot/1.0.0"):
        moved = dl.FrameTable.open(tmp_path / "table", root=tmp_path / root)
        assert_same(pickle.loads(pickle.dumps(moved))[:], expected)
    os.truncate(next((tmp_path / "new").rglob("*train*")), 100)
    with pytest.raises(ValueError, match="has changed since"):
        dl.FrameTable.open(tmp_path / "table", root=tmp_path / "new")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda ds: ds.repeat(), "ends"),
        (lambda ds: dl.DLataset(ds.repeat().filter(lambda _: True)), "ends"),
        (lambda ds: dl.DLataset.sample_from_datasets([ds, ds.repeat()]), "ends"),
        (lambda ds: ds.flatten(), "before flatten"),
        (lambda ds: ds.take(0), "no frames"),
        (lambda ds: ds.map(lambda t: {**t, "y": t["x"][0]}), "time axis, but key 'y'"),
        (lambda ds: ds.map(lambda t: {**t, "y": t["x"][1:]}), "episode 0, key 'y'"),
        (lambda ds: ds.map(lambda t: {"y": tf.eye(t["_len"][0])}), r"episode 1, key 'y'.*\(3, 3\)"),
    ],
)
def test_what_cannot_be_a_table(make, message):
    with pytest.raises(ValueError, match=message):
        make(counting(2, 3)).to_table()


def test_a_random_order_is_pointed_out(builder):
    with pytest.warns(UserWarning, match="shuffle=False"):
        dl.DLataset.from_rlds(builder, "val").repeat().take(2).to_table()
    notices.forget()
    with pytest.warns(UserWarning, match="and a seed"):
        counting(*[1] * 50, seed=None).subsample(0.9).to_table()


@pytest.mark.parametrize("small_section", [0, 2**20])
def test_damage_gives_an_error_or_the_right_data(tmp_path, monkeypatch, small_section):
    monkeypatch.setattr(store, "_SMALL_SECTION", small_section)
    episode = {"x": np.arange(9000).reshape(-1, 15), "text": [f"step {n}" * 3 for n in range(600)]}
    table = dl.DLataset.from_episodes([episode]).to_table(tmp_path)
    expected, file = table[:], tmp_path / "frames.table"
    del table
    whole, random, errors = file.read_bytes(), np.random.default_rng(0), 0
    for place in [*random.integers(len(whole), size=60), *range(len(whole) - 1500, len(whole), 19)]:
        for cut in (False, True):
            file.write_bytes(whole[:place] if cut else whole)
            if not cut:
                flip_byte(file, place)
            try:
                rows = random.integers(600, size=5)
                assert_same(dl.FrameTable.open(tmp_path)[rows]["x"], expected["x"][rows])
                assert_same(dl.FrameTable.open(tmp_path)[:], expected)
            except ValueError as error:
                errors += f"{file} is damaged" in str(error)
    assert errors == 2 * (60 + 79)


def test_a_window_checks_every_block_that_it_reaches(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SMALL_SECTION", 0)
    monkeypatch.setattr(table_frames, "GATHER_FRAMES", 2)
    x = np.arange(2000) + 10**15
    dl.DLataset.from_episodes([{"x": x}], seed=0).to_table(tmp_path)
    file = tmp_path / "frames.table"
    flip_byte(file, file.read_bytes().index(x[600].tobytes()))

    def first_window(length):
        table = dl.FrameTable.open(tmp_path)
        frames = dl.DLataset.from_tables(table, shuffle=False, window={"x": range(length)})
        return next(frames.iterator())["x"]

    assert_same(first_window(400), x[:400])
    with pytest.raises(tf.errors.OpError, match="is damaged"):
        first_window(700)


def test_a_stored_table_opens():
    table = dl.FrameTable.open(FIXTURES / "table-v1", root=FIXTURES / "table-v1")
    assert table[:]["x"].tolist() == [0, 1, 2, 3, 4] and table.num_episodes == 2
    frames = dl.DLataset.from_tables(table, shuffle=False).map(T.decode_images)
    assert next(frames.batch(5).iterator())["image"][:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40]


@pytest.mark.exhaustive
def test_more_keys_and_tables_than_files_may_be_open(tmp_path):
    wide = dl.DLataset.from_episodes([{f"key {n}": [n, -n] for n in range(260)}], seed=0)
    table_of(3, path=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert wide.to_table()[1]["key 259"] == -259
        tables = [dl.FrameTable.open(tmp_path) for _ in range(300)]
        (batch,) = dl.DLataset.from_tables(tables, seed=0, epochs=1).batch(900).iterator()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.bincount(batch["_dataset_index"]).tolist() == [3] * 300


def test_columns_longer_than_their_buffers():
    random = np.random.default_rng(0)
    episodes = [{k: random.random((n, 9)) for k in "ab"} for n in (3000, 1, 9000, 2000)]
    table = dl.DLataset.from_episodes(episodes, seed=0).to_table()
    for key in "ab":
        assert_same(table[:][key], np.concatenate([episode[key] for episode in episodes]))


def test_options_that_would_do_nothing_say_so(builder, tmp_path):
    with pytest.warns(UserWarning, match="without window="):
        dl.DLataset.from_tables(table_of(2), fill=0)
    with pytest.warns(UserWarning, match="without lazy=True"):
        dl.DLataset.from_rlds(builder, index_dir=tmp_path)
