"""The iterator that `DLataset.iterator` returns."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import states
from dlimp._base.notices import warn_once
from dlimp._base.workers import Workers
from dlimp._jax import hosts
from dlimp._table.prefetch import BATCHES_ON_DEVICE
from dlimp._tf import epochs, lineage, private
from dlimp._tf.iteration import checkpoints, snapshots, state
from dlimp._tf.iteration.fetch import Fetch, as_numpy
from dlimp._tf.iteration.positions import Positions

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
    _started: Any
    _positions: Any

    def __init__(
        self,
        dataset: tf.data.Dataset,
        prefetch: int,
        sharding: Any,
        batch_size: int | None,
        epoch: int | None = None,
    ) -> None:
        """`epoch` names the pass. Without it, a stream gives its next and a table its first."""
        prefetch = PREFETCH if prefetch == tf.data.AUTOTUNE else prefetch
        self._placement = None
        self._depth = 0
        if sharding is not None:
            from dlimp._jax.devices import Placement, require_batch

            _require_fitting_shards(dataset, sharding)
            shapes = [leaf.shape for leaf in tf.nest.flatten(dataset.element_spec)]
            is_fixed = any(shape.rank and shape[0] is not None for shape in shapes)
            self._placement = Placement(sharding, batch_size, is_fixed)
            require_batch(dataset.element_spec)
            self._depth = min(prefetch, BATCHES_ON_DEVICE)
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
        self._epoch, self._is_later_epoch = epoch, epoch is None and state.is_later_epoch(dataset)
        self._is_symbolic = not self._positions and snapshots.is_symbolic(dataset)
        self._spec = dataset.element_spec
        self._pending: collections.deque[Any] = collections.deque()
        self._worker = Workers(1)
        weakref.finalize(self, self._worker.stop)
        if epoch and self._positions:
            self._move(self._positions.start_of(epoch))
        else:
            self._start(
                dataset if epoch is None or self._positions else epochs.in_epoch(dataset, epoch)
            )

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
        self._iterator = self._take = self._dataset = self._started = None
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
            saved |= {"epoch": self._epoch} if self._epoch else {}
            return states.sealed(saved, identity, self._paths)
        if self._failed_at is not None and self.step > self._failed_at:
            raise state.refusal("it went on after an error, which lost an unknown number of frames")
        return states.sealed(self._positions.state(self.step), identity, self._paths)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues where an iterator over the same pipeline was. Refuses any other's state."""
        self._require_open()
        states.require_fitting(state_dict, self._identity)
        if self._positions:
            self._move(state_dict)
        else:
            state.require_same_data(state_dict, self._pipeline)
            if (epoch := int(state_dict.get("epoch", 0))) != (self._epoch or 0):
                self._drop_pending()
                self._epoch = epoch
                self._start(epochs.in_epoch(self._pipeline, epoch))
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
    def _paths(self) -> list[str]:
        return [path for origin in lineage.origins(self._pipeline) for path in origin.paths]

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

    def _from_start(self, step: int) -> Any:
        positions: Any = Positions.of(self._pipeline)
        return positions.state(step)

    def _move(self, place: Mapping[str, Any]) -> None:
        dataset = self._positions.resume(place)
        self._drop_pending()
        self._start(dataset)
        self.step, remaining = int(place["step"]), int(dataset.cardinality())
        self.length = self.step + remaining if remaining >= 0 else None

    def _start(self, dataset: tf.data.Dataset) -> None:
        self._started = dataset
        tasks, rest = (self._positions and self._positions.from_core()) or (None, None)
        if tasks is None:
            return self._run(dataset)
        take = functools.partial(_next_from_core, tasks)
        self._run(rest(take) if rest else dataset.take(0))
        self._take = self._take if rest else take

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
        if self._positions:
            place = states.sealed(self._positions.state(self.step), self._positions.identity())
            # A checkpoint must have the same entries as those that hold tf.data's state.
            nothing = private.state_of(iter(tf.data.Dataset.range(0)))
            return {**nothing, **self._own_state([], place)}
        ahead = [fetch for fetch in self._pending if not fetch.is_end]
        for fetch in ahead:
            if fetch.error is not None:
                raise fetch.error
        return {**private.state_of(self._iterator), **self._own_state(ahead)}

    def _own_state(self, ahead: list[Fetch], place: Any = None) -> dict[str, tf.Tensor]:
        largest_size = self._placement.largest_size if self._placement else 0
        return checkpoints.pack(self.step, largest_size, [fetch.element for fetch in ahead], place)

    def _restored(self, tensors: Mapping[str, Any]) -> Any:
        step, largest_size, ahead = checkpoints.unpack(tensors, self._spec)
        if self._positions:
            if isinstance(ahead, dict):
                states.require_fitting(ahead, self._positions.identity())
            # Version 1 holds no position, but its count of steps gives that.
            self._move(ahead if isinstance(ahead, dict) else self._from_start(step))
            self._failed_at = None
            if self._placement:
                self._placement.largest_size = largest_size
            return None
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
        """tf.data's state names each stage, so it tells whether there was a last buffer."""
        try:
            return private.restore(self._iterator, tensors)
        except tf.errors.OpError as error:
            before, refusal = (self._iterator, self._take, self._dataset, self._buffer), error
        self._buffer = 0 if self._buffer else max(self._prefetch, 1)
        self._run(self._started)
        with contextlib.suppress(tf.errors.OpError):
            restored = private.restore(self._iterator, tensors)
            if not self._placement:
                # Without that buffer, this iterator's own thread fetches ahead.
                self._depth = 0 if self._buffer else self._prefetch
            return restored
        self._iterator, self._take, self._dataset, self._buffer = before
        raise refusal


def _require_fitting_shards(dataset: tf.data.Dataset, sharding: Any) -> None:
    if (share := hosts.needed_share(sharding)) is None:
        return
    kinds = list(map(lineage.kind, lineage.stages(dataset)))
    if share.is_replicated and any(kind.startswith("DataService") for kind in kinds):
        raise ValueError(
            "This sharding gives several processes the same rows, but distribute() gives each its "
            "own. Split the batch among all processes, and reshard inside the jitted step."
        )
    # After shard(), the loader's own share says nothing.
    for origin in [] if "Shard" in kinds else lineage.origins(dataset):
        if origin.frames:
            hosts.require_fitting_tables(origin.frames, sharding)
        elif share.is_replicated:
            hosts.require_fitting(
                share, origin.shard or (0, 1), origin.is_shuffled, origin.is_seeded
            )


def _next_from_core(tasks: Any) -> Any:
    """Its errors have the types that the same pipeline's have in tf.data."""
    try:
        return next(tasks).result()
    except (OSError, ValueError) as error:
        kind = (
            tf.errors.DataLossError
            if isinstance(error, OSError)
            else tf.errors.InvalidArgumentError
        )
        raise kind(None, None, str(error)) from error


def _state_if_any(iterator: Any) -> Any:
    """A pipeline that cannot be saved must still run."""
    with contextlib.suppress(tf.errors.OpError):
        return private.state_of(iterator)


def _deliver(placement: Callable[[Any], Any] | None, element: Any) -> Any:
    return as_numpy(element) if placement is None else placement(as_numpy(element))
