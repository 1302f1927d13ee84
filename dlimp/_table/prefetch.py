"""Runs the core in threads, ahead of whoever takes its batches."""

import collections
import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import loky
import numpy as np

from dlimp._base.workers import PATIENCE_SECONDS, Task, Workers
from dlimp._formats import fetching
from dlimp._table.batches import Batching, Draft
from dlimp._table.sampling import GATHER_BYTES, GATHER_FRAMES, Sampling

# These are more than any trainer can take prepared frames from, and each holds a batch.
_MOST_WORKERS = 32
# Workers that wait for a bucket need no core.
_WORKERS_FOR_BUCKETS = 8
# A worker does so many rows at once. Decoding video takes ten times as long as reading a JPEG.
_ROWS, _DECODED_ROWS = 64, 16
# Finished and unfinished batches take no more than this, unless two of them do.
_AHEAD_BYTES = 2**30
# One batch in transfer and one ready are enough to hide the copy to a device.
BATCHES_ON_DEVICE = 2
Tasks = Generator[Task, None, None]


def default_workers(sampling: Sampling, processes: int = 1) -> int:
    """The ranks that torchrun starts on one host share its cores, as do a rank's `processes`."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    least = _WORKERS_FOR_BUCKETS if fetching.in_buckets(sampling.spec.shards) else 1
    return max(least, min(loky.cpu_count() // (ranks * processes), _MOST_WORKERS))


def batches(batching: Batching, sampling: Sampling, starts: range, count: int) -> Tasks:
    """The finished task of each batch, in order, with `count` workers."""
    has_work = bool(batching.renderings or batching.fetched or batching.transform)
    rows = _DECODED_ROWS if sampling.has_sources and sampling.sequence.shuffle else _ROWS
    # A spare thread takes over the core of one that is waiting for Python's lock.
    workers, inline = Workers(count and count + 1), Workers(0)
    pending: collections.deque[Task] = collections.deque()

    def finish(draft: Draft, last: range, earlier: list[Task]) -> Any:
        batching.fill(draft, last)
        for task in earlier:
            task.result()
        return batching.finished(draft)

    try:
        for draft in _drafts(batching, sampling, starts, workers):
            if isinstance(draft, Task):
                pending.append(draft)
                break
            *parts, last = [
                draft.rows[first : first + rows] for first in range(0, len(draft.rows), rows)
            ]
            pool, parts = (workers, parts) if has_work else (inline, [])
            earlier = [pool.submit(Task(functools.partial(batching.fill, draft, p))) for p in parts]
            pending.append(pool.submit(Task(functools.partial(finish, draft, last, earlier))))
            fitting = _AHEAD_BYTES // (1 + sum([one.nbytes for one in draft.images]))
            ahead = min(-(-(count + 1) // (len(parts) + 1)), max(fitting, 1)) if count else 0
            del draft
            while len(pending) > ahead:
                yield pending.popleft().wait()
        while pending:
            yield pending.popleft().wait()
    finally:
        workers.stop(PATIENCE_SECONDS)


def _drafts(
    batching: Batching, sampling: Sampling, starts: range, workers: Workers
) -> Iterator[Draft | Task]:
    """The numbers of ever more batches are gathered at once. A failed task stands for its batch."""
    frames = min(GATHER_FRAMES, GATHER_BYTES // batching.spec.bytes_per_frame())

    def gather(some: range) -> Task:
        return workers.submit(Task(functools.partial(batching.gathered, sampling.sequence, some)))

    some, rest, empty = starts[:1], starts[1:], _recycling(2 * len(batching.renderings))
    upcoming = gather(some) if some else None
    while upcoming:
        task, own = upcoming, some
        count = max(1, min(4 * len(own), frames // batching.size))
        some, rest = rest[:count], rest[count:]
        upcoming = gather(some) if some else None
        # An error waits for its own batch, so that all before it are delivered.
        singly = (gather(own[number : number + 1]) for number in range(len(own)))
        for part in singly if task.wait().error and len(own) > 1 else [task]:
            yield from [part] if part.wait().error else batching.drafts(part.value, empty)


def _recycling(kept: int) -> Callable[[tuple[int, ...], str], np.ndarray]:
    """As `np.empty`, from the memory of arrays that are gone, with all their views.

    The system takes as long to give fresh pages as a raw image takes to read.
    """
    spare = collections.defaultdict[int, Any](lambda: collections.deque(maxlen=kept))

    def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
        own = spare[size := math.prod(shape) * np.dtype(dtype).itemsize]
        memory = own.pop() if own else np.empty(size, np.uint8)
        # Through the memoryview, views keep this array alive, and not only the memory.
        array = np.frombuffer(memory.data, dtype)
        weakref.finalize(array, own.append, memory).atexit = False
        return array.reshape(shape)

    return empty


def placed(tasks: Tasks, place: Callable[[Any], Any]) -> Tasks:
    """The same batches, after one more thread has copied each to its devices."""
    worker, pending = Workers(1), collections.deque[Task]()

    def next_placed() -> Any:
        return place(next(tasks).result())

    try:
        while True:
            while len(pending) <= BATCHES_ON_DEVICE:
                pending.append(worker.submit(Task(next_placed)))
            if isinstance(pending[0].wait().error, StopIteration):
                return
            yield pending.popleft()
    finally:
        worker.stop(PATIENCE_SECONDS)
        # If the thread is stuck in it, it is closed when that lets go of it.
        with contextlib.suppress(ValueError):
            tasks.close()
