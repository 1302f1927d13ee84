"""Numbered passes over a pipeline, which can be saved and set as those of a `Loader` can."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base.arguments import require_whole
from dlimp._tf import lineage
from dlimp._tf.iteration import iterator


class Passes:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise TypeError(f"Give a Loader or a dataset, not {type(dataset).__name__}.")
        self._dataset, self.is_endless = lineage.plain(dataset), lineage.is_endless(dataset)
        self._epoch, self._phase = 0, ""
        self._iterator: Any = None

    def each(self, through: Callable[[Any], Any] = iter) -> Iterator[Any]:
        """The next pass, which lasts as long as `through` of its iterator does."""
        if self._phase == "begun" and not self.is_endless:
            self._move(self._epoch + 1)
        self._phase, own = "begun", self._current()
        # Not `yield from`, which would close the iterator of a loop that is left early.
        for element in through(own):  # noqa: UP028
            yield element
        if own is self._iterator:
            self._move(self._epoch + 1)

    @property
    def length(self) -> int | None:
        return count if (count := int(self._dataset.cardinality())) >= 0 else None

    @property
    def uneven_shards(self) -> set[int]:
        """Into how many shares its loaders divide their data, if those may differ in length."""
        stages, origins = list(lineage.stages(self._dataset)), lineage.origins(self._dataset)
        counts = {origin.shard[1] for origin in origins if origin.shard}
        counts |= {lineage.setting(s, "num_shards") for s in stages if lineage.kind(s) == "Shard"}
        if self.length is None:
            counts |= {origin.frames.sequence.hosts for origin in origins if origin.frames}
        return set() if self.is_endless else counts

    def again(self) -> Any:
        """Another iterator over the latest pass."""
        return iterator.Iterator(self._dataset, iterator.PREFETCH, None, None, self._epoch)

    def set_epoch(self, epoch: int) -> None:
        require_whole("epoch", epoch, 0)
        if not self.is_endless and (self._phase != "loaded" or epoch > self._epoch):
            self._move(int(epoch))
            self._phase = "set"

    def state_dict(self) -> dict[str, Any]:
        return dict(self._current().state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        (own := self._current()).load_state_dict(state)
        epoch = own._positions.epoch if own._positions else own._epoch
        if self._phase == "set" and self._epoch > epoch:
            self._iterator = None
        else:
            self._epoch = epoch
        self._phase = "loaded"

    def _current(self) -> Any:
        self._iterator = self._iterator or self.again()
        return self._iterator

    def _move(self, epoch: int) -> None:
        self._epoch, self._phase, self._iterator = epoch, "", None
