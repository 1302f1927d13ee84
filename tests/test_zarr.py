"""Zarr replay buffers, against what the zarr package reads."""

import json
import shutil

import numpy as np
import pytest
from factories import noise
from numpy.testing import assert_array_equal
from recordings import converted, decoded, write_zarr

import dlimp as dl

zarr = pytest.importorskip("zarr", minversion="3")
ACTIONS = np.arange(10, dtype=np.float32).reshape(5, 2)


def joined(path, key, **options):
    episodes = dl.DLataset.from_path(path, shuffle=False, **options).iterator()
    return np.concatenate([episode[key] for episode in episodes])


@pytest.mark.parametrize("name", ["egg", "jar"])
def test_real_buffers(real_data, tmp_path, name):
    path = real_data / f"raw/zarr/{name}.zarr"
    root = zarr.open_group(path, mode="r")
    for episodes in (
        list(dl.DLataset.from_path(path, shuffle=False).iterator()),
        converted("zarr", path, tmp_path / "out"),
    ):
        ends = np.cumsum([len(episode["action"]) for episode in episodes])
        assert_array_equal(ends, root["meta/episode_ends"][:])
        for key, array in root["data"].arrays():
            assert_array_equal(np.concatenate([e[key] for e in episodes]), array[:], strict=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("packing", [None, ".", "x.zarr"])
def test_folders_and_zips(tmp_path, zarr_format, packing):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS}, [2, 5], zarr_format)
    if packing:
        path = shutil.make_archive(path, "zip", path if packing == "." else tmp_path, packing)
    assert_array_equal(joined(path, "action"), ACTIONS)
    assert joined(path, "_traj_index").tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("codec", ["Jpegxl", "Jpeg2k"])
def test_image_codecs(tmp_path, codec):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    options = {"chunks": (1, 32, 32, 3), "compressors": getattr(codecs, codec)(level=50)}
    path = write_zarr(
        tmp_path / "x.zarr", {"camera0_rgb": noise(5, 32, 32, 3)}, [5], camera0_rgb=options
    )
    expected = zarr.open_group(path, mode="r")["data/camera0_rgb"][:]
    assert_array_equal(decoded(joined(path, "camera0_rgb")), expected)


def test_whole_levels_in_floats_are_images(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"img": np.float32(noise(5, 32, 32, 3))}, [2, 5])
    assert_array_equal(decoded(joined(path, "img")), noise(5, 32, 32, 3))


def edit(file, **changes):
    description = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in description.items() if v != ...}))


def test_pickles_are_refused_unless_left_out(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS, "info": ACTIONS}, [5])
    edit(path / "data/info/.zarray", dtype="|O", filters=[{"id": "pickle", "protocol": 5}])
    with pytest.raises(ValueError, match="codec 'pickle', which could run code"):
        joined(path, "action")
    assert_array_equal(joined(path, "action", keys="action"), ACTIONS)


def test_half_a_download(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS}, [2, 4, 5])
    (path / "data/action/1.0").unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its 3 chunks"):
        joined(path, "action")
    edit(path / "data/action/.zarray", dimension_separator=...)
    with pytest.raises(FileNotFoundError, match="lacks 1 of its 3 chunks"):
        joined(path, "action")
    with pytest.warns(UserWarning, match="A chunk of data/action is missing"):
        assert_array_equal(joined(path, "action", on_error="skip"), ACTIONS[[0, 1, 4]])
    (path / "data/action/.zarray").unlink()
    with pytest.raises(FileNotFoundError, match=r"no \.zarray"):
        joined(path, "action")


@pytest.mark.parametrize("ends, message", [([3, 2], "must go up"), ([2, 9], "end at row 9")])
def test_ends_that_do_not_fit(tmp_path, ends, message):
    with pytest.raises(ValueError, match=message):
        joined(write_zarr(tmp_path / "x.zarr", {"action": ACTIONS}, ends), "action")
