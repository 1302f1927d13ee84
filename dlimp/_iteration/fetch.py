"""One element on its way from a tf.data iterator to the caller."""

import threading
from collections.abc import Callable
from typing import Any


class Fetch:
    """Takes an element and converts it, keeping any error for the caller who asks for the result.

    In the background each fetch has a thread of its own, which ends with it. A loop that is left
    early therefore leaves nothing waiting.
    """

    def __init__(self, take: Callable[[], Any], convert: Callable[[Any], Any]) -> None:
        self._take, self._convert = take, convert
        self._thread: threading.Thread | None = None
        # As tensors, for checkpoints.
        self.element: Any = None
        self.error: Exception | None = None
        self.value: Any = None

    def run(self) -> "Fetch":
        try:
            self.element = self._take()
            self.value = self._convert(self.element)
        except StopIteration:
            self.error = StopIteration()
        except Exception as error:
            self.error = error
        return self

    def start(self, after: "Fetch | None") -> "Fetch":
        def run_in_turn() -> None:
            if after is not None:
                after.wait()
            self.run()

        self._thread = threading.Thread(target=run_in_turn, name="dlimp-prefetch")
        self._thread.start()
        return self

    def wait(self) -> "Fetch":
        if self._thread is not None:
            self._thread.join()
        return self

    @property
    def is_end(self) -> bool:
        return isinstance(self.wait().error, StopIteration)
