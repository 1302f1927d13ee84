"""Keys and debugging."""

import io

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting, firsts, xs

import dlimp as dl
from dlimp import transforms as T

TREE = {"obs": {"rgb": 1, "arm/q": 2}, "act": 3, "_seed": 4, "_mask": {"obs/rgb": 5, "act": 6}}


def test_select_keys():
    assert T.select_keys(TREE, "obs") == {"obs": TREE["obs"], "_seed": 4, "_mask": {"obs/rgb": 5}}
    assert T.select_keys(TREE, "*/q") == {"obs": {"arm/q": 2}, "_seed": 4}


def test_rename_keys():
    renamed = T.rename_keys(TREE, {"o/image": ["obs/camera", "*rgb"], "a": "act"})
    masks = {"o/image": 5, "a": 6}
    assert renamed == {"o": {"image": 1}, "obs": {"arm/q": 2}, "a": 3, "_seed": 4, "_mask": masks}
    assert T.rename_keys(TREE, {"j": "obs/arm"}, keep=False) == {"j": {"q": 2}, "_seed": 4}
    assert T.rename_keys(TREE, {"o": "obs"})["o"] == TREE["obs"]
    assert T.rename_keys({"a": 1, "b": 2}, {"a": "b", "b": "a", "c": "a"}) == {
        "a": 2,
        "b": 1,
        "c": 1,
    }


def test_map_keys_and_compose():
    negate = lambda x: T.map_keys(x, {"act": lambda v: v * 10, "*": lambda v: -v})  # noqa: E731
    result = T.compose(negate, lambda x: T.rename_keys(x, {"a": "act"}))(TREE)
    assert (result["a"], result["obs"], result["_seed"]) == (30, {"rgb": -1, "arm/q": -2}, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: T.select_keys(x, "act", "action"),
        lambda x: T.map_keys(x, {"action": abs}),
        lambda x: T.rename_keys(x, {"a": ["action", "command"]}),
        lambda x: T.rename_keys(x, {"a": "obs/*"}),
        lambda x: T.rename_keys(x, {"obs/rgb": "act"}),
        lambda x: T.rename_keys(x, {"obs/arm/q": "act"}),
        lambda x: T.attach({1: {"a": 1}}, on="id")(x),
    ],
)
def test_mistakes_list_the_keys(call):
    with pytest.raises(ValueError, match="'obs/rgb', 'obs/arm/q'"):
        call(TREE)


def test_attach_by_integer_and_by_string():
    table = {2: {"meta": {"score": 0.5}, "v": [1, 2]}, 0: {"meta": {"score": 1.5}, "v": [3, 4]}}
    default = {"meta": {"score": 0.0}, "v": [0, 0]}
    joined = counting(2, 1, 1, 0).traj_map(T.attach(table, on="_traj_index", default=default))
    assert joined.element_spec["v"].shape.as_list() == [None, 2]
    assert firsts(joined.take(3), "meta/score") == [1.5, 0, 0.5]
    assert [t["v"].tolist() for t in joined.iterator()] == [[[3, 4]] * 2, [[0, 0]], [[1, 2]], []]

    embeddings = {f"größe {n}": {"e": np.full(3, n)} for n in range(500)}
    tasks = dl.DLataset.from_episodes([{"task": list(embeddings)}]).flatten()
    found = tasks.frame_map(lambda frame: T.attach(embeddings, on="task")(frame))
    assert_same(next(found.batch(500).iterator())["e"][:, 0], np.arange(500))


def test_attach_mistakes():
    with pytest.raises(tf.errors.InvalidArgumentError, match="no row for x = 1"):
        xs(counting(2).traj_map(T.attach({0: {"y": 1}}, on="x")))
    with pytest.raises(ValueError, match="'x' collides"):
        T.attach({0: {"x": 1}}, on="x")({"x": 0})
    with pytest.raises(ValueError, match=r"only some rows.*\['z'\]"):
        T.attach({0: {"y": 1}, 1: {"y": 1, "z": 1}}, on="x")
    with pytest.raises(ValueError, match="keys are string"):
        T.attach({"0": {"y": 1}}, on="x")({"x": 0})


def test_subsample():
    episodes = counting(*[2] * 1000)
    fixed = firsts(episodes.subsample(0.3, seed=1))
    assert len(fixed) == pytest.approx(300, abs=50)
    assert sorted(firsts(episodes.shuffle(99).subsample(0.3, seed=1))) == fixed
    assert set(firsts(episodes.subsample(0.1, seed=1))) < set(fixed)
    assert firsts(episodes.subsample(0.3, seed=2)) != fixed
    varying = episodes.flatten().subsample(0.5)
    assert len(xs(varying)) == pytest.approx(1000, abs=100)
    assert xs(varying) != xs(varying) and varying.is_flattened
    assert xs(episodes.subsample(0)) == [] and len(xs(episodes.subsample(1))) == 1000
    for seed in (None, 0):
        kept = list(dl.DLataset.range(1000).subsample(0.5, seed=seed))
        assert len(kept) == pytest.approx(500, abs=90)


def test_tap(builder, tmp_path, capsys):
    log = io.StringIO()
    tapped = counting(*[3] * 8).tap(first=2, every=5, file=log)
    assert xs(tapped) == xs(counting(*[3] * 8)) and len(tapped) == 8
    assert log.getvalue().splitlines() == [
        line
        for n in (0, 1, 5)
        for line in (
            f"element {n}",
            f"  x: int64 [3] min {10 * n} mean {10 * n + 1} max {10 * n + 2}",
        )
    ]
    list(dl.DLataset.from_rlds(builder).flatten().tap("*image", first=1))
    assert "observation/image: string [] first b'\\x89PNG" in capsys.readouterr().out
    xs(counting(0).tap(file=tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "element 0\n  x: int64 [0] empty\n"
    with pytest.raises(ValueError, match="'y' matches nothing"):
        counting(1).tap("y")


def test_what_tf_data_already_offers(tmp_path):
    episodes = counting(1, 2, 3)
    assert xs(episodes.filter(lambda t: t["_len"][0] > 2)) == [[20, 21, 22]]
    assert xs(episodes.padded_batch(2))[0] == [[0, 0], [10, 11]]
    for cached in (episodes.cache(), episodes.cache(str(tmp_path / "cache"))):
        assert xs(cached) == xs(cached) == xs(episodes) and len(cached) == 3
        assert len({visit for visit, _ in firsts(cached.repeat(3), "_seed")}) == 9
    failing = episodes.traj_map(lambda t: T.pad(t, 2))
    assert xs(failing.ignore_errors()) == [[0, 0], [10, 11]]
    on_device = episodes.apply(tf.data.experimental.prefetch_to_device("/CPU:0"))
    assert [t["x"].numpy().tolist() for t in on_device] == xs(episodes)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_seeded_shuffle_gives_the_order_that_tf_data_does(seed):
    stored = [0, 10, 11, 20, 21, 22, 30, 31, 32, 33]
    stock = tf.data.Dataset.from_tensor_slices(stored).shuffle(6, seed=seed)
    shuffled = xs(counting(1, 2, 3, 4).flatten(num_parallel_calls=1).shuffle(6, seed=seed))
    assert shuffled == list(stock.as_numpy_iterator())
    assert shuffled != stored and sorted(shuffled) == stored


@pytest.mark.parametrize("seed", [None, 0])
def test_a_second_subsample_draws_anew(seed):
    episodes = counting(*[1] * 2000).subsample(0.5, seed=seed)
    assert len(xs(episodes.flatten().subsample(0.5, seed=seed))) == pytest.approx(500, abs=80)


def test_attach_skips_padding():
    batches = (
        counting(1, 2)
        .batch_by_length(32)
        .map(T.attach({0: {"y": 5}, 1: {"y": 6}}, on="_traj_index"))
    )
    batch = next(batches.iterator())
    assert batch["y"][batch["_valid"]].tolist() == [5, 6, 6]
