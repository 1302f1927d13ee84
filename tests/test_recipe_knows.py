"""A recipe knows its datasets by name, its kind of statistics, and how its images were prepared."""

import copy
import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from factories import gap, noise
from numpy.testing import assert_allclose

import dlimp as dl
from dlimp import transforms as T

FIXTURES = Path(__file__).parent / "fixtures"
TO, KEYS = {"action": "observation/state"}, ["action", "observation/state"]
CENTRES = {"a": 0, "b": 500}
CAMERA = "observation/images/top"
from_path, from_tables = dl.DLataset.from_path, dl.DLataset.from_tables


def states(centre, seed=0):
    return np.float32(np.random.default_rng(seed).normal(centre, 2, (12, 2)))


def write(folder, state):
    folder.mkdir(parents=True)
    arrays = {"observation/state": state, "action": state + states(0.5, 7) / 50}
    np.savez(folder / "0.npz", **arrays, **{CAMERA: noise(len(state), 30, 50, 3)})


def table(path, *split, **options):
    return from_path(path, *split, shuffle=False, seed=0, lazy=True, **options).to_table()


def in_order(tables, **options):
    return from_tables(tables, seed=0, epochs=1, **options)


def everything(frames, fn):
    return T.flatten_dict(next(frames.batch(99).map(fn).iterator()))


def standardised(values, by):
    return np.sort((values - by.mean(0)) / by.std(0), 0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("robots")
    for name, centre in CENTRES.items():
        write(root / name / "train", states(centre))
        write(root / name / "val", states(centre, 1))
    return root


@pytest.fixture(scope="module")
def tables(root):
    return {name: table(root / name, keys=KEYS) for name in CENTRES}


@pytest.fixture(scope="module")
def recipe(tables):
    frames = in_order(list(tables.values()))
    return dl.Recipe(normalize={}).with_statistics(frames, KEYS, progress=False)


def test_each_dataset_gets_its_own_statistics_in_any_mixture(root, tables, recipe, tmp_path):
    recipe.save(tmp_path / "recipe.json")
    loaded = dl.Recipe.load(tmp_path / "recipe.json")
    held_out = table(root / "b/val", keys=KEYS)
    assert (tables["a"].name, held_out.name) == ("a", "b")
    expected = standardised(states(500, 1), states(500))
    for frames in (in_order(held_out), from_path(root / "b", "val", keys=KEYS).flatten()):
        seen = everything(frames, loaded.eval)["observation/state"]
        assert_allclose(np.sort(seen, 0), expected, atol=1e-3)

    seen = everything(in_order([held_out, tables["a"]]), loaded.eval)
    by_table = [np.sort(seen["observation/state"][seen["_dataset_index"] == n], 0) for n in (0, 1)]
    assert_allclose(by_table, [expected, standardised(states(0), states(0))], atol=1e-3)
    raw = {"observation/state": states(500, 1)}
    for which in ("b", 1):
        seen = loaded.observation(raw, dataset=which)["observation/state"]
        assert_allclose(np.sort(seen, 0), expected, atol=1e-3)


def test_a_dataset_that_the_recipe_does_not_know_is_refused(root, tables, recipe, tmp_path):
    episodes = from_path(root / "b", "val", keys=KEYS, name="c", shuffle=False, seed=0)
    with pytest.raises(ValueError, match=r"made for \['a', 'b'\], but these frames are of 'c'"):
        in_order(episodes.to_table()).map(recipe.eval)
    with pytest.raises(ValueError, match=r"for 2 robots: \['a', 'b'\]"):
        recipe.observation({}, dataset="c")
    episodes.to_table(tmp_path, name="b")
    renamed = pickle.loads(pickle.dumps(dl.FrameTable.open(tmp_path)))
    assert abs(everything(in_order(renamed), recipe.eval)["action"]).max() < 4

    # A batch that has left its pipeline has only a position, which here is that of `a`.
    batch = next(in_order(renamed).batch(4).iterator())
    with pytest.raises(ValueError, match="tables in other positions"):
        recipe.eval(batch)
    assert abs(recipe.eval(batch, dataset="b")["action"]).max() < 4


def test_given_statistics_go_by_name_or_are_refused(tables, recipe):
    by_name = dl.Recipe(normalize={}, statistics=dict(zip("ab", recipe.statistics, strict=True)))
    assert abs(everything(in_order(tables["b"]), by_name.eval)["action"]).max() < 4
    by_position = dl.Recipe(normalize={}, statistics=recipe.statistics)
    with pytest.raises(ValueError, match="2 datasets without names"):
        in_order(tables["b"]).map(by_position.eval)


def test_tables_without_a_name_are_known_by_their_contents():
    unnamed = [
        dl.DLataset.from_episodes([{"action": states(centre)}], seed=0).to_table()
        for centre in CENTRES.values()
    ]
    recipe = dl.Recipe(normalize={}).with_statistics(in_order(unnamed), "action", progress=False)
    assert unnamed[1].name is None
    seen = everything(in_order(unnamed[1]), recipe.eval)["action"]
    assert_allclose(np.sort(seen, 0), standardised(states(500), states(500)), atol=1e-3)


def test_folders_of_one_name_are_not_taken_for_one_robot(root, tables, tmp_path):
    write(tmp_path / "a", states(-300))
    frames = in_order(
        [tables["a"], table(tmp_path / "a", keys=KEYS), table(root / "a", "val", keys=KEYS)]
    )
    recipe = dl.Recipe(normalize={}).with_statistics(frames, KEYS, progress=False)
    pooled = np.concatenate([states(0), states(0, 1)]).mean(0)
    means = [one["observation/state"]["mean"] for one in recipe.statistics]
    assert_allclose(means, [pooled, states(-300).mean(0), pooled], atol=1e-4)


def test_statistics_must_be_of_the_kind_of_action_that_they_meet(tables, tmp_path):
    frames = in_order(tables["b"])
    absolute = dl.compute_statistics(frames, KEYS, progress=False)
    absolute.save(tmp_path / "absolute.json")
    for statistics in (absolute, dl.Statistics.load(tmp_path / "absolute.json")):
        with pytest.raises(ValueError, match="statistics are of absolute values"):
            dl.Recipe(relative={"to": TO}, normalize={}, statistics=statistics)
    with pytest.raises(ValueError, match="statistics are of absolute values"):
        frames.map(lambda frame: absolute.normalize(T.relative(frame, TO)))

    steps = {"relative": {"to": TO}, "normalize": {}}
    (fitting,) = dl.Recipe(**steps).with_statistics(frames, KEYS, progress=False).statistics
    fitting.save(tmp_path / "relative.json")
    fitting = dl.Statistics.load(tmp_path / "relative.json")
    seen = everything(frames, dl.Recipe(**steps, statistics=fitting).eval)["action"]
    assert_allclose(seen.mean(0), 0, atol=1e-3)
    with pytest.raises(ValueError, match="of relative values, but these are absolute"):
        frames.map(dl.Recipe(normalize={}, statistics=fitting).eval)


@pytest.fixture(scope="module")
def robot(root):
    frames = in_order(table(root / "b"), window={CAMERA: [-1, 0], "action": range(3)})
    recipe = dl.Recipe(images={"size": (16, 16)}, relative={"to": TO}, normalize={})
    return recipe.with_statistics(frames, KEYS, progress=False)


RAW = {"observation/state": np.float32([501.3, 498.2]), CAMERA: noise(2, 30, 50, 3)}


def test_no_copy_of_the_normalised_observation_passes_for_readings(robot):
    seen, predicted = robot.observation(RAW), np.zeros((3, 2))
    state = seen["observation/state"]
    for copied in (copy.deepcopy(state), state.tolist(), jnp.asarray(state, jnp.bfloat16)):
        with pytest.raises(ValueError, match="not its result"):
            robot.action(predicted, {"observation/state": copied})
    # As in a process that has not seen `observation` make it.
    with pytest.raises(ValueError, match="not its result"):
        robot.action(predicted, {"observation/state": state + 0.01})
    expected = RAW["observation/state"] + robot.statistics[0]["action"]["mean"]
    assert_allclose(robot.action(predicted, copy.deepcopy(RAW)), [expected] * 3, rtol=1e-6)


def test_readings_that_training_did_not_have_are_refused(robot):
    state, images = RAW.values()
    for raw, message in [
        ({"observation/joints": state, CAMERA: images}, r"normalises \['observation/state'\]"),
        (RAW | {CAMERA: images[0]}, r"window with the offsets \[-1, 0\]"),
        (RAW | {CAMERA: images[:1]}, r"window with the offsets \[-1, 0\]"),
        ({"observation/state": state}, f"images include .'{CAMERA}'"),
        ({"observation/state": state, "observation/images/side": images}, f"include .'{CAMERA}'"),
    ]:
        with pytest.raises(ValueError, match=message):
            robot.observation(raw)


def test_the_keys_and_tensors_of_lerobot(robot):
    dotted = {key.replace("/", "."): value for key, value in RAW.items()}
    seen, expected = robot.observation(dotted), robot.observation(RAW)
    assert seen.keys() == dotted.keys()
    assert all(np.array_equal(seen[key.replace("/", ".")], expected[key]) for key in RAW)
    predicted = np.float32([[0.5, -1], [0.25, 2], [0, 0]])
    commands = robot.action(predicted, RAW)
    assert np.array_equal(robot.action(jnp.asarray(predicted, jnp.bfloat16), dotted), commands)
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(predicted, dtype=torch.bfloat16, requires_grad=True)
    assert np.array_equal(robot.action(tensor, dotted), commands)


@pytest.mark.exhaustive_but("*-options0", "native-options1")
@pytest.mark.parametrize(
    "options",
    [
        {"resize": 32, "fit": "pad"},
        {"resize": (40, 24), "rotate": 90, "flip": "horizontal", "jpeg_quality": 80},
        {"resize": 24, "fit": "crop"},
        {"rotate": 180},
        {"image_format": "jpeg"},
    ],
)
def test_the_robot_sees_what_training_saw_without_with_statistics(root, options, kernels, tmp_path):
    cache = {"cache_dir": tmp_path} if options.keys() != {"rotate"} else {}
    frames = from_tables(table(root / "a", **options, **cache), shuffle=False, epochs=1)
    recipe = dl.Recipe(images={"size": (24, 24)})
    trained = everything(frames, recipe.train)[CAMERA]
    recipe.save(tmp_path / "recipe.json")
    seen = dl.Recipe.load(tmp_path / "recipe.json").observation({CAMERA: noise(12, 30, 50, 3)})
    assert gap(seen[CAMERA], trained) <= 2


def test_a_recipe_that_was_saved_too_early_refuses_letterboxed_frames(root, tmp_path):
    recipe = dl.Recipe(images={"size": (24, 24)})
    recipe.save(tmp_path / "recipe.json")
    frames = in_order(table(root / "a", resize=32, fit="pad"))
    for early in (recipe, dl.Recipe.load(tmp_path / "recipe.json")):
        with pytest.raises(ValueError, match="the robot would see another picture"):
            frames.map(early.train)


def test_a_stored_recipe_of_version_1_goes_by_position(tables):
    recipe = dl.Recipe.load(FIXTURES / "recipe-v1.json")
    raw = {"state": [[0.0], [3.0]], "image": np.full((2, 8, 3), 200, np.uint8)}
    assert recipe.observation(raw, dataset=0)["state"].tolist() == [[-1, 0], [2, 0]]
    with pytest.raises(ValueError, match="by their positions"):
        recipe.observation(raw, dataset="a")


def test_a_stored_recipe_of_version_2():
    assert json.loads((FIXTURES / "recipe-v2.json").read_text())["format_version"] == 2
    recipe = dl.Recipe.load(FIXTURES / "recipe-v2.json")
    # White above black, for a camera that hangs upside down and was letterboxed to 8 by 8.
    image = np.uint8([255, 255, 0, 0]).repeat(8 * 3).reshape(4, 8, 3)
    seen = recipe.observation({"state": [13.0], "image": image}, dataset="right")
    assert seen["state"].tolist() == [2]
    assert gap(seen["image"][:, 0, 0], [0, 0, 0, 0, 255, 255, 0, 0]) < 12
