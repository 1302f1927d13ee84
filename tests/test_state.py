import json
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf
from factories import OPENVLA, assert_same, counting, table_of, write_records

import dlimp as dl
from dlimp import transforms as T
from dlimp._tf.loaders import tables as table_frames

from_tables = dl.DLataset.from_tables
KEYS = ["observation/image", "action", "is_first"]


@pytest.fixture(scope="module")
def table(builder):
    return dl.DLataset.from_rlds(builder, "val", False, lazy=True, keys=KEYS).to_table()


def augmented(frames):
    return frames.frame_map(lambda f: T.process_images(f, size=(8, 8), augment=OPENVLA))


def through_json(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def assert_resumes_at_every_step(make, **options):
    """Returns the size of the largest state."""
    original, states, expected = make().iterator(**options), [], []
    while True:
        is_done = original.done
        states.append(through_json(original))
        if is_done:
            break
        expected.append(next(original))
    assert len(expected) > 3
    other = make()
    for step, state in enumerate(states):
        resumed = other.iterator(**options)
        if step == 1:
            next(resumed)
        resumed.load_state_dict(state)
        assert resumed.step == step and resumed.length == original.length
        rest = [next(resumed)] if step < len(expected) else []
        if step == 2:
            resumed.load_state_dict(through_json(resumed))
        assert_same([*rest, *resumed], expected[step:])
    return max(len(json.dumps(state)) for state in states)


@pytest.mark.exhaustive_but("True-*1", "False-*2", "False-*3")
@pytest.mark.parametrize(
    ("on_device", "stages"),
    [
        (False, lambda frames: frames.batch(6)),
        (True, lambda frames: augmented(frames).prefetch(9).batch(4, num_parallel_calls=2).take(4)),
        (False, lambda frames: frames.take(20).batch(2).map(lambda b: b, None).batch(2, True)),
        (True, lambda frames: frames.filter(lambda f: f["_frame_index"] != 1).batch(5)),
        (False, lambda frames: frames.tap(first=0).batch(6)),
        (False, lambda frames: frames.skip(3).frame_map(lambda b: b, batch_size=3).batch(7)),
    ],
)
def test_tables_resume_from_a_small_state(table, stages, on_device, monkeypatch):
    monkeypatch.setattr(table_frames, "GATHER_FRAMES", 11)
    size = assert_resumes_at_every_step(
        lambda: stages(from_tables(table, seed=0, epochs=2, start=1, goal="action")),
        sharding=jax.devices()[0] if on_device else None,
    )
    assert size < 10_000


@pytest.mark.exhaustive_but("*0")
@pytest.mark.parametrize(
    "stages",
    [
        lambda episodes: augmented(episodes.repeat(2).flatten().shuffle(9, seed=0).fetch()).batch(
            5
        ),
        lambda episodes: episodes.flatten().repeat(3).filter(lambda f: f["is_first"]).batch(2),
        lambda episodes: dl.DLataset.sample_from_datasets(
            [episodes.repeat().flatten(), episodes.take(2).flatten().skip(9)], seed=1
        ).take(7),
    ],
)
def test_streams_resume_exactly(builder, stages):
    def make():
        return stages(dl.DLataset.from_rlds(builder, "val", seed=1, lazy=True, keys=KEYS))

    assert_resumes_at_every_step(make)


def test_a_shuffle_without_a_seed_and_a_shuffled_table(table):
    assert_resumes_at_every_step(lambda: counting(5, 6).repeat(2).flatten().shuffle(8).batch(3))
    assert_resumes_at_every_step(lambda: from_tables(table, seed=0, epochs=1).shuffle(4).batch(3))


@pytest.mark.exhaustive_but("*0")
@pytest.mark.parametrize(
    "stages",
    [
        lambda frames: frames.filter(lambda f: f["_frame_index"] != 1).map(lambda f: f, 4),
        lambda frames: frames.subsample(0.9),
    ],
)
def test_a_run_that_is_resumed_after_every_step(table, stages, monkeypatch):
    monkeypatch.setattr(table_frames, "GATHER_FRAMES", 14)
    monkeypatch.setattr(table_frames, "_FETCH_FRAMES", 7)
    batches, state = stages(from_tables(table, seed=0, epochs=3)).batch(4), None
    for expected in batches.iterator():
        resumed = batches.iterator()
        if state:
            resumed.load_state_dict(state)
        assert_same(next(resumed), expected)
        state = resumed.state_dict()


def test_one_state_serves_any_hosts_and_batch_size():
    table = table_of(50)
    saved = from_tables(table, seed=0, shard=(1, 2)).batch(3).iterator()
    for _ in range(4):
        next(saved)
    resumed = from_tables(table, seed=0).batch(10).iterator()
    resumed.load_state_dict(through_json(saved))
    assert saved.state_dict()["position"] == 24
    assert_same(next(resumed), next(from_tables(table, seed=0, start=24).batch(10).iterator()))


def test_tables_without_a_seed_take_that_of_the_state():
    table = table_of(50)
    saved, resumed = (from_tables(table).batch(10).iterator() for _ in range(2))
    resumed.load_state_dict(through_json(saved))
    assert_same(next(resumed), next(saved))


def test_a_checkpoint_after_a_state(tmp_path):
    batches = from_tables(table_of(50), seed=0).batch(4)
    first, second, third = (batches.iterator() for _ in range(3))
    next(first)
    second.load_state_dict(first.state_dict())
    next(second)
    path = tf.train.Checkpoint(data=second).write(str(tmp_path / "state"))
    tf.train.Checkpoint(data=third).read(path)
    assert third.state_dict() == second.state_dict()
    assert_same(next(third), next(second))


def test_states_from_elsewhere_are_refused(tmp_path):
    def records(name, x):
        path = write_records(tmp_path / name / "0.tfrecord", [{"x": np.int64([x, 1])}])
        return dl.DLataset.from_tfrecords(path, seed=0)

    table = table_of(5, 5)
    pipelines = [
        from_tables(table, seed=0),
        from_tables(table, seed=1),
        from_tables(table, seed=0, shuffle=False),
        from_tables(table_of(5, 5, first=1), seed=0),
        from_tables([table, table], [1, 2], seed=0),
        from_tables([table, table], [2, 1], seed=0),
        from_tables(table, seed=0).filter(lambda _: True),
        from_tables(table, seed=0, shard=(0, 2)).filter(lambda _: True),
        from_tables(table, seed=0).batch(2).unbatch(),
        from_tables(table, seed=0).batch(3).unbatch(),
        from_tables(table, seed=0, window={"x": [0, 1]}).filter(lambda _: True),
        counting(5, 5).map(lambda t: {"a": t["x"]}),
        counting(5, 5).map(lambda t: {"b": t["x"]}),
        counting(5, 5),
        counting(5, 4),
        counting(5, 5, seed=1),
        counting(5, 5).shuffle(2, seed=0),
        counting(5, 5).shuffle(2, seed=1),
        counting(5, 5).subsample(0.5, seed=0),
        counting(5, 5).subsample(0.5, seed=1),
        dl.DLataset.sample_from_datasets([counting(5), counting(4)], [1, 2], seed=0),
        dl.DLataset.sample_from_datasets([counting(5), counting(4)], [2, 1], seed=0),
        records("a", 1),
        records("b", 2),
    ]
    iterators = [pipeline.iterator() for pipeline in pipelines]
    states = [iterator.state_dict() for iterator in iterators]
    for ours, iterator in zip(states, iterators, strict=True):
        for state in (state for state in states if state is not ours):
            with pytest.raises(ValueError, match="another seed"):
                iterator.load_state_dict(state)
    records("moved", 2).iterator().load_state_dict(states[-1])
    with pytest.raises(ValueError, match="damaged or edited"):
        iterators[0].load_state_dict({**states[0], "position": 3})
    with pytest.raises(ValueError, match="version 2"):
        iterators[0].load_state_dict({**states[0], "format_version": 2})


def symbolic(dataset):
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True
    return dataset.with_options(options)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: counting(3, seed=None), "no seed"),
        (lambda: counting(3).flatten().shuffle(2, seed=0).repeat(), "shuffle stage before repeat"),
        (lambda: counting(3).filter(lambda _: True).repeat(), "filter stage before repeat"),
        (lambda: dl.DLataset.range(3).shuffle(2).repeat(), "seed= to shuffle"),
        (lambda: dl.DLataset.sample_from_datasets([counting(3)] * 2), "sample_from_datasets"),
        (lambda: counting(3).map(lambda _: tf.random.uniform([])), "RandomUniform.*stateless"),
        (lambda: dl.DLataset.from_generator(lambda: [1], tf.int32), "PyFunc is stateful"),
        (
            lambda: from_tables(table_of(3), seed=0).filter(lambda _: tf.random.uniform([]) < 2),
            "filter has",
        ),
        (lambda: symbolic(counting(3)), "symbolic"),
    ],
)
def test_what_cannot_resume_is_refused_with_the_reason(make, reason):
    iterator = make().iterator()
    next(iterator)
    with pytest.raises(ValueError, match=f"(?s)cannot be resumed exactly.*{reason}"):
        iterator.state_dict()


def test_random_ops_of_the_user_and_errors():
    frames = from_tables(table_of(9), shuffle=False)
    with pytest.warns(UserWarning, match="RandomUniform op"):
        frames.map(lambda _: tf.random.uniform([])).iterator().state_dict()
    failing = frames.map(lambda f: tf.debugging.check_numerics(1 / (f["x"] - 3), "")).batch(2)
    iterator = failing.iterator()
    next(iterator)
    with pytest.raises(tf.errors.InvalidArgumentError):
        next(iterator)
    assert iterator.state_dict()["position"] == 2
    next(iterator)
    with pytest.raises(ValueError, match="after an error"):
        iterator.state_dict()


def test_a_loop_over_epochs_is_warned():
    episodes = counting(3)
    list(episodes.iterator())
    with pytest.warns(UserWarning, match="each epoch"):
        episodes.iterator().state_dict()


def stored_pipelines():
    folder = Path(__file__).parent / "fixtures/table-v1"
    frames = from_tables(dl.FrameTable.open(folder, root=folder), seed=0, epochs=1)
    return {
        "position": frames,
        "symbolic": frames.filter(lambda _: True),
        "stream": dl.DLataset.from_tfrecords(folder, seed=0).flatten(),
    }


@pytest.mark.parametrize("name", ["position", "symbolic", "stream"])
def test_a_stored_state_resumes(name):
    stored = json.loads((Path(__file__).parent / "fixtures/states-v1.json").read_text())[name]
    iterator = stored_pipelines()[name].iterator()
    iterator.load_state_dict(stored["state"])
    assert [frame["x"] for frame in iterator] == stored["rest"]


def stored_batch_pipelines():
    batches = from_tables(table_of(30, 41), seed=0, epochs=1).batch(3)
    return {"symbolic": batches.filter(lambda _: True), "buffered": batches.ignore_errors()}


@pytest.mark.parametrize("name", ["symbolic", "buffered"])
def test_a_stored_state_resumes_with_longer_gathers(name, monkeypatch):
    """These were saved inside the second gather, when a gather had two batches."""
    monkeypatch.setattr(table_frames, "GATHER_FRAMES", 7)
    file = Path(__file__).parent / "fixtures/batch-states-v1.json"
    stored = json.loads(file.read_text())[name]
    iterator = stored_batch_pipelines()[name].iterator()
    iterator.load_state_dict(stored["state"])
    assert [batch["x"].tolist() for batch in iterator] == stored["rest"]
