"""The iterator that `DLataset.iterator` returns."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base.notices import warn_once
from dlimp._tf import lineage, private
from dlimp._tf.iteration import checkpoints, snapshots, state
from dlimp._tf.iteration.fetch import Fetch, Worker, as_numpy
from dlimp._tf.iteration.positions import Positions

# One batch in transfer and one ready are enough to hide the copy.
_BATCHES_ON_DEVICE = 2
# Stands in for AUTOTUNE, which doubles the buffer after every pause in training, without end.
PREFETCH = 4


class Iterator(private.Resumable):
    """Yields NumPy or device elements. It resumes from `state_dict` or a `tf.train.Checkpoint`.

    Attributes:
        step: How many elements have been delivered.
        length: How many there are in all. None if that is unknown or endless.
        wait_seconds: The total time that the caller has been kept waiting for data.
    """

    _dataset: Any
    _take: Any
    # Pipelines that give the same elements, the quickest first.
    _forms: Any

    def __init__(
        self, dataset: tf.data.Dataset, prefetch: int, sharding: Any, batch_size: int | None
    ) -> None:
        prefetch = PREFETCH if prefetch == tf.data.AUTOTUNE else prefetch
        self._placement = None
        self._depth = 0
        if sharding is not None:
            from dlimp._jax.devices import Placement

            self._placement = Placement(sharding, dataset.element_spec, batch_size)
            self._depth = min(prefetch, _BATCHES_ON_DEVICE)
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.step = 0
        self.wait_seconds = 0.0
        self._is_endless = lineage.is_endless(dataset)
        self._failed_at: int | None = None
        self._pipeline, self._prefetch = dataset, prefetch
        # The size of tf.data's last buffer. It is `prefetch`, unless a state needs another.
        self._buffer = prefetch
        self._positions = Positions.of(dataset)
        self._is_later_epoch, self._was_moved = state.is_later_epoch(dataset), False
        self._is_symbolic = not self._positions and snapshots.is_symbolic(dataset)
        self._spec = dataset.element_spec
        self._pending: collections.deque[Fetch] = collections.deque()
        self._worker = Worker()
        weakref.finalize(self, self._worker.stop)
        self._start(dataset)

    def __next__(self) -> Any:
        if self._iterator is None:
            raise StopIteration
        fetch = self._upcoming()
        if fetch.is_end:
            raise StopIteration
        self._pending.popleft()
        self._top_up()
        if fetch.error is not None:
            self._failed_at = self.step if self._failed_at is None else self._failed_at
            raise fetch.error
        self.step += 1
        return fetch.value

    @property
    def done(self) -> bool:
        """Whether nothing follows the element in hand. If `length` is None, this looks ahead."""
        if self._iterator is None:
            return True
        if self.length is not None and self._failed_at is None:
            return self.step >= self.length
        return not self._is_endless and self._upcoming(is_early=True).is_end

    def close(self) -> None:
        """Stops the pipeline, and frees its threads and buffers."""
        self._worker.stop()
        self._pending.clear()
        self._iterator = self._take = self._dataset = self._forms = None
        self._pipeline = self._positions = None

    def __enter__(self) -> Iterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered element, as plain values that JSON can hold.

        Raises `ValueError`, with the reason, if the pipeline could not be resumed exactly.
        """
        self._require_open()
        identity = self._identity
        if self._is_later_epoch and not self._is_endless:
            state.warn_of_later_epochs()
        if not self._positions:
            saved = {"step": self.step, "data": self._data_digests, "tf_data": self._snapshot()}
            return state.sealed(saved, identity)
        if self._failed_at is not None and self.step > self._failed_at:
            raise state.refusal("it went on after an error, which lost an unknown number of frames")
        return state.sealed({"step": self.step, **self._positions.state(self.step)}, identity)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues where an iterator over the same pipeline was. Refuses any other's state."""
        self._require_open()
        state.require_fitting(state_dict, self._identity)
        if self._positions:
            step = int(state_dict["step"])
            dataset = self._positions.resume(step, int(state_dict["position"]), state_dict["seed"])
            self._drop_pending()
            self._start(dataset)
            self.step, remaining = step, int(dataset.cardinality())
            self.length = step + remaining if remaining >= 0 else None
            self._was_moved = True
        else:
            state.require_same_data(state_dict, self._pipeline)
            try:
                self._restored(snapshots.from_text(state_dict["tf_data"]))
            except tf.errors.OpError as error:
                raise ValueError(
                    f"tf.data cannot read this state: {error.message} Resume with the pipeline "
                    "and the TensorFlow version that saved it."
                ) from error
        self._failed_at = None

    def save(self) -> Any:
        """The position, in a form that only `restore` reads."""
        return self._saved()

    def restore(self, state: Any) -> None:
        """Goes back to a position from `save`."""
        self._restored(state)

    @functools.cached_property
    def _identity(self) -> Any:
        if not self._positions and (reason := snapshots.obstacle(self._pipeline)):
            raise state.refusal(reason)
        if self._positions or self._is_symbolic:
            state.warn_of_own_draws(self._pipeline)
        if snapshots.has_finite_mixture(self._pipeline):
            warn_once(f"This pipeline cannot be saved late in a pass: {snapshots.FINITE_MIXTURE}.")
        return self._positions.identity() if self._positions else snapshots.identity(self._pipeline)

    @functools.cached_property
    def _data_digests(self) -> list[str | None]:
        return state.data_digests(self._pipeline)

    def _snapshot(self) -> dict[str, list[str]]:
        try:
            if self._pending and (before := self._pending[0].wait().before):
                tensors = {**before, **self._own_state([])}
            else:
                tensors = self._saved()
        except tf.errors.OpError as error:
            raise state.refusal(
                f"tf.data says: {error.message} Random ops must be stateless and seeded with "
                "`_seed`, and tf.numpy_function needs stateful=False"
            ) from error
        if snapshots.has_finite_mixture(self._pipeline) and snapshots.has_ended_input(tensors):
            raise state.refusal(snapshots.FINITE_MIXTURE)
        return snapshots.to_text(tensors)

    def _start(self, dataset: tf.data.Dataset) -> None:
        quicker = self._positions.batched_first() if self._positions else None
        self._forms = [dataset] if quicker is None else [quicker, dataset]
        self._run(self._forms[0])

    def _run(self, dataset: tf.data.Dataset) -> None:
        options = tf.data.Options()
        if self._is_symbolic:
            options.experimental_symbolic_checkpoint = True
        if not self._buffer:
            options.experimental_optimization.inject_prefetch = False
        dataset = dataset.prefetch(self._buffer) if self._buffer else dataset
        super().__init__(dataset if options == tf.data.Options() else dataset.with_options(options))
        self._take = private.taker(self._iterator)

    def _require_open(self) -> None:
        if self._iterator is None:
            raise ValueError("This iterator is closed. Save or restore it before closing it.")

    def _fetch(self, take: Callable[[], Any], is_early: bool = False) -> Fetch:
        # Holds no reference to the iterator, which would outlive its loop otherwise.
        deliver = functools.partial(_deliver, self._placement)
        # A symbolic state is smaller than the element that would have to be saved with a later one.
        if is_early and self._is_symbolic:
            return Fetch(take, deliver, functools.partial(_state_if_any, self._iterator))
        return Fetch(take, deliver)

    def _drop_pending(self) -> None:
        while self._pending:
            self._pending.pop().wait()

    def _top_up(self) -> None:
        while len(self._pending) < self._depth:
            self._pending.append(self._worker.submit(self._fetch(self._take, True)))

    def _upcoming(self, is_early: bool = False) -> Fetch:
        start = time.perf_counter()
        self._top_up()
        if not self._pending:
            self._pending.append(self._fetch(self._take, is_early).run())
        fetch = self._pending[0].wait()
        self.wait_seconds += time.perf_counter() - start
        return fetch

    def _saved(self) -> dict[str, Any]:
        """Elements that were taken from tf.data but not delivered are saved beside its state."""
        self._require_open()
        if self._was_moved and not self._is_endless:
            raise ValueError("After load_state_dict, save this iterator with state_dict too.")
        ahead = [fetch for fetch in self._pending if not fetch.is_end]
        for fetch in ahead:
            if fetch.error is not None:
                raise fetch.error
        return {**private.state_of(self._iterator), **self._own_state(ahead)}

    def _own_state(self, ahead: list[Fetch]) -> dict[str, tf.Tensor]:
        largest_size = self._placement.largest_size if self._placement else 0
        return checkpoints.pack(self.step, largest_size, [fetch.element for fetch in ahead])

    def _restored(self, tensors: Mapping[str, Any]) -> Any:
        step, largest_size, ahead = checkpoints.unpack(tensors, self._spec)
        # tf.data first, so that a state that it refuses leaves this iterator as it was.
        for fetch in self._pending:
            fetch.wait()
        restored = self._restore_tf_data(tensors)
        self._drop_pending()
        self.step = step
        if self._placement:
            self._placement.largest_size = largest_size
        for element in ahead:
            self._pending.append(self._fetch(iter([element]).__next__).run())
        return restored

    def _restore_tf_data(self, tensors: Mapping[str, Any]) -> Any:
        """tf.data's state names each stage, so it fits one form, with or without a last buffer."""
        try:
            return private.restore(self._iterator, tensors)
        except tf.errors.OpError as error:
            before, refusal = (self._iterator, self._take, self._dataset, self._buffer), error
        buffers = (0 if self._buffer else max(self._prefetch, 1), self._buffer)
        for form, buffer in itertools.product(self._forms, buffers):
            self._buffer = buffer
            self._run(form)
            with contextlib.suppress(tf.errors.OpError):
                restored = private.restore(self._iterator, tensors)
                if not self._placement:
                    # Without that buffer, this iterator's own thread fetches ahead.
                    self._depth = 0 if self._buffer else self._prefetch
                return restored
        self._iterator, self._take, self._dataset, self._buffer = before
        raise refusal


def _state_if_any(iterator: Any) -> Any:
    """A pipeline that cannot be saved must still run."""
    with contextlib.suppress(tf.errors.OpError):
        return private.state_of(iterator)


def _deliver(placement: Callable[[Any], Any] | None, element: Any) -> Any:
    return as_numpy(element) if placement is None else placement(as_numpy(element))
