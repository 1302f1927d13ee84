import functools
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dlimp as dl
from dlimp import transforms as T


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec("data"))


def numbers(count):
    return dl.DLataset.range(count).map(lambda x: {"x": x, "name": tf.as_string(x)})


def unknown_length(dataset):
    return dataset.filter(lambda _: True)


def test_pauses_do_not_lengthen_the_buffer():
    made = []

    def slowly():
        while True:
            time.sleep(0.001)
            made.append(None)
            yield 0

    spec = tf.TensorSpec([], tf.int32)
    with dl.DLataset.from_generator(slowly, output_signature=spec).iterator() as iterator:
        for _ in range(5):
            for _ in range(40):
                next(iterator)
            time.sleep(0.1)
            assert len(made) - iterator.step <= 5


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("prefetch", [0, 3, tf.data.AUTOTUNE])
@pytest.mark.parametrize("on_device", [False, True])
def test_step_length_and_done(known, prefetch, on_device, sharding):
    batches = numbers(10).batch(4) if known else unknown_length(numbers(10).batch(4))
    iterator = batches.iterator(prefetch=prefetch, sharding=sharding if on_device else None)
    assert iterator.length == (3 if known else None) and not iterator.done
    seen = [(int(batch["x"][0]), iterator.step, iterator.done) for batch in iterator]
    assert seen == [(0, 1, False), (4, 2, False), (8, 3, True)]
    assert iterator.wait_seconds > 0 and next(iterator, None) is None
    assert batches.take(0).iterator().done and not batches.repeat().iterator().done


def test_a_very_long_pipeline():
    part = unknown_length(dl.DLataset.range(1))
    assert len(list(functools.reduce(dl.DLataset.concatenate, [part] * 600).iterator())) == 600


def test_close():
    with numbers(9).iterator() as iterator:
        assert iterator.next()["x"] == 0
    assert iterator.done and list(iterator) == []


@pytest.mark.parametrize("on_device", [False, True])
def test_checkpoints_count_what_was_delivered(on_device, sharding, tmp_path):
    def make():
        batches = unknown_length(numbers(14).batch(4))
        return dl.DLataset(batches).iterator(sharding=sharding if on_device else None)

    expected = list(make())
    for step in range(5):
        iterator = make()
        for _ in range(step):
            next(iterator)
        assert iterator.done == (step == 4)
        path = tf.train.Checkpoint(data=iterator).write(str(tmp_path / "state"))
        from_file, from_memory = make(), make()
        next(from_file)
        tf.train.Checkpoint(data=from_file).read(path)
        from_memory.restore(iterator.save())
        for resumed in (from_file, from_memory, iterator):
            assert resumed.step == step
            assert_same(list(resumed), expected[step:])


def test_a_stored_checkpoint_resumes():
    iterator = unknown_length(dl.DLataset.range(6)).iterator()
    tf.train.Checkpoint(data=iterator).read(str(Path(__file__).parent / "fixtures/iterator-v1"))
    assert (iterator.step, list(iterator)) == (2, [2, 3, 4, 5])


def test_a_pipeline_of_every_stage_can_be_checkpointed(tmp_path):
    def make():
        episodes = counting(*[5, 9] * 10).traj_map(
            T.attach({0: {"y": 1}}, on="x", default={"y": 0})
        )
        episodes = episodes.segment(4).subsample(0.9).frame_map(lambda b: b, batch_size=3)
        episodes = episodes.flatten(num_parallel_calls=1).unflatten().tap(first=0)
        return (
            episodes.traj_map(lambda t: T.window(t, {"x": [0, 1]})).batch_by_length(16).iterator()
        )

    original, resumed = make(), make()
    next(original)
    path = tf.train.Checkpoint(data=original).write(str(tmp_path / "state"))
    tf.train.Checkpoint(data=resumed).read(path)
    assert_same(list(resumed), list(original))


@pytest.mark.parametrize("count", [3, 6])
def test_batches_are_sharded_and_padded(sharding, count):
    batches = list(numbers(count).batch(4).repeat(2).iterator(sharding=sharding))
    for batch in batches:
        assert batch["x"].sharding == batch["_valid"].sharding == sharding
        assert [shard.data.shape for shard in batch["x"].addressable_shards] == [(1,)] * 4
        assert isinstance(batch["name"], np.ndarray)
        rows = zip(batch["x"].tolist(), batch["_valid"].tolist(), strict=True)
        assert batch["name"].tolist() == [b"%d" % x if valid else b"" for x, valid in rows]
    assert [int(x) for b in batches for x in b["x"][b["_valid"]]] == list(range(count)) * 2


def test_a_device_and_batches_that_have_their_own_mask(sharding):
    device = jax.devices()[2]
    buckets = counting(2, 2, 8).batch_by_length(16, boundaries=[2, 8]).iterator(sharding=device)
    assert sorted((b["_valid"].shape, b["x"].devices()) for b in buckets) == [
        ((2, 8), {device}),
        ((8, 2), {device}),
    ]
    by_row = NamedSharding(sharding.mesh, PartitionSpec("data", None))
    batch = next(counting(1, 2).traj_map(lambda t: T.pad(t, 2)).batch(4).iterator(sharding=by_row))
    assert batch["_valid"].sum(1).tolist() == [1, 2, 0, 0]
    assert batch["_traj_index"][:, 0].tolist() == [0, 1, -1, -1]
    assert next(numbers(4).batch(4).iterator(sharding=by_row))["_valid"].all()


def test_errors_surface_in_order(sharding):
    large = (
        numbers(8).map(lambda e: {"id": e["x"] // 4 * 2**40}).batch(4).iterator(sharding=sharding)
    )
    next(large)
    with pytest.raises(ValueError, match=r"'id' holds 1099511627776.*int32"):
        next(large)
    failing = (
        counting(1, 3).traj_map(lambda t: T.pad(t, 2)).batch(1).iterator(sharding=jax.devices()[0])
    )
    next(failing)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot be padded"):
        next(failing)
    with pytest.raises(ValueError, match=r"batch\(\) first"):
        numbers(4).iterator(sharding=sharding)


def test_batches_are_fetched_while_the_caller_works_and_no_thread_stays(sharding):
    before = set(threading.enumerate())
    iterator = numbers(8).repeat().batch(4).iterator(sharding=sharding)
    for _ in iterator:
        break
    deadline = time.monotonic() + 60
    while set(threading.enumerate()) - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not set(threading.enumerate()) - before
    assert [type(fetch.value) for fetch in iterator._pending] == [dict, dict]


def test_a_dropped_iterator_stops_its_thread_at_once(sharding):
    before = set(threading.enumerate())
    for _ in numbers(8).repeat().batch(4).iterator(sharding=sharding):
        break
    assert not set(threading.enumerate()) - before


def test_full_size_after_batches_are_reshaped_or_bucketed(sharding):
    def sizes(batches):
        return [len(batch["_valid"]) for batch in batches.iterator(sharding=sharding)]

    batches = numbers(20).batch(8)
    assert sizes(batches.map(lambda b: {"x": tf.tile(b["x"], [2])})) == [16, 16, 16]
    assert sizes(batches.map(lambda b: {"x": b["x"][::2]})) == [4, 4, 4]
    assert sizes(batches.skip(2).map(lambda b: {**b, "y": -b["x"]})) == [8]
    assert sizes(batches.take(1).concatenate(numbers(4).batch(4))) == [8, 4]
    assert sizes(counting(1, 9).bucket_by_sequence_length(lambda t: t["_len"][0], [5], [4, 4])) == [
        4,
        4,
    ]


def test_done_after_a_caught_error():
    iterator = counting(1, 3, 1).traj_map(lambda t: T.pad(t, 2)).iterator()
    next(iterator)
    with pytest.raises(tf.errors.InvalidArgumentError):
        next(iterator)
    assert not iterator.done
    next(iterator)
    assert iterator.done


def test_every_leaf_gets_the_memory_kind():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ["data", "model"])
    kinds = {memory.kind for memory in jax.devices()[0].addressable_memories()}
    if not (others := kinds - {jax.devices()[0].default_memory().kind}):
        pytest.skip("this JAX has one kind of memory")
    sharding = NamedSharding(mesh, PartitionSpec("data", "model"), memory_kind=min(others))
    batches = dl.DLataset.range(4).map(lambda x: {"x": x, "pair": [x, x]}).batch(4)
    (batch,) = batches.iterator(sharding=sharding)
    assert {value.sharding.memory_kind for value in batch.values()} == {min(others)}
