"""Augmentation in JAX and in the native op, against `process_images` and TensorFlow's own draws."""

import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dlimp as dl
import dlimp.jax
from dlimp import _native
from dlimp import transforms as T
from dlimp._cli.measuring import OPENVLA_AUGMENTATION as OPENVLA
from dlimp._media.augmentation import NativeForm
from dlimp._media.images import lossless

ARGUMENTS = {
    "random_resized_crop": {"scale": [0.3, 1], "ratio": [0.7, 1.4]},
    "random_brightness": [0.3],
    "random_contrast": [0.5, 1.5],
    "random_saturation": [0.2, 2],
    "random_hue": [0.5],
    "random_rotation": [30],
}
CROP, *COLOURS, ROTATION = ARGUMENTS
FLIPS = ["random_flip_left_right", "random_flip_up_down"]


def config_of(*order):
    return {
        **{name: ARGUMENTS[name] for name in order if name in ARGUMENTS},
        "augment_order": order,
    }


def batch_of(*shape, seed=0):
    random = np.random.default_rng(seed)
    seeds = random.integers(-(2**31), 2**31, (shape[0], 2)).astype(np.int32)
    return random.integers(0, 256, shape, np.uint8), seeds


def assert_close(found, expected, levels=2):
    assert (found.shape, found.dtype) == (expected.shape, np.asarray(expected).dtype)
    assert np.abs(np.float64(found) - np.float64(expected)).max() <= levels


@pytest.mark.exhaustive_but("order0-*", "order3-*")
@pytest.mark.parametrize(
    "order, shape, key",
    [
        ((CROP, *COLOURS), (8, 2, 20, 28, 3), "observation/wrist_image"),
        ((*COLOURS[::-1], *FLIPS, CROP, COLOURS[0]), (8, 20, 28, 4), None),
        ((ROTATION, CROP, "random_rot90", CROP), (8, 24, 24, 3), "image"),
        ((CROP, *COLOURS), (4, 9, 7, 1), "image"),
    ],
)
def test_it_agrees_with_process_images(order, shape, key):
    (images, seeds), config = batch_of(*shape), config_of(*order)
    frame = {key or "image": images, "_seed": seeds}
    expected = T.process_images(frame, augment=config, keys_identical=key is None)[key or "image"]
    augment = jax.jit(functools.partial(dlimp.jax.augment, config=config, key=key))
    assert_close(augment(images, seeds), expected)
    assert np.abs(np.int32(expected) - images).mean() > 20


@pytest.mark.exhaustive_but("axes1")
@pytest.mark.parametrize("axes", [(("a", "b"),), ("a", "b"), ("b",)])
def test_devices_exchange_nothing_and_call_no_host(axes):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    images, seeds = batch_of(4, 2, 12, 12, 3)
    config = config_of(CROP, *COLOURS, FLIPS[0], ROTATION, "random_rot90")
    places = [NamedSharding(mesh, PartitionSpec(*own)) for own in (axes, axes[:1])]
    given = jax.device_put([images, seeds], places)
    compiled = jax.jit(functools.partial(dlimp.jax.augment, config=config)).lower(*given).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective|callback", compiled.as_text())
    result = compiled(*given)
    assert result.sharding.is_equivalent_to(places[0], 5)
    frame = {"image": images, "_seed": seeds}
    assert_close(result, T.process_images(frame, augment=config, keys_identical=True)["image"])


def test_a_recipe_leaves_its_augmentation_to_the_device():
    images, seeds = batch_of(4, 16, 16, 3)
    strings = np.array([b"", *map(lossless, images[1:])], object)
    frame = {"image": strings, "still_image": images, "_seed": seeds}
    frame["depth_image"] = np.uint16(images[..., :1]) * 9
    augment = {"still*": None, "*": config_of(CROP, FLIPS[0], *COLOURS)}
    recipe = dl.Recipe(images={"size": (16, 16), "augment": augment, "method": "bilinear"})
    plain = tf.nest.map_structure(np.asarray, recipe.train(frame, augment=False))
    assert (plain["image"][1:] == images[1:]).all()
    found = jax.jit(recipe.augment)(plain)
    tf.nest.map_structure(assert_close, found, recipe.train(frame))
    assert not found["image"][0].any()


def test_mistakes(monkeypatch):
    images, seeds = batch_of(4, 6, 8, 3)
    monkeypatch.setitem(dl.augmentations.AUGMENT_OPS, "own", lambda image, seed: image)
    for message, arguments in {
        "takes uint8": (images / 255, seeds, OPENVLA),
        "need integer seeds": (images, seeds[:3], OPENVLA),
        "'own' is an op of your own": (images, seeds, config_of("own")),
        "on its side": (images, seeds, config_of("random_rot90")),
    }.items():
        with pytest.raises(ValueError, match=message):
            dlimp.jax.augment(*arguments)
    with pytest.raises(ValueError, match="needs the recipe's images and `_seed`"):
        dl.Recipe(images={"augment": OPENVLA}).augment({"image": images})


@pytest.mark.skipif(bool(_native.reason_unused()), reason="needs the native kernels")
@hypothesis.given(
    sides=st.lists(st.integers(1, 40), min_size=4, max_size=4),
    order=st.lists(st.sampled_from([CROP, *COLOURS]), unique=True),
    fit=st.sampled_from(["stretch", "pad", "crop"]),
    method=st.sampled_from(["lanczos3", "bilinear"]),
    train=st.booleans(),
    is_raw=st.booleans(),
)
def test_the_native_draws_are_those_of_tensorflow(sides, order, fit, method, train, is_raw):
    images, seeds = batch_of(2, *sides[:2], 3, seed=sum(sides))
    frame = {"image": [*map(lossless, images), b""][-2:] if is_raw else images, "_seed": seeds}
    config = config_of(*order)

    def results():
        options = {"size": sides[2:], "augment": config, "fit": fit, "method": method}
        processed = T.process_images(frame, train=train, **options)["image"]
        return processed, T.augment_image(images[0], np.int64(seeds[0]) * 2**20, **config)

    found = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NativeForm, "can_run", lambda _: False)
        tf.nest.map_structure(np.testing.assert_array_equal, found, results())
