"""`Statistics`: what `compute_statistics` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import RELATIVE
from dlimp._base.notices import warn_once
from dlimp._statistics import files
from dlimp._statistics.files import COUNTS
from dlimp._statistics.scaling import Scaling, require_finite
from dlimp._statistics.summary import Summary


class Statistics(Mapping[str, Any]):
    """`stats[key]` holds `mean`, `std`, `min`, `max`, `q01` and `q99`, as float64 arrays.

    If a column moves in under 1% of the frames, it also holds `low` and `high`, the range that
    `normalize` uses. `stats["num_transitions"]` and `stats["num_trajectories"]` are the counts.
    Get one from `compute_statistics` or `Statistics.load`.
    """

    def __init__(self, entries: Mapping[str, Any], relative: Mapping[str, bool] = {}) -> None:
        """`relative` says of which keys it is known whether their values were relative."""
        self._entries, self._relative = dict(entries), dict(relative)
        self._summaries: dict[str, Summary] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._entries:
            raise KeyError(f"There are no statistics for {key!r}, only {list(self)}.")
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        ours, theirs = dict(trees.leaves(self)), dict(trees.leaves(other))
        return ours.keys() == theirs.keys() and all(
            np.array_equal(ours[p], theirs[p]) for p in ours
        )

    def __repr__(self) -> str:
        return f"Statistics({self._entries!r})"

    @never_converted
    def normalize(
        self,
        x: Any,
        mode: str = "normal",
        *,
        mask: Any = None,
        clip: bool = False,
        eps: float | None = None,
    ) -> Any:
        """Scales the keys of `x` that have statistics. They may have any leading axes.

        Args:
            x: A nested dict of TensorFlow, NumPy or JAX values. With one key, also a bare array.
            mode: `"normal"` gives mean 0 and deviation 1. `"bounds"` maps min and max to -1 and 1,
                and `"quantile"` does so for q01 and q99.
            mask: A flag for each dimension, false for those to leave alone, or `{key: mask}`.
            clip: Whether to clip to [-1, 1], which `unnormalize` cannot undo.
            eps: Added to the deviation or the range before dividing by it. openpi's is 1e-6.
        """
        episodes = x.get("_traj_index") if isinstance(x, Mapping) else None
        for key in x.get(RELATIVE, ()) if isinstance(x, Mapping) else ():
            if self._relative.get(key) is False:
                raise ValueError(absolute_statistics(key))

        def forward(scaling: Scaling, value: Any) -> Any:
            return scaling.forward(require_finite(value, scaling.key, episodes), clip=clip)

        return self._apply(x, mode, mask, eps, forward)

    @never_converted
    def unnormalize(
        self, x: Any, mode: str = "normal", *, mask: Any = None, eps: float | None = None
    ) -> Any:
        """The inverse of `normalize` with the same arguments."""
        return self._apply(x, mode, mask, eps, Scaling.backward)

    def merge(self, *others: Statistics) -> Statistics:
        """The statistics of all the data together. Each part needs the same keys and shapes."""
        parts = [self, *others]
        merged = {}
        for key in dict.fromkeys(key for part in parts for key in part._keys):
            summaries = [part._summary(key) for part in parts]
            shapes = [summary.shape for summary in summaries]
            if len(set(shapes)) > 1:
                raise ValueError(f"Key {key!r} has the shapes {shapes}, which cannot be merged.")
            merged[key] = Summary(shapes[0], summaries[0].capacity)
            for summary in summaries:
                merged[key].absorb(summary)
        if any(summary.sketches is None for summary in merged.values()):
            warn_once(
                "Files hold too little to merge q01 and q99. Merge before saving to keep them."
            )
        counts = [part["num_trajectories"] for part in parts]
        frames = sum(part["num_transitions"] for part in parts)
        relative = {key: mark for part in parts for key, mark in part._relative.items()}
        for key in relative:
            if any(part._relative.get(key, relative[key]) != relative[key] for part in parts):
                raise ValueError(f"Key {key!r} is relative in only some parts. Compute them alike.")
        return from_summaries(merged, frames, None if None in counts else sum(counts), relative)

    def save(self, path: Any, layout: str = "dlimp") -> None:
        """Writes JSON that OpenVLA reads, or with `layout="openpi"`, a `norm_stats.json`."""
        if layout not in ("dlimp", "openpi"):
            raise ValueError(f"layout must be 'dlimp' or 'openpi'. Got {layout!r}.")
        files.write(path, (files.for_openpi if layout == "openpi" else files.stamped)(self._marked))

    @staticmethod
    def load(path: Any, *, dataset: str | None = None) -> Statistics:
        """Reads a file from dlimp, OpenVLA, Octo or openpi. `dataset` picks one of several."""
        return Statistics(*files.read(path, dataset))

    @property
    def _keys(self) -> list[str]:
        return [key for key in self._entries if key not in COUNTS]

    @property
    def _marked(self) -> dict[str, Any]:
        """The entries as a file holds them."""
        keys = [key for key in self._keys if self._relative.get(key)]
        return self._entries | {key: {**self[key], files.RELATIVE_MARK: True} for key in keys}

    def _summary(self, key: str) -> Summary:
        if key in self._summaries:
            return self._summaries[key]
        needed = {"mean", "std", "min", "max"}
        if not self.get("num_transitions") or not needed <= set(self.get(key, ())):
            raise ValueError(
                f"To merge, every part needs num_transitions, and {sorted(needed)} for {key!r}."
            )
        return Summary.from_figures(self[key], self["num_transitions"])

    def _scalings(self, keys: Iterable[str], mode: str, mask: Any, eps: Any) -> dict[str, Scaling]:
        """For those of `keys` that it has."""
        masks = mask if isinstance(mask, Mapping) else dict.fromkeys(self._keys, mask)
        if not set(masks) <= set(self._keys):
            raise ValueError(f"mask names {list(masks)}, but the statistics are of {self._keys}.")
        known = [key for key in keys if key in self._keys]
        return {key: Scaling.of(key, self[key], mode, masks.get(key), eps) for key in known}

    def _apply(
        self, x: Any, mode: str, mask: Any, eps: Any, fn: Callable[[Scaling, Any], Any]
    ) -> Any:
        keys = self._keys
        scalings = self._scalings(
            trees.names(x) if isinstance(x, Mapping) else keys, mode, mask, eps
        )

        def scaled(key: str, value: Any) -> Any:
            if key not in scalings:
                return value
            return fn(scalings[key], value if hasattr(value, "dtype") else np.asarray(value))

        if not isinstance(x, Mapping):
            if len(keys) != 1:
                raise ValueError(f"Say which of {keys} this array is, as in {{{keys[0]!r}: x}}.")
            return scaled(keys[0], x)
        if not set(keys) & set(trees.names(x)):
            raise ValueError(f"The statistics are of {keys}, but the keys are {trees.names(x)}.")
        absent = sorted(set(keys) - set(trees.names(x)))
        if absent and "_traj_index" in x:
            warn_once(f"The statistics of {absent} go unused: the keys are {trees.names(x)}.")
        return trees.map_leaves(x, lambda path, value: scaled(trees.join(path), value))


def absolute_statistics(key: str) -> str:
    return (
        f"Key {key!r} is made relative, but its statistics are of absolute values. Compute them "
        "after that step, as a recipe's with_statistics does."
    )


def from_summaries(
    summaries: Mapping[str, Summary],
    transitions: int,
    trajectories: int | None,
    relative: Mapping[str, bool],
) -> Statistics:
    figures = {key: summary.figures() for key, summary in summaries.items()}
    statistics = Statistics(
        {**figures, **dict(zip(COUNTS, (transitions, trajectories), strict=True))}, relative
    )
    statistics._summaries = dict(summaries)
    return statistics
