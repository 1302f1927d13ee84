"""Reads the `size` and `augment` of images into steps, for TensorFlow, NumPy and JAX alike."""

import collections
import difflib
import enum
import hashlib
import inspect
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._base import selection
from dlimp._base.autograph import never_converted
from dlimp._base.notices import warn_once
from dlimp._base.trees import Path
from dlimp._numeric.boxes import FITS

ORDER, CROP = "augment_order", "random_resized_crop"
# These are repeated in csrc/augment.h.
_MAX_STEPS, _CROP_STEP = 16, -1


# The values of both enums are repeated in csrc/render.h.
class Sampler(enum.IntEnum):
    NONE = 0
    BILINEAR = 1  # as tf.image.crop_and_resize
    LANCZOS3 = 2  # as tf.image.resize with antialiasing
    TRIANGLE = 3  # the same with its bilinear method, and as Pillow's


class Adjustment(enum.IntEnum):
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3


# The methods of resizing that the native kernel has.
SAMPLERS = {"lanczos3": Sampler.LANCZOS3, "bilinear": Sampler.TRIANGLE}


@dataclass(frozen=True)
class Jitter:
    adjustment: Adjustment
    low: float
    high: float

    @never_converted
    def amount(self, quantile: Any) -> Any:
        return quantile * (self.high - self.low) + self.low


@dataclass(frozen=True)
class Crop:
    scale: tuple[float, float]
    ratio: tuple[float, float]


@dataclass(frozen=True)
class Flip:
    # 0 is the height.
    axis: int


@dataclass(frozen=True)
class QuarterTurns:
    pass


@dataclass(frozen=True)
class Rotation:
    max_degrees: float


def crop(scale: Any, ratio: Any) -> Crop:
    drawn = Crop(_interval("scale", scale), _interval("ratio", ratio))
    if min(drawn.scale + drawn.ratio) == 0:
        raise ValueError(f"scale and ratio must be above 0, got {scale} and {ratio}")
    return drawn


def _shift(adjustment: Adjustment, max_delta: float, limit: float) -> Jitter:
    max_delta = float(max_delta)
    if not (math.isfinite(max_delta) and 0 <= max_delta <= limit):
        raise ValueError(f"max_delta must be finite and from 0 to {limit}, got {max_delta}")
    return Jitter(adjustment, -max_delta, max_delta)


def _interval(name: str, bounds: Any) -> tuple[float, float]:
    values = [float(bound) for bound in bounds] if hasattr(bounds, "__len__") else []
    if len(values) != 2 or not 0 <= values[0] <= values[1] < math.inf:
        raise ValueError(f"{name} must be two numbers with 0 <= low <= high, got {bounds}")
    return values[0], values[1]


def _factor(adjustment: Adjustment, lower: float, upper: float) -> Jitter:
    return Jitter(adjustment, *_interval("lower and upper", (lower, upper)))


def rotation(max_degrees: float) -> Rotation:
    if not 0 <= float(max_degrees) <= 180:
        raise ValueError(f"random_rotation takes max_degrees from 0 to 180. Got {max_degrees}")
    return Rotation(float(max_degrees))


# For each built-in op, from its arguments to what it draws.
_DRAWS: dict[str, Callable[..., Any]] = {
    CROP: crop,
    "random_brightness": lambda max_delta: _shift(Adjustment.BRIGHTNESS, max_delta, math.inf),
    "random_contrast": lambda lower, upper: _factor(Adjustment.CONTRAST, lower, upper),
    "random_saturation": lambda lower, upper: _factor(Adjustment.SATURATION, lower, upper),
    "random_hue": lambda max_delta: _shift(Adjustment.HUE, max_delta, 0.5),
    "random_flip_left_right": lambda: Flip(1),
    "random_flip_up_down": lambda: Flip(0),
    "random_rot90": lambda: QuarterTurns(),
    "random_rotation": rotation,
}
# The TensorFlow ops by name, which users know as `AUGMENT_OPS`, and those that it began with. Both
# are empty until TensorFlow is used.
OPS: dict[str, Callable[..., Any]] = {}
BUILT_IN: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    salt: str
    # None for a user's own op, and for one with tensors as arguments. Only TensorFlow runs those.
    draw: Jitter | Crop | Flip | QuarterTurns | Rotation | None

    @property
    def is_fused(self) -> bool:
        """Whether it can share one pass over the image with its neighbours."""
        return isinstance(self.draw, Jitter | Crop | Flip)


@never_converted
def as_pair(size: Any) -> Any:
    is_side = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    return [size, size] if is_side else size


@never_converted
def by_glob(size: Any, augment: Any) -> dict[str, Mapping[str, Any]]:
    """Both as `{glob: setting}`, under their names."""
    is_one = not augment or not {ORDER, *_DRAWS, *OPS}.isdisjoint(dict(augment))
    return {
        "size": size if selection.is_mapping(size) else {"*": size},
        "augment": {"*": augment} if is_one else augment,
    }


@never_converted
def by_camera(paths: Collection[Path], size: Any, augment: Any) -> dict[Path, tuple[Any, Any]]:
    """The size and the configuration of the first globs that fit each path, or else None."""

    def first(settings: Mapping[str, Any], path: Path) -> Any:
        return next((v for glob, v in settings.items() if selection.fitting(glob, [path])), None)

    sizes, configs = by_glob(size, augment).values()
    return {path: (as_pair(first(sizes, path)), first(configs, path)) for path in paths}


@never_converted
def require_cameras(paths: Collection[Path], size: Any, augment: Any) -> None:
    for name, settings in by_glob(size, augment).items():
        for glob in (glob for glob in dict(settings) if not selection.fitting(glob, paths)):
            keys = ["/".join(path) for path in paths]
            raise ValueError(f"process_images: {glob!r} in `{name}` matches none of {keys}.")


@never_converted
def order_of(config: Mapping[str, Any]) -> list[str]:
    order = (config := dict(config)).pop(ORDER, None)
    if isinstance(order, str):
        raise ValueError(f"{ORDER} must list the ops to run, from {list(_DRAWS)}. Got {order!r}.")
    return list(config if order is None else order)


@never_converted
def read_steps(config: Mapping[str, Any]) -> list[Step]:
    order, config, known = order_of(config), dict(config), OPS or _DRAWS
    for name in (name for name in order if name not in known):
        raise ValueError(
            f"Unknown augmentation {name!r}. Use one of {sorted(known)}, or add yours to "
            "dlimp.augmentations.AUGMENT_OPS."
        )
    bare = [name for name in order if name not in config]
    for name in (name for name in config if name not in (ORDER, *order)):
        meant = difflib.get_close_matches(name, bare, n=1, cutoff=0.85)
        if meant and name not in known:
            raise ValueError(f"Unknown augmentation {name!r}. Did you mean {meant[0]!r}?")
        warn_once(f"{name!r} has arguments but is not in {ORDER}, so it does not run.")
    uses: collections.Counter[str] = collections.Counter()
    steps = []
    for name in order:
        uses[name] += 1
        steps.append(_read_step(name, config.get(name), salt=f"{name} {uses[name]}"))
    return steps


def _read_step(name: str, arguments: Any, salt: str) -> Step:
    args, kwargs = (), {}
    if selection.is_mapping(arguments):
        kwargs = dict(arguments)
    elif arguments is not None:
        args = tuple(arguments) if hasattr(arguments, "__len__") else (arguments,)
    # By its function, so that an op which a user has replaced runs as written.
    original = next((n for n, op in BUILT_IN.items() if op is OPS[name]), None) if OPS else name
    if original is None or is_dynamic([args, kwargs]):
        return Step(name, args, kwargs, salt, None)
    try:
        return Step(name, args, kwargs, salt, _DRAWS[original](*args, **kwargs))
    except (TypeError, ValueError) as error:
        parameters = ", ".join(inspect.signature(_DRAWS[original]).parameters)
        cause = str(error).replace("<lambda>()", "it")
        raise ValueError(f"{name}({parameters}) cannot take {arguments!r}: {cause}.") from None


def is_dynamic(arguments: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(
        tf.is_symbolic_tensor(one) or isinstance(one, tf.Variable)
        for one in tf.nest.flatten(arguments)
    )


def require_built_in(steps: Sequence[Step], where: str) -> None:
    for step in (step for step in steps if step.draw is None):
        raise ValueError(
            f"The augmentation {step.name!r} is an op of your own, or has tensors as arguments, so "
            f"it cannot run in {where}. Leave it to process_images."
        )


@never_converted
def require_fixed_size(size: Any, steps: Sequence[Step]) -> None:
    is_oblong = size is not None and all(isinstance(s, int) for s in size) and size[0] != size[1]
    if is_oblong and any(isinstance(step.draw, QuarterTurns) for step in steps):
        raise ValueError(f"random_rot90 would turn {size} on its side. Use a square size.")


@never_converted
def in_order(steps: Sequence[Step], train: bool) -> tuple[Step | None, list[Step]]:
    """The crop that goes into the resize, and the steps after that.

    In training, an op that is not fused keeps its place before a crop.
    """
    leading = itertools.takewhile(lambda step: step.is_fused or not train, steps)
    crop = next((step for step in leading if isinstance(step.draw, Crop)), None)
    return crop, [step for step in steps if train and step is not crop]


@never_converted
def words_of(salt: str) -> list[int]:
    digest = hashlib.sha256(salt.encode()).digest()
    return [int.from_bytes(digest[i : i + 4], "little") & 2**31 - 1 for i in (0, 4)]


@never_converted
def salt_of_image(path: Path | None) -> str:
    """Keys with the same last name share their draws, and with None all keys do."""
    return "process_images" if path is None else f"process_images {selection.last_name(path)}"


@dataclass(frozen=True)
class NativeForm:
    """Colour steps after at most one crop, which one native call draws and renders."""

    steps: Sequence[Step]
    sampler: Sampler
    # None keeps that of the pixels.
    size: tuple[int, int] | None = None
    fit: str = "stretch"
    # It is applied to each seed first.
    salt: str | None = None

    @staticmethod
    @never_converted
    def can_run(steps: Sequence[Step]) -> bool:
        colours = steps[1:] if steps and isinstance(steps[0].draw, Crop) else steps
        return all(isinstance(step.draw, Jitter) for step in colours) and len(steps) <= _MAX_STEPS

    @staticmethod
    @never_converted
    def of(
        steps: Sequence[Step], train: bool, size: Any, fit: str, method: str, salt: str
    ) -> "NativeForm | None":
        """What `process_images` does to uint8, if one call can do that."""
        crop, remaining = in_order(steps, train)
        steps = [crop, *remaining] if crop else remaining
        is_known = method in SAMPLERS and all(isinstance(side, int) for side in size or ())
        if not (is_known and NativeForm.can_run(steps)):
            return None
        sampler = SAMPLERS[method] if crop or size else Sampler.NONE
        return NativeForm(steps, sampler, size, fit if size else "stretch", salt)

    @never_converted
    def arrays(self) -> dict[str, np.ndarray]:
        """As the structs of csrc/augment.h."""
        salt = words_of(self.salt) if self.salt else (0, 0)
        settings = [*(self.size or (0, 0)), self.sampler, FITS.index(self.fit), *salt]
        steps = [[getattr(s.draw, "adjustment", _CROP_STEP), *words_of(s.salt)] for s in self.steps]
        return {
            "settings": np.array(settings, np.int32),
            "steps": np.array(steps, np.int32),
            "ranges": np.array([_ranges(step.draw) for step in self.steps], np.float32),
        }


def _ranges(draw: Any) -> list[float]:
    if isinstance(draw, Jitter):
        return [draw.high - draw.low, draw.low, 0, 0]
    low, high = map(math.log, draw.ratio)
    return [draw.scale[1] - draw.scale[0], draw.scale[0], high - low, low]
