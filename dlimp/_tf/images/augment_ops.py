"""The augmentations by name, and the reading of a configuration into steps."""

import collections
import difflib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dlimp._base.notices import warn_once
from dlimp._base.selection import is_mapping
from dlimp._tf import seeds
from dlimp._tf.graph import without_autograph
from dlimp._tf.images import draws, tf_fallback
from dlimp._tf.images.render import as_images
from dlimp._tf.images.resize import restored


@without_autograph
def random_resized_crop(image: Any, scale: Any, ratio: Any, seed: Any) -> tf.Tensor:
    """Crops a random box and samples it back to the image's size, as float32.

    The box's share of the area is uniform in `scale`, and its aspect, relative to the image's, is
    log-uniform in `ratio`. Each image of a batch gets its own box.
    """
    image = as_images(image)
    boxes = draws.crop(scale, ratio).boxes(image, tf.convert_to_tensor(seed))
    cropped = tf_fallback.as_batch(lambda batch: tf_fallback.crop(batch, boxes), image)
    cropped.set_shape(image.shape)
    return cropped


@without_autograph
def random_rot90(image: Any, seed: Any) -> tf.Tensor:
    """Rotates by 0 to 3 quarter turns."""
    image = as_images(image)
    turns = tf.random.stateless_uniform([], seed, 0, 4, tf.int32)
    rotated = tf_fallback.as_batch(lambda batch: tf.image.rot90(batch, turns), image)
    if image.shape.rank is not None:
        side = image.shape[-2] if image.shape[-3] == image.shape[-2] else None
        rotated.set_shape([*image.shape[:-3], side, side, image.shape[-1]])
    return rotated


@without_autograph
def random_rotation(image: Any, max_degrees: Any, seed: Any) -> tf.Tensor:
    """Turns each image about its centre, by an angle that is uniform within `max_degrees`.

    It samples bilinearly, keeps the size and dtype, and leaves the corners black.
    """
    image = as_images(image)
    if not _is_dynamic(max_degrees) and not 0 <= float(max_degrees) <= 180:
        raise ValueError(f"random_rotation takes max_degrees from 0 to 180. Got {max_degrees}.")
    shares = seeds.uniform([draws.count_of(image)], tf.convert_to_tensor(seed)) * 2 - 1
    angles = shares * tf.cast(max_degrees, tf.float32) * (math.pi / 180)
    turned = tf_fallback.as_batch(lambda batch: tf_fallback.rotate(batch, angles), image)
    return restored(turned, image, None)


AUGMENT_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "random_resized_crop": random_resized_crop,
    "random_brightness": tf.image.stateless_random_brightness,
    "random_contrast": tf.image.stateless_random_contrast,
    "random_saturation": tf.image.stateless_random_saturation,
    "random_hue": tf.image.stateless_random_hue,
    "random_flip_left_right": tf.image.stateless_random_flip_left_right,
    "random_flip_up_down": tf.image.stateless_random_flip_up_down,
    "random_rot90": random_rot90,
    "random_rotation": random_rotation,
}
"""The ops by name. Each is called as `op(image, *args, seed=seed, **kwargs)`."""

# Keyed by function rather than name, so that an entry which a user replaces runs as written.
_DRAWS: list[tuple[Any, Callable[..., Any]]] = [
    (random_resized_crop, draws.crop),
    (tf.image.stateless_random_brightness, draws.brightness),
    (tf.image.stateless_random_contrast, draws.contrast),
    (tf.image.stateless_random_saturation, draws.saturation),
    (tf.image.stateless_random_hue, draws.hue),
    (tf.image.stateless_random_flip_left_right, draws.flip_left_right),
    (tf.image.stateless_random_flip_up_down, draws.flip_up_down),
]


@dataclass(frozen=True, eq=False)
class Step:
    function: Callable[..., tf.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    salt: str
    # None for an op that has to run as written.
    draw: draws.Jitter | draws.Crop | draws.Flip | None

    def run(self, image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return self.function(image, *self.args, seed=seed, **self.kwargs)


@without_autograph
def read_steps(config: Mapping[str, Any]) -> list[Step]:
    config = dict(config)
    order = config.pop("augment_order", None)
    if order is None or isinstance(order, str):
        raise ValueError(
            f"augment_order must list the ops to run, from {sorted(AUGMENT_OPS)}. Got {order!r}."
        )
    order = list(order)
    for name in order:
        if name not in AUGMENT_OPS:
            raise ValueError(
                f"Unknown augmentation {name!r}. Use one of {sorted(AUGMENT_OPS)}, or add yours to "
                f"dlimp.augmentations.AUGMENT_OPS."
            )
    unused = [name for name in config if name not in order]
    bare = [name for name in order if name not in config]
    for name in unused:
        meant = difflib.get_close_matches(name, bare, n=1, cutoff=0.85)
        if meant and name not in AUGMENT_OPS:
            raise ValueError(f"Unknown augmentation {name!r}. Did you mean {meant[0]!r}?")
        warn_once(f"{name!r} has arguments but is not in augment_order, so it does not run.")
    uses: collections.Counter[str] = collections.Counter()
    steps = []
    for name in order:
        uses[name] += 1
        steps.append(_read_step(name, config.get(name), salt=f"{name} {uses[name]}"))
    return steps


def _read_step(name: str, arguments: Any, salt: str) -> Step:
    args, kwargs = (), {}
    if is_mapping(arguments):
        kwargs = dict(arguments)
    elif arguments is not None:
        args = tuple(arguments) if hasattr(arguments, "__len__") else (arguments,)
    function = AUGMENT_OPS[name]
    describe = next((draw for built_in, draw in _DRAWS if built_in is function), None)
    if describe is None or any(map(_is_dynamic, tf.nest.flatten([args, kwargs]))):
        return Step(function, args, kwargs, salt, None)
    try:
        return Step(function, args, kwargs, salt, describe(*args, **kwargs))
    except (TypeError, ValueError) as error:
        parameters = ", ".join(inspect.signature(describe).parameters)
        raise ValueError(f"{name}({parameters}) cannot take {arguments!r}: {error}.") from None


def _is_dynamic(argument: Any) -> bool:
    return tf.is_symbolic_tensor(argument) or isinstance(argument, tf.Variable)
