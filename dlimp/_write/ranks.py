"""Lets the ranks that start together share a job, which one of them leads and the others help.

A helper works from the end backwards, and leaves its results as files. The leader does whatever has
no result when its turn comes, so it never waits for a helper, and needs none.
"""

import collections
import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import filelock
import loky

from dlimp._base import storage
from dlimp._write import local
from dlimp._write.tasks import Task

# A name for the result, which is "" if it must not be shared, and what the job is given.
Item = tuple[str, Any]


class Job(Protocol):
    def __call__(self, item: Any, /) -> Any: ...

    def packed(self, result: Any) -> bytes | None:
        """None for a result that the leader must find for itself, such as a fault."""

    def unpacked(self, contents: bytes) -> Any:
        """Raises `ValueError` for one that no longer holds."""


@dataclass(frozen=True)
class Shared:
    job: Job
    folder: str

    def lead(self, item: Item) -> Any:
        if item[0]:
            self._take(item[0])
            with contextlib.suppress(OSError, ValueError):
                return self.job.unpacked(storage.read(os.path.join(self.folder, item[0])))
        return self.job(item[1])

    def help(self, item: Item) -> None:
        # The leader meets any fault again, and reports it.
        with contextlib.suppress(Exception):
            if item[0] and self._take(item[0]):
                self.keep(item)

    def keep(self, item: Item) -> None:
        if (contents := self.job.packed(self.job(item[1]))) is not None:
            with storage.creating(os.path.join(self.folder, item[0])) as file:
                file.write(contents)

    @contextlib.contextmanager
    def led(self, lock: str, items: Callable[[], Sequence[Item]], **how: Any) -> Iterator[None]:
        """Helps whoever has the lock, until it is this process's turn. `how` is for `outcomes`."""
        own = filelock.FileLock(lock)

        def is_ours() -> bool:
            with contextlib.suppress(filelock.Timeout):
                return own.is_locked or bool(own.acquire(0))
            return False

        def tasks() -> Iterator[Task]:
            for number, item in enumerate(reversed(items())):
                if is_ours():
                    return
                yield Task(number, item, 0)

        try:
            os.makedirs(self.folder, exist_ok=True)
            if not is_ours():
                collections.deque(local.outcomes(self.help, tasks(), own_cores(), **how), 0)
            if not is_ours():
                own.acquire()
            os.makedirs(self.folder, exist_ok=True)
            yield
            shutil.rmtree(self.folder, ignore_errors=True)
        finally:
            own.release(force=True)

    def _take(self, name: str) -> bool:
        with contextlib.suppress(OSError), open(os.path.join(self.folder, f"{name}.taken"), "x"):
            return True
        return False


def own_cores() -> int:
    """The ranks that torchrun starts on one host share its cores."""
    return max(1, int(loky.cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
