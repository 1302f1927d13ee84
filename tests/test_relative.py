"""Rotations, relative actions and the idle filter, against SciPy and plain loops."""

import itertools

import jax
import numpy as np
import pytest
import tensorflow as tf
from forms import examples
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import dlimp as dl
from dlimp import transforms as T

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")

FORMS = {
    "matrix": (Rotation.as_matrix, Rotation.from_matrix),
    "quat_xyzw": (Rotation.as_quat, Rotation.from_quat),
    "quat_wxyz": (
        lambda r: np.roll(r.as_quat(), 1, -1),
        lambda q: Rotation.from_quat(np.roll(q, -1, -1)),
    ),
    "rotvec": (Rotation.as_rotvec, Rotation.from_rotvec),
    "euler_xyz": (lambda r: r.as_euler("xyz"), lambda e: Rotation.from_euler("xyz", e)),
    "rot6d": (
        lambda r: r.as_matrix()[:, :2].reshape(-1, 6),
        lambda d: Rotation.from_matrix(
            np.stack([d[:, :3], d[:, 3:], np.cross(d[:, :3], d[:, 3:])], 1)
        ),
    ),
}
TO = {"action": "state"}


def awkward_rotations():
    random = np.random.default_rng(0)
    axes = np.concatenate([np.eye(3), Rotation.random(5, 1).as_matrix()[:, 0]])
    angles = [0, 1e-9, 1e-4, np.pi - 1e-4, np.pi - 1e-8, np.pi]
    pitches = [side * (np.pi / 2 - off) for side in (1, -1) for off in (0, 1e-7, 1e-5, 1e-3)] * 4
    locked = [[random.uniform(-3, 3), pitch, random.uniform(-3, 3)] for pitch in pitches]
    turns = Rotation.from_rotvec([axis * angle for axis in axes for angle in angles])
    return Rotation.concatenate([turns, Rotation.from_euler("xyz", locked), Rotation.random(40, 2)])


def run(library, fn, x):
    """`fn` on that library's values, with its result in NumPy."""
    array = {"numpy": np.asarray, "jax": jax.numpy.asarray, "jit": jax.numpy.asarray}
    x = tf.nest.map_structure(array.get(library, tf.constant), x)
    result = {"jit": jax.jit, "graph": tf.function}.get(library, lambda f: f)(fn)(x)
    assert type(tf.nest.flatten(result)[-1]) is type(tf.nest.flatten(x)[-1])
    return tf.nest.map_structure(np.array, result)


def angle_between(values, form, expected):
    values = np.float64(values).reshape(len(expected), *FORMS[form][0](expected).shape[1:])
    return (FORMS[form][1](values).inv() * expected).magnitude().max()


@pytest.mark.exhaustive_but("numpy", "tensorflow", "graph")
@pytest.mark.parametrize("library", ["numpy", "tensorflow", "graph", "jit"])
def test_every_conversion_agrees_with_scipy(library):
    rotations = awkward_rotations()
    given = {form: np.float32(to(rotations)) for form, (to, _) in FORMS.items()}
    given = {form: one.reshape(4, 30, *one.shape[1:]) for form, one in given.items()}

    def convert(x):
        return {a: {b: T.convert_rotation(x[a], a, b) for b in FORMS} for a in FORMS}

    results = run(library, convert, given)
    for source, target in itertools.product(FORMS, FORMS):
        result = results[source][target]
        assert (result.dtype, result.shape) == (np.float32, given[target].shape)
        assert angle_between(result, target, rotations) < 3e-6, (source, target)


@pytest.mark.parametrize("target", FORMS)
def test_the_numbers_are_scipys_own(target):
    locked = Rotation.from_euler("xyz", [[0.3, np.pi / 2, 1], [0.3, -np.pi / 2, 1]])
    rotations = Rotation.concatenate([Rotation.random(50, 3), locked])
    expected = FORMS[target][0](Rotation.from_quat(rotations.as_quat(canonical=True)))
    assert_allclose(
        T.convert_rotation(rotations.as_matrix(), "matrix", target), expected, atol=1e-9
    )
    assert T.convert_rotation([0.0, 0, 0, -1], "quat_xyzw", "quat_wxyz").tolist() == [-1, 0, 0, 0]


def test_rot6d_is_made_orthogonal_and_has_a_gradient_at_rest():
    assert_allclose(T.convert_rotation([2.0, 0, 0, 5, 3, 0], "rot6d", "matrix"), np.eye(3))
    gradient = jax.grad(lambda r: T.convert_rotation(r, "rotvec", "rot6d")[1])(jax.numpy.zeros(3))
    assert_allclose(gradient, [0, 0, -1], atol=1e-6)


def two_arms(form, shape, seed):
    """Each arm is a position, a rotation and a gripper."""
    count, random = int(np.prod(shape)), np.random.default_rng(seed)
    arms = [(random.normal(size=(count, 3)), Rotation.random(count, seed + n)) for n in range(2)]
    parts = [[p, FORMS[form][0](r).reshape(count, -1), random.random((count, 1))] for p, r in arms]
    return np.float32(np.concatenate([*parts[0], *parts[1]], 1)).reshape(*shape, -1), arms


@pytest.mark.exhaustive_but("numpy-*", "graph-quat_wxyz", "graph-rot6d", "jit-rotvec")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("library", ["numpy", "graph", "jit"])
def test_poses_are_in_the_grippers_frame(form, library):
    (action, targets), (state, own) = two_arms(form, (2, 3, 5), 0), two_arms(form, (2, 3), 5)
    width = action.shape[-1] // 2
    options = {"poses": {0: form, width: form}}
    x = run(library, lambda x: T.relative(x, TO, **options), {"action": action, "state": state})
    for arm, ((p, r), (own_p, own_r)) in enumerate(zip(targets, own, strict=True)):
        part, rows = x["action"].reshape(30, 2, -1)[:, arm], np.arange(30) // 5
        assert_allclose(part[:, :3], own_r[rows].inv().apply(p - own_p[rows]), atol=1e-5)
        assert angle_between(part[:, 3:-1], form, own_r[rows].inv() * r) < 1e-5
        assert (part[:, -1] == action.reshape(30, 2, -1)[:, arm, -1]).all()
    back = run(library, lambda x: T.absolute(x, TO, **options), x)
    assert back.keys() == {"action", "state"}
    for part, (p, r) in zip(back["action"].reshape(30, 2, -1).swapaxes(0, 1), targets, strict=True):
        assert_allclose(part[:, :3], p, atol=1e-5)
        assert angle_between(part[:, 3:-1], form, r) < 1e-5


def test_a_recorded_quaternion_comes_back_with_its_sign():
    state = np.array([0, 0, 0, 0.6, 0, 0, -0.8])
    x = {"action": np.array([[1, 2, 3, 0.8, 0, 0, -0.6]]), "state": state}
    moved = T.relative(x, TO, poses={0: "quat_xyzw"})
    moved["action"][:, 3:] *= 1.2
    assert_allclose(T.absolute(moved, TO, poses={0: "quat_xyzw"})["action"], x["action"], atol=1e-9)


@pytest.mark.parametrize("library", ["numpy", "tensorflow", "graph", "jax", "jit"])
def test_joints_follow_openpi(library):
    random = np.random.default_rng(0)
    action, state = random.random((4, 6, 7), np.float32), random.random((4, 5), np.float32)
    expected = action.copy()
    expected[..., [0, 2]] -= state[:, None, [0, 2]]
    options = {"to": {"action": "obs/state"}, "mask": [True, False, True]}
    x = run(
        library, lambda x: T.relative(x, **options), {"action": action, "obs": {"state": state}}
    )
    assert (x["action"] == expected).all() and (x["obs"]["state"] == state).all()
    assert_allclose(
        run(library, lambda x: T.absolute(x, **options), x)["action"], action, atol=1e-6
    )


STATE = np.arange(12.0).reshape(6, 2) ** 2
EPISODE = {"action": STATE + 1, "state": STATE}


@pytest.mark.exhaustive_but("*-history1", "table-*")
@pytest.mark.parametrize("history", [[-1, 0], [0, 1, 2], [-2, 0, 1], [0], 0])
@pytest.mark.parametrize("way", ["table", "batches", "trajectory", "frames", "eager", "mixture"])
def test_the_reference_is_offset_0(history, way, recwarn):
    episodes, window = dl.DLataset.from_episodes([EPISODE]), {"action": range(3), "state": history}
    windowed = episodes.traj_map(lambda t: T.window(t, window))

    def relative(x):
        return T.relative(T.rename_keys(x, {"now": "state"}), {"action": "now"})

    def table():
        return dl.DLataset.from_tables(episodes.to_table(), shuffle=False, epochs=1, window=window)

    result = {
        "table": lambda: next(table().frame_map(relative).batch(6).iterator()),
        "batches": lambda: next(table().batch(6).map(relative).iterator()),
        "trajectory": lambda: next(windowed.traj_map(relative).iterator()),
        "frames": lambda: next(windowed.frame_map(relative).iterator()),
        "eager": lambda: relative(T.window(EPISODE, window)),
        "mixture": lambda: next(windowed.concatenate(windowed).map(relative).iterator()),
    }[way]()
    steps = np.minimum(np.arange(6)[:, None] + np.arange(3), 5)
    assert_allclose(result["action"], STATE[steps] + 1 - STATE[:, None])
    assert not [warning for warning in recwarn if "dlimp" in str(warning.message)]


def test_a_window_whose_offsets_were_lost():
    def batch(history):
        x = T.window(EPISODE, {"state": history})
        return tf.nest.map_structure(np.array, x)

    with pytest.warns(UserWarning, match="its last step is taken"):
        assert (T.relative(batch([-1, 0]), TO)["action"] == 1).all()
    with pytest.raises(ValueError, match="does not end at offset 0"):
        T.relative(batch([0, 1]), TO)
    with pytest.raises(ValueError, match=r"'state' has the offsets \[-2, -1\]"):
        T.relative(T.window(EPISODE, {"state": [-2, -1]}), TO)


def test_scalars_history_and_padding():
    scalars = dl.DLataset.from_episodes([{"action": np.arange(3) * 2, "state": np.arange(3)}])
    chunks = scalars.traj_map(lambda t: T.relative(T.window(t, {"action": [0, 1]}), TO)).flatten()
    assert [frame["action"].tolist() for frame in chunks.iterator()] == [[0, 2], [1, 3], [2, 2]]

    both = T.relative(T.window(EPISODE, {"state": [-1, 0]}), {"action": "state", "state": "state"})
    assert (both["action"].numpy() == 1).all() and not both["state"][:, 1].numpy().any()

    narrow = {"action": np.ones((2, 1)), "state": np.full((2, 2), 5.0)}
    robots = dl.align_datasets([dl.DLataset.from_episodes([e]) for e in (narrow, EPISODE)])
    assert next(robots[0].map(lambda t: T.relative(t, TO)).iterator())["action"][0].tolist() == [
        -4,
        0,
    ]

    pose = {"action": np.eye(7)[[6, 6]], "state": np.eye(7)[[6, 6]]}
    filled = T.pad(T.window(pose, {"action": [0, 1]}, fill=0), 3)
    assert np.isfinite(T.relative(filled, TO, poses={0: "quat_xyzw"})["action"]).all()


UNIT = np.float32([0, 0, 0, 0, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ({}, {"to": {"action": "proprio"}}, r"no key 'proprio'.*\['action', 'state'\]"),
        ({}, {"to": "state"}, "`to` must be like"),
        ({"state": UNIT[:6]}, {}, "'action' has 8 dimensions and 'state' has 6. Say with mask="),
        ({}, {"mask": [True] * 9}, "mask .* does not fit, since 'action' has 8"),
        ({"state": UNIT[:2]}, {"mask": [True] * 3}, "does not fit"),
        ({}, {"mask": [0, 1, 2]}, "a flag per dimension"),
        ({}, {"mask": {"other": [True]}}, r"name \['other'\]"),
        ({}, {"poses": {2: "quat_xyzw"}}, "pose at 2 needs 9 dimensions, but 'action' has 8"),
        ({}, {"poses": {0: "rotvec", 2: "rotvec"}}, "overlaps"),
        ({}, {"poses": {0: "quat"}}, "must be one of"),
        ({}, {"poses": {-1: "rotvec"}}, "first dimension"),
        ({}, {"poses": {0: "rotvec"}, "mask": [True] * 3}, "splits the rotvec pose"),
        ({"action": UNIT * 2}, {"poses": {0: "quat_xyzw"}}, "Key action holds a quaternion"),
        ({"state": UNIT * 0}, {"poses": {0: "quat_wxyz"}}, "Key state holds a quaternion"),
        ({"action": np.ones((3, 8)), "state": np.ones((2, 8))}, {}, "one reference for each"),
        ({"state": np.array([b"x"] * 8)}, {}, "'state' holds strings"),
    ],
)
def test_mistakes(x, options, message):
    with pytest.raises(ValueError, match=message):
        T.relative({"action": UNIT, "state": UNIT} | x, **{"to": TO} | options)


def test_mistakes_in_a_pipeline_and_in_conversions():
    once = dl.DLataset.from_episodes([EPISODE]).traj_map(lambda t: T.relative(t, TO))
    frames = dl.DLataset.from_tables(once.to_table()).map(
        lambda f: T.rename_keys(f, {"a": "action"})
    )
    with pytest.raises(ValueError, match="'a' is relative already"):
        frames.map(lambda f: T.relative(f, {"a": "state"}))
    poses = dl.DLataset.from_episodes([{"action": [UNIT * 2], "state": [UNIT]}])
    with pytest.raises(tf.errors.InvalidArgumentError, match="action holds a quaternion"):
        list(poses.map(lambda t: T.relative(t, TO, poses={0: "quat_xyzw"})))
    for r, form, message in [
        (np.ones(4), "quat_xyzw", "length is not 1"),
        (jax.numpy.zeros(4), "quat_wxyz", "length is not 1"),
        (-np.eye(3), "matrix", "no rotation"),
        (np.ones(9), "matrix", r"ending in \(3, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            T.convert_rotation(r, form, "rotvec")


def kept_by_loops(values, min_idle, min_run, trim):
    idle = [t > 0 and (abs(values[t] - values[t - 1]) < 1e-3).all() for t in range(len(values))]
    runs = [list(run) for _, run in itertools.groupby(idle)]
    left = [not (run[0] and len(run) >= min_idle) for run in runs for _ in run]
    runs = [list(run) for _, run in itertools.groupby(left)]
    return [r[0] and len(r) >= min_run and n < len(r) - trim for r in runs for n in range(len(r))]


@examples(15)
@given(
    stretches=st.lists(st.tuples(st.sampled_from([0, 5e-4, 1]), st.integers(1, 25)), max_size=6),
    limits=st.just((7, 16, 10)) | st.tuples(*[st.integers(0, 6)] * 3),
    library=st.sampled_from(["numpy", "tensorflow", "pipeline", "jit"]),
)
def test_non_idle_is_droids_filter(stretches, limits, library):
    steps = np.float32([[0, step] for step, count in stretches for _ in range(count)])
    values = steps.reshape(-1, 2).cumsum(0)
    options = dict(zip(("min_idle", "min_run", "trim"), limits, strict=True))
    options = {} if limits == (7, 16, 10) else options
    if library == "pipeline":
        episodes = dl.DLataset.from_episodes([{"v": values}, {"v": np.zeros((1, 2), "f")}])
        result = next(episodes.map(lambda t: T.non_idle(t["v"], **options)).iterator())
    else:
        result = run(library, lambda v: T.non_idle(v, **options), values)
    assert result.dtype == bool and result.tolist() == kept_by_loops(values, *limits)


@pytest.mark.parametrize("library", ["numpy", "jit", "graph"])
def test_dimensions_can_be_paired(library):
    """The state is a position, a speed, a position and a speed."""
    x = {"state": np.float32([[1, 10, 2, 20]]), "action": np.float32([[[4, 7, 1], [5, 9, 0]]])}
    pairs = {0: 0, 1: 2}
    relative = run(library, lambda x: T.relative(x, TO, pairs=pairs), x)
    assert relative["action"].tolist() == [[[3, 5, 1], [4, 7, 0]]]
    assert T.absolute(relative, TO, pairs=pairs)["action"].tolist() == x["action"].tolist()


def test_a_pose_is_paired_by_its_first_dimension_and_a_recipe_keeps_the_pairs(tmp_path):
    state, action = np.random.default_rng(0).normal(size=(2, 6))
    x, options = {"state": np.r_[9, 9, state], "action": action}, {"poses": {0: "rotvec"}}
    expected = T.relative({"state": state, "action": action}, TO, **options)["action"]
    assert_allclose(T.relative(x, TO, pairs={0: 2}, **options)["action"], expected)
    dl.Recipe(relative={"to": TO, "pairs": {0: 2}, **options}).save(tmp_path / "r.json")
    assert_allclose(dl.Recipe.load(tmp_path / "r.json").action(expected, x), action)
    for pairs, message in [({0: 8}, "do not fit"), ({0: -1}, "must be {its dimension")]:
        with pytest.raises(ValueError, match=message):
            T.relative(x, TO, pairs=pairs)
