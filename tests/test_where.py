"""`from_tables(where=)`."""

import numpy as np
import pytest
from forms import examples
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl


def table_marked(*episodes, first=0):
    starts = first + np.cumsum([0, *map(len, episodes)])
    recorded = [
        {"x": start + np.arange(len(marks)), "keep": np.array(marks, bool)}
        for start, marks in zip(starts, episodes, strict=False)
    ]
    return dl.DLataset.from_episodes(recorded, seed=0).to_table()


def drawn(tables, **options):
    frames = dl.DLataset.from_tables(tables, **{"seed": 0, "where": "keep"} | options)
    return next(frames.batch(10_000).iterator())


MARKS = st.lists(st.lists(st.booleans(), min_size=1, max_size=9), min_size=1, max_size=4)


@examples(4, 20)
@given(episodes=MARKS.filter(lambda e: any(map(any, e))), hosts=st.integers(1, 3))
def test_epochs_and_shards_are_exact(episodes, hosts):
    table, marked = table_marked(*episodes), np.flatnonzero(np.concatenate(episodes)).tolist()
    assert drawn(table, epochs=1, shuffle=False)["x"].tolist() == marked
    whole = drawn(table, epochs=3)["x"]
    assert np.sort(whole.reshape(3, -1)).tolist() == [marked] * 3
    for host in range(hosts):
        share = drawn(table, epochs=3, shard=(host, hosts))
        assert share["x"][share["_valid"]].tolist() == whole[host::hosts].tolist()
    assert len(dl.DLataset.from_tables(table, epochs=2, where="keep")) == 2 * len(marked)


def test_windows_goals_and_seeds_see_the_whole_episode():
    table = table_marked([0, 0, 1, 0, 0], [1, 0])
    frames = drawn(table, shuffle=False, epochs=50, window={"x": [-1, 0, 2]}, goal="x")
    assert frames["x"][:2].tolist() == [[1, 2, 4], [5, 5, 6]]
    assert frames["_mask"]["x"][:2].tolist() == [[True] * 3, [False, True, False]]
    assert set(frames["goal"]["x"][::2]) == {3, 4} and set(frames["_seed"][::2, 1]) == {2}


def test_default_weights_go_by_the_marked_frames():
    tables = [table_marked([1] + [0] * 20), table_marked([1, 1, 1], first=100)]
    assert sorted(drawn(tables, epochs=2)["x"]) == sorted([0, 100, 101, 102] * 2)


def test_resuming():
    table = table_marked([1, 0, 1, 1, 0, 1, 1])
    batches = dl.DLataset.from_tables(table, seed=0, where="keep").batch(2)
    first, second = batches.iterator(), batches.iterator()
    next(first), next(first)
    second.load_state_dict(first.state_dict())
    assert [next(first)["x"].tolist() for _ in "abc"] == [next(second)["x"].tolist() for _ in "abc"]
    with pytest.raises(ValueError, match="state"):
        dl.DLataset.from_tables(table, seed=0).batch(2).iterator().load_state_dict(
            first.state_dict()
        )


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("keep", "'keep' marks no frame of table 1"),
        ("x", r"one bool for each frame, and the table has \['keep'\]"),
        ("moving", "Got 'moving'"),
        (["keep"], "must name a key"),
    ],
)
def test_mistakes(where, message):
    with pytest.raises(ValueError, match=message):
        dl.DLataset.from_tables([table_marked([1, 0]), table_marked([0, 0])], where=where)
