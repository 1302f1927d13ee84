import numpy as np
import pytest
import tensorflow as tf
from factories import encode, gap, in_graph, noise
from hypothesis import given, settings
from hypothesis import strategies as st

from dlimp import _native, utils

sides = st.one_of(st.integers(1, 40), st.sampled_from([64, 127, 224, 300]))


def stock(image, size, method="lanczos3"):
    resized = tf.image.resize(image, size, method, antialias=True)
    return np.clip(np.round(resized), 0, 255)


@settings(max_examples=150)
@given(shape=st.tuples(sides, sides, st.integers(1, 5)), size=st.tuples(sides, sides))
def test_within_one_level_of_stock(kernels, shape, size):
    image = noise(*shape)
    resized = utils.resize_image(image, size)
    assert resized.dtype == tf.uint8
    assert gap(resized, stock(image, size)) <= 1


def test_rounding_is_unbiased(kernels):
    image = noise(256, 256, 3)
    assert np.mean(utils.resize_image(image, (224, 224)) != stock(image, (224, 224))) < 0.01
    assert gap(utils.resize_image(image, (256, 256)), image) == 0


@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3)])
def test_leading_axes_and_dynamic_shapes(kernels, leading):
    images = noise(*leading, 9, 11, 3)
    expected = np.reshape(
        [stock(i, (5, 7)) for i in images.reshape(-1, 9, 11, 3)], (*leading, 5, 7, 3)
    )
    assert gap(utils.resize_image(images, np.array([5, 7])), expected) <= 1
    assert gap(in_graph(utils.resize_image, images, [5, 7], shapes=[None, [2]]), expected) <= 1
    assert gap(in_graph(lambda x, h: utils.resize_image(x, (h, 7)), images, 5), expected) <= 1
    spec = tf.TensorSpec([*leading, None, None, 3], tf.uint8)
    traced = tf.function(lambda x: utils.resize_image(x, [5, 7])).get_concrete_function(spec)
    assert traced.output_shapes == expected.shape
    assert any(op.type == "DlimpRender" for op in traced.graph.get_operations()) == (
        kernels == "native"
    )


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest", "area"])
def test_other_methods(method):
    image = noise(20, 30, 3)
    assert gap(utils.resize_image(image, (8, 9), method=method), stock(image, (8, 9), method)) == 0


@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 1), (2, 9, 11, 1)])
def test_depth(shape):
    depth = np.random.default_rng(0).uniform(0, 5000, shape).astype(np.float32)
    expected = tf.image.resize(
        depth[..., None] if len(shape) == 2 else depth, (4, 5), antialias=True
    )
    expected = expected[..., 0] if len(shape) == 2 else expected
    assert gap(utils.resize_depth_image(depth, (4, 5)), expected) < 1e-2
    assert (
        gap(in_graph(lambda d: utils.resize_depth_image(d, (4, 5)), depth, shapes=[None]), expected)
        < 1e-2
    )
    whole = utils.resize_depth_image(depth.astype(np.uint16), (4, 5))
    assert whole.dtype == tf.uint16 and gap(whole, expected) < 1.5


def test_read_resize_encode_image(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 256, 4, dtype=np.uint8)[:, None, None], (64, 48, 3))
    (tmp_path / "a.jpg").write_bytes(encode(ramp, "JPEG"))
    encoded = utils.read_resize_encode_image(tmp_path / "a.jpg", (32, 16))
    assert gap(tf.io.decode_jpeg(encoded), stock(ramp, (32, 16))) <= 4


@pytest.mark.parametrize(
    "size", [0, (5,), (5, 5, 5), (0, 5), (-1, 5), (2.5, 5), (5, 10**6), (60000, 60000)]
)
def test_bad_sizes(kernels, size):
    with pytest.raises(ValueError, match=r"size must|over the limit"):
        utils.resize_image(noise(4, 4, 3), size)


@pytest.mark.parametrize(
    "image", [noise(4, 4), noise(0, 4, 3), noise(4, 4, 0), np.zeros((4, 4, 3))]
)
def test_bad_images(kernels, image):
    with pytest.raises(ValueError, match=r"must have shape|takes uint8"):
        utils.resize_image(image, (2, 2))
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        in_graph(lambda x: utils.resize_image(x, (2, 2)), image, shapes=[None])


@pytest.mark.parametrize("kernels", ["native"], indirect=True)
@pytest.mark.parametrize(
    "change",
    [
        {"images": noise(4, 4)},
        {"images": noise(2, 0, 4, 3)},
        {"images": noise(4, 4, 5), "adjustments": [3], "amounts": [0.1]},
        {"size": [1, 2, 3]},
        {"size": [-1, 2]},
        {"size": [2**31 - 1, 2**31 - 1]},
        {"sampler": 7},
        {"sampler": 0},
        {"sampler": [1, 1]},
        {"boxes": [0.0, 0.0, 1.0]},
        {"boxes": [0.0, 0.0, 1.0, np.nan]},
        {"boxes": [0.0, 0.0, 1.0, 1e6]},
        {"boxes": [0.5, 0.0, 0.5, 1.0]},
        {"adjustments": [9]},
        {"adjustments": [0, 0]},
        {"amounts": [np.inf]},
    ],
)
def test_the_op_refuses_bad_inputs(kernels, change):
    good = {
        "images": noise(4, 4, 3),
        "size": [2, 2],
        "sampler": 2,
        "boxes": [0.0, 0.0, 1.0, 1.0],
        "adjustments": [0],
        "amounts": [0.1],
        "out_type": tf.uint8,
    }
    assert _native.op("dlimp_render")(**good).shape == (2, 2, 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        _native.op("dlimp_render")(**good | change)


def test_without_the_kernels_the_twin_runs_and_says_so(monkeypatch):
    monkeypatch.delenv("DLIMP_NATIVE", raising=False)
    monkeypatch.setattr(_native, "_library", None)
    monkeypatch.setattr(_native, "_load_failure", "the kernels were not built")
    with pytest.warns(UserWarning, match="were not built"):
        assert gap(utils.resize_image(noise(9, 9, 3), (4, 4)), stock(noise(9, 9, 3), (4, 4))) <= 1
