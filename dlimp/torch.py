"""Feeds a dlimp pipeline to PyTorch. Needs the `torch` extra.

loader = DataLoader(dlimp.torch.IterableDataset(batches), batch_size=None)
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
import torch

from dlimp._tf.iteration.iterator import PREFETCH
from dlimp._tf.iteration.iterator import Iterator as NumpyIterator
from dlimp._tf.lineage import plain

__all__ = ["IterableDataset"]


class IterableDataset(torch.utils.data.IterableDataset):
    """Yields a dataset's elements with numbers as torch tensors, and strings as (lists of) bytes.

    It refuses `DataLoader` workers, each of which would repeat the whole dataset. The pipeline is
    parallel already. It has a `len` if the dataset's length is known.
    """

    def __new__(cls, dataset: Any = None, *_: Any, **__: Any) -> "IterableDataset":
        # Trainers look for the method, so a dataset of unknown length must not have it at all.
        is_sized = cls is IterableDataset and dataset is not None and dataset.cardinality() >= 0
        return super().__new__(_SizedDataset if is_sized else cls)

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that a worker's error reaches the caller through the DataLoader.
        if torch.utils.data.get_worker_info() is not None:
            _refuse_workers()
        with NumpyIterator(plain(self._dataset), PREFETCH, None, None) as elements:
            for element in elements:
                yield tf.nest.map_structure(_to_torch, element)

    def __getstate__(self) -> NoReturn:
        _refuse_workers()


class _SizedDataset(IterableDataset):
    def __len__(self) -> int:
        return int(self._dataset.cardinality())


def _refuse_workers() -> NoReturn:
    raise RuntimeError(
        "Use DataLoader(num_workers=0): each worker would yield all the data, and tf.data is "
        "parallel already. To split data among ranks, pass shard=(rank, world_size) to the loader."
    )


def _to_torch(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    # Copied, because the array shares a TensorFlow tensor's memory, and torch tensors are writable.
    return value.tolist() if value.dtype == object else torch.from_numpy(np.array(value))
