"""Threads that work ahead of a training loop, and stop promptly."""

import atexit
import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

# Starting a thread makes a busy caller wait for the scheduler, so one is kept between quick steps.
_IDLE_SECONDS = 0.5
# A user's function may never return.
PATIENCE_SECONDS = 1.0
_all: weakref.WeakSet["Workers"] = weakref.WeakSet()


class Task:
    """A call whose error is kept for the one who asks for its result."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Any = function
        self.value: Any = None
        self.error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self, caught: type[BaseException] = Exception) -> "Task":
        try:
            self.value = self._function()
        except caught as error:
            self.error = error
        self._function = None
        self._unfinished.release()
        return self

    def cancel(self) -> None:
        self.error = CancelledError("The loader has been closed.")
        self._unfinished.release()

    def wait(self) -> Any:
        with self._unfinished:
            return self

    def result(self) -> Any:
        if self.wait().error is not None:
            raise self.wait().error
        return self.value


class Workers:
    """Begins tasks in order. Unlike an executor's, its threads end when they have nothing to do."""

    def __init__(self, count: int) -> None:
        """With 0, a task runs as it is submitted."""
        self._count, self._process = count, os.getpid()
        self._queue: collections.deque[Task] = collections.deque()
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        _all.add(self)

    def submit(self, task: Task) -> Any:
        if not self._count:
            return task.run()
        with self._changed:
            self._queue.append(task)
            self._changed.notify()
            if len(self._threads) < self._count:
                thread = threading.Thread(target=self._serve, name="dlimp-prefetch", daemon=True)
                self._threads.add(thread)
                thread.start()
        return task

    def stop(self, seconds: float | None = None) -> None:
        """Cancels the tasks that have not begun, and waits so long for those that have."""
        # A forked process has none of the threads, and one of them may have held the lock.
        if not self._count or os.getpid() != self._process:
            return
        with self._changed:
            self._count, threads = 0, list(self._threads)
            while self._queue:
                self._queue.pop().cancel()
            self._changed.notify_all()
        start = time.monotonic()
        # The garbage collector can call this on any thread.
        for thread in (thread for thread in threads if thread is not threading.current_thread()):
            thread.join(seconds and max(0, start + seconds - time.monotonic()))

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or not self._count, _IDLE_SECONDS)
                if not self._queue:
                    self._threads.remove(threading.current_thread())
                    return
                task = self._queue.popleft()
            task.run(BaseException)
            del task


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside a library may crash an interpreter that is ending."""
    for workers in list(_all):
        workers.stop(PATIENCE_SECONDS)
