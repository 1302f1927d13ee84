"""Maps on a table's frames that run on whole batches must give what single frames give."""

import numpy as np
import pytest
import tensorflow as tf

import dlimp as dl
from dlimp import transforms as T
from dlimp._tf.iteration.positions import Positions

JITTER = {"random_resized_crop": [[0.6, 1], [0.8, 1.2]], "random_contrast": [0.7, 1.3]}
JITTER["augment_order"] = list(JITTER)
FLIP = {"augment_order": ["random_flip_left_right"]}
OFFSET = tf.constant([1.5, 2.5, 3.5])


def episodes():
    random = np.random.default_rng(0)
    for length in (9, 4, 12):
        state, action = random.normal(size=(2, length, 3)).astype("f")
        image = random.integers(0, 256, (length, 12, 10, 3), np.uint8)
        yield {"state": state, "action": action, "image": image, "text": "lift"}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    path = dl.write_tfrecords(episodes(), folder / "data", workers=0, progress=False)
    options = {"jpeg": {}, "raw": {"image_format": "raw", "cache_dir": folder}}
    return {
        name: dl.DLataset.from_path(path, shuffle=False, seed=0, lazy=True, **own).to_table()
        for name, own in options.items()
    }


def frames_of(table, **options):
    window = {"action": range(4), "image": [-1, 0]}
    return dl.DLataset.from_tables(table, seed=1, window=window, fill={"image": ""}, **options)


def assert_as_written(batches, is_rewritten):
    with batches.iterator() as iterator:
        assert len(iterator._forms) == 1 + is_rewritten
        found = list(iterator)
    expected = list(batches.as_numpy_iterator())
    assert len(found) == len(expected) > 0
    tf.nest.map_structure(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected
    )


def arithmetic(frame):
    action = tf.concat([frame["action"][:, :2] * 2 - 1, 1 - frame["action"][..., -1:]], -1)
    state = tf.where(frame["state"] > 0, frame["state"] / 3, OFFSET)
    return {"x": tf.cast(action[0], tf.float64), "state": tf.reshape(state, [1, 3]), "name": "arm"}


STAGES = {
    "selection": (True, lambda d: d.map(lambda f: T.select_keys(f, "action", "image"))),
    "arithmetic": (True, lambda d: d.map(arithmetic)),
    "tuples": (True, lambda d: d.map(lambda f: (f["state"], f["action"])).map(lambda a, b: b - a)),
    "take": (True, lambda d: d.prefetch(3).take(17).map(lambda f: {**f, "zero": 0.0})),
    "relative": (True, lambda d: d.map(lambda f: T.relative({**f, "n": 1}, {"action": "state"}))),
    "sum": (False, lambda d: d.map(lambda f: tf.reduce_sum(f["action"]))),
    "branch": (False, lambda d: d.map(lambda f: f["state"] if f["state"][0] > 0 else -f["state"])),
    "jpeg": (False, lambda d: d.map(lambda f: T.process_images(f, size=(8, 8)))),
}


@pytest.mark.exhaustive_but("1-*", "2-*", "3-*", "4-*", "5-*", "6-*", "7-*")
@pytest.mark.parametrize("number, name", list(enumerate(STAGES)))
def test_stages_before_batch(tables, number, name):
    is_rewritten, stages = STAGES[name]
    frames = frames_of(tables["jpeg"], epochs=2, start=number, shard=(number % 2, 2))
    assert_as_written(stages(frames).batch(6, drop_remainder=number % 3 == 0), is_rewritten)


@pytest.mark.parametrize("augment, is_rewritten", [(JITTER, True), (FLIP, False)])
def test_a_recipe_on_raw_images(tables, augment, is_rewritten):
    frames = frames_of(tables["raw"], epochs=1)
    recipe = dl.Recipe(
        images={"size": (8, 8), "fit": "pad", "augment": augment},
        relative={"to": {"action": "state"}},
        normalize={"mode": "quantile"},
    ).with_statistics(frames, ["action", "state"], progress=False)
    assert_as_written(frames.frame_map(recipe.train).batch(11).map(lambda b: b), is_rewritten)


def test_an_error_still_names_its_episode():
    values = [{"action": np.float32([[0], [1]])}, {"action": np.float32([[2], [np.nan]])}]
    stats = dl.compute_statistics(dl.DLataset.from_episodes(values[:1]), progress=False)
    frames = dl.DLataset.from_tables(dl.DLataset.from_episodes(values).to_table(), seed=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN or infinity in episode 1"):
        next(frames.map(stats.normalize).batch(4).iterator())


@pytest.mark.exhaustive_but("True-raw", "False-jpeg")
@pytest.mark.parametrize("name", ["jpeg", "raw"])
@pytest.mark.parametrize("was_as_written", [True, False])
def test_checkpoints_of_either_form_resume(tables, tmp_path, monkeypatch, name, was_as_written):
    batches = frames_of(tables[name]).map(lambda f: T.select_keys(f, "state", "image")).batch(5)
    with monkeypatch.context() as patch:
        if was_as_written:
            patch.setattr(Positions, "batched_first", lambda _: None)
        first = batches.iterator()
    for _ in range(3):
        next(first)
    saved, state = tf.train.Checkpoint(data=first).save(tmp_path / "saved"), first.state_dict()
    restored, moved = batches.iterator(prefetch=0), batches.iterator()
    tf.train.Checkpoint(data=restored).restore(saved)
    moved.load_state_dict(state)
    for _ in range(7):
        expected = next(first)
        for iterator in (restored, moved):
            tf.nest.map_structure(np.testing.assert_array_equal, next(iterator), expected)
