"""What is known of a dataset's elements beyond their spec, and how tf.data's methods change it."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from dlimp._tf.encodings import Encodings, tracking
from dlimp._tf.graph import without_autograph

_BATCHING = ("batch", "padded_batch", "ragged_batch", "sparse_batch")
_BUCKETING = ("batch_by_length", "bucket_by_sequence_length")
# These pair each element with a number.
_NUMBERING = ("enumerate", "rejection_resample")


@dataclass(frozen=True)
class ElementInfo:
    is_flattened: bool = False
    # Leading axes that batching has added, outside the time axis if there is one.
    batch_axes: int = 0
    encodings: Encodings = ()
    # The size that a short batch falls short of, if known. 1 where sizes vary on purpose.
    batch_size: int | None = None
    # How many times elements were drawn by `subsample`, so that the next draw is another.
    subsamples: int = 0
    # Whether `is_flattened` was inferred. The user may take a leading axis for time all the same.
    is_inferred: bool = False

    @property
    def leading_axes(self) -> int:
        """How many axes come before those of a single frame."""
        return self.batch_axes + (not self.is_flattened)

    def after(self, method: str, argument: Any = None) -> "ElementInfo":
        """`argument` is the method's batch size, if it has one."""
        size = int(argument) if isinstance(argument, numbers.Integral) else None
        if method in _BUCKETING:
            return replace(self, batch_axes=self.batch_axes + 1, batch_size=1)
        if method in _BATCHING:
            return replace(self, batch_axes=self.batch_axes + 1, batch_size=size)
        if method == "rebatch":
            return replace(self, batch_size=size)
        if method == "unbatch" and self.batch_axes:
            return replace(self, batch_axes=self.batch_axes - 1, batch_size=None)
        if method == "unbatch":
            return self._inferred(is_flattened=True)
        if method in _NUMBERING:
            return replace(self, encodings=(None, *self.encodings))
        if method == "window":
            return replace(self, encodings=tuple((entry,) for entry in self.encodings))
        return self

    def fitted_to(self, spec: Any) -> "ElementInfo":
        """After unknown changes, reads the level off `_frame_index` if elements still have it."""
        axes = _frame_axes(spec)
        if axes is None or axes == self.leading_axes:
            return self
        is_flattened = self.is_flattened or axes == 0
        batch_axes = axes - (not is_flattened)
        return replace(self._inferred(is_flattened), batch_axes=batch_axes, batch_size=None)

    def after_map(self, spec: Any) -> "ElementInfo":
        """A function may join a batch of trajectories into one."""
        axes = _frame_axes(spec)
        is_joined = not self.is_flattened and axes and axes < self.leading_axes
        return self.fitted_to(spec) if is_joined else self

    def as_trajectories(self, spec: Any) -> "ElementInfo":
        """For a method that needs them. Still flattened if the elements can only be frames."""
        if not (self.is_flattened and self.is_inferred) or 0 in ranks(spec):
            return self
        return replace(self, is_flattened=False, is_inferred=False, batch_axes=0, batch_size=None)

    def _inferred(self, is_flattened: bool) -> "ElementInfo":
        is_inferred = self.is_inferred or is_flattened != self.is_flattened
        return replace(self, is_flattened=is_flattened, is_inferred=is_inferred)


def ranks(spec: Any) -> list[int | None]:
    return [getattr(getattr(leaf, "shape", None), "rank", None) for leaf in tf.nest.flatten(spec)]


def _frame_axes(spec: Any) -> int | None:
    index = spec.get("_frame_index") if isinstance(spec, Mapping) else None
    return index.shape.rank if isinstance(index, tf.TensorSpec) else None


def observing(
    fn: Callable[..., Any], given: ElementInfo, seen: list[ElementInfo]
) -> Callable[..., Any]:
    """Wraps a function of elements, to append to `seen` what is known of its results."""
    found: list[Any] = []
    tracked = tracking(fn, given.encodings, found)

    def observed(*args: Any) -> Any:
        result = tracked(*args)
        # A value that passes through untouched shows that the batch was not reshaped.
        is_same_batch = given.batch_size == 1 or _shares_a_leaf(args, result)
        size = given.batch_size if is_same_batch else None
        seen.append(replace(given, encodings=tuple(found), batch_size=size))
        return result

    return observed


@without_autograph
def _shares_a_leaf(a: Any, b: Any) -> bool:
    return not set(map(id, tf.nest.flatten(a))).isdisjoint(map(id, tf.nest.flatten(b)))
