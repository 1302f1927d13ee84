"""Carries the `DLataset` class, and its `Contents`, through the methods of `tf.data.Dataset`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
import tree

from dlimp._core import passes, trees
from dlimp._core.contents import REWRITING, Contents
from dlimp._core.encodings import Encoding, Encodings, common
from dlimp._core.lineage import plain


def inherit(cls: type, holding: Callable[[tf.data.Dataset, Contents], Any]) -> None:
    """Wraps whatever this TensorFlow offers, since the set and the signatures vary by version."""

    def as_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def inherited(self: tf.data.Dataset, *args: Any, **kwargs: Any) -> Any:
            result, name = method(plain(self), *args, **kwargs), method.__name__
            if not isinstance(result, tf.data.Dataset):
                return result
            argument = args[0] if args else kwargs.get("batch_size")
            held = contents_of(self).after(name, argument)
            if name in REWRITING:
                held = held.fitted_to(result.element_spec)
            if name in ("cache", "snapshot"):
                result = passes.with_new_visits(result)
            return holding(result, held)

        return inherited

    def as_constructor(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def inherited(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return holding(result, Contents().fitted_to(result.element_spec))

        return inherited

    for name, member in vars(tf.data.Dataset).items():
        if name.startswith("_") or name in vars(cls):
            continue
        if isinstance(member, staticmethod):
            setattr(cls, name, staticmethod(as_constructor(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, as_method(member))


def contents_of(dataset: tf.data.Dataset) -> Contents:
    return getattr(dataset, "_contents", Contents())


def keys_of(dataset: tf.data.Dataset) -> list[str]:
    return [trees.join(path) for path, _ in tree.flatten_with_path(dataset.element_spec)]


def encodings_of(dataset: tf.data.Dataset) -> Encodings:
    known, count = contents_of(dataset).encodings, len(tf.nest.flatten(dataset.element_spec))
    return known if len(known) == count else (None,) * count


def encodings_by_key(dataset: tf.data.Dataset) -> dict[str, Encoding | None]:
    return dict(zip(keys_of(dataset), encodings_of(dataset), strict=True))


def shared_level(datasets: Iterable[tf.data.Dataset], method: str) -> Contents:
    parts = [contents_of(dataset) for dataset in datasets if _has_level(dataset)]
    if len({part.is_flattened for part in parts}) > 1:
        raise ValueError(
            f"{method} was given both frames and trajectories: is_flattened is "
            f"{[part.is_flattened for part in parts]}. Call flatten() on the trajectories, or set "
            "is_flattened on a dataset that you flattened in another way."
        )
    if not parts:
        return Contents()
    return Contents(
        parts[0].is_flattened,
        parts[0].batch_axes,
        batch_size=parts[0].batch_size if len({part.batch_size for part in parts}) == 1 else 1,
        subsamples=max(part.subsamples for part in parts),
    )


def mixed(datasets: Sequence[tf.data.Dataset], method: str) -> Contents:
    """What holds for the elements of all `datasets`."""
    parts = [encodings_of(dataset) for dataset in datasets]
    is_one_structure = len({len(part) for part in parts}) == 1
    known = tuple(map(common, zip(*parts, strict=True))) if is_one_structure else ()
    return replace(shared_level(datasets, method), encodings=known)


def _has_level(dataset: tf.data.Dataset) -> bool:
    """A plain dataset has none, and an unflattened one only if it can hold trajectories."""
    if not hasattr(dataset, "_contents"):
        return False
    spec = dataset.element_spec
    has_time = all(getattr(leaf, "shape", None) != () for leaf in tf.nest.flatten(spec))
    return dataset.is_flattened or (has_time and tf.nest.is_nested(spec))
