"""Every episode and field of healthy data is read, and a message gives the true cause."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import tensorflow as tf
from factories import firsts
from recordings import CAMERA, convert, write, write_lerobot, write_npz_episodes

import dlimp as dl
from dlimp._formats import numpy as numpy_format
from dlimp._media import packets

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
QUIET = {"workers": 0, "progress": False}


def everything(path, **options):
    return list(dl.DLataset.from_path(path, shuffle=False, **options).iterator())


def test_maniskill(real_data):
    with h5py.File(real_data / "raw/maniskill/trajectory.h5") as file:
        names = sorted(file, key=lambda name: int(name.removeprefix("traj_")))
        expected = [file[name]["actions"][()].tolist() for name in names]
    assert len(expected) > 1
    assert [e["actions"].tolist() for e in everything(real_data / "raw/maniskill")] == expected


def test_groups_of_equal_length_are_episodes_and_not_keys(tmp_path):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        for n in (0, 2, 10):
            file.create_group(f"traj_{n}").update(actions=np.full((3, 1), n), obs=np.ones((4, 2)))
    assert [e["actions"].tolist() for e in everything(tmp_path)] == [[[n]] * 3 for n in (0, 2, 10)]


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_that_is_open_in_h5py_too(tmp_path, mode):
    with h5py.File(tmp_path / "x.hdf5", "w") as file:
        file["action"] = np.arange(3.0)
    with h5py.File(tmp_path / "x.hdf5", mode):
        assert everything(tmp_path)[0]["action"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", ["npz", "hdf5"])
def test_an_array_without_rows_is_left_out(tmp_path, kind):
    arrays = {"action": np.arange(3.0), "effort": np.zeros((0, 7))}
    if kind == "npz":
        np.savez(tmp_path / "x.npz", **arrays)
    else:
        with h5py.File(tmp_path / "x.hdf5", "w") as file:
            file.update(arrays)
    (episode,) = everything(tmp_path)
    assert episode["action"].tolist() == [0, 1, 2] and "effort" not in episode


def test_a_missing_video_matters_only_to_its_own_episode(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", [2, 3])
    (root / f"films/0/{CAMERA}/1.mp4").unlink()
    assert firsts(dl.DLataset.from_path(root, episodes=[0]), "index") == [0]
    assert dl.describe(root)["num_frames"] == 5
    with pytest.raises(FileNotFoundError, match=r"1\.mp4.* episodes= or on_error='skip'") as error:
        dl.DLataset.from_path(root)
    assert "--" not in str(error.value).replace(str(root), "")


def test_videos_in_another_folder_get_a_hint(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", [2])
    shutil.move(root / "films", root / "film")
    with pytest.raises(FileNotFoundError, match=r"lie at paths such as .*/film/0/.* video_path"):
        dl.DLataset.from_path(root)


def test_packet_indexes_are_read_in_threads_without_numpys_parser(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path, "v2.1", [2, 3])
    monkeypatch.setattr("dlimp._base.storage._TICK_SECONDS", -1)
    paths = [str(path) for path in sorted(root.rglob("*.mp4"))]
    scanned = [packets.index_of(path).frames.tolist() for path in paths]
    packets._index_at.cache_clear()
    monkeypatch.setattr(packets, "_scan", None)
    monkeypatch.setattr("ast.literal_eval", None)
    with ThreadPoolExecutor(2) as pool:
        assert [index.frames.tolist() for index in pool.map(packets.index_of, paths)] == scanned


@pytest.mark.parametrize("error", [SystemError("AST"), MemoryError("AST"), OSError(24, "AST")])
def test_an_error_of_ours_is_never_skipped_as_damage(tmp_path, monkeypatch, capsys, error):
    folder, read = write_npz_episodes(tmp_path / "in", 3), numpy_format.read

    def failing(handle, opened):
        if handle.path.endswith("2.npz"):
            raise error
        return read(handle, opened)

    monkeypatch.setattr(numpy_format, "read", failing)
    with pytest.raises(tf.errors.OpError, match="AST"):
        everything(folder, on_error="skip")
    command = ["numpy", folder, tmp_path / "out", "--on-error", "skip"]
    if isinstance(error, OSError):
        assert convert(*command) and "AST" in capsys.readouterr().err
    else:
        with pytest.raises(type(error)):
            convert(*command)


def test_each_caller_gets_the_fix_in_its_own_terms(tmp_path, capsys):
    (folder := tmp_path / "in").mkdir()
    np.savez(folder / "0.npz", action=np.ones((5, 2)), calibration=np.ones((3, 3)))
    with pytest.raises(ValueError, match=r"leave it out with keys=\.$"):
        dl.DLataset.from_path(folder)
    assert convert("auto", folder, tmp_path / "out")
    assert "name it with --metadata. Or leave it out with --drop" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"^rate= is only for rosbag"):
        dl.DLataset.from_path(folder, rate=10)
    assert convert("auto", folder, tmp_path / "out", "--rate", 10)
    assert "--rate is only for rosbag" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["v2.1", "v3.0", "rlds", "tfrecords"])
def test_a_pointer_of_git_lfs_is_named(tmp_path, kind):
    episodes = [{"action": np.ones((3, 2), np.float32)}]
    if kind == "rlds":
        dl.write_rlds(episodes, tmp_path, name="x", **QUIET)
    elif kind == "tfrecords":
        dl.write_tfrecords(episodes, tmp_path, **QUIET)
    else:
        write_lerobot(tmp_path, kind, [2])
    unread = (".dlimp-lock", "dlimp-manifest-train.json")
    for path in [p for p in tmp_path.rglob("*") if p.is_file() and p.name not in unread]:
        contents = path.read_bytes()
        write(path, POINTER)
        with pytest.raises(ValueError, match=f"{path.name} is a Git LFS pointer.*git lfs pull"):
            everything(tmp_path)
        write(path, contents)
