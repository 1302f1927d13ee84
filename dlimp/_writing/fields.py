"""What each key of a dataset holds, and whether another episode fits that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    # Of one step. For an image, of its pixels.
    dtype: str
    shape: tuple[int, ...]
    # "steps" for numbers with a time axis, "constant" for those without, "text", "image", or
    # "blank" for strings that have all been empty, which may turn out to be text or images.
    kind: str
    # Whether `""` has stood in for an image.
    has_gaps: bool = False
    # "jpeg" or "png", if all its images are.
    image_format: str = ""

    def __str__(self) -> str:
        shape = list(self.shape)
        return {
            "steps": f"{self.dtype} with steps of shape {shape}",
            "constant": f"{self.dtype} of shape {shape} without a time axis",
            "image": f"{self.dtype} images of shape {shape}",
        }.get(self.kind, f"text of shape {shape}")

    def merged(self, other: "Field") -> "Field | None":
        """The field that holds both, if there is one."""
        for blank, known in ((self, other), (other, self)):
            if blank.kind == "blank" and known.kind == "text" and blank.shape == known.shape:
                return known
            if blank.kind == "blank" and known.kind == "image" and not blank.shape:
                return replace(known, has_gaps=True)
        if (self.kind, self.dtype, self.shape) != (other.kind, other.dtype, other.shape):
            return None
        image_format = self.image_format if self.image_format == other.image_format else ""
        return replace(self, has_gaps=self.has_gaps or other.has_gaps, image_format=image_format)


Fields = dict[str, Field]


def merge(known: Fields, new: Fields, where_known: str) -> Fields:
    """The fields that hold both. Raises for a key that differs."""
    if not known or known == new:
        return new
    merged = {}
    for key in sorted({*known, *new}):
        both = known[key].merged(new[key]) if key in known and key in new else None
        if both is None:
            advice = "Episodes need the same keys, dtypes and shapes."
            kinds = [fields[key].kind for fields in (known, new) if key in fields]
            if kinds == ["image"]:
                advice = 'Give "" for a missing camera.'
            elif kinds == ["image", "image"] and known[key].shape[:2] != new[key].shape[:2]:
                advice = "Resize the images to one size."
            raise ValueError(
                f"Key {key!r} is {new.get(key, 'missing')}, but {known.get(key, 'missing')} "
                f"in {where_known}. {advice}"
            )
        merged[key] = both
    return merged


def to_json(fields: Fields) -> dict[str, Any]:
    """Version 1, as manifests and unfinished writes hold it."""
    return {
        key: {
            "path": list(field.path),
            "dtype": field.dtype,
            "shape": list(field.shape),
            "kind": field.kind,
            "has_gaps": field.has_gaps,
            "image_format": field.image_format,
        }
        for key, field in sorted(fields.items())
    }


def from_json(stored: Mapping[str, Any]) -> Fields:
    return {
        key: Field(
            path=tuple(field["path"]),
            dtype=field["dtype"],
            shape=tuple(field["shape"]),
            kind=field["kind"],
            has_gaps=field["has_gaps"],
            image_format=field["image_format"],
        )
        for key, field in stored.items()
    }
