"""Order, identity, seeds and shards, on both file loaders."""

import functools

import pytest
import tensorflow as tf
from factories import (
    OPENVLA,
    assert_same,
    firsts,
    numbered_records,
    stored_ids,
    write_records,
)
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T
from dlimp._formats.records.spans import Span, numbered, share


@pytest.fixture(scope="module", params=["rlds", "tfrecords"])
def source(request, builder, tmp_path_factory):
    """A loader of 23 episodes, the key of their ids, and the ids in stored order."""
    if request.param == "rlds":
        load = functools.partial(dl.DLataset.from_rlds, builder)
        return load, "traj_metadata/id", stored_ids(builder)
    folder = tmp_path_factory.mktemp("records")
    for number, ids in enumerate([range(50, 60), range(60, 61), range(61, 73)]):
        write_records(folder / f"{number}.tfrecord", numbered_records(ids))
    return functools.partial(dl.DLataset.from_tfrecords, folder), "id", list(range(50, 73))


def test_stored_order_whatever_the_parallelism(source):
    load, key, stored = source
    assert firsts(load(shuffle=False, num_parallel_reads=4), key) == stored


@pytest.mark.exhaustive_but("tfrecords")
def test_each_pass_is_a_new_permutation_with_new_seeds(source):
    dataset = source[0](seed=0)
    repeated = firsts(dataset.repeat(2))
    passes = [repeated[:23], repeated[23:], firsts(dataset), firsts(dataset)]
    assert all(sorted(order) == list(range(23)) for order in passes)
    assert len({tuple(order) for order in passes}) == 4
    assert len({seed for seed, _ in firsts(source[0](shuffle=False).repeat(2), "_seed")}) == 46


@pytest.mark.exhaustive_but("rlds")
def test_an_explicit_seed_ignores_the_global_one_and_the_thread_count(source):
    def stream(global_seed, threads):
        tf.random.set_seed(global_seed)
        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        return list(source[0](seed=5).repeat(2).flatten().with_options(options).iterator())

    assert_same(stream(1, 1), stream(2, 8))
    assert firsts(source[0](seed=5)) != firsts(source[0](seed=6))


@pytest.mark.exhaustive_but("rlds")
def test_without_a_seed_the_global_one_decides_else_entropy(source):
    def order(global_seed):
        tf.random.set_seed(global_seed)
        return firsts(source[0]())

    assert order(1) == order(1) != order(2)
    assert order(None) != order(None)


@pytest.mark.exhaustive_but("*-2")
@pytest.mark.parametrize("hosts", [2, 7])
def test_shards_are_disjoint_and_complete_and_keep_identity(source, hosts):
    load, key, stored = source
    seen = []
    for host in range(hosts):
        part = load(seed=host, shard=(host, hosts))
        pairs = [T.flatten_dict(t) for t in part.iterator()]
        assert len(part) == len(pairs) in (23 // hosts, 23 // hosts + 1)
        seen += [(t["_traj_index"][0], t[key][0]) for t in pairs]
    assert sorted(seen) == list(enumerate(stored))


def test_an_empty_shard_warns(source):
    with pytest.warns(UserWarning, match="Shard 0 of 30 is empty"):
        assert firsts(source[0](shard=(0, 30))) == []


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1), st.integers(1, 12))
@pytest.mark.filterwarnings("ignore:dlimp. Shard")
def test_shares_partition_any_spans(runs, hosts):
    spans = [Span(file, start, start + size, 99) for file, (start, size) in enumerate(runs)]
    records = [(span.path, n) for span in spans for n in range(span.start, span.stop)]
    shared = [
        (span.traj_index + n - span.start, (span.path, n))
        for host in range(hosts)
        for span in share(numbered(spans), (host, hosts))
        for n in range(span.start, span.stop)
    ]
    assert shared == list(enumerate(records))


def test_one_file_is_shuffled_the_same_everywhere(tmp_path):
    path = write_records(tmp_path / "f", numbered_records(range(8)))
    # Pinned, so that a change of machine or of TensorFlow version that alters the stream shows.
    expected = [3, 0, 4, 5, 2, 6, 1, 7, 3, 5, 6, 4, 1, 2, 7, 0]
    assert firsts(dl.DLataset.from_tfrecords(path, seed=0).repeat(2)) == expected


@pytest.mark.exhaustive_but("True")
@pytest.mark.parametrize("flatten_first", [False, True])
def test_pixels_repeat_across_runs_and_checkpoints(builder, tmp_path, flatten_first):
    def iterator():
        def process(frame):
            return T.process_images(frame, size=(8, 8), augment=OPENVLA)

        dataset = dl.DLataset.from_rlds(builder, seed=0).repeat()
        if flatten_first:
            return dataset.flatten().frame_map(process, 4).batch(10).iterator()
        return dataset.frame_map(process, 4).flatten().batch(10).iterator()

    original = iterator()
    head = [next(original) for _ in range(3)]
    path = tf.train.Checkpoint(it=original).write(str(tmp_path / "state"))
    tail = [next(original) for _ in range(20)]
    restored = iterator()
    assert_same(restored.next(), head[0])
    tf.train.Checkpoint(it=restored).read(path)
    assert_same([next(restored) for _ in range(20)], tail)
    images = [image.tobytes() for batch in tail for image in batch["observation"]["image"]]
    assert len(set(images)) == len(images)


def test_the_graph_holds_no_python_op(source):
    dataset = source[0]().flatten()
    graph = tf.raw_ops.DatasetToGraphV2(input_dataset=tf.data.experimental.to_variant(dataset))
    assert b"TFRecordDataset" in graph.numpy()
    assert b"PyFunc" not in graph.numpy()


@pytest.mark.exhaustive_but("False-raise")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("flatten", [False, True])
def test_a_checkpoint_at_any_step_resumes_the_same_passes(tmp_path, on_error, flatten):
    path = write_records(tmp_path / "f", numbered_records(range(3)))

    def make():
        episodes = dl.DLataset.from_tfrecords(path, seed=1, on_error=on_error)
        return (episodes.flatten().map(lambda f: f) if flatten else episodes).repeat()

    original, states, expected = make().iterator(prefetch=0), [], []
    two_passes = 18 if flatten else 6
    for _ in range(2 * two_passes + 2):
        states.append(original.save())
        expected.append(next(original))
    other = make()
    for step, state in enumerate(states[: two_passes + 2]):
        resumed = other.iterator(prefetch=0)
        resumed.restore(state)
        assert_same([next(resumed) for _ in range(two_passes)], expected[step:][:two_passes])


def test_datasets_with_one_seed_draw_differently(builder, tmp_path):
    records = dl.DLataset.from_tfrecords(
        write_records(tmp_path / "f", numbered_records([0])), seed=0
    )
    episodes = dl.DLataset.from_rlds(builder, "train[:1]", seed=0)
    assert firsts(records, "_seed") != firsts(episodes, "_seed")
