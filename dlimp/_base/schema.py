"""What a dataset holds: its fields, and what is known of the robot that recorded them."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dlimp._base.corrections import Turn
from dlimp._base.keys import Key
from dlimp._base.names import DatasetName


@dataclass(frozen=True)
class Encoding:
    """What the images in a key's strings decode to. None is a side that is not known."""

    dtype: str = "uint8"
    height: int | None = None
    width: int | None = None
    channels: int | None = None
    # The shape of one stored image, for padding where the shape is not declared.
    sample_shape: tuple[int, int, int] = field(default=(0, 0, 3), compare=False)
    # For strings that are all `""`, which fit any other encoding.
    is_padding: bool = False
    # Whether `channels` is what a caller asks for, at any loss, and not what the images hold.
    is_forced: bool = False
    # What the loader did to the recorded images, and a robot must repeat: how it turned them, how
    # it fitted them to this size, and the quality at which it stored them as 4:4:4 JPEGs.
    turn: Turn = field(default_factory=Turn)
    fit: str | None = None
    jpeg_quality: int | None = None
    # The filter of that fitting, unless it was Lanczos3.
    method: str | None = None
    # About how long one of the strings is once it is fetched, or 0 if that is not known.
    string_bytes: int = field(default=0, compare=False)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.height, self.width, self.channels)

    def preparation(self) -> dict[str, Any]:
        """As tables and recipes store it. What was not done is left out."""
        turn = self.turn and self.turn.to_json()
        done = {"fit": self.fit, "jpeg_quality": self.jpeg_quality, "turn": turn}
        done["method"] = self.method
        return {name: value for name, value in done.items() if value}

    def with_preparation(self, stored: Mapping[str, Any]) -> "Encoding":
        done: Any = {name: stored.get(name) for name in ("fit", "jpeg_quality", "method")}
        return replace(self, turn=Turn.from_json(stored.get("turn")), **done)

    def __str__(self) -> str:
        return f"{self.dtype} images of shape {list(self.shape)}"


@dataclass(frozen=True)
class Leaf:
    """The shape and dtype of a key's values. Strings are objects, and None is an unknown side."""

    # None if even the rank is unknown.
    shape: Any
    dtype: np.dtype
    is_ragged: bool = False

    @staticmethod
    def of(value: Any) -> "Leaf":
        """For an array of any library, or a spec of one."""
        dtype = np.dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))
        shape = None if getattr(value.shape, "rank", 0) is None else tuple(value.shape)
        return Leaf(shape, dtype, hasattr(value, "ragged_rank"))

    def __str__(self) -> str:
        return f"{'string' if self.dtype == object else self.dtype.name} {self.shape}"


@dataclass(frozen=True)
class Offsets:
    """Those of a key's window. A single integer shifts the key, and adds no axis."""

    steps: tuple[int, ...]
    has_axis: bool = True
    # How many of them make a second, if that is known, and whether `rate=` has said so.
    rate: float | None = field(default=None, compare=False)
    is_resampled: bool = field(default=False, compare=False)
    # Whether the values are interpolated with no regard to any rotations in them.
    is_linear: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Member:
    """A dataset that frames come from."""

    name: DatasetName | None
    # For a table: its digest, and the images under its keys, which a mixture blurs.
    digest: str | None = None
    cameras: tuple[tuple[str, Encoding], ...] = ()


@dataclass(frozen=True)
class Mixture:
    """For each value of `_dataset_index`, the datasets that its frames may come from."""

    members: tuple[tuple[Member, ...], ...]


# The attribute under which a traced tensor carries its `Encoding`, `Offsets` or `Mixture`.
TAG = "_dlimp_encoding"
# Those of this process's pipelines of tables, by id, for frames that have left their pipeline.
MIXTURES: weakref.WeakValueDictionary[int, Mixture] = weakref.WeakValueDictionary()
# A batch may outlive its pipeline, so this keeps the latest of them alive.
LATEST_MIXTURE: list[Mixture] = []


def common(encodings: Iterable[Any]) -> Any:
    """What holds for every one of `encodings`."""
    encodings = list(encodings)
    if encodings and isinstance(encodings[0], Offsets):
        return encodings[0] if len(set(encodings)) == 1 else None
    if mixtures := [one.members for one in encodings if isinstance(one, Mixture)]:
        mixtures += [((Member(None),),)] * (len(mixtures) < len(encodings))
        by_index = itertools.zip_longest(*mixtures, fillvalue=())
        return Mixture(tuple(tuple(dict.fromkeys(sum(members, ()))) for members in by_index))
    known = [encoding for encoding in encodings if isinstance(encoding, Encoding)]
    if not known or len(known) < len(encodings):
        return None
    real = [encoding for encoding in known if not encoding.is_padding] or known
    if len({encoding.dtype for encoding in real}) > 1:
        return None
    axes = zip(*(encoding.shape for encoding in real), strict=True)
    height, width, channels = (sides[0] if len(set(sides)) == 1 else None for sides in axes)
    first, *others = (encoding.preparation() for encoding in real)
    shared = {name: one for name, one in first.items() if all(o.get(name) == one for o in others)}
    return replace(real[0], height=height, width=width, channels=channels).with_preparation(shared)


@dataclass(frozen=True)
class Field:
    path: Key
    # Of one step. An image is a string.
    dtype: str
    shape: tuple[int | None, ...]
    # "steps" for numbers with a time axis, "constant" for those without, "text", "image", or
    # "blank" for strings that have all been empty, which may turn out to be text or images.
    kind: str
    encoding: Encoding | None = None
    # Whether `""` has stood in for an image.
    has_gaps: bool = False
    # "jpeg" or "png", if all its images are.
    image_format: str = ""

    def __str__(self) -> str:
        shape = list(self.shape)
        return {
            "steps": f"{self.dtype} with steps of shape {shape}",
            "constant": f"{self.dtype} of shape {shape} without a time axis",
            "image": str(self.encoding),
        }.get(self.kind, f"text of shape {shape}")

    def merged(self, other: "Field") -> "Field | None":
        """The field that holds both, if there is one."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return None
        for blank, known in ((self, other), (other, self)):
            if blank.kind == "blank":
                return replace(known, has_gaps=known.kind == "image")
        if (self.kind, self.encoding) != (other.kind, other.encoding):
            return None
        image_format = self.image_format if self.image_format == other.image_format else ""
        return replace(self, has_gaps=self.has_gaps or other.has_gaps, image_format=image_format)


# By `/`-joined key.
Fields = dict[str, Field]


@dataclass(frozen=True)
class Schema:
    fields: Fields = field(default_factory=dict)
    fps: float | None = None
    robot_type: str | None = None
    # By key, a name for each of its dimensions.
    names: Mapping[str, list[str]] = field(default_factory=dict)
    description: str | None = None
    citation: str | None = None
    # For each key whose numbers stand for texts, the name of its table in `texts`.
    pointers: Mapping[str, str] = field(default_factory=dict)
    # Tables such as "task". Their numbers are decimal strings, as JSON has them.
    texts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # GR00T's names for parts of keys, by section. Each entry has its own key under "key".
    groups: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    # How conversions made it, as `_write/history.py` stores that.
    history: Mapping[str, Any] = field(default_factory=dict)

    def about(self) -> dict[str, Any]:
        """All but the fields, as a manifest holds it. What is not known is left out."""
        return {name: getattr(self, name) for name in _ABOUT if getattr(self, name)}

    def with_keys(self, new_name: Callable[[str], str | None]) -> "Schema":
        """After keys have been renamed. `new_name` gives None for one that was left out."""

        def renamed(by_key: Mapping[str, Any]) -> dict[str, Any]:
            return {new: value for key, value in by_key.items() if (new := new_name(key))}

        pointers = renamed(self.pointers)
        groups = {
            section: {
                name: {**entry, "key": new}
                for name, entry in entries.items()
                if (new := new_name(entry["key"]))
            }
            for section, entries in self.groups.items()
        }
        texts = {name: table for name, table in self.texts.items() if name in pointers.values()}
        return replace(
            self, names=renamed(self.names), pointers=pointers, texts=texts, groups=groups
        )

    @staticmethod
    def from_about(stored: Mapping[str, Any]) -> "Schema":
        return Schema(**{name: stored[name] for name in _ABOUT if stored.get(name)})


_ABOUT = (
    *("fps", "robot_type", "names", "description", "citation"),
    *("pointers", "texts", "groups", "history"),
)


def merge(known: Fields, new: Fields, where_known: str) -> Fields:
    """The fields that hold both. Raises for a key that differs."""
    if not known or known == new:
        return new
    merged = {}
    for key in sorted({*known, *new}):
        both = known[key].merged(new[key]) if key in known and key in new else None
        if both is None:
            advice = "Episodes need the same keys, dtypes and shapes."
            images = [fields[key].encoding for fields in (known, new) if key in fields]
            if len(images) == 1 and images[0]:
                advice = 'Give "" for a missing camera.'
            elif len({image.shape[:2] for image in images if image}) == 2:
                advice = "Resize the images to one size."
            raise ValueError(
                f"Key {key!r} is {new.get(key, 'missing')}, but {known.get(key, 'missing')} "
                f"in {where_known}. {advice}"
            )
        merged[key] = both
    return merged


def to_json(fields: Fields) -> dict[str, Any]:
    """Version 1, as manifests and unfinished writes hold it. An image's are those of its pixels."""
    return {
        key: {
            "path": list(one.path),
            "dtype": (one.encoding or one).dtype,
            "shape": list((one.encoding or one).shape),
            "kind": one.kind,
            "has_gaps": one.has_gaps,
            "image_format": one.image_format,
        }
        for key, one in sorted(fields.items())
    }


def from_json(stored: Mapping[str, Any]) -> Fields:
    def read(one: Mapping[str, Any]) -> Field:
        path, dtype, shape = tuple(one["path"]), one["dtype"], tuple(one["shape"])
        if one["kind"] != "image":
            return Field(path, dtype, shape, one["kind"])
        encoding = Encoding(dtype, *shape)
        return Field(path, "string", (), "image", encoding, one["has_gaps"], one["image_format"])

    return {key: read(one) for key, one in stored.items()}
