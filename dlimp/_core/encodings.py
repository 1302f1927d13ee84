"""Remembers what the images in a string tensor decode to.

A graph must fix a decoded image's dtype before it sees any bytes. Loaders know it, so `DLataset`
tags the strings that it hands to a function, and `encoding_of` follows a tensor back to its tag
through renames, gathers and padding.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from dlimp._core.graph import without_autograph


@dataclass(frozen=True)
class Encoding:
    dtype: tf.DType = tf.uint8
    height: int | None = None
    width: int | None = None
    channels: int | None = None
    # The shape of one stored image, for padding where the shape is not declared.
    sample_shape: tuple[int, int, int] = field(default=(0, 0, 3), compare=False)
    # For strings that are all `""`, which fit any other encoding.
    is_padding: bool = False

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.height, self.width, self.channels)


# One entry for each leaf of `tf.nest.flatten(element)`. Empty when nothing is known.
Encodings = Sequence[Encoding | None]

_TAG = "_dlimp_encoding"

# Ops that move strings about and change none.
_CARRIERS = re.compile(
    "BroadcastTo|ConcatV2|EnsureShape|ExpandDims|Fill|GatherNd|GatherV2|Identity|Pack|Pad|PadV2|"
    "Reshape|ReverseV2|Select|SelectV2|Slice|SplitV?|Squeeze|StridedSlice|Tile|Transpose|Unpack"
)


@without_autograph
def tag(structure: Any, encodings: Encodings) -> None:
    leaves = tf.nest.flatten(structure)
    if len(leaves) == len(encodings):
        for leaf, encoding in zip(leaves, encodings, strict=True):
            if encoding is not None:
                setattr(leaf, _TAG, encoding)


@without_autograph
def encodings_of(structure: Any) -> Encodings:
    return [encoding_of(leaf) for leaf in tf.nest.flatten(structure)]


def tracking(fn: Callable[..., Any], given: Encodings, found: list[Any]) -> Callable[..., Any]:
    """Wraps `fn` to tag its arguments as `given`, and to put its result's encodings in `found`."""

    def tracked(*args: Any) -> Any:
        tag(args, given)
        result = fn(*args)
        found.clear()
        found.extend(encodings_of(result))
        return result

    return tracked


@without_autograph
def encoding_of(tensor: Any) -> Encoding | None:
    sources: list[Encoding | None] = []
    pending, seen = [tensor], set()
    while pending:
        tensor = pending.pop()
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if hasattr(tensor, _TAG):
            sources.append(getattr(tensor, _TAG))
        elif not tf.is_symbolic_tensor(tensor) or tensor.dtype != tf.string:
            return None
        elif _CARRIERS.fullmatch(tensor.op.type):
            pending.extend(source for source in tensor.op.inputs if source.dtype == tf.string)
        elif tensor.op.type == "Placeholder":
            captures = getattr(tensor.graph, "captures", ())
            pending.append(next((outer for outer, inner in captures if inner is tensor), None))
        elif _is_padding(tensor):
            sources.append(Encoding(is_padding=True))
        else:
            return None
    return common(sources)


def common(encodings: Iterable[Encoding | None]) -> Encoding | None:
    """What holds for every one of `encodings`."""
    encodings = list(encodings)
    known = [encoding for encoding in encodings if encoding is not None]
    if not known or len(known) < len(encodings):
        return None
    real = [encoding for encoding in known if not encoding.is_padding] or known
    if len({encoding.dtype for encoding in real}) > 1:
        return None
    axes = zip(*(encoding.shape for encoding in real), strict=True)
    height, width, channels = (sides[0] if len(set(sides)) == 1 else None for sides in axes)
    return replace(real[0], height=height, width=width, channels=channels)


def _is_padding(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Const" and not any(tensor.op.get_attr("value").string_val)
