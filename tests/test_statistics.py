import itertools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf
from factories import counting, tfds_episodes
from forms import examples
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dlimp as dl
from dlimp import transforms as T
from dlimp._statistics.sketch import EXACT_ROWS, QuantileSketch

FIXTURE = Path(__file__).parent / "fixtures/statistics-v1.json"
ACTIONS = np.random.default_rng(0).normal(3, 2, (50, 3)).astype(np.float32)
ACTIONS[:, 1] = 0.1


def episodes_of(*arrays):
    return dl.DLataset.from_episodes([{"action": array} for array in arrays])


def statistics_of(*arrays):
    return dl.compute_statistics(episodes_of(*arrays), progress=False)


def assert_equals_numpy(figures, rows):
    rows = np.asarray(rows, np.float64)
    q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0)
    expected = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
    for name, value in (expected | {"q01": q01, "q99": q99}).items():
        assert figures[name].dtype == np.float64 and figures[name].shape == value.shape
        assert_allclose(figures[name], value, rtol=1e-7, atol=1e-12, err_msg=name)


@examples(12, 25)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any),
    shape=st.sampled_from([(), (3,), (2, 2)]),
    level=st.sampled_from(
        ["trajectories", "frames", "frame batches", "padded", "padded_batch", "buckets"]
    ),
)
def test_equals_numpy_at_every_level(lengths, shape, level):
    random = np.random.default_rng(sum(lengths))
    arrays = [random.normal(1e6, 1, (length, *shape)) for length in lengths]
    dataset = {
        "trajectories": lambda d: d,
        "frames": lambda d: d.flatten(),
        "frame batches": lambda d: d.flatten().batch(4),
        "padded": lambda d: d.traj_map(lambda t: T.pad(t, 10, side="left")).flatten(),
        "padded_batch": lambda d: d.padded_batch(2),
        "buckets": lambda d: d.batch_by_length(40),
    }[level](episodes_of(*arrays))
    statistics = dl.compute_statistics(dataset, progress=False)
    assert_equals_numpy(statistics["action"], np.concatenate(arrays))
    assert statistics["num_transitions"] == sum(lengths)
    visible = len(lengths) if level == "trajectories" else np.count_nonzero(lengths)
    assert statistics["num_trajectories"] == visible


def test_shards_merge_to_the_whole(builder, capsys):
    def of(shard):
        dataset = dl.DLataset.from_rlds(builder, shard=shard, decode_tensors=True)
        return dl.compute_statistics(dataset, ["action", "*/state"])

    parts = [pickle.loads(pickle.dumps(of((host, 3)))) for host in range(3)]
    merged = dl.Statistics.merge(*parts)
    steps = [step for episode in tfds_episodes(builder) for step in episode["steps"]]
    assert_equals_numpy(merged["action"], [step["action"] for step in steps])
    assert_equals_numpy(merged["observation/state"], [s["observation"]["state"] for s in steps])
    assert (merged["num_transitions"], merged["num_trajectories"]) == (len(steps), 23)
    assert "7/7" in capsys.readouterr().err
    with pytest.raises(ValueError, match="observation/state"):
        merged.merge(statistics_of(np.zeros((2, 2))))


@pytest.mark.parametrize("rows", [EXACT_ROWS, 30 * EXACT_ROWS])
def test_quantile_error_and_memory(rows):
    for ranks in (np.arange(rows) * 1.0, np.random.default_rng(0).permutation(rows) * 1.0):
        halves = [QuantileSketch(), QuantileSketch()]
        for number, block in enumerate(np.array_split(ranks, 997)):
            halves[number < 300].add(block)
        halves[0].absorb(halves[1])
        error = np.abs(halves[0].quantiles([0.01, 0.99]) - np.quantile(ranks, [0.01, 0.99]))
        assert error.max() <= (1e-6 if rows == EXACT_ROWS else rows * 5e-5)
        assert len(pickle.dumps(halves[0])) < 6 * EXACT_ROWS * 8


@pytest.mark.parametrize("mode", ["normal", "bounds", "quantile"])
@pytest.mark.parametrize("kind", ["numpy", "jax", "jit", "tensorflow", "graph"])
def test_normalize(mode, kind):
    statistics = statistics_of(ACTIONS)
    wrap = {"jit": jax.jit, "graph": tf.function}.get(kind, lambda fn: fn)
    array = {"numpy": np.array, "jax": jax.numpy.array, "jit": jax.numpy.array}.get(
        kind, tf.constant
    )
    windows = array(ACTIONS.reshape(10, 5, 3))
    mask = [True, True, False]
    normalized = wrap(lambda x: statistics.normalize({"action": x}, mode, mask=mask))(windows)
    assert type(normalized["action"]) is type(windows)
    assert normalized["action"].dtype == windows.dtype

    x = ACTIONS[:, 0]
    low, high = (x.min(), x.max()) if mode == "bounds" else np.quantile(x, [0.01, 0.99])
    first = (x - x.mean()) / x.std() if mode == "normal" else 2 * (x - low) / (high - low) - 1
    expected = np.stack([first, 0 * x, ACTIONS[:, 2]], 1).reshape(10, 5, 3)
    assert_allclose(normalized["action"], expected, atol=1e-5)
    restored = wrap(lambda x: statistics.unnormalize(x, mode, mask=mask))(normalized["action"])
    assert_allclose(restored, windows, atol=1e-5)
    expected[..., 0] = expected[..., 0].clip(-1, 1)
    clipped = wrap(lambda x: statistics.normalize(x, mode, mask=mask, clip=True))(windows)
    assert_allclose(clipped, expected, atol=1e-5)


def test_integers_and_scalars():
    statistics = dl.compute_statistics(counting(3), "x", progress=False)
    scaled = counting(3).traj_map(lambda t: statistics.normalize(t, "bounds"))
    assert next(scaled.iterator())["x"].tolist() == [-1, 0, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_non_finite_values_name_the_key_and_episode(bad):
    damaged = episodes_of(ACTIONS, ACTIONS, np.float32([[0, 0, 0], [0, bad, 0]]))
    for dataset in (damaged, damaged.flatten()):
        with pytest.raises(ValueError, match=r"'action' holds NaN or infinity in episode 2"):
            dl.compute_statistics(dataset, progress=False)
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"action holds .* in episode 2"):
            list(dataset.map(statistics_of(ACTIONS).normalize))


def test_files(tmp_path):
    statistics_of(np.array([[0.0], [2.0]])).save(tmp_path / "new/s.json")
    assert json.loads((tmp_path / "new/s.json").read_text()) == json.loads(FIXTURE.read_text())
    loaded = dl.Statistics.load(FIXTURE)
    assert loaded == statistics_of(np.array([[0.0], [2.0]])) != statistics_of(ACTIONS)
    assert_equals_numpy(loaded["action"], [[0], [2]])
    with pytest.warns(UserWarning, match="q01 and q99"):
        merged = loaded.merge(statistics_of(np.array([[7.0]])))
    assert_allclose(merged["action"]["std"], np.std([0, 2, 7]))
    with pytest.raises(ValueError, match=r"needs \('q01', 'q99'\)"):
        merged.normalize(np.zeros(1), "quantile")


def test_files_of_octo_and_openvla(tmp_path):
    octo = {"action": {"p01": [0, 0], "p99": [4, 4], "mask": [True, False]}, "num_transitions": 5}
    path = tmp_path / "s.json"
    for content, dataset in [(octo, None), ({"a": octo}, None), ({"a": {}, "b": octo}, "b")]:
        path.write_text(json.dumps(content))
        loaded = dl.Statistics.load(path, dataset=dataset)
        assert loaded.unnormalize(np.ones(2), "quantile").tolist() == [4, 1]
    for content, message in [
        ({"a": octo, "b": octo}, r"\['a', 'b'\]"),
        ({"action": {"mean": [0], "std": [1, 1]}}, "one shape"),
        ({"action": {"mean": ["x"]}}, "finite numbers"),
        ({**octo, "format_version": 3}, "Upgrade"),
        ([], "no statistics"),
    ]:
        path.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            dl.Statistics.load(path)


def test_mistakes(builder):
    episodes = dl.DLataset.from_rlds(builder)
    for dataset, key, message in [
        (episodes, "observation/state", "decode_tensors"),
        (episodes, "actions", "matches nothing"),
        (episodes.repeat().flatten(), "action", "before repeat"),
        (episodes.take(0), "action", "at least one frame"),
        (episodes_of(np.zeros((1, 5000))), "action", "at most 4096"),
    ]:
        with pytest.raises(ValueError, match=message):
            dl.compute_statistics(dataset, key, progress=False)
    statistics = statistics_of(ACTIONS)
    for x, arguments, message in [
        ({"actions": ACTIONS}, {}, r"\['actions'\]"),
        (ACTIONS[:, :1], {}, "does not end in"),
        (ACTIONS, {"mode": "gauss"}, "mode must"),
        (ACTIONS, {"mask": [True]}, "mask has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            statistics.normalize(x, **arguments)


def test_a_renamed_key_warns_and_a_bounded_repeat_is_accepted():
    episodes = counting(3).traj_map(lambda t: {**t, "y": t["x"]})
    statistics = dl.compute_statistics(
        episodes.repeat().flatten().take(6), ["x", "y"], progress=False
    )
    assert statistics["num_transitions"] == 6
    with pytest.warns(UserWarning, match=r"\['y'\] go unused"):
        counting(3).traj_map(statistics.normalize)


@pytest.mark.parametrize("packed", [np.array([b"12345678"], object), tf.constant(["12345678"])])
def test_normalising_an_encoded_tensor_names_the_fix(packed):
    statistics = dl.Statistics({"action": {"mean": np.zeros(1), "std": np.ones(1)}})
    with pytest.raises(ValueError, match=r"'action' holds strings.*decode_tensors"):
        statistics.normalize({"action": packed})


def rarely_moving(seed, frames, moving, sensor_noise, reach=100.0):
    """Column 0 is ordinary, and column 1 rests at 5 but for a few frames."""
    random = np.random.default_rng(seed)
    rows = random.normal([0, 5], [1, sensor_noise], (frames, 2))
    rows[random.choice(frames, moving, replace=False), 1] += reach * random.uniform(0.5, 1, moving)
    return rows


@pytest.fixture(scope="module")
def rare_motion():
    """A column for each kind of rest and motion, beside an ordinary one."""
    cases = itertools.product([2, 5, 40], [0, 1e-6, 1e-3, 0.1], [100, -30])
    columns = [rarely_moving(n, 5000, *case) for n, case in enumerate(cases)]
    rows = np.stack([columns[0][:, 0], *(one[:, 1] for one in columns)], 1)
    return rows, statistics_of(*np.split(rows, 5))


@pytest.mark.parametrize(("mode", "limit"), [("quantile", 1), ("bounds", 1), ("normal", 10)])
def test_a_column_that_rarely_moves_stays_in_range(rare_motion, mode, limit, tmp_path):
    rows, statistics = rare_motion
    statistics.save(tmp_path / "s.json")
    for one in (statistics, dl.Statistics.load(tmp_path / "s.json")):
        normalised = one.normalize({"action": rows}, mode)["action"]
        assert abs(normalised[:, 1:]).max() <= limit + 1e-6
        assert (np.ptp(normalised, axis=0) >= 2 - 1e-6).all()
        assert_allclose(one.unnormalize({"action": normalised}, mode)["action"], rows, atol=1e-9)
    assert_equals_numpy(statistics["action"], rows)


def test_other_columns_and_eps_keep_their_numbers(rare_motion):
    rows, statistics = rare_motion
    q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0)
    ordinary = statistics.normalize({"action": rows}, "quantile")["action"][:, 0]
    assert_allclose(ordinary, (rows[:, 0] - q01[0]) / (q99 - q01)[0] * 2 - 1, atol=1e-9)
    with pytest.warns(UserWarning, match="in so few frames"):
        normalised = statistics.normalize({"action": rows}, "quantile", eps=1e-6)["action"]
    assert_allclose(normalised, (rows - q01) / (q99 - q01 + 1e-6) * 2 - 1, rtol=1e-6, atol=1e-6)


def test_quantiles_still_pass_over_one_glitch():
    rows = rarely_moving(0, 500, 1, 1)
    assert "low" not in statistics_of(rows)["action"]


def test_a_stored_file_of_version_2_has_its_range_and_an_older_one_keeps_its_numbers(tmp_path):
    stored = json.loads((path := FIXTURE.with_name("statistics-v2.json")).read_text())
    x = {"action": np.array([[0.0], [100]])}
    assert stored["format_version"] == 2
    assert dl.Statistics.load(path).normalize(x, "quantile")["action"].tolist() == [[-1], [1]]
    del stored["action"]["low"], stored["action"]["high"]
    (tmp_path / "s.json").write_text(json.dumps(stored | {"format_version": 1}))
    with pytest.warns(UserWarning, match="Compute the statistics again"):
        older = dl.Statistics.load(tmp_path / "s.json").normalize(x, "quantile")
    assert older["action"].tolist() == [[0], [100]]


def test_the_statistics_of_openpi_are_padded_to_32(tmp_path):
    def padded(*values):
        return [*values, *[0] * 30]

    figures = {"mean": padded(1, 2), "std": padded(2, 4), "q01": padded(-1, 0), "q99": padded(3, 8)}
    content = {"norm_stats": {"state": figures, "actions": figures}}
    (tmp_path / "norm_stats.json").write_text(json.dumps(content))
    statistics = dl.Statistics.load(tmp_path / "norm_stats.json")
    x = {"state": np.float32([3, 6]), "actions": np.float32([padded(3, 6)])}
    normalised = statistics.normalize(x, "quantile")
    assert (normalised["state"].tolist(), normalised["actions"].tolist()) == (
        [1, 0.5],
        [padded(1, 0.5)],
    )
    with pytest.raises(ValueError, match="'state' has shape"):
        statistics.normalize({"state": np.float32([3])})
    recipe, raw = dl.Recipe(normalize={}, statistics=statistics), {"state": x["state"]}
    assert recipe.observation(raw)["state"].tolist() == [1, 1]
    assert recipe.action(np.ones((1, 32)), raw).tolist() == [[3, 6]]


@pytest.mark.parametrize("key", ["observation/joint_state", "observations/qpos", "obs/state"])
def test_openpi_gets_the_state_under_its_own_name(tmp_path, key):
    episodes = dl.DLataset.from_episodes([{"action": ACTIONS, key: ACTIONS[:, :2]}])
    dl.compute_statistics(episodes, ["action", key]).save(tmp_path / "s.json", "openpi")
    stored = json.loads((tmp_path / "s.json").read_text())["norm_stats"]
    assert {name: len(one["mean"]) for name, one in stored.items()} == {"actions": 3, "state": 2}
