"""Runs a write on this machine: workers make records, and the caller stores them in order."""

import collections
import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from dlimp._base import storage
from dlimp._write import worker
from dlimp._write.draft import Draft
from dlimp._write.encoder import Encoder, Outcome, Record
from dlimp._write.planner import ShardPlanner
from dlimp._write.tasks import Task

# Bounds memory, and keeps workers busy while one is slow.
_EPISODES_PER_WORKER = 3
# Starting the workers takes about half of this.
_SECONDS_ALONE = 1.5

Submit = Callable[[Any], Future[Any]]


class LocalRunner:
    def __init__(self, encoder: Encoder, workers: int) -> None:
        self._encoder = encoder
        self._workers = workers

    def is_current(self, task: Task, checksum: str) -> bool:
        """Whether a task still gives the record that an earlier run made of it."""
        [(_, outcome)] = self._outcomes([task], min(self._workers, 1))
        return isinstance(outcome, Record) and outcome.checksum == checksum

    def run(self, tasks: Iterable[Task], planner: ShardPlanner, draft: Draft, bar: tqdm) -> None:
        workers = self._workers if bar.total is None else min(self._workers, bar.total - bar.n)
        with contextlib.closing(self._outcomes(tasks, workers)) as outcomes:
            for info, records in planner.shards(outcomes):
                with storage.creating(draft.shard_path(len(draft.shard_infos))) as file:
                    for task, record in records:
                        file.write(record.contents)
                        bar.update(task.number + 1 - bar.n)
                draft.add(info)

    def _outcomes(
        self, tasks: Iterable[Task], workers: int
    ) -> Generator[tuple[Task, Outcome], None, None]:
        # Copying an episode to a process takes as long as encoding it, and codecs release the GIL.
        return outcomes(self._encoder, tasks, workers, in_processes=self._encoder.load is not None)


def outcomes(
    job: Callable[[Any], Any], tasks: Iterable[Task], workers: int, *, in_processes: bool
) -> Generator[tuple[Task, Any], None, None]:
    """`job(task.item)` for each task, in order."""
    if workers <= 0:
        yield from ((task, job(task.item)) for task in tasks)
        return
    pending: collections.deque[tuple[Task, Future[Any]]] = collections.deque()

    def finish_until(count: int) -> Iterator[tuple[Task, Any]]:
        while len(pending) > count:
            yield pending[0][0], pending[0][1].result()
            pending.popleft()

    try:
        with (_processes if in_processes else _threads)(job, workers) as submit:
            for task in tasks:
                pending.append((task, submit(task.item)))
                yield from finish_until(workers * _EPISODES_PER_WORKER - 1)
            yield from finish_until(0)
    except BrokenExecutor as error:
        suspects = [str(task) for task, work in pending if not work.done() or work.exception()]
        raise ChildProcessError(
            f"A worker crashed or ran out of memory on one of: {', '.join(suspects)}. "
            "Run again with fewer workers, or without that episode. Finished shards are kept."
        ) from error


def results(
    job: Callable[[Any], Any], items: Sequence[Any], workers: int
) -> Generator[Any, None, None]:
    """In order. Processes are started only once the rest promises to take long enough."""
    spent = 0.0
    for done, item in enumerate(items, 1):
        start, result = time.perf_counter(), job(item)
        spent += time.perf_counter() - start
        yield result
        left = len(items) - done
        if spent / done * left > _SECONDS_ALONE and min(workers, left) > 1:
            tasks = (Task(n, one, 0, str(one)) for n, one in enumerate(items[done:]))
            rest = outcomes(job, tasks, min(workers, left), in_processes=True)
            with contextlib.closing(rest):
                yield from (result for _, result in rest)
            return


@contextlib.contextmanager
def _threads(job: Callable[[Any], Any], workers: int) -> Iterator[Submit]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield lambda item: pool.submit(job, item)
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _processes(job: Callable[[Any], Any], workers: int) -> Iterator[Submit]:
    with worker.pool(workers, {}, worker.packed(job)) as pool:
        yield lambda item: pool.submit(worker.encode, item)
