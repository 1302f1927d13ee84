import collections
import itertools
from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
from factories import OPENVLA, assert_same, counting, table_of, without
from hypothesis import given, settings
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T
from dlimp._table import order
from dlimp._tf.loaders import tables as table_frames

from_tables = dl.DLataset.from_tables


@pytest.fixture(autouse=True)
def short_gathers(monkeypatch):
    """Makes every test cross the seams between gathers."""
    monkeypatch.setattr(table_frames, "GATHER_FRAMES", 37)


@pytest.fixture(scope="module")
def tables():
    return [table_of(7, 1, 0, 12), table_of(3, 4, first=100)]


def head(frames, count):
    return next(frames.batch(count).iterator(prefetch=0))


def permutation(size, key, places=None):
    places = np.arange(size) if places is None else places
    return order.permuted(places, size, np.repeat(order.hashed(key, 0), len(places)))


def test_a_true_permutation_at_every_size():
    for size in [*range(1, 300), 1023, 1024, 1025, 65537, 10**6 + 3]:
        assert np.array_equal(np.sort(permutation(size, size)), np.arange(size))
    sample = permutation(10**12 + 1, 0, np.arange(10**5))
    assert len(set(sample)) == 10**5 and 0.49 < sample.mean() / 10**12 < 0.51


@given(st.integers(1, 10**7), st.integers(0, 2**63))
def test_one_key_for_all_gives_the_same_permutation(size, key):
    places = np.linspace(0, size - 1, 300, dtype=np.int64)
    assert_same(order.permuted(places, size, order.hashed(key, 0)), permutation(size, key, places))


def test_permutations_are_evenly_drawn():
    keys = np.repeat(order.hashed(0, np.arange(24_000)), 4)
    drawn = order.permuted(np.tile(np.arange(4), 24_000), 4, keys).reshape(-1, 4)
    counts = collections.Counter(map(bytes, drawn))
    assert len(counts) == 24 and all(880 < count < 1120 for count in counts.values())
    large = permutation(100_000, 1)
    assert abs(np.corrcoef(large[1:], large[:-1])[0, 1]) < 0.01
    assert abs(np.corrcoef(large, np.arange(100_000))[0, 1]) < 0.01


@given(st.lists(st.integers(0, 9), min_size=1, max_size=7).filter(any), st.integers(0, 10**15))
def test_sources_take_turns_in_exact_proportion(weights, periods):
    total = sum(weights)
    positions = periods * total + np.arange(2 * total)
    sources, turns = order.interleaved(positions, list(map(Fraction, weights)))
    for source, weight in enumerate(weights):
        assert turns[sources == source].tolist() == list(
            range(periods * weight, (periods + 2) * weight)
        )
        due = np.arange(1, 2 * total + 1) * weight / total
        assert np.abs(np.cumsum(sources == source) - due).max() <= 1.5


def test_each_epoch_is_a_new_permutation(tables):
    frames = from_tables(tables[0], seed=1, epochs=4)
    assert frames.is_flattened and len(frames) == 80 and len(frames.batch(32)) == 3
    epochs = np.reshape([frame["x"] for frame in frames.iterator()], (4, 20))
    assert (np.sort(epochs) == np.arange(20)).all() and len(set(map(bytes, epochs))) == 4
    assert head(from_tables(tables[0], seed=2), 20)["x"].tolist() != epochs[0].tolist()
    assert from_tables(tables[0]).cardinality() == tf.data.INFINITE_CARDINALITY


def test_the_sequence_is_pinned(tables):
    """Stored positions depend on it."""
    batch = head(from_tables(tables, [2, 1], seed=0, start=10**12, shard=(1, 3), goal="x"), 8)
    assert batch["x"].tolist() == [15, 3, 14, 102, 4, 5, 106, 14]
    assert batch["goal"]["x"].tolist() == [18, 6, 18, 102, 5, 6, 106, 16]
    assert batch["_seed"][0].tolist() == [220478336, 7]


def test_no_seed_follows_the_global_one(tables):
    def first(seed):
        tf.random.set_seed(seed)
        return head(from_tables(tables[0]), 20)["x"].tolist()

    assert first(1) == first(1) != first(2) and first(None) != first(None)


def test_seeds_are_drawn_for_each_visit_of_an_episode(tables):
    batch = head(from_tables(tables[0], seed=0), 40)
    visits = set(zip(np.arange(40) // 20, batch["_traj_index"], batch["_seed"][:, 0], strict=True))
    assert len(visits) == len({seed for *_, seed in visits}) == 6
    assert_same(batch["_seed"][:, 1], batch["_frame_index"])


def test_mixing(tables):
    batch = head(from_tables(tables, seed=0), 54)
    assert sorted(batch["x"][27:]) == [*range(20), *range(100, 107)]
    assert_same(batch["_dataset_index"], batch["x"] // 100)
    batch = head(from_tables(tables, np.float32([0.3, 0.7]), seed=0), 200)
    assert batch["_dataset_index"].reshape(-1, 10).sum(1).tolist() == [7] * 20
    assert set(collections.Counter(batch["x"].tolist()).values()) == {3, 20}
    assert len(from_tables(tables, [0, 1], epochs=1)) == 7
    for host in range(2):
        share = head(from_tables(tables, [1, 1], seed=0, shard=(host, 2)), 400)
        assert 0.4 < share["_dataset_index"].mean() < 0.6


@pytest.mark.parametrize("fill", ["edge", {"a": ["edge", 5], "text": "none"}, 0])
def test_windows_equal_those_of_trajectories(fill):
    def fields(t):
        t = {**t, "a": tf.stack([t["x"], -t["x"]], 1), "text": tf.as_string(t["x"]), "y": t["x"]}
        return T.window(t, {"y": [0, 1]})

    episodes = counting(1, 6, 0, 3).traj_map(fields)
    offsets = {"a": range(4), "text": [-2, 0], "x": 1, "y": [-1, 0, 9]}
    streamed = episodes.traj_map(lambda t: T.window(t, offsets, fill=fill))
    ours = from_tables(episodes.to_table(), shuffle=False, window=offsets, fill=fill)
    assert_same(
        without(head(ours, 10), "_seed", "_dataset_index"),
        without(head(streamed.flatten(num_parallel_calls=1), 10), "_seed"),
    )


@pytest.fixture(scope="module")
def mixed_lengths():
    def fields(t):
        return {**t, "pair": tf.stack([t["x"], -t["x"]], 1), "text": tf.as_string(t["x"])}

    return counting(2, 40, 1, 25).traj_map(fields).to_table()


@settings(max_examples=12)
@given(st.integers(-9, 4), st.integers(1, 9), st.sampled_from([1, 1, 2, -1]))
def test_windows_of_any_reach(mixed_lengths, low, count, stride):
    shifts, stored = low + stride * np.arange(count), mixed_lengths[:]
    frames = from_tables(mixed_lengths, seed=0, window={"pair": shifts, "text": shifts})
    batch = head(frames, 68)
    wanted = batch["_frame_index"][:, None] + shifts
    steps = np.clip(wanted, 0, batch["_len"][:, None] - 1)
    rows = (np.array([0, 2, 42, 43])[batch["_traj_index"]])[:, None] + steps
    for key in ("pair", "text"):
        assert_same(batch[key], stored[key][rows])
        assert_same(batch["_mask"][key], steps == wanted)


def test_goals_are_later_frames_drawn_on_each_visit():
    batch = head(from_tables(table_of(5, 2), seed=0, goal="x", window={"x": [0]}), 7 * 600)
    pairs = collections.Counter(zip(batch["x"][:, 0], batch["goal"]["x"], strict=True))
    assert set(pairs) == {*itertools.combinations(range(5), 2), (4, 4), (5, 6), (6, 6)}
    assert all(110 < pairs[0, goal] < 190 for goal in range(1, 5))


@pytest.mark.exhaustive_but("*-1", "*-4")
@pytest.mark.parametrize("hosts", [1, 4, 30])
@pytest.mark.parametrize("shuffle", [False, True])
def test_evaluation_sees_each_frame_once_in_equal_steps(tables, hosts, shuffle):
    seen = []
    for host in range(hosts):
        frames = from_tables(tables, seed=0, shuffle=shuffle, epochs=1, shard=(host, hosts))
        batch = head(frames, 99)
        assert len(batch["x"]) == len(frames) == -(-27 // hosts)
        assert (batch["_traj_index"][~batch["_valid"]] == -1).all()
        seen += batch["x"][batch["_valid"]].tolist()
    assert sorted(seen) == [*range(20), *range(100, 107)]


@pytest.mark.exhaustive_but("12000000000")
@pytest.mark.parametrize("start", [0, 12 * 10**9])
def test_any_number_of_hosts_gives_the_same_global_batches(builder, start):
    table = dl.DLataset.from_rlds(builder, shuffle=False, lazy=True).to_table()

    def global_batches(hosts, start, steps):
        rows = [set() for _ in range(steps)]
        for host in range(hosts):
            frames = from_tables([table, table], [1, 2], seed=5, shard=(host, hosts), start=start)
            frames = frames.frame_map(lambda f: T.process_images(f, size=(8, 8), augment=OPENVLA))
            for found, batch in zip(rows, frames.batch(12 // hosts).iterator(), strict=False):
                found.update(map(bytes, batch["observation"]["image"]))
        return rows

    expected = global_batches(1, start, 8)
    assert len(set().union(*expected)) == 96
    assert global_batches(3, start + 5 * 12, 3) == expected[5:]


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("size", [5, 50])
def test_whole_batches_equal_batched_frames(tables, size, drop):
    frames = from_tables(tables, seed=0, epochs=3, window={"x": [0, 1]}, start=3)
    ours, stock = frames.batch(size, drop), frames.prefetch(1).batch(size, drop)
    assert ours.element_spec == stock.element_spec and len(ours) == len(stock)
    assert_same(list(ours.iterator()), list(stock.iterator()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shard": (0, 2)}, "same seed="),
        ({"shard": (2, 2), "seed": 0}, "shard must be"),
        ({"start": -1}, "start must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"weights": [1]}, "weights must be 2"),
        ({"window": {"action": [0]}}, "'action' matches nothing"),
        ({"goal": "image"}, "'image' matches nothing"),
    ],
)
def test_mistakes(tables, arguments, message):
    with pytest.raises(ValueError, match=message):
        from_tables(tables, **arguments)


def test_tables_that_do_not_fit(tables):
    padded = counting(2).traj_map(lambda t: T.pad(t, 3)).to_table()
    with pytest.raises(ValueError, match=r"'_valid' is bool.*missing in dataset 0"):
        from_tables([tables[0], padded])
    with pytest.raises(ValueError, match="unpad"):
        from_tables(padded, window={"x": [0]})
    with pytest.raises(TypeError, match=r"FrameTable\.open"):
        from_tables("some/folder")
