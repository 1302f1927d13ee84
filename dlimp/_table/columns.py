"""One key of a frame table. Its numbers are a section, and its strings lie in a shared one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlimp._base.extras import require
from dlimp._base.schema import Encoding
from dlimp._base.trees import Path
from dlimp._table.store import Store

# The sections besides those of the columns: where each episode starts, and the bytes of strings.
STARTS, STRINGS = "starts", "strings"


@dataclass(frozen=True)
class Column:
    section: str
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    encoding: Encoding | None = None
    has_references: bool = False

    def take(self, store: Store, rows: np.ndarray, run: int = 0) -> np.ndarray:
        if not self.holds_strings:
            return store.rows(self.section, self.dtype, self.shape, rows, run)
        # A string is stored as its start and its size.
        places = store.rows(self.section, np.int64, (*self.shape, 2), rows, run)
        strings = store.strings(STRINGS, *places.reshape(-1, 2).T)
        return np.array(strings, object).reshape(places.shape[:-1])

    @property
    def holds_strings(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def bytes_per_frame(self) -> int:
        return math.prod(self.shape) * (16 if self.holds_strings else self.dtype.itemsize)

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
            "dtype": "string" if self.holds_strings else self.dtype.name,
            "shape": list(self.shape),
            "encoding": encoding,
            "has_references": self.has_references,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Column":
        image = stored["encoding"]
        encoding = image and Encoding(
            dtype=_dtype(image["dtype"]).name,
            height=image["height"],
            width=image["width"],
            channels=image["channels"],
            sample_shape=tuple(image["sample_shape"]),
            is_padding=image["is_padding"],
        ).with_preparation(image)
        return Column(
            section=stored["section"],
            path=tuple(stored["path"]),
            dtype=_dtype(stored["dtype"]),
            shape=tuple(stored["shape"]),
            encoding=encoding,
            has_references=stored["has_references"],
        )


def _dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        return np.dtype(require("ml_dtypes", extra="jax").bfloat16)
    dtype = np.dtype(object if name == "string" else name)
    if name != "string" and (dtype.kind not in "biufc" or dtype.name != name):
        raise ValueError(name)
    return dtype
