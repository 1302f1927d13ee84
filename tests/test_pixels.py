"""Pixels are those that a format's own reader gives, unless the caller corrects them."""

import io
import os
import struct
import subprocess
import sys
from pathlib import Path

import colour_tags
import h5py
import numpy as np
import pytest
import simplejpeg
from factories import encode, gap, noise
from PIL import Image
from recordings import converted, decoded, write_clip, write_lerobot

import dlimp as dl
from dlimp import transforms as T
from dlimp._formats.opening import open_dataset

RED = np.full((16, 16, 3), (200, 30, 10), np.uint8)
FRAMES = noise(3, 8, 12, 3)


def only(dataset):
    (episode,) = dataset.iterator()
    return T.flatten_dict(episode)


def write_compressed(path, layout):
    """Both recorders give RGB to an encoder that expects BGR, and pad its output with zeros."""
    jpeg = simplejpeg.encode_jpeg(RED, 95, "BGR")
    with h5py.File(path, "w") as file:
        if layout == "aloha":
            file.attrs["compress"] = True
            file["action"], key = np.ones((2, 14)), "observations/images/cam_high"
            file[key] = np.tile(np.frombuffer(jpeg + bytes(9), np.uint8), (2, 1))
        else:
            file["joint_action/vector"], key = np.ones((2, 14)), "observation/head_camera/rgb"
            file[key] = np.array([jpeg] * 2, f"S{len(jpeg) + 9}")
    return key, jpeg


@pytest.mark.parametrize("layout", ["aloha", "robotwin"])
def test_compressed_recordings_have_their_true_colours(tmp_path, layout):
    key, jpeg = write_compressed(path := tmp_path / "episode_0.hdf5", layout)
    lazy = dl.DLataset.from_path(path, lazy=True)
    assert max(map(len, only(lazy)[key])) < 100
    for episode in (
        only(lazy.fetch()),
        only(dl.DLataset.from_path(path, bgr=True, image_format="raw")),
        *converted("auto", path, tmp_path / "out"),
    ):
        assert gap(decoded(episode[key]), [RED] * 2) <= 3
    assert only(dl.DLataset.from_path(path, bgr=False))[key].tolist() == [jpeg] * 2
    assert converted("auto", path, tmp_path / "same", "--no-bgr")[0][key].tolist() == [jpeg] * 2


def test_other_jpegs_in_hdf5_stay_as_they_are(tmp_path):
    with h5py.File(tmp_path / "x.hdf5", "w") as file:
        file["action"], file["image"] = np.ones((2, 1)), np.array([encode(RED, "JPEG")] * 2)
    assert gap(decoded(only(dl.DLataset.from_path(tmp_path))["image"]), [RED] * 2) <= 3


def test_colour_tags(tmp_path):
    colour_tags.check(tmp_path)


def test_colour_tags_on_the_pyav_that_lerobot_pins(tmp_path):
    folder = Path(sys.prefix, "pyav15")
    if not folder.is_dir():
        pytest.skip("make installs PyAV 15 beside the newest")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, colour_tags.__file__, tmp_path], {"PYTHONPATH": paths}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.split()[-1].startswith("15."), result.stderr


@pytest.mark.parametrize(
    ("matrix", "transposition"),
    [
        ((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"),
        ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"),
        ((-1, 0, 0, -1), "ROTATE_180"),
        ((0, 1, -1, 0), "ROTATE_270"),
        ((0, -1, 1, 0), "ROTATE_90"),
        ((0, 1, 1, 0), "TRANSPOSE"),
        ((0, -1, -1, 0), "TRANSVERSE"),
    ],
)
def test_a_clip_is_shown_as_its_matrix_says(tmp_path, matrix, transposition):
    picture = np.uint8([[30, 100], [170, 240]]).repeat(16, 0).repeat(32, 1)[..., None].repeat(3, 2)
    contents = bytearray(write_clip(path := tmp_path / "x.mp4", [picture] * 2).read_bytes())
    # The track's header holds a, b, u, c and d there, with 16 bits after the point.
    values = [value << 16 for value in (*matrix[:2], 0, *matrix[2:])]
    struct.pack_into(">5i", contents, contents.index(b"tkhd") + 44, *values)
    path.write_bytes(contents)
    (camera,) = (c for c in open_dataset(path).source().read(0).columns if "obs" in c.key)
    expected = Image.fromarray(picture).transpose(Image.Transpose[transposition])
    assert gap(decoded(camera.rows)[0], expected) < 16


def write_cameras(kind, folder):
    episode = {"action": np.ones((3, 1), np.float32), "side_image": FRAMES, "wrist_image": FRAMES}
    if kind == "npz":
        folder.mkdir()
        np.savez(folder / "0.npz", **episode)
    else:
        dl.write_rlds([episode], folder, name="x", image_format="png", workers=0, progress=False)
    return folder


@pytest.mark.parametrize("kind", ["npz", "rlds"])
def test_corrections_in_place_are_those_of_a_conversion(tmp_path, kind):
    path = write_cameras(kind, tmp_path / "in")
    options = {"bgr": "wrist*", "rotate": {"wrist*": 90}, "flip": "horizontal"}
    flags = ["--bgr", "wrist*", "--rotate", "wrist*=90", "--flip", "horizontal"]
    lazy = dl.DLataset.from_path(path, shuffle=False, seed=0, lazy=True, **options)
    lazy.to_table(tmp_path / "table")
    frames = dl.DLataset.from_tables(
        dl.FrameTable.open(tmp_path / "table"), shuffle=False, epochs=1
    )
    for episode in (
        only(dl.DLataset.from_path(path, **options)),
        only(frames.batch(3)),
        *converted("auto", path, tmp_path / "out", *flags, "--image-format", "png"),
    ):
        assert np.array_equal(decoded(episode["side_image"]), FRAMES[:, :, ::-1])
        assert np.array_equal(decoded(episode["wrist_image"]), FRAMES.swapaxes(1, 2)[..., ::-1])


def test_video_is_corrected_and_never_shares_prepared_images_with_the_uncorrected(tmp_path):
    root, seen = write_lerobot(tmp_path, "v3.0", [3]), []
    for options in ({}, {"rotate": 180}):
        episode = only(dl.DLataset.from_path(root, image_format="raw", **options))
        seen.append(decoded(episode["observation/images/top"]))
    assert np.array_equal(seen[1], seen[0][:, ::-1, ::-1]) and not np.array_equal(*seen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotate": 45}, "rotate takes 90, 180 or 270"),
        ({"flip": "up"}, "flip takes one of"),
        ({"bgr": "front*"}, r"bgr='front\*' matches no key"),
        ({"rotate": {"action": 90}}, "rotate='action' matches no frames"),
    ],
)
def test_corrections_that_cannot_be_meant(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        dl.DLataset.from_path(write_cameras("npz", tmp_path / "in"), **options)


def test_prepared_jpegs_keep_the_colour_of_each_pixel(tmp_path):
    episode = only(dl.DLataset.from_path(write_cameras("npz", tmp_path / "in"), resize=8))
    assert [layer[1:3] for layer in Image.open(io.BytesIO(episode["side_image"][0])).layer] == [
        (1, 1)
    ] * 3
