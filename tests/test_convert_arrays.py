"""`dlimp convert` of HDF5 and NumPy files, against what h5py and NumPy read from them."""

import json

import h5py
import numpy as np
import pytest
from factories import encode, noise
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from recordings import convert, converted, decoded, numbered_frame, psnr

from dlimp._convert.source import Options
from dlimp._convert.sources import hdf5
from dlimp._convert.time_axis import align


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


@pytest.mark.parametrize(
    "name, flags",
    [("lift_low_dim", []), ("lift_image", []), ("lift_image", ["--format", "rlds"])],
)
def test_real_robomimic(real_data, tmp_path, name, flags):
    path = real_data / f"raw/hdf5/{name}.hdf5"
    episodes = converted("hdf5", path, tmp_path, *flags)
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
    episodes = [
        {key: value() if callable(value) else value for key, value in hdf5.read(handle)}
        for handle in hdf5.find(str(path), Options())["train"]
    ]
    numbers = [episode[("n",)] for episode in episodes]
    assert_array_equal(np.concatenate(numbers), range(len(rows)))
    assert all((rows[n[:-1]] == "step").all() for n in numbers)
    assert all(rows[n[-1]] != "step" for n in numbers[:-1])
    assert_exact(np.concatenate([e[("is_terminal",)] for e in episodes]), rows == "terminal")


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
def test_no_other_difference_in_length_is_padded(lengths, culprit):
    with pytest.raises(ValueError, match=f"Key '{culprit}' has {lengths[culprit]} rows"):
        align({(key,): np.zeros((length, 2)) for key, length in lengths.items()})


def test_numpy_objects_are_not_unpickled(tmp_path, capsys):
    np.savez(tmp_path / "one.npz", action=np.zeros(3), info={"seed": 1})
    assert convert("numpy", tmp_path / "one.npz", tmp_path / "out") == 1
    assert "Key 'info' holds pickled objects" in capsys.readouterr().err
    (episode,) = converted("numpy", tmp_path / "one.npz", tmp_path / "out", "--drop", "info")
    assert set(episode) == {"action", "traj_metadata/converted_from"}
