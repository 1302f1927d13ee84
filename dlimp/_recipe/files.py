"""A recipe as JSON."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from dlimp._base.arguments import positive_number
from dlimp._base.schema import Encoding, Offsets
from dlimp._base.selection import is_mapping
from dlimp._recipe.layout import Label, Layout
from dlimp._statistics import files
from dlimp._statistics.statistics import Statistics

# Version 2 adds the names of datasets, the whole preparation of images, usable ranges and the rate.
_KIND, _VERSIONS = "dlimp recipe", (1, 2)
_CAMERA = ("dtype", "height", "width", "channels")
STEPS = ("images", "relative", "normalize")


def as_plain(value: Any) -> Any:
    """A copy in JSON's own types, so that a recipe acts the same before and after it is saved."""
    if is_mapping(value):
        return {str(key): as_plain(value[key]) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, list | tuple | range):
        return list(map(as_plain, value))
    return np.asarray(value).tolist() if hasattr(value, "dtype") else value


def write(path: Any, steps: Mapping[str, Any], statistics: Any, layout: Layout) -> None:
    for name, step in steps.items():
        try:
            json.dumps(step)
        except TypeError as error:
            raise ValueError(
                f"The recipe's {name} cannot be saved: {error}. Use only numbers, text, lists and "
                "dicts, such as a glob in place of a function."
            ) from None
    cameras = [
        {
            key: {name: getattr(one, name) for name in _CAMERA} | one.preparation()
            for key, one in own.items()
        }
        for own in layout.cameras
    ]
    frames = {
        "dtypes": layout.dtypes,
        "offsets": {k: o.steps if o.has_axis else o.steps[0] for k, o in layout.offsets.items()},
        "padded": layout.padded,
        "shapes": layout.shapes,
        "cameras": cameras,
        "datasets": [{"name": n, "folder": f, "table": t} for n, f, t in layout.labels],
        "used": layout.used,
        "rate": layout.rate,
        "is_resampled": layout.is_resampled,
    }
    content = {"kind": _KIND, "format_version": _VERSIONS[-1], **steps, "frames": frames}
    files.write(path, {**content, "statistics": as_plain(statistics)})


def parse(content: Any, path: str) -> tuple[dict[str, Any], Layout]:
    """The arguments of a `Recipe`, and its layout."""
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError("it is no recipe. Statistics alone open with Statistics.load.")
    if (version := content.get("format_version")) not in _VERSIONS:
        raise ValueError(
            f"it has format_version {version!r}, not in {_VERSIONS}. Upgrade dlimp, or correct it."
        )
    if missing := [name for name in STEPS if name not in content]:
        raise ValueError(f"it lacks {missing}. To leave a step out, set it to null.")

    def statistics(stored: Any) -> Any:
        if isinstance(stored, list):
            return list(map(statistics, stored))
        return None if stored is None else Statistics(*files.parse(stored, path))

    frames = content["frames"]
    layout = Layout(
        {key: np.dtype(name).name for key, name in frames["dtypes"].items()},
        {
            key: Offsets(_whole(np.ravel(steps).tolist()), isinstance(steps, list))
            for key, steps in frames["offsets"].items()
        },
        {key: _whole(shape) for key, shape in frames["padded"].items()},
        [
            {key: None if shape is None else _whole(shape) for key, shape in own.items()}
            for own in frames["shapes"]
        ],
        [
            {
                key: Encoding(**{name: one[name] for name in _CAMERA}).with_preparation(one)
                for key, one in own.items()
            }
            for own in frames["cameras"]
        ],
        [Label(one["name"], one["folder"], one["table"]) for one in frames.get("datasets", ())],
        [dict(zip(own, _whole(own.values()), strict=True)) for own in frames.get("used", ())],
        None if frames.get("rate") is None else positive_number("rate", frames["rate"]),
        bool(frames.get("is_resampled")),
    )
    steps = {name: content[name] for name in STEPS}
    return {**steps, "statistics": statistics(content["statistics"])}, layout


def _whole(numbers: Any) -> tuple[Any, ...]:
    if not all(number is None or type(number) is int for number in numbers):
        raise ValueError(f"the shapes and offsets under frames are whole numbers. Got {numbers}.")
    return tuple(numbers)
