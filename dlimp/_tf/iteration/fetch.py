"""Elements on their way from a tf.data iterator to the caller, and the thread that brings them."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._tf import private

# Starting a thread makes a busy caller wait for the scheduler, so one is kept between quick steps.
_IDLE_SECONDS = 0.5


class Fetch:
    """Takes an element and converts it, keeping any error for the one who asks for the result."""

    def __init__(
        self,
        take: Callable[[], Any],
        convert: Callable[[Any], Any],
        mark: Callable[[], Any] = lambda: None,
    ) -> None:
        self._take, self._convert, self._mark = take, convert, mark
        # What `mark` gave just before the element was taken.
        self.before: Any = None
        self._finished = threading.Event()
        # As tensors, for checkpoints.
        self.element: Any = None
        self.error: Exception | None = None
        self.value: Any = None

    def run(self) -> "Fetch":
        try:
            self.before = self._mark()
            self.element = self._take()
            self.value = self._convert(self.element)
        except StopIteration:
            self.error = StopIteration()
        except Exception as error:
            self.error = error
        self._finished.set()
        return self

    def wait(self) -> "Fetch":
        self._finished.wait()
        return self

    @property
    def is_end(self) -> bool:
        return isinstance(self.wait().error, StopIteration)


class Worker:
    """Runs fetches in order. Unlike an executor's, its thread ends when it has nothing to do."""

    def __init__(self) -> None:
        self._queue: collections.deque[Fetch] = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def submit(self, fetch: Fetch) -> Fetch:
        with self._changed:
            self._queue.append(fetch)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="dlimp-prefetch")
                self._thread.start()
        return fetch

    def stop(self) -> None:
        """Drops the fetches that have not begun, and waits for the one that has."""
        with self._changed:
            self._is_stopped, thread = True, self._thread
            self._queue.clear()
            self._changed.notify()
        # The garbage collector can call this on any thread.
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_stopped, _IDLE_SECONDS)
                if not self._queue:
                    self._thread = None
                    return
                fetch = self._queue.popleft()
            fetch.run()


def as_numpy(element: Any) -> Any:
    # Plain dicts and tensors are spared tf.nest, which takes longer than gathering a small batch.
    if type(element) is dict:
        return {key: as_numpy(value) for key, value in element.items()}
    if isinstance(element, tf.Tensor):
        return _to_numpy(element)
    return tf.nest.map_structure(_to_numpy, element)


def _to_numpy(value: Any) -> Any:
    """Read-only, as in `as_numpy_iterator`, since it shares the tensor's memory."""
    if not isinstance(value, tf.Tensor):
        return value.numpy() if isinstance(value, tf.RaggedTensor) else value
    array = private.as_array(value)
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array
