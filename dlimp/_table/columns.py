"""One key of a frame table. Its numbers are a section, and its strings lie in a shared one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._core.encodings import Encoding
from dlimp._core.trees import Path
from dlimp._table.store import Store

# The sections besides those of the columns: where each episode starts, and the bytes of strings.
STARTS, STRINGS = "starts", "strings"


@dataclass(frozen=True)
class Column:
    section: str
    path: Path
    dtype: tf.DType
    shape: tuple[int, ...]
    encoding: Encoding | None = None
    has_references: bool = False

    def take(self, store: Store, rows: np.ndarray, run: int = 0) -> np.ndarray:
        if self.dtype != tf.string:
            return store.rows(self.section, self.dtype.as_numpy_dtype, self.shape, rows, run)
        # A string is stored as its start and its size.
        places = store.rows(self.section, np.int64, (*self.shape, 2), rows, run)
        strings = store.strings(STRINGS, *places.reshape(-1, 2).T)
        return np.array(strings, object).reshape(places.shape[:-1])

    @property
    def bytes_per_frame(self) -> int:
        return math.prod(self.shape) * (16 if self.dtype == tf.string else self.dtype.size)

    def to_json(self) -> dict[str, Any]:
        encoding = self.encoding and {**vars(self.encoding), "dtype": self.encoding.dtype.name}
        return {**vars(self), "dtype": self.dtype.name, "encoding": encoding}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Column":
        def typed(fields: dict[str, Any]) -> dict[str, Any]:
            tuples = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
            return {**fields, **tuples, "dtype": tf.as_dtype(fields["dtype"])}

        encoding = stored["encoding"] and Encoding(**typed(stored["encoding"]))
        return Column(**{**typed(stored), "encoding": encoding})
