"""Elements on their way from a tf.data iterator to the caller."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base.workers import Task
from dlimp._tf import private


class Fetch(Task):
    """Takes an element and converts it."""

    def __init__(
        self,
        take: Callable[[], Any],
        convert: Callable[[Any], Any],
        mark: Callable[[], Any] = lambda: None,
    ) -> None:
        # What `mark` gave just before the element was taken, and the element as tensors.
        self.before: Any = None
        self.element: Any = None

        def fetch() -> Any:
            self.before = mark()
            try:
                self.element = take()
            except StopIteration:
                self.error = StopIteration()
                return None
            return convert(self.element)

        super().__init__(fetch)

    @property
    def is_end(self) -> bool:
        return isinstance(self.wait().error, StopIteration)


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
