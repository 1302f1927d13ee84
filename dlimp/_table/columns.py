"""One key of a frame table. Its numbers are a section, and its strings lie in a shared one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base.schema import Encoding
from dlimp._base.trees import Path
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
        """Version 1. The keys and their order go into the table's digest, which states hold."""
        encoding = self.encoding and {
            "dtype": self.encoding.dtype,
            "height": self.encoding.height,
            "width": self.encoding.width,
            "channels": self.encoding.channels,
            "sample_shape": list(self.encoding.sample_shape),
            "is_padding": self.encoding.is_padding,
            **self.encoding.preparation(),
        }
        return {
            "section": self.section,
            "path": list(self.path),
            "dtype": self.dtype.name,
            "shape": list(self.shape),
            "encoding": encoding,
            "has_references": self.has_references,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Column":
        image = stored["encoding"]
        encoding = image and Encoding(
            dtype=tf.as_dtype(image["dtype"]).name,
            height=image["height"],
            width=image["width"],
            channels=image["channels"],
            sample_shape=tuple(image["sample_shape"]),
            is_padding=image["is_padding"],
        ).with_preparation(image)
        return Column(
            section=stored["section"],
            path=tuple(stored["path"]),
            dtype=tf.as_dtype(stored["dtype"]),
            shape=tuple(stored["shape"]),
            encoding=encoding,
            has_references=stored["has_references"],
        )
