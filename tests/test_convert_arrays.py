"""`dlimp convert` of HDF5 and NumPy files, against what h5py and NumPy read from them."""

import json

import h5py
import numpy as np
import pytest
from factories import encode, noise
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from recordings import (
    convert,
    converted,
    decoded,
    numbered_frame,
    psnr,
    read_back,
    write_numbered_clip,
)

from dlimp._formats.opening import open_dataset


def datasets(group):
    found = {}
    group.visititems(lambda n, x: found.update({n: x[()]}) if hasattr(x, "dtype") else None)
    return found


def write_hdf5(path, arrays, attributes=None):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for group, values in (attributes or {}).items():
            file[group].attrs.update(values)
    return path


def assert_exact(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.exhaustive_but("lift_image-*")
@pytest.mark.parametrize(
    "name, flags",
    [("lift_low_dim", []), ("lift_image", []), ("lift_image", ["--format", "rlds"])],
)
def test_real_robomimic(real_data, tmp_path, name, flags):
    path = real_data / f"raw/hdf5/{name}.hdf5"
    episodes = converted("hdf5", path, tmp_path, *flags)
    # The first demo of that file is held out.
    episodes = read_back(tmp_path, "valid") + episodes if name == "lift_low_dim" else episodes
    with h5py.File(path) as file:
        for episode, demo in zip(episodes, file["data"].values(), strict=True):
            for key, expected in datasets(demo).items():
                if key.endswith("image"):
                    assert psnr(decoded(episode[key]), expected) > 33
                else:
                    assert_exact(episode[key], expected)
            assert episode["traj_metadata/model_file"][0].decode() == demo.attrs["model_file"]
            assert episode["traj_metadata/num_samples"][0] == demo.attrs["num_samples"]


@pytest.mark.parametrize(
    "name, output_format, lengths",
    [("hopper_medium-v2", "rlds", [470, 441]), ("hopper_medium_replay-v1", "tfrecord", [40, 9])],
)
def test_real_d4rl(real_data, tmp_path, name, output_format, lengths):
    path = real_data / f"raw/hdf5/{name}.hdf5"
    episodes = converted("hdf5", path, tmp_path, "--format", output_format)
    assert [len(episode["actions"]) for episode in episodes] == lengths
    with h5py.File(path) as file:
        for key, expected in datasets(file).items():
            if key.startswith("metadata/"):
                assert_array_equal(episodes[1][f"traj_{key}"][-1], expected)
            else:
                assert_exact(np.concatenate([episode[key] for episode in episodes]), expected)


@given(st.lists(st.sampled_from(["step", "terminal", "timeout"]), min_size=1, max_size=12))
def test_d4rl_is_cut_after_each_flag_and_loses_no_row(tmp_path_factory, rows):
    rows = np.array(rows)
    flags = {"terminals": rows == "terminal", "timeouts": np.float32(rows == "timeout")}
    path = write_hdf5(tmp_path_factory.mktemp("d4rl") / "x.h5", flags | {"n": range(len(rows))})
    source = open_dataset(path).source()
    numbers = [source.read(n, ["n"]).columns[0].rows for n in range(len(source))]
    flags = [source.read(n, ["is_terminal"]).columns[0].rows for n in range(len(source))]
    assert_array_equal(np.concatenate(numbers), range(len(rows)))
    assert all((rows[n[:-1]] == "step").all() for n in numbers)
    assert all(rows[n[-1]] != "step" for n in numbers[:-1])
    assert_exact(np.concatenate(flags), rows == "terminal")


def test_isaac_lab_and_libero_demos(tmp_path):
    arrays, attributes = {}, {}
    for n, steps in [(10, 1), (2, 3), (1, 4)]:
        demo = f"data/demo_{n}"
        arrays[f"{demo}/actions"] = np.full((steps, 2), n, np.float32)
        arrays[f"{demo}/states/articulation/robot/joint_position"] = np.ones((steps, 9))
        arrays[f"{demo}/initial_state/rigid_object/cube/root_pose"] = np.full((1, 7), n)
        attributes[demo] = {"success": n > 1, "init_state": np.arange(5.0)}
    attributes["data"] = {"problem_info": json.dumps({"language_instruction": "öffne die Tür"})}
    path = write_hdf5(tmp_path / "demos.hdf5", arrays, attributes)

    episodes = converted("hdf5", path, tmp_path / "out")
    assert [episode["actions"][0, 0] for episode in episodes] == [1, 2, 10]
    assert [episode["traj_metadata/success"][0] for episode in episodes] == [False, True, True]
    second = episodes[1]
    assert second["states/articulation/robot/joint_position"].shape == (3, 9)
    assert_exact(second["traj_metadata/initial_state/rigid_object/cube/root_pose"], [[2] * 7] * 3)
    assert_exact(second["traj_metadata/init_state"][0], np.arange(5.0))
    assert second["language_instruction"].tolist() == ["öffne die Tür".encode()] * 3
    assert second["traj_metadata/converted_from"][0] == b"demos.hdf5 data/demo_2"


def test_aloha_with_raw_and_padded_cameras(tmp_path):
    frames = np.stack([numbered_frame(n) for n in range(3)])
    jpegs = [encode(noise(16, 16, 3) // (1 + 9 * n), "JPEG") for n in range(3)]
    padded = np.uint8([list(jpeg.ljust(1500, b"\0")) for jpeg in jpegs])
    (tmp_path / "in").mkdir()
    for n in (10, 9):
        arrays = {
            "action": np.full((3, 14), n / 7),
            "observations/images/top": frames,
            "observations/images/wrist": padded,
            "compress_len": [[len(jpeg) for jpeg in jpegs]] * 2,
        }
        write_hdf5(tmp_path / f"in/episode_{n}.hdf5", arrays, {"/": {"sim": False}})

    episodes = converted("hdf5", tmp_path / "in", tmp_path / "out")
    assert [episode["action"][0, 0] for episode in episodes] == [9 / 7, 10 / 7]
    assert episodes[0]["observations/images/wrist"].tolist() == jpegs
    assert psnr(decoded(episodes[0]["observations/images/top"]), frames) > 40
    assert not episodes[0]["traj_metadata/sim"][0]


def test_a_damaged_file_is_named_or_skipped(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    good = write_hdf5(tmp_path / "in/episode_0.hdf5", {"action": np.zeros((3, 2))})
    (tmp_path / "in/episode_1.hdf5").write_bytes(good.read_bytes()[:900])
    assert convert("hdf5", tmp_path / "in", tmp_path / "out") == 1
    assert "episode_1.hdf5 cannot be read as HDF5" in capsys.readouterr().err
    assert len(converted("hdf5", tmp_path / "in", tmp_path / "out", "--on-error", "skip")) == 1
    assert "episode_1.hdf5" in capsys.readouterr().err


@pytest.mark.parametrize("output_format", ["tfrecord", "rlds"])
def test_numpy_with_one_fewer_action(tmp_path, output_format):
    arrays = {
        "observation/image": noise(4, 16, 16, 3),
        "observation/time": 1.7e9 + np.arange(4) / 1000,
        "action": np.ones((3, 2), np.float32),
        "reward": [1, 2, 3],
        "language_instruction": "拿起杯子",
        "operator": 7,
        "intrinsics": np.eye(3),
    }
    np.savez(tmp_path / "one.npz", **arrays)
    flags = ["--format", output_format, "--image-format", "png", "--metadata", "intrinsics"]
    flags += ["--last-action", "zero"]
    (episode,) = converted("numpy", tmp_path / "one.npz", tmp_path / "out", *flags)
    assert_exact(decoded(episode["observation/image"]), arrays["observation/image"])
    assert_exact(episode["observation/time"], arrays["observation/time"])
    assert_exact(episode["action"], np.float32([[1, 1], [1, 1], [1, 1], [0, 0]]))
    assert episode["reward"].tolist() == [1, 2, 3, 0]
    assert episode["language_instruction"].tolist() == ["拿起杯子".encode()] * 4
    assert episode["traj_metadata/operator"][0] == 7
    assert_exact(episode["traj_metadata/intrinsics"][0], np.eye(3))


@pytest.mark.parametrize(
    "lengths, culprit",
    [
        ({"action": 5, "state": 5, "image": 4}, "image"),
        ({"action": 3, "state": 5, "image": 5}, "state"),
        ({"action": 4, "state": 5, "image": 4}, "image"),
        ({"state": 5, "image": 5, "intrinsics": 3}, "intrinsics"),
    ],
)
def test_no_other_difference_in_length_is_padded(tmp_path, capsys, lengths, culprit):
    np.savez(tmp_path / "x.npz", **{key: np.zeros((n, 2)) for key, n in lengths.items()})
    assert convert("numpy", tmp_path / "x.npz", tmp_path / "out") == 1
    assert f"Key '{culprit}' has {lengths[culprit]} rows" in capsys.readouterr().err


def test_numpy_objects_are_not_unpickled(tmp_path, capsys):
    np.savez(tmp_path / "one.npz", action=np.zeros(3), info={"seed": 1})
    assert convert("numpy", tmp_path / "one.npz", tmp_path / "out") == 1
    assert "Key 'info' holds pickled objects" in capsys.readouterr().err
    (episode,) = converted("numpy", tmp_path / "one.npz", tmp_path / "out", "--drop", "info")
    assert set(episode) == {"action", "traj_metadata/converted_from"}


@pytest.mark.exhaustive_but("None-*", "zero-*-hdf5", "repeat-*-numpy", "drop-*-hdf5")
@pytest.mark.parametrize("kind", ["numpy", "hdf5"])
@pytest.mark.parametrize(
    "choice, actions, rewards",
    [
        (None, [5, 6], [1, 2]),
        ("zero", [5, 6, 0], [1, 2, 0]),
        ("repeat", [5, 6, 6], [1, 2, 0]),
        ("drop", [5, 6], [1, 2]),
    ],
)
def test_the_last_action(tmp_path, capsys, kind, choice, actions, rewards):
    arrays = {
        "state": np.arange(3),
        "action": [5, 6],
        "reward": [1, 2],
        "language_instruction": "a",
    }
    (tmp_path / "in").mkdir()
    for n in range(2):
        np.savez(tmp_path / f"in/{n}.npz", **arrays)
        write_hdf5(tmp_path / f"in/{n}.h5", arrays)
    flags = ["--last-action", choice] if choice else []
    episode, _ = converted(kind, tmp_path / "in", tmp_path / "out", *flags)
    assert episode["action"].tolist() == actions and episode["reward"].tolist() == rewards
    assert episode["state"].tolist() == [0, 1, 2][: len(actions)]
    assert not capsys.readouterr().err


def test_a_notice_comes_back_from_a_worker(tmp_path, capsys):
    np.savez(tmp_path / "one.npz", reward=[1, 1, 1], action=[5, 6])
    assert convert("numpy", tmp_path / "one.npz", tmp_path / "out", "--workers", 1) == 0
    assert "To keep both, pass --last-action zero or" in capsys.readouterr().err


PIXELS = noise(2, 8, 10, 3)
LAYOUTS = {
    "channels first": (PIXELS.transpose(0, 3, 1, 2), 1),
    "float": (np.float32(PIXELS), 3),
    "unit float, channels first": (np.float32(PIXELS.transpose(0, 3, 1, 2)) / 255, 1),
    "int64": (np.int64(PIXELS), 3),
}


@pytest.mark.exhaustive_but("unit*", "int64")
@pytest.mark.parametrize("name", LAYOUTS)
def test_frames_in_other_layouts(tmp_path, capsys, name):
    frames, axis = LAYOUTS[name]
    others = {"rotations": np.float32(noise(2, 9, 3, 3)), "point_cloud": np.float32(PIXELS)}
    np.savez(source := tmp_path / "one.npz", camera=frames, **others)
    (raw,) = converted("numpy", source, tmp_path / "raw", "--bgr", "*")
    assert_exact(raw["camera"], np.flip(frames, axis))
    assert capsys.readouterr().err.count("looks like a camera") == 1

    (encoded,) = converted("numpy", source, tmp_path / "png", "--bgr", "*", "--image-format", "png")
    assert_exact(decoded(encoded["camera"]), PIXELS[..., ::-1])
    (notice,) = capsys.readouterr().err.splitlines()
    assert "--bgr leaves key 'point_cloud' alone" in notice
    for key, values in others.items():
        assert_exact(raw[key], values), assert_exact(encoded[key], values)


def test_bgr_swaps_encoded_images_with_alpha(tmp_path):
    frames = noise(2, 8, 8, 4)
    path = write_hdf5(tmp_path / "x.h5", {})
    with h5py.File(path, "a") as file:
        camera = file.create_dataset("camera", (2,), h5py.vlen_dtype(np.uint8))
        camera[0], camera[1] = (np.frombuffer(encode(frame), np.uint8) for frame in frames)
    (episode,) = converted("hdf5", path, tmp_path / "out", "--bgr", "camera")
    assert_exact(decoded(episode["camera"]), frames[..., [2, 1, 0, 3]])


@pytest.mark.parametrize(
    "flags, status, message",
    [
        (["--bgr", "action"], 1, "--bgr action matches no colour frames"),
        (["--resize", "4"], 1, "`dlimp convert --image-format` does that"),
        (["--image-format", "png"], 0, "--image-format did nothing"),
        (["--jpeg-quality", "50"], 0, "--jpeg-quality did nothing"),
        (["--float32", "action"], 0, "--float32 'action' does nothing"),
        (["--last-action", "drop"], 0, "--last-action does nothing"),
        (["--seed", "1"], 0, "--seed does nothing"),
    ],
)
def test_an_option_that_cannot_act_says_why(tmp_path, capsys, flags, status, message):
    np.savez(tmp_path / "one.npz", action=np.arange(2), camera=PIXELS / 100 - 1)
    assert convert("numpy", tmp_path / "one.npz", tmp_path / "out", *flags) == status
    assert message in capsys.readouterr().err


def test_files_of_one_name_are_told_apart(tmp_path):
    for n in range(2):
        folder = tmp_path / f"in/episode_{n}"
        folder.mkdir(parents=True)
        np.savez(folder / "trajectory.npz", action=[1, 2])
        write_hdf5(folder / "trajectory.h5", {"action": [1, 2]})
        write_numbered_clip(folder / "trajectory.mp4", [1, 2])
    for kind, suffix in [("numpy", "npz"), ("hdf5", "h5"), ("video", "mp4")]:
        episodes = converted(kind, tmp_path / "in", tmp_path / kind)
        names = [episode["traj_metadata/converted_from"][0].decode() for episode in episodes]
        assert names == [f"episode_{n}/trajectory.{suffix}" for n in range(2)]


def test_floats_become_images_only_under_a_cameras_name(tmp_path):
    grid = np.float32(noise(2, 16, 16, 3) > 128)
    np.savez(source := tmp_path / "x.npz", occupancy=grid, wrist=grid)
    (episode,) = converted("numpy", source, tmp_path / "out", "--image-format", "png")
    assert_exact(episode["occupancy"], grid)
    assert_exact(decoded(episode["wrist"]), np.uint8(grid * 255))


def test_dropping_the_last_step_says_what_it_loses(tmp_path, capsys):
    np.savez(source := tmp_path / "x.npz", obs=np.zeros(3), action=np.ones(2), reward=[0, 0, 1])
    assert convert("numpy", source, tmp_path / "out", "--last-action", "drop") == 0
    assert "loses the last value of 'reward'" in capsys.readouterr().err
