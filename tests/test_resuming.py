"""Any pipeline of documented stages resumes as if it had never stopped.

Only one that repeats after other stages may be refused instead, as docs/tables.md says.
"""

import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting, table_of
from forms import IS_LONG
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:dlimp")

from_tables = dl.DLataset.from_tables
EXAMPLES = int(os.environ.get("DLIMP_TEST_EXAMPLES", 30 if IS_LONG else 6))
MOST_STEPS = 14


def first(element):
    return tf.reshape(element["x"], [-1])[0]


def in_pairs(group):
    return group.padded_batch(2).unbatch()


# Each takes elements of any level. Batches have one size, so that they can be batched again.
ANY_LEVEL = {
    "map": lambda d: d.map(lambda e: {**e, "x": e["x"] + 1}, 3),
    "frame_map": lambda d: d.frame_map(lambda f: {**f, "x": f["x"] * 2}),
    "prefetch": lambda d: d.prefetch(3),
    "take": lambda d: d.take(11),
    "skip": lambda d: d.skip(2),
    "filter": lambda d: d.filter(lambda e: first(e) % 3 != 1),
    "take_while": lambda d: d.take_while(lambda e: first(e) != 23),
    "shuffle": lambda d: d.shuffle(4, seed=1),
    "repeat": lambda d: d.repeat(2),
    "shard": lambda d: d.shard(2, 1),
    "cache": lambda d: d.cache(),
    "subsample": lambda d: d.subsample(0.8),
    "seeded subsample": lambda d: d.subsample(0.8, seed=0),
    "tap": lambda d: d.tap(first=0),
    "fetch": lambda d: d.fetch(),
    "ignore_errors": lambda d: d.ignore_errors(),
    "with_ram_budget": lambda d: d.with_ram_budget(1),
    "enumerate": lambda d: d.enumerate().map(lambda n, e: {**e, "x": e["x"] + n}),
    "zip": lambda d: dl.DLataset.zip(d, d.skip(1)).map(lambda a, _: a),
    "concatenate": lambda d: d.take(2).concatenate(d),
    "sample": lambda d: (
        dl.DLataset.sample_from_datasets([d.repeat(), d.take(3)], seed=2).take(20).prefetch(1)
    ),
    "choose": lambda d: dl.DLataset.choose_from_datasets([d, d], dl.DLataset.range(2).repeat()),
    "interleave": lambda d: d.interleave(
        lambda e: tf.data.Dataset.from_tensors(e).repeat(2), 2, num_parallel_calls=2
    ),
    "group_by_window": lambda d: d.group_by_window(lambda e: first(e) % 2, lambda _, g: g, 2),
}
OF_FRAMES = {
    "batch": lambda d: d.batch(2, drop_remainder=True),
    "batch and unbatch": lambda d: d.batch(3).unbatch(),
    "rebatch": lambda d: d.batch(3).rebatch(2).unbatch(),
    "padded_batch": in_pairs,
}
OF_TRAJECTORIES = {
    "traj_map": lambda d: d.traj_map(lambda t: T.window(t, {"x": 1}) | {"_mask": {}}),
    "segment": lambda d: d.segment(3),
    "batch_by_length": lambda d: (
        d.batch_by_length(16).unbatch().traj_map(T.unpad).filter(has_steps)
    ),
    "batched frame_map": lambda d: d.frame_map(lambda b: b, batch_size=2),
    "unflatten": lambda d: d.flatten(num_parallel_calls=1).unflatten(),
}


def has_steps(trajectory):
    return tf.size(trajectory["x"]) > 0


def stages_of(extra, most):
    return st.lists(st.sampled_from([*ANY_LEVEL, *extra]), max_size=most)


def built(dataset, names):
    stages = {**ANY_LEVEL, **OF_FRAMES, **OF_TRAJECTORIES, "flatten": dl.DLataset.flatten}
    for name in names:
        dataset = stages[name](dataset)
    return dataset


def through_json(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def repeats_late(stages):
    return bool({"repeat", "sample"} & set(stages[1:]))


def assert_resumes(make, stops, prefetches, may_be_refused=False):
    """Each stop resumes in a pipeline that is built anew, as another process would build it.

    Returns how many elements were compared.
    """
    with make().iterator() as whole:
        expected = [element for _, element in zip(range(MOST_STEPS), whole, strict=False)]
    iterator = make().iterator(prefetch=prefetches[0])
    try:
        iterator.state_dict()
    except ValueError as error:
        assert may_be_refused, error
        assert re.search("cannot be resumed exactly: .* stage before repeat", str(error))
        return 0
    found = []
    for stop, prefetch in zip(sorted(stops), prefetches[1:], strict=True):
        found += [next(iterator) for _ in range(min(stop, len(expected)) - len(found))]
        state, iterator = through_json(iterator), make().iterator(prefetch=prefetch)
        iterator.load_state_dict(state)
    found += [element for _, element in zip(range(MOST_STEPS - len(found)), iterator, strict=False)]
    assert_same(found, expected)
    return len(found)


@pytest.fixture(scope="module")
def table():
    return table_of(5, 9, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    episodes = [{"x": np.arange(length) + 10 * n} for n, length in enumerate([2, 4, 1, 3])]
    path = tmp_path_factory.mktemp("records")
    return dl.write_tfrecords(episodes, path, shard_episodes=2, progress=False)


STOPS = st.lists(st.integers(0, MOST_STEPS), min_size=2, max_size=2)
PREFETCHES = st.lists(st.sampled_from([0, 1, 4]), min_size=3, max_size=3)


@settings(max_examples=EXAMPLES)
@given(stages=stages_of(OF_FRAMES, 4), stops=STOPS, prefetches=PREFETCHES)
@example(stages=["filter"], stops=[2, 5], prefetches=[0, 4, 0])
@example(stages=["shuffle"], stops=[2, 5], prefetches=[4, 0, 4])
def test_any_stages_after_tables(table, stages, stops, prefetches):
    def make():
        return built(from_tables(table, seed=0, epochs=1), stages)

    assert_resumes(make, stops, prefetches, may_be_refused=repeats_late(stages))


@pytest.mark.exhaustive
@settings(max_examples=EXAMPLES // 4)
@given(
    before=stages_of(OF_TRAJECTORIES, 2).filter(lambda names: "unflatten" not in names[1:]),
    after=stages_of(OF_FRAMES, 2),
    stops=STOPS,
    prefetches=PREFETCHES,
)
@example(before=["repeat"], after=[], stops=[2, 11], prefetches=[0, 4, 0])
def test_any_stages_of_a_stream(folder, before, after, stops, prefetches):
    def make():
        return built(built(dl.DLataset.from_tfrecords(folder, seed=0), before).flatten(), after)

    assert_resumes(make, stops, prefetches, may_be_refused=repeats_late([*before, *after]))


# Between them these have every stage, so that a short run does not leave one to chance.
CHAINS = {
    "of a stream": "repeat, unflatten, traj_map, batched frame_map, segment, flatten, shuffle",
    "by length": "repeat, batch_by_length, flatten, padded_batch, cache",
    "that count": "map, frame_map, prefetch, take, batch",
    "that drop": "skip, filter, subsample, seeded subsample, tap, batch and unbatch",
    "that buffer": "fetch, ignore_errors, with_ram_budget, interleave, group_by_window, rebatch",
    "that join": "enumerate, zip, concatenate, shard, take_while",
    "that mix": "sample, choose",
}


def test_the_chains_have_every_stage():
    chained = {name for chain in CHAINS.values() for name in chain.split(", ")}
    assert chained == {*ANY_LEVEL, *OF_FRAMES, *OF_TRAJECTORIES, "flatten"}


@pytest.mark.parametrize("name", CHAINS)
def test_every_stage_resumes(table, folder, name):
    def make():
        if name == "of a stream":
            source = dl.DLataset.from_tfrecords(folder, seed=0)
        elif name == "by length":
            source = counting(2, 4, 1, 3)
        else:
            source = from_tables(table, seed=0, epochs=1)
        return built(source, CHAINS[name].split(", "))

    stops = [11] if name == "of a stream" else [1, 4]
    assert assert_resumes(make, stops, [4, 0, 1][: len(stops) + 1]) > stops[-1]


@pytest.mark.parametrize("name", ["filter", "shuffle", "batch", "take", "segment", "cache"])
def test_a_stream_that_repeats_too_late_is_refused(name):
    with pytest.raises(ValueError, match=r"cannot be resumed exactly: .* stage before repeat"):
        built(counting(3, 3), [name, "repeat"]).iterator().state_dict()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*ANY_LEVEL, *OF_FRAMES, *OF_TRAJECTORIES])
def test_no_documented_stage_is_refused(name):
    episodes = counting(3, 2)
    dataset = built(episodes if name in OF_TRAJECTORIES else episodes.flatten(), [name])
    assert dataset.iterator().state_dict()["step"] == 0


def frames_in(iterator):
    return [x for element in iterator for x in np.ravel(element["x"]).tolist()]


@pytest.mark.exhaustive_but("7")
@pytest.mark.parametrize("size", [4, 8, 16, 7])
def test_take_ends_at_the_same_frame_with_any_batch_size(size):
    frames = from_tables(table_of(300, 450), seed=0).take(800)
    saved = frames.batch(8).iterator()
    seen = frames_in(next(saved) for _ in range(50))
    resumed = frames.batch(size).iterator()
    resumed.load_state_dict(through_json(saved))
    assert resumed.length == 50 + -(-400 // size)
    assert seen + frames_in(resumed) == frames_in(frames.iterator())


COUNTABLE = st.lists(
    st.tuples(st.just("take"), st.integers(0, 9))
    | st.tuples(st.just("batch"), st.integers(1, 3), st.just(True))
    | st.tuples(st.just("prefetch"), st.just(1)),
    max_size=3,
)


@pytest.fixture(scope="module")
def two_epochs(table):
    batches = from_tables(table, seed=0, epochs=2).batch(5)
    return batches, frames_in(batches.iterator())


@settings(max_examples=EXAMPLES)
@given(stages=COUNTABLE, last=st.integers(1, 4), drops=st.booleans(), steps=st.integers(0, 9))
@example(stages=[("take", 5)], last=4, drops=False, steps=2)
def test_a_position_is_the_count_of_delivered_frames(table, two_epochs, stages, last, drops, steps):
    dataset = from_tables(table, seed=0, epochs=1)
    for name, *arguments in [*stages, ("batch", last, drops)]:
        dataset = getattr(dataset, name)(*arguments)
    saved = dataset.iterator()
    seen = frames_in(element for _, element in zip(range(steps), saved, strict=False))
    longer, expected = two_epochs
    resumed = longer.iterator()
    resumed.load_state_dict(through_json(saved))
    assert seen + frames_in(resumed) == expected


def test_take_on_another_number_of_hosts():
    table = table_of(100)
    saved = from_tables(table, seed=0, shard=(0, 2)).take(30).batch(5).iterator()
    next(saved)
    rest = []
    for host in range(3):
        resumed = from_tables(table, seed=0, shard=(host, 3)).take(20).batch(2).iterator()
        resumed.load_state_dict(through_json(saved))
        rest.append(frames_in(resumed))
    assert list(map(len, rest)) == [17] * 3
    assert np.ravel(rest, "F").tolist() == frames_in(from_tables(table, seed=0, start=10).take(51))


def with_option(dataset, name, value):
    options = tf.data.Options()
    setattr(options, name, value)
    return dataset.with_options(options)


def twice(element):
    return tf.data.Dataset.from_tensors(element).repeat(2)


IGNORE = tf.data.experimental.ExternalStatePolicy.IGNORE
UNKNOWN = {
    "deterministic=False": [
        lambda d: d.map(lambda e: e, deterministic=False),
        lambda d: d.prefetch(1).batch(2, num_parallel_calls=2, deterministic=False),
        lambda d: d.interleave(twice, 2, num_parallel_calls=2, deterministic=False),
        lambda d: d.flat_map(lambda e: twice(e).map(lambda e: e, 2, deterministic=False)),
        lambda d: with_option(d, "deterministic", False),
    ],
    "external_state_policy": [
        lambda d: with_option(d, "experimental_external_state_policy", IGNORE)
    ],
    "does not know the stage": [
        lambda d: d.apply(tf.data.experimental.shuffle_and_repeat(3, 2)),
        lambda d: dl.DLataset(tf.data.experimental.from_variant(d._variant_tensor, d.element_spec)),
    ],
    "cannot see the datasets": [
        lambda d: dl.DLataset.from_tensor_slices([d, d]).flat_map(lambda inner: inner),
        lambda d: dl.DLataset.range(2).flat_map(lambda _: d),
    ],
    "without a seed": [
        lambda d: dl.DLataset.choose_from_datasets(
            [d], tf.data.Dataset.random().map(lambda n: n * 0)
        ),
        lambda d: d.flat_map(lambda e: tf.data.Dataset.sample_from_datasets([twice(e), twice(e)])),
    ],
}


@pytest.mark.parametrize(("reason", "stage"), [(r, s) for r in UNKNOWN for s in UNKNOWN[r]])
def test_what_is_not_known_is_refused(table, reason, stage):
    for source in (from_tables(table, seed=0, epochs=1), counting(3).flatten()):
        with pytest.raises(ValueError, match=f"cannot be resumed exactly.*{reason}"):
            stage(source).iterator().state_dict()


def test_a_state_is_not_loaded_into_what_is_not_known():
    state = counting(3).flatten().map(lambda f: f).iterator().state_dict()
    unordered = counting(3).flatten().map(lambda f: f, deterministic=False)
    with pytest.raises(ValueError, match="deterministic=False"):
        unordered.iterator().load_state_dict(state)


@pytest.mark.parametrize(("saving", "loading"), [(0, 4), (4, 0)])
def test_a_checkpoint_fits_any_prefetch(tmp_path, saving, loading):
    saved, resumed = (counting(5, 4).flatten().iterator(prefetch=n) for n in (saving, loading))
    next(saved)
    path = tf.train.Checkpoint(data=saved).write(str(tmp_path / "state"))
    tf.train.Checkpoint(data=resumed).read(path)
    assert_same(list(resumed), list(saved))


@pytest.mark.parametrize("prefetch", [0, 4])
def test_a_mixture_that_ends_is_refused_where_it_would_hang(prefetch):
    def make():
        parts = [counting(length).flatten() for length in (40, 12)]
        return dl.DLataset.sample_from_datasets(parts, seed=0).iterator(prefetch=prefetch)

    iterator, expected = make(), frames_in(make())
    next(iterator)
    with pytest.warns(UserWarning, match="late in a pass"):
        state = iterator.state_dict()
    resumed = make()
    resumed.load_state_dict(state)
    assert frames_in(resumed) == expected[1:]
    for _ in range(45):
        next(iterator)
    with pytest.raises(ValueError, match="stop_on_empty_dataset=True"):
        iterator.state_dict()
