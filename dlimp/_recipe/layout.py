"""What the frames looked like in training, so that a robot's own can be given the same form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dlimp._base import storage
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding, Member, Offsets
from dlimp._statistics.scaling import used_width
from dlimp._statistics.statistics import Statistics

Shape = tuple[int, ...]


class Label(NamedTuple):
    """Of a dataset. The digests of its folder and of its table tell namesakes apart."""

    name: str | None
    folder: str | None = None
    table: str | None = None

    @staticmethod
    def of(members: Sequence[Member]) -> "Label":
        name, *others = dict.fromkeys(member.name for member in members)
        table = members[0].digest if len(members) == 1 else None
        if others or name is None:
            return Label(None, None, table)
        return Label(name.text, name.folder and storage.digest_of(name.folder), table)


@dataclass(frozen=True)
class Layout:
    """All by key. A shape is that of one step, without any window."""

    dtypes: Mapping[str, str] = field(default_factory=dict)
    offsets: Mapping[str, Offsets] = field(default_factory=dict)
    # Of the keys that `align_datasets` filled in or widened.
    padded: Mapping[str, Shape] = field(default_factory=dict)
    # For each dataset, the shapes before that. None for a key that it lacks.
    shapes: Sequence[Mapping[str, Shape | None]] = ()
    # For each dataset, its images as they were stored.
    cameras: Sequence[Mapping[str, Encoding]] = ()
    # For each dataset, what it is known by. Without these, datasets go by their position.
    labels: Sequence[Label] = ()
    # For each dataset, the least widths of the keys whose statistics may be padded with zeros.
    used: Sequence[Mapping[str, int | None]] = ()
    # How many steps of a window make a second, and whether `rate=` has said so.
    rate: float | None = None
    is_resampled: bool = False

    @staticmethod
    def implied_by(statistics: Sequence[Statistics]) -> "Layout":
        """As far as that can be told without seeing the frames."""
        shapes = [
            {key: np.shape(next(iter(one[key].values()))) for key in one._keys}
            for one in statistics
        ]
        padded = {}
        for key in {key for own in shapes for key in own}:
            found = {own[key] for own in shapes if key in own}
            if len(found) > 1 and len(set(map(len, found))) == 1:
                padded[key] = tuple(map(max, zip(*found, strict=True)))
        used = [{key: used_width(one[key]) for key in one._keys} for one in statistics]
        return Layout(padded=padded, shapes=shapes, used=used)

    def cameras_of(self, dataset: int) -> Mapping[str, Encoding]:
        return self.cameras[min(dataset, len(self.cameras) - 1)] if self.cameras else {}

    def used_width(self, key: str, dataset: int) -> int | None:
        return self.used[min(dataset, len(self.used) - 1)].get(key) if self.used else None

    def shapes_of(self, dataset: int) -> Mapping[str, Shape | None]:
        return self.shapes[min(dataset, len(self.shapes) - 1)] if self.shapes else {}

    def cropped(self, value: np.ndarray, key: str, dataset: int, *, is_predicted: bool) -> Any:
        """In the dataset's own shape. A model may have padded its output further."""
        own = self.shapes_of(dataset).get(key)
        if not own:
            return value
        given, widest = value.shape[-len(own) :], self.padded.get(key, own)
        used = self.used_width(key, dataset) or own[-1]
        if len(given) == len(own) and given[:-1] == own[:-1] and used <= given[-1] < own[-1]:
            return value
        if given not in (own, widest):
            is_wider = len(given) == len(own) and given[:-1] == own[:-1] and given > widest
            fault = (
                f"Key {key!r} has shape {value.shape}, but in dataset {dataset} it ends in {own}."
            )
            if not (is_predicted and is_wider):
                raise ValueError(f"{fault} Check dataset=, and the recipe's robot and horizon.")
            warn_once(f"{fault} The rest is taken for padding. Cut it off to say that it is.")
        return cut(value, own)

    def blank(self, key: str) -> np.ndarray:
        """What `align_datasets` gives a dataset that lacks the key."""
        offsets = self.offsets.get(key)
        window = [len(offsets.steps)] if offsets and offsets.has_axis else []
        fill = b"" if self.dtypes[key] == "object" else 0
        return np.full([*window, *self.padded[key]], fill, self.dtypes[key])

    def widened(self, value: np.ndarray, key: str) -> np.ndarray:
        wide = self.padded[key]
        added = [(0, a - b) for a, b in zip(wide[::-1], value.shape[::-1], strict=False)][::-1]
        if not any(after for _, after in added):
            return value
        return np.pad(value, [(0, 0)] * (value.ndim - len(wide)) + added)

    def presence(self, key: str, dataset: int) -> np.ndarray:
        own = self.shapes_of(dataset).get(key)
        if len({shapes.get(key) for shapes in self.shapes} - {None} | {self.padded[key]}) == 1:
            return np.array(own is not None)
        return self.widened(np.ones([0] * len(self.padded[key]) if own is None else own, bool), key)


def cut(value: Any, shape: Shape) -> Any:
    """Without what lies beyond `shape` in its last axes."""
    return value[(..., *map(slice, shape))]
