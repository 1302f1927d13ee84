"""Letterboxes, central crops, filters and rotation, against Pillow."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from factories import encode, gap, in_graph, noise
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from recordings import convert

import dlimp as dl
from dlimp import transforms as T
from dlimp._tf.images.resize import KERNELS

SIDES = st.tuples(st.integers(1, 120), st.integers(1, 120))


def letterboxed(pixels, size, method=Image.Resampling.BILINEAR):
    """By openpi's rule, though never to a side of 0."""
    ratio = max(pixels.shape[0] / size[0], pixels.shape[1] / size[1])
    height, width = (max(1, int(side / ratio)) for side in pixels.shape[:2])
    canvas, picture = (
        Image.new("RGB", size[::-1]),
        Image.fromarray(pixels).resize((width, height), method),
    )
    canvas.paste(picture, ((size[1] - width) // 2, (size[0] - height) // 2))
    return np.asarray(canvas)


@given(source=SIDES, size=SIDES)
@example(source=(180, 320), size=(224, 224))
@example(source=(480, 640), size=(224, 224))
@example(source=(2, 3000), size=(224, 224))
def test_within_one_level_of_pillow(kernels, source, size):
    pixels = noise(*source, 3)
    cropped = ImageOps.fit(Image.fromarray(pixels), size[::-1], Image.Resampling.BILINEAR)
    for fit, expected in {"pad": letterboxed(pixels, size), "crop": np.asarray(cropped)}.items():
        result = T.process_images({"image": pixels}, size=size, fit=fit, method="bilinear")
        assert gap(result["image"], expected) <= 1, fit


def test_sizes_that_a_graph_does_not_know(kernels):
    images = [noise(18, 32, 3), noise(40, 11, 3), noise(24, 24, 3)]

    def process(strings):
        x = {"image": strings}
        return T.process_images(x, size=(24, 24), fit="pad", method="bilinear")["image"]

    results = in_graph(process, tf.constant([*map(encode, images), b""]))
    assert gap(results, [*(letterboxed(image, (24, 24)) for image in images), 0 * images[2]]) <= 1


def test_a_crop_is_drawn_on_the_letterbox(kernels):
    crop = {"random_resized_crop": [[0.5, 0.9], [1, 1]], "augment_order": ["random_resized_crop"]}
    x = {"image": np.full((100, 200, 3), 200, np.uint8), "_seed": np.int32([1, 2])}
    x["depth_image"] = np.full((100, 200, 1), 200, np.uint16)
    options = {"size": (64, 64), "method": "bilinear", "keys_identical": True}
    fused = T.process_images(x, fit="pad", augment=crop, **options)
    in_turn = T.process_images(T.process_images(x, fit="pad", **options), augment=crop, **options)
    assert ((fused["image"].numpy() > 100) == (in_turn["image"].numpy() > 100)).all()
    assert 0.5 < (fused["image"].numpy() == 200).mean() < 0.75
    assert gap(fused["depth_image"], fused["image"][..., :1]) == 0


@pytest.mark.parametrize("method", KERNELS)
def test_methods(method):
    pixels = noise(32, 64, 3)
    expected = T.resize_image(pixels, (8, 16), method=method)
    assert (
        gap(T.process_images({"image": pixels}, size=(8, 16), method=method)["image"], expected)
        <= 1
    )
    padded = T.process_images({"image": pixels}, size=(16, 16), method=method, fit="pad")["image"]
    assert gap(padded, np.pad(expected, [(4, 4), (0, 0), (0, 0)])) <= 1


def test_rotation():
    ramps = np.uint8(
        np.stack([*np.meshgrid(np.arange(61) * 4, np.arange(41) * 6)] * 2, -1)[..., :3]
    )
    config = {"random_rotation": [30], "augment_order": ["random_rotation"]}
    angles = []
    for seed in range(12):
        x = {"image": ramps, "depth_image": np.uint16(ramps[..., :1]), "_seed": np.int32([seed, 0])}
        x = T.process_images(x, augment=config, keys_identical=True)
        turned = x["image"].numpy()
        assert gap(x["depth_image"], turned[..., :1]) <= 1
        across, down = (np.float32(turned[20, 46, :2]) - turned[20, 14, :2]) / [4, 6]
        angles.append(np.degrees(np.arctan2(down, across)))
        expected = np.asarray(Image.fromarray(ramps).rotate(angles[-1], Image.Resampling.BILINEAR))
        assert gap(turned[10:31, 20:41], expected[10:31, 20:41]) <= 2
    assert -31 < min(angles) < -10 and 10 < max(angles) < 31


@pytest.mark.exhaustive_but("native-*-pad", "fallback-prepared-crop", "native-convert-crop")
@pytest.mark.parametrize("fit", ["pad", "crop"])
@pytest.mark.parametrize("way", ["prepared", "tfrecords", "rlds", "lerobot", "convert"])
def test_stored_images_are_fitted_as_in_training(kernels, fit, way, tmp_path):
    episode = {"image": noise(2, 30, 50, 3), "mask_image": noise(2, 50, 20, 1) // 128 * 9}
    np.savez(path := tmp_path / "0.npz", **episode)
    options, out = {"resize": (24, 20), "fit": fit, "image_format": "png"}, tmp_path / "out"
    if way == "convert":
        flags = ["--resize", "24x20", "--fit", fit, "--image-format", "png"]
        assert convert("numpy", path, out, *flags) == 0
    elif way != "prepared":
        own = {"rlds": {"name": "fitted"}, "lerobot": {"fps": 5}}.get(way, {})
        labelled = episode | {"language_instruction": "go"}
        out = getattr(dl, f"write_{way}")([labelled], out, progress=False, **options, **own)
    read = dl.DLataset.from_path
    stored = read(path, **options) if way == "prepared" else read(out)
    stored = T.decode_images(next(stored.iterator()))
    for key, method in {"image": "lanczos3", "mask_image": "nearest"}.items():
        expected = T.process_images(episode, key, size=(24, 20), fit=fit, method=method)[key]
        assert gap(stored[key], expected) <= 1, key


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_video_is_fitted_before_it_is_encoded(fit, tmp_path):
    given = {"image": noise(2, 60, 100, 3), "language_instruction": "go"}
    options = {"fps": 5, "resize": 64, "fit": fit, "progress": False}
    exact = dl.write_lerobot([given], tmp_path / "png", image_format="png", **options)
    exact = dl.DLataset.from_path(exact)
    videos = [
        Path(dl.write_lerobot(episodes, tmp_path / name, **options)).rglob("*.mp4")
        for name, episodes in {"at once": [given], "in turn": exact}.items()
    ]
    assert next(videos[0]).read_bytes() == next(videos[1]).read_bytes()


def test_mistakes(tmp_path):
    x = {"image": noise(8, 8, 3)}
    rotation = {"random_rotation": [-5], "augment_order": ["random_rotation"]}
    for options, message in [
        ({"size": (4, 4), "fit": "letterbox"}, "fit must be one of"),
        ({"fit": "pad"}, "needs a size"),
        ({"method": "cubic"}, "method must be one of"),
        ({"augment": rotation}, "max_degrees from 0 to 180"),
    ]:
        with pytest.raises(ValueError, match=message):
            T.process_images(x, **options)
