"""Feeds a `Loader` or a pipeline to PyTorch. Needs the `torch` extra.

batches = DataLoader(dlimp.torch.IterableDataset(loader), batch_size=None)
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as distributed

from dlimp._base.keys import FRAME_INDEX, VALID
from dlimp._base.notices import warn_once
from dlimp._table.loader import Loader
from dlimp._table.sampling import Place

__all__ = ["IterableDataset"]

_MOST_WORKERS = 1024
# A row holds a place, how many moves of the loader that follows, and who set it.
_MOVES, _SETTER = 4, 5
_LOADER, _SET_EPOCH, _WORKER = range(3)


class _Copies:
    """Where each worker's next pass begins. Workers come and go, so this is in shared memory."""

    def __init__(self, loader: Loader) -> None:
        self.rows = torch.zeros((_MOST_WORKERS, _SETTER + 1), dtype=torch.int64).share_memory_()
        self.announce(loader)

    def announce(self, loader: Loader) -> None:
        # An endless loader's place moves on without telling, and a new worker's copy has it.
        moves = loader._moves - (loader._phase == "begun")
        setter = _SET_EPOCH if loader._phase == "set" else _LOADER
        self.rows.numpy()[:] = [*_packed(loader._upcoming()), moves, setter]

    def upcoming(self, loader: Loader, worker: int) -> tuple[Place, int]:
        """The place, and who set it."""
        seed, first, position, step, moves, setter = self.rows[worker].tolist()
        if moves < loader._moves:
            return replace(loader._upcoming()), _LOADER
        return Place(seed + 2**63, first, position, step), setter

    def after_workers(self, loader: Loader) -> Place | None:
        """Where the next pass begins, if workers made the last."""
        place, setter = self.upcoming(loader, 0)
        return place if setter == _WORKER else None


class IterableDataset(torch.utils.data.IterableDataset):
    """Yields batches with numbers as torch tensors, and strings as (lists of) bytes.

    A `Loader` gives the same batches in the same order with any number of `DataLoader` workers. A
    `DLataset` is parallel already, and refuses them. Each `for` is the next epoch, or if the data
    is endless, goes on after the batches that the last has fetched. It has a `len` if that of an
    epoch is known.

    If the ranks' shares of a stream differ in length, the shorter begin again until the longest
    ends, since DDP would hang otherwise. `_valid` is false in those batches.
    """

    def __new__(cls, dataset: Any = None, *_: Any, **__: Any) -> "IterableDataset":
        # Trainers look for the method, so a dataset of unknown length must not have it at all.
        is_sized = hasattr(dataset, "cardinality") and dataset.cardinality() >= 0
        is_sized = is_sized or (isinstance(dataset, Loader) and not dataset._sampling.is_endless)
        return super().__new__(_SizedDataset if is_sized and cls is IterableDataset else cls)

    def __init__(self, dataset: Any) -> None:
        self._source: Any = dataset
        if isinstance(dataset, Loader):
            dataset._copies = self._copies = dataset._copies or _Copies(dataset)
            # In a worker: how far it has come, and whether a state has just said so.
            self._place: Place | None = None
            self._is_loaded = False
        else:
            from dlimp._tf.iteration.passes import Passes

            self._source = Passes(dataset)

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if not isinstance(self._source, Loader):
            return self._of_pipeline()
        if _ranks() > 1 and not self._source._sampling.shards_itself:
            warn_once("Every rank gets the same batches. Give the Loader shard=(rank, world_size).")
        return self._of_worker(worker.id, worker.num_workers) if worker else self._of_loader()

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `for` that epoch, unless a state of a later place was just loaded."""
        self._source.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch.

        `DataLoader` workers run ahead, so with those save torchdata's `StatefulDataLoader` instead.
        """
        source, worker = self._source, torch.utils.data.get_worker_info()
        if isinstance(source, Loader) and worker:
            state = source._state_of(self._place or self._copies.upcoming(source, worker.id)[0])
            return {"worker": [worker.id, worker.num_workers], "state": state}
        return dict(source.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a state of this dataset, or of its loader or iterator."""
        if worker := torch.utils.data.get_worker_info():
            if list(state_dict.get("worker", ())) != [worker.id, worker.num_workers]:
                raise ValueError("This state was saved with another num_workers. Use that number.")
            place = self._source._place_in(state_dict["state"])
            other, setter = self._copies.upcoming(self._source, worker.id)
            self._place = place.or_later(other) if setter == _SET_EPOCH else place
            self._is_loaded = True
        else:
            self._source.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ if isinstance(self._source, Loader) else _refuse_workers()

    def _of_loader(self) -> Iterator[Any]:
        yield from map(_to_torch, self._source)

    def _of_worker(self, number: int, count: int) -> Iterator[Any]:
        """It is no generator, so that every worker counts a pass, even one that is left at once."""
        loader = self._source
        place, setter = self._copies.upcoming(loader, number)
        if self._place and self._is_loaded:
            place = self._place
        elif setter == _WORKER and loader._sampling.is_endless and not number:
            warn_once(
                "This loop passes over the batches that the last loop's workers had fetched ahead. "
                "To get every batch, keep one iterator, or use num_workers=0."
            )
        self._place, self._is_loaded = place, False
        # The last also stands for those that a later DataLoader may add.
        rows = self._copies.rows.numpy()[number : number + 1 if number + 1 < count else None]
        moves = max(loader._moves, int(rows[0, _MOVES]))

        def noted(batch: Any) -> Any:
            # A `set_epoch` that has come meanwhile is for the next pass.
            if rows[0, _MOVES] <= moves:
                rows[:] = [*_packed(loader._after(place)), moves, _WORKER]
            return _to_torch(batch)

        noted(None)
        return map(noted, loader._batches(place, number, count))

    def _of_pipeline(self) -> Iterator[Any]:
        # It is a generator, so that a worker's error reaches the caller through the DataLoader.
        if torch.utils.data.get_worker_info() is not None:
            _refuse_workers()
        evened = functools.partial(_evened, self._source)
        is_uneven = _ranks() > 1 and _ranks() in self._source.uneven_shards
        yield from map(_to_torch, self._source.each(evened if is_uneven else iter))


class _SizedDataset(IterableDataset):
    def __len__(self) -> int:
        return len(self._source) if isinstance(self._source, Loader) else self._source.length


def _packed(place: Place) -> list[int]:
    return [place.seed - 2**63, place.first, place.position, place.step]


def _ranks() -> int:
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_distributed else 1


@functools.cache
def _group_on_hosts(world: Any) -> Any:
    """On the devices' own group, each question would wait for the training step."""
    return distributed.new_group(backend="gloo")


def _evened(passes: Any, own: Iterator[Any]) -> Iterator[Any]:
    """After each batch, the ranks find out whether any of them had one of its own."""

    def repeats() -> Iterator[Any]:
        while (first := next(again := passes.again(), None)) is not None:
            yield from itertools.chain([first], again)
        raise ValueError("This rank's share has no batch. Use fewer ranks, or a Loader.")

    group, others = _group_on_hosts(distributed.group.WORLD), repeats()
    while True:
        batch = next(own, None)
        distributed.all_reduce(having := torch.tensor([int(batch is not None)]), group=group)
        if not having:
            return
        is_own, batch = batch is not None, next(others) if batch is None else batch
        if isinstance(batch, dict) and FRAME_INDEX in batch:
            valid = batch.get(VALID, np.ones_like(batch[FRAME_INDEX], bool))
            batch = {**batch, VALID: valid & is_own}
        yield batch


def _refuse_workers() -> NoReturn:
    raise RuntimeError(
        "Use DataLoader(num_workers=0): each worker would yield all the data, and tf.data is "
        "parallel already. To split data among ranks, pass shard=(rank, world_size) to the loader."
    )


def _to_torch(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_torch(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(_to_torch, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.kind in "OSU":
        return value.tolist()
    # Tensors are writable and have no backward strides. TensorFlow's arrays are not writable.
    is_shared = value.flags.writeable and min(value.strides, default=-1) >= 0
    return torch.from_numpy(value if is_shared else np.array(value, order="C"))
