"""Carries the `DLataset` class, and its `ElementInfo`, through the methods of `tf.data.Dataset`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.schema import Encoding, Leaf
from dlimp._tf import encodings, epochs, lineage
from dlimp._tf.element_info import ElementInfo, ranks
from dlimp._tf.lineage import plain

# The methods that call a function with elements, and the name of that function's parameter.
_FUNCTIONS = {
    "filter": "predicate",
    "flat_map": "map_func",
    "group_by_window": "reduce_func",
    "interleave": "map_func",
    "scan": "scan_func",
    "take_while": "predicate",
}
# These build elements anew, which may be at another level.
_REWRITING = ("flat_map", "group_by_window", "interleave", "scan", "window")


def inherit(cls: type, holding: Callable[[tf.data.Dataset, ElementInfo], Any]) -> None:
    """Wraps whatever this TensorFlow offers, since the set and the signatures vary by version."""

    def as_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def inherited(self: tf.data.Dataset, *args: Any, **kwargs: Any) -> Any:
            name, held = method.__name__, info_of(self)
            if name in _FUNCTIONS:
                result, held = _call_tracking(method, held, plain(self), *args, **kwargs)
            else:
                result = method(plain(self), *args, **kwargs)
            if not isinstance(result, tf.data.Dataset):
                return result
            held = held.after(name, args[0] if args else kwargs.get("batch_size"))
            if name in _REWRITING:
                held = held.fitted_to(result.element_spec)
            if name in ("cache", "snapshot"):
                result = epochs.with_new_seeds(result)
            return holding(result, held)

        return inherited

    def as_constructor(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def inherited(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            inside = _datasets_in([*args, *kwargs.values()])
            shared = encodings.common_to_all(list(map(encodings.in_dataset, inside)))
            known = (shared,) if inside else encodings.in_dataset(result)
            lineage.keep_alive(result, *inside)
            return holding(result, ElementInfo(encodings=known).fitted_to(result.element_spec))

        return inherited

    for name, member in vars(tf.data.Dataset).items():
        if name.startswith("_") or name in vars(cls):
            continue
        if isinstance(member, staticmethod):
            setattr(cls, name, staticmethod(as_constructor(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, as_method(member))


def _call_tracking(
    method: Callable[..., Any], held: ElementInfo, *args: Any, **kwargs: Any
) -> tuple[tf.data.Dataset, ElementInfo]:
    """Calls a method of `_FUNCTIONS`, and follows the encodings into its function and out."""
    name, call = method.__name__, inspect.signature(method).bind(*args, **kwargs)
    # These two pass a key or a state first, and the former then a dataset of elements.
    first_argument = int(name in ("group_by_window", "scan"))
    given = (held.encodings,) if name == "group_by_window" else held.encodings
    found: list[Any] = []
    function = call.arguments[_FUNCTIONS[name]]
    call.arguments[_FUNCTIONS[name]] = encodings.tracking(function, given, found, first_argument)
    result = method(*call.args, **call.kwargs)
    if name not in _REWRITING:
        return result, held
    known = found[-len(keys_of(result)) :] if name == "scan" else found[0]
    return result, replace(held, encodings=tuple(known))


def _datasets_in(arguments: list[Any]) -> list[tf.data.Dataset]:
    """Those of `from_tensor_slices([a, b])` or `from_tensors(a)`, whose one leaf is a dataset."""
    given = arguments[0] if arguments and isinstance(arguments[0], list) else arguments[:1]
    return given if all(isinstance(dataset, tf.data.Dataset) for dataset in given) else []


def info_of(dataset: tf.data.Dataset) -> ElementInfo:
    return getattr(dataset, "_info", None) or ElementInfo(encodings=encodings.in_dataset(dataset))


def keys_of(dataset: tf.data.Dataset) -> list[str]:
    return [trees.join(path) for path, _ in tree.flatten_with_path(dataset.element_spec)]


def leaves_of(structure: Any) -> dict[trees.Path, Leaf]:
    """Of specs or tensors. What NumPy has no dtype for, such as a dataset, counts as opaque."""

    def leaf(value: Any) -> Leaf:
        is_numeric = getattr(getattr(value, "dtype", None), "is_numpy_compatible", False)
        return Leaf.of(value) if is_numeric else Leaf(None, np.dtype("V"))

    return {path: leaf(value) for path, value in tree.flatten_with_path(structure)}


@never_converted
def traced(element: Mapping[str, Any]) -> tuple[dict[trees.Path, Leaf], dict[str, Any]]:
    """The tensors of an element as leaves, and by key what their loader knows of them."""
    tensors = {path: value for path, value in trees.leaves(element) if tf.is_tensor(value)}
    known = {trees.join(path): encodings.encoding_of(value) for path, value in tensors.items()}
    return {path: leaves_of(value)[()] for path, value in tensors.items()}, known


def encodings_by_key(dataset: tf.data.Dataset) -> dict[str, Encoding | None]:
    return dict(zip(keys_of(dataset), encodings.in_dataset(dataset), strict=True))


def shared_level(datasets: Iterable[tf.data.Dataset], method: str) -> ElementInfo:
    leveled = [dataset for dataset in datasets if _has_level(dataset)]
    frames = [d for d in leveled if d.is_flattened and not info_of(d).batch_axes]
    # Hand-made frames are not marked as such, but have the axes of those that are.
    shapes = [ranks(dataset.element_spec) for dataset in frames]
    marked = [d for d in leveled if d.is_flattened or ranks(d.element_spec) not in shapes]
    parts = [info_of(dataset) for dataset in marked]
    if len({part.is_flattened for part in parts}) > 1:
        raise ValueError(
            f"{method} was given both frames and trajectories: is_flattened is "
            f"{[part.is_flattened for part in parts]}. Call flatten() on the trajectories, or set "
            "is_flattened on a dataset that you flattened in another way."
        )
    if not parts:
        return ElementInfo()
    return ElementInfo(
        parts[0].is_flattened,
        parts[0].batch_axes,
        batch_size=parts[0].batch_size if len({part.batch_size for part in parts}) == 1 else 1,
        subsamples=max(part.subsamples for part in parts),
        is_inferred=all(part.is_inferred for part in parts),
    )


def mixed(datasets: Sequence[tf.data.Dataset], method: str) -> ElementInfo:
    """What holds for the elements of all `datasets`."""
    known = encodings.common_to_all(list(map(encodings.in_dataset, datasets)))
    return replace(shared_level(datasets, method), encodings=known)


def _has_level(dataset: tf.data.Dataset) -> bool:
    """A plain dataset has none, and an unflattened one only if it can hold trajectories."""
    if not hasattr(dataset, "_info"):
        return False
    spec = dataset.element_spec
    return dataset.is_flattened or (0 not in ranks(spec) and tf.nest.is_nested(spec))
