"""Statistics of windows and mixtures, and agreement with openpi."""

import json

import numpy as np
import pytest
import tensorflow as tf
from factories import encode, noise
from forms import examples
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from test_statistics import assert_equals_numpy, episodes_of

import dlimp as dl
from dlimp import transforms as T


@examples(10, 25)
@given(
    lengths=st.lists(st.integers(4, 9), min_size=1, max_size=4),
    shape=st.sampled_from([(), (3,), (2, 2)]),
    way=st.sampled_from(["trajectories", "frames", "table", "batches", "shards"]),
    per_offset=st.booleans(),
    count_fill=st.booleans(),
)
def test_chunks_equal_numpy(lengths, shape, way, per_offset, count_fill):
    random, offsets = np.random.default_rng(sum(lengths)), [-1, 0, 3]
    arrays = [random.normal(5, 1, (length, *shape)).astype("f") for length in lengths]
    episodes, window = episodes_of(*arrays), {"action": offsets}
    if way in ("trajectories", "frames"):
        parts = [episodes.traj_map(lambda t: T.window(t, window))]
        parts = [parts[0].flatten()] if way == "frames" else parts
    else:
        table, shards = episodes.to_table(), [(0, 2), (1, 2)] if way == "shards" else [None]
        parts = [
            dl.DLataset.from_tables(table, seed=0, epochs=1, window=window, shard=s) for s in shards
        ]
        parts = [parts[0].batch(3)] if way == "batches" else parts
    options = {"per_offset": per_offset, "count_fill": count_fill, "progress": False}
    statistics = dl.Statistics.merge(*(dl.compute_statistics(part, **options) for part in parts))

    columns = [
        [
            a[np.clip(t + o, 0, len(a) - 1)]
            for a in arrays
            for t in range(len(a))
            if count_fill or 0 <= t + o < len(a)
        ]
        for o in offsets
    ]
    for number, rows in enumerate(columns if per_offset else [np.concatenate(columns)]):
        place = number if per_offset else ()
        assert_equals_numpy({n: f[place] for n, f in statistics["action"].items()}, rows)
    assert statistics["num_transitions"] == sum(lengths)
    assert statistics["num_trajectories"] == len(lengths)


def test_many_chunks_stay_close_to_their_true_quantiles():
    values = np.random.default_rng(0).normal(size=(20_000, 100)).astype("f")
    table = episodes_of(values).to_table()
    frames = dl.DLataset.from_tables(table, seed=0, epochs=1, window={"action": range(20)})
    for per_offset in (False, True):
        q99 = dl.compute_statistics(frames, per_offset=per_offset, progress=False)["action"]["q99"]
        assert abs((values[:, None] < q99).mean(0) - 0.99).max() < 1e-3


def test_padded_dimensions_are_left_out():
    wide, narrow = np.arange(12.0).reshape(4, 3) + 1, np.full((2, 2), 50.0)
    tables = [
        robot.to_table() for robot in dl.align_datasets([episodes_of(wide), episodes_of(narrow)])
    ]
    frames = dl.DLataset.from_tables(tables, epochs=1, window={"action": [0]})
    figures = dl.compute_statistics(frames, progress=False)["action"]
    assert_equals_numpy({name: figure[2] for name, figure in figures.items()}, wide[:, 2])
    assert figures["max"].tolist() == [50, 50, 12]
    assert dl.compute_statistics(frames, count_fill=True)["action"]["min"].tolist() == [1, 2, 0]
    alone = dl.compute_statistics(dl.DLataset.from_tables(tables[1], epochs=1), progress=False)
    assert alone.normalize(np.array([50.0, 51, 0])).tolist() == [0, 1, 0]


def doubled(frame):
    return {**frame, "action": frame["action"] * FACTOR}


FACTOR = tf.constant(2.0, tf.float64)
PIPELINES = {
    "as loaded": (lambda f: f, np.arange(6)),
    "mapped": (lambda f: f.map(doubled).batch(4).prefetch(1).map(doubled), np.arange(6) * 4),
    "processed": (lambda f: f.map(lambda x: doubled(T.process_images(x))), np.arange(6) * 2),
    "decoded": (lambda f: f.map(T.decode_images).batch(2).unbatch(), np.arange(6)),
    "filtered": (lambda f: f.filter(lambda x: x["_frame_index"] > 1).skip(1).take(2), [3, 4]),
    "relative": (lambda f: f.map(lambda x: T.relative(x, {"action": "state"})), np.arange(6) - 1),
}


@pytest.mark.exhaustive_but("npz-*ed", "tfrecord-processed", "tfrecord-relative")
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("form", ["npz", "tfrecord"])
def test_stages_apply_and_without_any_no_image_is_fetched(name, form, tmp_path):
    episode = {"image": noise(6, 8, 8, 3), "action": np.arange(6.0), "state": np.ones(6)}
    if form == "npz":
        np.savez(tmp_path / "0.npz", **episode)
    else:
        dl.write_tfrecords([episode], tmp_path, workers=0, progress=False)
    table = dl.DLataset.from_path(tmp_path, shuffle=False, seed=0, lazy=True).to_table()
    pipeline, expected = PIPELINES[name]
    frames = pipeline(dl.DLataset.from_tables(table, shuffle=name != "filtered", epochs=1))
    if name == "as loaded":
        (tmp_path / f"0.{form}").unlink()
    assert_equals_numpy(dl.compute_statistics(frames, progress=False)["action"], expected)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (lambda f: f.map(doubled).shuffle(3).batch(4), np.arange(6) * 2),
        (
            lambda f: f.filter(lambda x: x["action"] > 1).frame_map(doubled, batch_size=3),
            [4, 6, 8, 10],
        ),
    ],
)
def test_a_recipe_counts_each_frame_once_after_any_stages(stages, expected):
    table = episodes_of(np.arange(6.0)).to_table()
    frames = stages(dl.DLataset.from_tables(table, seed=0, epochs=3, shard=(1, 4)))
    (statistics,) = dl.Recipe().with_statistics(frames, "action", progress=False).statistics
    assert_equals_numpy(statistics["action"], expected)
    assert statistics["num_transitions"] == len(expected)


def test_maps_get_their_images_and_keep_their_checks():
    pixels = noise(3, 8, 8, 3)
    episode = {"image": list(map(encode, pixels)), "action": np.ones((3, 7)), "s": np.ones((3, 7))}
    frames = dl.DLataset.from_tables(dl.DLataset.from_episodes([episode]).to_table(), epochs=1)
    red = frames.map(lambda f: {"red": T.decode_images(f)["image"][0, 0, 0]})
    assert_equals_numpy(dl.compute_statistics(red, "red")["red"], pixels[:, 0, 0, 0])
    poses = frames.map(lambda f: T.relative(f, {"action": "s"}, poses={0: "quat_xyzw"}))
    with pytest.raises(tf.errors.InvalidArgumentError, match="length is not 1"):
        dl.compute_statistics(poses)


VALUES = np.random.default_rng(0).normal(3, 2, (300, 3)).astype("f")
VALUES[:, 1], VALUES[:, 2] = 100, 0
VALUES[7, 2] = 100


@pytest.mark.filterwarnings("ignore:.*q01 equals")
def test_openpis_formulas_and_file(tmp_path):
    episodes = dl.DLataset.from_episodes([{"action": VALUES, "obs": {"state": -VALUES}}])
    statistics = dl.compute_statistics(episodes, ["action", "obs/state"], progress=False)
    statistics.save(tmp_path / "norm_stats.json", layout="openpi")
    ((name, stored),) = json.loads((tmp_path / "norm_stats.json").read_text()).items()
    assert name == "norm_stats" and list(stored) == ["actions", "state"]
    assert list(stored["actions"]) == ["mean", "std", "q01", "q99"]
    mean, std, q01, q99 = map(np.array, stored["actions"].values())
    loaded = dl.Statistics.load(tmp_path / "norm_stats.json")
    for mode, expected in {
        "normal": (VALUES - mean) / (std + 1e-6),
        "quantile": (VALUES - q01) / (q99 - q01 + 1e-6) * 2 - 1,
    }.items():
        ours = loaded.normalize({"actions": tf.constant(VALUES)}, mode, eps=1e-6)
        assert_allclose(ours["actions"], expected, rtol=3e-7, atol=3e-7)
        assert_allclose(loaded.unnormalize(ours, mode, eps=1e-6)["actions"], VALUES, atol=2e-5)

    stored["state"] |= {"q01": None, "q99": None}
    (tmp_path / "norm_stats.json").write_text(json.dumps({"norm_stats": stored}))
    assert list(dl.Statistics.load(tmp_path / "norm_stats.json")["state"]) == ["mean", "std"]
    with pytest.raises(ValueError, match="layout must be"):
        statistics.save(tmp_path / "other.json", layout="octo")
    with pytest.raises(ValueError, match="eps must be"):
        statistics.normalize({"action": VALUES}, eps=-1)
