"""The iterator that `DLataset.iterator` returns."""

from __future__ import annotations

import collections
import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._iteration.fetch import Fetch, Worker

# One batch in transfer and one ready are enough to hide the copy.
_BATCHES_ON_DEVICE = 2
_OWN_STATE, _OWN_STATE_VERSION = "dlimp", 1


class Iterator(tf.data.NumpyIterator):
    """Yields NumPy or on-device elements. It can be saved in a `tf.train.Checkpoint`.

    Attributes:
        step: How many elements have been delivered.
        length: How many there are in all. None if that is unknown or endless.
        wait_seconds: The total time that the caller has been kept waiting for data.
    """

    _iterator: Any

    def __init__(
        self, dataset: tf.data.Dataset, prefetch: int, sharding: Any, batch_size: int | None
    ) -> None:
        self._placement = None
        self._depth = 0
        if sharding is not None:
            from dlimp._iteration.devices import Placement

            self._placement = Placement(sharding, dataset.element_spec, batch_size)
            self._depth = _BATCHES_ON_DEVICE if prefetch < 0 else min(prefetch, _BATCHES_ON_DEVICE)
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.step = 0
        self.wait_seconds = 0.0
        self._is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        self._has_failed = False
        self._spec = dataset.element_spec
        self._pending: collections.deque[Fetch] = collections.deque()
        self._worker = Worker()
        weakref.finalize(self, self._worker.stop)
        super().__init__(_prefetched(dataset, prefetch))

    def __next__(self) -> Any:
        if self._iterator is None:
            raise StopIteration
        fetch = self._upcoming()
        if fetch.is_end:
            raise StopIteration
        self._pending.popleft()
        self._top_up()
        if fetch.error is not None:
            self._has_failed = True
            raise fetch.error
        self.step += 1
        return fetch.value

    @property
    def done(self) -> bool:
        """Whether nothing follows the element in hand. If `length` is None, this looks ahead."""
        if self._iterator is None:
            return True
        if self.length is not None and not self._has_failed:
            return self.step >= self.length
        return not self._is_endless and self._upcoming().is_end

    def close(self) -> None:
        """Stops the pipeline, and frees its threads and buffers."""
        self._worker.stop()
        self._pending.clear()
        self._iterator = self._dataset = None

    def __enter__(self) -> Iterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self) -> Any:
        """The position, in a form that only `restore` reads."""
        return self._serialize_to_tensors()

    def restore(self, state: Any) -> None:
        self._restore_from_tensors(state)

    def _fetch(self, take: Callable[[], Any]) -> Fetch:
        # Holds no reference to the iterator, which would outlive its loop otherwise.
        return Fetch(take, functools.partial(_deliver, self._placement))

    def _top_up(self) -> None:
        while len(self._pending) < self._depth:
            self._pending.append(self._worker.submit(self._fetch(self._iterator.__next__)))

    def _upcoming(self) -> Fetch:
        start = time.perf_counter()
        self._top_up()
        if not self._pending:
            self._pending.append(self._fetch(self._iterator.__next__).run())
        fetch = self._pending[0].wait()
        self.wait_seconds += time.perf_counter() - start
        return fetch

    def _serialize_to_tensors(self) -> dict[str, Any]:
        """Elements that were taken from tf.data but not delivered are saved beside its state."""
        if self._iterator is None:
            raise ValueError("This iterator is closed. Save it before closing it.")
        ahead = [fetch for fetch in self._pending if not fetch.is_end]
        for fetch in ahead:
            if fetch.error is not None:
                raise fetch.error
        largest_size = self._placement.largest_size if self._placement else 0
        header = tf.constant([_OWN_STATE_VERSION, self.step, largest_size, len(ahead)], tf.int64)
        parts = tf.nest.flatten([fetch.element for fetch in ahead], expand_composites=True)
        own = tf.stack([tf.io.serialize_tensor(part) for part in [header, *parts]])
        return {**super()._serialize_to_tensors(), _OWN_STATE: own}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        header, *parts = tf.unstack(restored_tensors[_OWN_STATE])
        version, *numbers = tf.io.parse_tensor(header, tf.int64).numpy().tolist()
        if version != _OWN_STATE_VERSION:
            raise ValueError(f"This iterator checkpoint has version {version}. Upgrade dlimp.")
        while self._pending:
            self._pending.pop().wait()
        self.step, largest_size, count = numbers
        if self._placement:
            self._placement.largest_size = largest_size
        specs = tf.nest.flatten([self._spec] * count, expand_composites=True)
        tensors = [tf.io.parse_tensor(p, spec.dtype) for p, spec in zip(parts, specs, strict=True)]
        for element in tf.nest.pack_sequence_as([self._spec] * count, tensors, True):
            self._pending.append(self._fetch(iter([element]).__next__).run())
        return super()._restore_from_tensors(restored_tensors)


def _prefetched(dataset: tf.data.Dataset, prefetch: int) -> tf.data.Dataset:
    if prefetch:
        return dataset.prefetch(prefetch)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _deliver(placement: Callable[[Any], Any] | None, element: Any) -> Any:
    arrays = tf.nest.map_structure(_to_numpy, element)
    return arrays if placement is None else placement(arrays)


def _to_numpy(value: Any) -> Any:
    """Read-only, as in `as_numpy_iterator`, since it shares the tensor's memory."""
    if not isinstance(value, tf.Tensor):
        return value.numpy() if isinstance(value, tf.RaggedTensor) else value
    array = value._numpy()
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array
