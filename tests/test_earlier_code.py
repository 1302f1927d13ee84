"""Code that ran on the earlier dlimp, in the ways that its clients use it."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from factories import assert_same, counting, firsts, stored_ids, without, xs

import dlimp as dl
from dlimp import transforms as T

from_rlds = dl.DLataset.from_rlds
ID = "traj_metadata/id"


def test_a_mixture_of_depth_at_two_sizes_that_is_resized_afterwards():
    def robot(height, width):
        episode = {"depth": np.full((3, 1, height, width, 1), height, np.float32)}
        return dl.DLataset.from_episodes([episode]).flatten()

    mixed = dl.DLataset.sample_from_datasets([robot(128, 128), robot(150, 200)], seed=0)
    resized = mixed.frame_map(lambda frame: T.resize_depth_images(frame, size=(8, 8)))
    (batch,) = resized.batch(6).iterator()
    assert batch["depth"].shape == (6, 1, 8, 8, 1)
    assert sorted(batch["depth"].mean((1, 2, 3, 4)).round()) == [128] * 3 + [150] * 3


JOINS = [
    lambda a, b: dl.DLataset.sample_from_datasets([a, b], seed=0),
    lambda a, b: dl.DLataset.choose_from_datasets([b, a], tf.data.Dataset.range(2).repeat(), False),
    lambda a, b: a.concatenate(b),
    lambda a, b: dl.DLataset.sample_from_datasets(
        dl.align_datasets([a, dl.DLataset(b, a.is_flattened)])
    ),
]


@pytest.mark.exhaustive_but("True-*0", "False-*1", "True-*2", "False-*3")
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("flatten", [True, False])
def test_hand_made_elements_join_loaded_ones(join, flatten):
    loaded, other = (d.flatten() if flatten else d for d in (counting(2), counting(0, 2).skip(1)))
    made = [without(element, "_seed") for element in other.iterator()]
    columns = tf.nest.map_structure(lambda *values: np.stack(values), *made)
    mixed = join(loaded, tf.data.Dataset.from_tensor_slices(columns))
    assert mixed.is_flattened == flatten
    frames = mixed if flatten else mixed.flatten()
    passes = [{f["x"]: tuple(f["_seed"]) for f in frames.iterator()} for _ in range(2)]
    assert sorted(passes[0]) == [0, 1, 10, 11]
    assert len({seed for seeds in passes for seed in seeds.values()}) == 8
    assert passes[0][10][0] == passes[0][11][0]
    assert passes[0][1] == tuple(next(counting(2).iterator())["_seed"][1])


def test_hand_made_frames_of_vectors_are_frames():
    loaded = counting(2).flatten().map(lambda frame: {"x": [frame["x"], 0]})
    made = dl.DLataset.from_tensor_slices({"x": np.int64([[7, 7]])})
    assert xs(loaded.concatenate(made)) == [[0, 0], [1, 0], [7, 7]]
    assert made.concatenate(loaded).is_flattened


@pytest.mark.parametrize("keys", [["action"], ["action", "_len", "_frame_index", "_seed"]])
def test_episodes_that_are_reshaped_into_shorter_ones(keys):
    actions = np.arange(70).reshape(10, 7)

    def in_fives(t):
        return {key: tf.reshape(t[key], [-1, 5, *t[key].shape[1:]]) for key in keys}

    clips = dl.DLataset.from_episodes([{"action": actions}]).traj_map(in_fives).unbatch()
    frames = clips.flatten(num_parallel_calls=1)
    assert_same(np.stack([frame["action"] for frame in frames.iterator()]), actions)
    ends = clips.filter(lambda _: True).traj_map(lambda t: {"x": t["action"][-1:, 0]})
    assert not ends.is_flattened and xs(ends.flatten()) == [28, 63]
    assert clips.to_table().num_episodes == 2
    with pytest.raises(ValueError, match="already flattened"):
        frames.flatten()

    def rank(frame):
        return {"x": tf.rank(frame["action"])}

    assert xs(clips.frame_map(rank)) == [2, 2]
    clips.is_flattened = False
    assert xs(clips.frame_map(rank)) == [[1] * 5] * 2


def test_batches_that_are_made_into_episodes():
    pairs = counting(3, 3).unbatch().batch(2)
    assert xs(pairs.traj_map(lambda t: {"x": t["x"][::-1]})) == [[1, 0], [10, 2], [12, 11]]

    def joined(batch):
        return {key: tf.reshape(v, [-1, *v.shape[2:]]) for key, v in batch.items()}

    assert xs(counting(2, 2).batch(2).traj_map(joined).flatten()) == [0, 1, 10, 11]


def with_method(builder, name, change):
    """The builder as a subclass whose method changes what TFDS' own returns."""

    def method(self, *args, **kwargs):
        return change(getattr(type(builder), name)(self, *args, **kwargs))

    members = {name: method, "name": builder.name}
    cls = type("Own", (type(builder),), members, skip_registration=True)
    return cls(data_dir=builder._data_dir_root)


@pytest.mark.exhaustive_but("_as_dataset")
@pytest.mark.parametrize("name", ["as_dataset", "_as_dataset"])
def test_a_builders_own_as_dataset_is_used(builder, name):
    own = with_method(builder, name, lambda episodes: episodes.take(2))
    assert len(from_rlds(own)) == 2
    for options in ({}, {"decode_tensors": True}, {"keys": ["observation/state", ID]}):
        ours, direct = (
            [without(e, "_seed") for e in from_rlds(b, shuffle=False, **options).take(3).iterator()]
            for b in (own, builder)
        )
        assert_same(ours, direct[:2])
    depth = from_rlds(own).flatten().map(lambda frame: T.decode_images(frame, "depth"))
    assert depth.element_spec["observation"]["depth"].dtype == tf.uint16


def test_a_builders_own_as_dataset_keeps_the_loaders_promises(builder):
    own = with_method(builder, "as_dataset", lambda d: d.filter(lambda e: e["id"] % 2 == 0))
    expected = [number for number in stored_ids(builder) if number % 2 == 0]
    order = firsts(from_rlds(own, seed=1).repeat(2))
    assert order[:12] != order[12:] and sorted(order) == sorted([*range(12)] * 2)
    assert firsts(from_rlds(own, seed=1).repeat(2), ID) == [expected[n] for n in order]
    parts = [firsts(from_rlds(own, seed=host, shard=(host, 2)), ID) for host in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(expected)
    with pytest.raises(ValueError, match="as_dataset of its own"):
        from_rlds(own, seed=0).iterator().state_dict()
    for option in ({"lazy": True}, {"on_error": "skip"}):
        with pytest.raises(ValueError, match=r"builder\.data_dir"):
            from_rlds(own, **option)


def test_a_builder_that_shuffles_cannot_be_sharded(builder):
    with pytest.raises(ValueError, match="shard= needs a fixed order"):
        from_rlds(with_method(builder, "as_dataset", lambda d: d.shuffle(9)), shard=(0, 2))


def test_a_patched_builder_that_decodes_its_steps(builder):
    with mock.patch.object(builder, "as_dataset", return_value=builder.as_dataset("val").take(1)):
        (episode,) = from_rlds(builder).iterator()
    assert episode["observation"]["image"].shape == (episode["_len"][0], 12, 16, 3)


def test_mock_data(builder, tmp_path):
    pytest.importorskip(
        "tensorflow_datasets.testing.mocking", reason="TFDS 4.9.2 needs dill for it"
    )
    with tfds.testing.mock_data(num_examples=3, policy=tfds.testing.MockPolicy.USE_CODE):
        episodes = list(from_rlds(type(builder)(data_dir=tmp_path)).iterator())
    assert sorted(episode["_traj_index"][0] for episode in episodes) == [0, 1, 2]
    assert all(e["action"].shape == (e["_len"][0], 2) for e in episodes)


@pytest.mark.exhaustive
def test_an_unfitting_tensorflow_metadata_is_named(tmp_path):
    (tmp_path / "tensorflow_metadata.py").write_text("raise RuntimeError('gencode 6.31.')")
    script = "import dlimp; dlimp.DLataset.from_rlds('.')"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.stderr.strip().endswith(b"gencode 6.31. Run: pip install 'tensorflow-metadata<1.18'")
