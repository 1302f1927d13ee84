import inspect
import itertools
import threading
import typing

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting, xs

import dlimp as dl
from dlimp import DLataset


def first_elements(dataset):
    """As plain values, also if they are datasets, or sparse or ragged."""

    def plain(value):
        if isinstance(value, tf.data.Dataset):
            return first_elements(value)
        parts = tf.nest.flatten(value, expand_composites=True)
        return [np.asarray(part).tolist() for part in parts]

    return [plain(element) for element in itertools.islice(dataset, 8)]


def declared_result(name):
    """What editors and type checkers take a method of `DLataset` to return."""
    if attribute := typing.get_type_hints(DLataset).get(name):
        return typing.get_args(attribute)[-1]
    return typing.get_type_hints(inspect.unwrap(getattr(DLataset, name))).get("return")


def test_every_public_method_and_constructor_acts_as_in_tf_data_and_keeps_the_class(tmp_path):
    plain = tf.data.Dataset.range(4)
    plain.save(str(tmp_path / "saved"))
    arguments = {
        "apply": (lambda d: tf.data.Dataset.take(d, 2),),
        "batch": (2,),
        "bucket_by_sequence_length": (lambda x: 1, [2], [2, 2]),
        "concatenate": (plain,),
        "filter": (lambda x: x > 0,),
        "flat_map": (tf.data.Dataset.range,),
        "group_by_window": (lambda x: x % 2, lambda _, window: window, 2),
        "interleave": (DLataset.range,),
        "map": (lambda x: x + 1,),
        "padded_batch": (2,),
        "prefetch": (1,),
        "ragged_batch": (2,),
        "rebatch": (1,),
        "rejection_resample": (lambda x: tf.cast(x % 2, tf.int32), [0.5, 0.5]),
        "scan": (np.int64(0), lambda total, x: (total + x, total)),
        "shard": (2, 0),
        "shuffle": (2,),
        "skip": (1,),
        "snapshot": (str(tmp_path / "snapshot"),),
        "sparse_batch": (1, [2]),
        "take": (1,),
        "take_while": (lambda x: x < 2,),
        "window": (2,),
        "with_options": (tf.data.Options(),),
        "choose_from_datasets": ([plain, plain], tf.data.Dataset.range(2)),
        "from_generator": (lambda: iter([1]), tf.int32),
        "from_tensor_slices": ([1],),
        "from_tensors": (1,),
        "list_files": (str(tmp_path / "*"),),
        "load": (str(tmp_path / "saved"),),
        "range": (2,),
        "sample_from_datasets": ([plain, plain],),
        "zip": (plain, plain),
    }
    drawing = {"list_files", "random", "rejection_resample", "sample_from_datasets", "shuffle"}
    no_dataset = "as_numpy_iterator cardinality element_spec fingerprint get_single_element"
    names = {name for name in dir(tf.data.Dataset) if not name.startswith("_")}
    for name in names - {*no_dataset.split(), "options", "reduce", "save"}:
        is_constructor = isinstance(inspect.getattr_static(tf.data.Dataset, name), staticmethod)
        source, stock = DLataset(plain, is_flattened=True), plain
        if name in ("rebatch", "sparse_batch", "unbatch"):
            source, stock = source.batch(2), stock.batch(2)
        result, expected = (
            getattr(owner, name)(*arguments.get(name, ()), **{"seed": 1} if name in drawing else {})
            for owner in ((DLataset, tf.data.Dataset) if is_constructor else (source, stock))
        )
        assert type(result) is DLataset, name
        assert result.is_flattened != is_constructor, name
        assert first_elements(result) == first_elements(expected) != [], name
        assert declared_result(name) is DLataset, name
    assert DLataset(plain).reduce(np.int64(0), lambda a, b: a + b) == 6


def test_argument_spellings():
    a, b = DLataset.range(2), tf.data.Dataset.range(5, 7)
    assert list(DLataset.zip((a, b)).iterator()) == [(0, 5), (1, 6)]
    assert list(DLataset.zip(datasets=(a, b)).map(lambda x, y: x + y).iterator()) == [5, 7]
    assert next(DLataset.zip({"a": a, "b": b}).iterator(prefetch=0)) == {"a": 0, "b": 5}
    assert list(a.map(map_func=lambda x: -x).iterator()) == [0, -1]
    for calls in (-1, np.int64(2), np.int32(1), None):
        mapped = counting(2).traj_map(lambda t: t, calls).frame_map(lambda f: f, calls)
        assert xs(mapped.flatten(num_parallel_calls=calls)) == [0, 1]


def test_users_functions_may_branch_on_tensors():
    def sign(frame):
        if frame["x"] > 0:
            return {"x": 1}
        return {"x": 0}

    assert xs(counting(3).frame_map(sign)) == [[0, 1, 1]]
    assert xs(counting(3).flatten().frame_map(sign)) == [0, 1, 1]


def test_flatten_takes_turns():
    assert xs(counting(2, 0, 3).flatten(num_parallel_calls=1)) == [0, 1, 20, 21, 22]
    assert xs(counting(2, 2, 1).flatten(num_parallel_calls=2)) == [0, 10, 1, 11, 20]
    assert xs(counting(*[2] * 9).flatten())[:9] == [0, 10, 20, 30, 40, 50, 60, 70, 1]


def test_level_follows_batch_and_unbatch():
    episodes = counting(2, 2)
    frames = episodes.unbatch()
    assert frames.is_flattened and frames.batch(2).is_flattened
    assert frames.batch(2).unbatch().is_flattened
    assert not episodes.batch(2).unbatch().is_flattened
    assert episodes.batch(2).unbatch().unbatch().is_flattened
    assert episodes.apply(lambda d: d.flatten()).is_flattened
    counted = episodes.batch(2).frame_map(lambda f: {"x": tf.rank(f["x"])})
    assert xs(counted) == [[[0, 0], [0, 0]]]
    assert xs(episodes.batch(2).flatten(num_parallel_calls=1)) == [0, 1, 10, 11]
    with pytest.raises(ValueError, match="already flattened"):
        frames.flatten()
    with pytest.raises(ValueError, match="needs trajectories"):
        frames.traj_map(lambda t: t)


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: DLataset.sample_from_datasets([a, b]),
        lambda a, b: DLataset.choose_from_datasets([a, b], tf.data.Dataset.range(2)),
        lambda a, b: DLataset.zip({"a": a, "b": b}),
        lambda a, b: a.concatenate(b),
    ],
)
def test_frames_and_trajectories_do_not_mix(combine):
    episodes = counting(2)
    assert combine(episodes.flatten(), episodes.flatten()).is_flattened
    with pytest.raises(ValueError, match="both frames and trajectories"):
        combine(episodes.flatten(), episodes)


def test_a_counter_zips_with_frames():
    assert DLataset.zip(DLataset.counter(), counting(2).flatten()).is_flattened


@pytest.mark.parametrize("weights", [np.array([0.75, 0.25]), np.array([3, 1]), [3, 1]])
def test_sampling_weights(weights):
    parts = [DLataset.from_tensors(value).repeat() for value in (0, 1)]
    mixed = DLataset.sample_from_datasets(parts, weights, seed=0)
    assert next(mixed.batch(4000).iterator()).mean() == pytest.approx(0.25, abs=0.03)


def test_attributes_and_options():
    dataset = counting(2)
    dataset.sample_weights = [1.0]
    dataset.is_flattened = True
    derived = dataset.with_ram_budget(1.5).take(1)
    assert derived.is_flattened and not hasattr(derived, "sample_weights")
    assert not hasattr(dataset.apply(lambda same: same), "sample_weights")
    assert derived.options().autotune.ram_budget == 1.5 * 2**30
    assert derived.element_spec["x"].shape.rank == 1


def test_reassigning_the_class_of_a_plain_dataset():
    dataset = tf.data.Dataset.from_tensors({"x": [1, 2]})
    dataset.__class__ = type("DLataset", (DLataset, type(dataset)), DLataset.__dict__.copy())
    dataset.is_flattened = False
    assert xs(dataset.repeat(2).frame_map(lambda f: {"x": -f["x"]}).flatten()) == [-1, -1, -2, -2]
    assert xs(dataset.traj_map(lambda t: t)) == [[1, 2]]


def test_frame_map_on_empty_tuple_ragged_and_static_trajectories():
    grown = counting(2, 0).frame_map(lambda f: {"x": tf.range(tf.minimum(f["x"], 0) + 2)})
    assert xs(grown) == [[[0, 1], [0, 1]], []]

    pairs = DLataset.from_tensors(([1, 2], {"y": [10, 20]})).frame_map(lambda a, b: (a + b["y"], a))
    assert pairs.element_spec[0].shape == [2]
    assert_same(list(pairs.flatten().iterator()), [(11, 1), (22, 2)])

    words = tf.ragged.constant([["a"], [], ["b", "c"]])
    nested = tf.ragged.constant([[[1], []], [], [[2, 3]]])
    mapped = DLataset.from_tensors({"w": words, "n": nested}).frame_map(
        lambda f: {"loud": tf.strings.upper(f["w"]), "count": tf.size(f["w"]), "n": f["n"] + 1}
    )
    result = next(iter(mapped))
    assert result["loud"].to_list() == [[b"A"], [], [b"B", b"C"]]
    assert result["count"].numpy().tolist() == [1, 0, 2]
    assert result["n"].to_list() == [[[2], []], [], [[3, 4]]]


def test_users_random_ops_never_repeat_across_trajectories():
    tf.random.set_seed(0)
    noisy = counting(4, 4, 4).frame_map(lambda f: {"x": tf.random.uniform([], seed=1)})
    assert len(set(np.ravel(xs(noisy.repeat(2))))) == 24
    constant = DLataset.range(5).map(
        lambda _: {"x": dl.parallel_vmap(lambda x: x + tf.random.uniform([]))(tf.zeros(3))}
    )
    assert len(set(np.ravel(xs(constant)))) == 15


def test_frames_of_one_trajectory_run_at_the_same_time():
    meeting = threading.Barrier(2, timeout=60)

    def meet(x):
        meeting.wait()
        return x

    options = tf.data.Options()
    options.threading.private_threadpool_size = 4
    met = counting(2).frame_map(lambda f: {"x": tf.numpy_function(meet, [f["x"]], tf.int64)})
    assert xs(met.with_options(options)) == [[0, 1]]


def test_works_in_functions_saved_models_and_strategies(tmp_path):
    dataset = counting(2, 2).flatten().map(lambda f: f["x"])

    @tf.function
    def total(values):
        return values.reduce(np.int64(0), lambda a, b: a + b)

    assert total(dataset) == 22
    dataset.save(str(tmp_path))
    assert sorted(DLataset.load(str(tmp_path)).iterator()) == [0, 1, 10, 11]
    distributed = tf.distribute.MirroredStrategy(["CPU:0"]).experimental_distribute_dataset
    assert sum(int(tf.reduce_sum(batch)) for batch in distributed(dataset.batch(2))) == 22


def test_level_after_functions_that_return_datasets():
    episodes = counting(2, 2)
    frames = episodes.flatten()
    assert DLataset.range(2).interleave(lambda _: frames).is_flattened
    pairs = episodes.group_by_window(lambda _: np.int64(0), lambda _, group: group.batch(2), 2)
    assert not pairs.unbatch().is_flattened
    assert DLataset.zip(frames, DLataset.from_tensor_slices(np.zeros((4, 2)))).is_flattened
    assert frames.concatenate(DLataset.from_tensors(next(iter(frames)))).is_flattened
    with pytest.raises(ValueError, match="key 'name' has none"):
        episodes.traj_map(lambda t: {**t, "name": "a"}).flatten()
