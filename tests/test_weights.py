"""`frame_weights=` and `balance=`."""

import collections
import itertools
import pickle

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from test_loader import assert_equal

import dlimp as dl
from dlimp._table import order, weights
from dlimp._table.build import Contents, build


def table_of(lengths, **columns):
    """`row` numbers the frames."""
    starts, columns = np.cumsum([0, *lengths]), {"row": np.arange(sum(lengths)), **columns}
    episodes = (
        {key: np.asarray(values)[a:b] for key, values in columns.items()}
        | {"_traj_index": np.full(b - a, n), "_frame_index": np.arange(b - a)}
        for n, (a, b) in enumerate(itertools.pairwise(starts))
    )
    return build(Contents(episodes, None, {}, {}, None, {})).map(lambda episode: episode)


def drawn(tables, count, key="row", **options):
    return next(iter(dl.Loader(tables, count, **{"seed": 0, "workers": 0, **options})))[key]


@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.1, 1, 1, 2.5, 40]), st.integers(0, 2), st.booleans()),
        min_size=1,
        max_size=40,
    ),
    st.booleans(),
    st.integers(0, 2**40),
)
def test_counts_follow_the_shares_and_equal_frames_take_turns(frames, balances, seed):
    given, groups, marked = map(np.array, zip(*frames, strict=True))
    shares = given * marked * 1.0
    hypothesis.assume(shares.any())
    table, groups = table_of([len(frames)], w=given, g=groups, on=marked), groups * balances
    shares /= np.maximum(np.bincount(groups, shares), 1e-9)[groups]
    shares /= shares.sum()
    rows = drawn(
        table, 600, frame_weights="w", balance="g" if balances else None, where="on", seed=seed
    )
    counts = (rows[:, None] == np.arange(len(frames))).cumsum(0)
    assert not counts[-1, shares == 0].any()
    for kind in {*zip(groups[shares > 0], given[shares > 0], strict=True)}:
        own = (groups == kind[0]) & (given == kind[1]) & marked
        assert np.ptp(counts[:, own], axis=1).max() <= 1
        assert abs(counts[:, own].sum(1) - shares[own].sum() * np.arange(1, 601)).max() < 4


@hypothesis.given(
    st.integers(1, 300), st.integers(0, 2**62), st.integers(0, 2**64 - 1), st.booleans()
)
def test_the_kernel_equals_its_fallback(classes, start, key, shuffles):
    random = np.random.default_rng(classes)
    sizes = np.ceil(np.exp(random.uniform(-2, 20, classes))).astype(int)
    tree, turns = (
        order.ClassTree(sizes, np.exp(random.uniform(-40, 0, classes))),
        start + np.arange(150),
    )
    found = tree.draws(turns, key, shuffles)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLIMP_NATIVE", "0")
        np.testing.assert_equal(tree.draws(turns, key, shuffles), found)


def test_the_order_is_pinned(kernels):
    table = table_of([5, 7], w=[1, 1, 2, 3, 0.5] + [1] * 7)
    rows = drawn(table, 12, frame_weights="w", balance="_traj_index", start=10**12)
    assert rows.tolist() == [10, 1, 7, 3, 0, 5, 3, 5, 2, 8, 1, 11]


def test_many_distinct_weights_are_close_and_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "_FEWEST_CACHED", 1)
    monkeypatch.setattr("dlimp._table.columns.SCANNED_AT_ONCE", 700)
    given = np.random.default_rng(0).lognormal(size=6000)
    table = table_of([3000, 3000], w=given)
    rows = drawn(table, 10**6, frame_weights="w")
    np.testing.assert_allclose(np.bincount(rows), given / given.sum() * 10**6, 0.005, 3)
    with monkeypatch.context() as patch:
        patch.setattr(weights.Weights, "_built", None)
        loader = pickle.loads(pickle.dumps(dl.Loader(table, 9, seed=0, frame_weights="w")))
        assert (next(iter(loader))["row"] == rows[:9]).all()
    (file,) = (path for path in (tmp_path / "dlimp/weights").iterdir() if not path.suffix)
    file.write_bytes(b"x" + file.read_bytes()[1:])
    assert (drawn(table, 10**4, frame_weights="w") == rows[: 10**4]).all()
    monkeypatch.setattr(weights, "_MOST_CLASSES", 2)
    episodes = drawn(table, 10**4, "_traj_index", frame_weights="w", balance="_traj_index")
    assert abs(episodes.mean() - 0.5) < 0.02


def test_short_runs_have_no_bias_and_batches_vary():
    table = table_of([4], w=[1, 2, 3, 94])
    firsts = collections.Counter(
        int(drawn(table, 1, frame_weights="w", seed=s)[0]) for s in range(600)
    )
    assert 1 <= firsts[0] <= 15 and 540 < firsts[3] < 585
    episodes = drawn(table_of([2] * 64), 64 * 20, "_traj_index", balance="_traj_index")
    assert (np.sort(episodes.reshape(20, 64)) == np.arange(64)).all()
    assert len({frozenset(batch) for batch in episodes.reshape(-1, 8).tolist()}) > 150


def test_it_resumes_on_any_hosts_and_equals_from_tables():
    tasks = np.array([b"lift"] * 9 + [b"push"] * 3, object)
    tables = [table_of([9, 3], w=np.arange(12.0) + n, task=tasks) for n in range(2)]
    read = {"seed": 1, "weights": [1, 2], "frame_weights": "w", "balance": "task", "goal": "row"}
    whole = list(dl.Loader(tables, 6, epochs=9, **read))
    assert_equal(dl.DLataset.from_tables(tables, epochs=9, **read).batch(6).iterator(), whole)
    frames = {k: np.concatenate([b[k] for b in whole]) for k in ("row", "_seed", "_dataset_index")}
    assert (
        abs(frames["_dataset_index"].mean() - 2 / 3)
        < 0.01
        > abs(np.mean(frames["row"] > 8) - 0.5) - 0.01
    )
    assert len(np.unique(np.c_[frames["_seed"], frames["row"]], axis=0)) == 9 * 23
    list(itertools.islice(loader := dl.Loader(tables, 6, **read), 5))
    found = []
    for host in range(3):
        (part := dl.Loader(tables, 2, shard=(host, 3), **read)).load_state_dict(loader.state_dict())
        found += next(iter(part))["_seed"].tolist()
    assert sorted(found) == sorted(whole[5]["_seed"].tolist())
    for change in ({"balance": None}, {"frame_weights": "row"}):
        with pytest.raises(ValueError, match="other data"):
            dl.Loader(tables, 6, **read | change).load_state_dict(loader.state_dict())


def test_statistics_follow_the_same_distribution():
    random = np.random.default_rng(0)
    x, given = random.normal(size=(3000, 2)), random.integers(0, 4, 3000)
    x[given == 0] = 99
    table, lengths = table_of([2500, 500], x=x + given[:, None], w=given), [2500, 500]
    x += given[:, None]
    shares = given / np.repeat([given[:2500].sum(), given[2500:].sum()], lengths)
    read = {"seed": 0, "frame_weights": "w", "balance": "_traj_index"}
    frames, recipe = dl.DLataset.from_tables(table, epochs=1, **read), dl.Recipe(normalize={})
    mean = np.average(x, 0, shares)
    for found in (
        dl.compute_statistics(dl.Loader(table, 1, **read), "x", progress=False),
        recipe.with_statistics(frames, "x", progress=False).statistics[0],
    ):
        np.testing.assert_allclose(found["x"]["mean"], mean, 1e-9)
        np.testing.assert_allclose(found["x"]["std"] ** 2, np.average((x - mean) ** 2, 0, shares))
        below = [shares[x[:, n] <= found["x"]["q99"][n]].sum() / 2 for n in range(2)]
        assert abs(np.array(below) - 0.99).max() < 0.002 and found["x"]["max"].max() < 9
    mapped = recipe.with_statistics(frames.map(lambda f: f), "x", progress=False).statistics[0]
    np.testing.assert_allclose(mapped["x"]["mean"], mean, atol=0.05)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([1, 1, 1, -2], {"frame_weights": "w"}, "-2.0 in frame 1 of episode 1 of table 0"),
        ([np.nan, 1, 1, 1], {"frame_weights": "w"}, "nan in frame 0 of episode 0"),
        ([1, np.inf, 1, 1], {"frame_weights": "w"}, "inf in frame 1"),
        ([0, 0, 0, 0], {"frame_weights": "w"}, "0 for every frame of table 0"),
        ([1, 1, np.nan, 1], {"balance": "w"}, "NaN in frame 0 of episode 1"),
        (np.ones((4, 2)), {"frame_weights": "w"}, "one number for each frame"),
        ([1, 1, 1, 1], {"balance": "task"}, "has .*'row'"),
    ],
)
def test_mistakes(given, options, message):
    with pytest.raises(ValueError, match=message):
        dl.Loader(table_of([2, 2], w=given), 1, **options)


def test_the_last_frames_can_be_dropped():
    table = table_of([5, 1, 4], on=np.arange(10) != 1)
    assert sorted(drawn(table, 99, drop_last_frames=2, where="on", epochs=1)) == [0, 2, 6, 7]
    with pytest.raises(ValueError, match="over 5 frames"):
        dl.Loader(table, 1, drop_last_frames=5)
