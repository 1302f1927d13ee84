"""One key of a frame table. Its numbers are a section, and its strings lie in a shared one."""

import binascii
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dlimp._base.extras import require
from dlimp._base.references import TAIL
from dlimp._base.schema import Encoding
from dlimp._base.trees import Path
from dlimp._table.store import Store

# The sections besides those of the columns: where each episode starts, and the bytes of strings.
STARTS, STRINGS = "starts", "strings"
SCANNED_AT_ONCE = 2**20
_FORM_NAMES, _INT64 = ("by_episode", "prefixes", "pooled"), np.dtype(np.int64)


class Form(NamedTuple):
    """How a column is stored. Its section has a cell for each frame, or else for each episode.

    A cell holds the numbers, or the start and the size of each string.
    """

    by_episode: bool = False
    # A second section then gives each episode a string. Where that is not empty, a cell is the
    # `TAIL` that follows it.
    has_prefixes: bool = False
    # A second section then holds each distinct value once, and a cell is the number of one.
    is_pooled: bool = False


class Runs(NamedTuple):
    """A column as runs of frames that have one value."""

    starts: np.ndarray
    # For each run, the number of its value in `values`, which are in the order of their first use.
    codes: np.ndarray
    values: list[Any]

    def codes_of(self, rows: np.ndarray) -> np.ndarray:
        return self.codes[np.searchsorted(self.starts, rows, "right") - 1]


@dataclass(frozen=True)
class Column:
    section: str
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    encoding: Encoding | None = None
    has_references: bool = False
    form: Form = field(default_factory=Form)

    def take(
        self, store: Store, rows: np.ndarray, run: int = 0, episodes: Any = None
    ) -> np.ndarray:
        """As `Store.rows`. A caller that knows the `episodes` of the rows spares a search."""
        if run and any(self.form):
            return self.take(store, rows[..., None] + np.arange(run))
        if episodes is None and (self.form.by_episode or self.form.has_prefixes):
            episodes = episodes_of(store, rows)
        cells = store.rows(
            self.section, *self.cell, episodes if self.form.by_episode else rows, run
        )
        if self.form.is_pooled:
            return store.rows(self.second_section, self.dtype, self.shape, cells)
        if not self.holds_strings:
            return cells
        places = cells.reshape(-1, 2)
        if not self.form.has_prefixes:
            return np.array(store.strings(STRINGS, *places.T), object).reshape(cells.shape[:-1])
        heads = store.rows(self.second_section, np.int64, (2,), episodes.ravel())
        has_head, digits = heads[:, 1] > 0, binascii.hexlify(places.tobytes())
        firsts = store.strings(STRINGS, *np.where(has_head[:, None], heads, places).T)
        tails = np.where(has_head, np.frombuffer(digits, f"S{TAIL}"), b"").tolist()
        return np.array(list(map(bytes.__add__, firsts, tails)), object).reshape(rows.shape)

    def of_episode(self, store: Store, number: int, rows: np.ndarray) -> np.ndarray:
        """A pooled value that lasts for the whole episode is repeated without being copied."""
        if self.form.is_pooled and self.form.by_episode and len(rows):
            return np.broadcast_to(self.take(store, rows[:1]), (len(rows), *self.shape))
        return self.take(store, rows, 0, np.full(len(rows), number))

    def runs(self, store: Store, count: int) -> Runs:
        """Over the table's `count` frames. An array's value is the text of its list."""
        starts = np.unique(store.whole(STARTS, np.int64))[:-1]
        if not self.form.by_episode:
            found, step = [starts], max(1, SCANNED_AT_ONCE // max(1, math.prod(self.cell[1])))
            for first in range(0, count, step):
                rows = np.arange(first, min(first + step + 1, count))
                cells = self._cells(store, rows).reshape(len(rows), -1)
                found.append(rows[1:][(cells[1:] != cells[:-1]).any(1)])
            starts = np.unique(np.concatenate(found))
        numbers: dict[Any, int] = {}
        codes = np.empty(len(starts), np.int64)
        for first in range(0, len(starts), 2**10):
            values = self.take(store, starts[first : first + 2**10])
            plain = [repr(v.tolist()) for v in values] if self.shape else values.tolist()
            codes[first:][: len(plain)] = [numbers.setdefault(v, len(numbers)) for v in plain]
        return Runs(starts, codes, list(numbers))

    def _cells(self, store: Store, rows: np.ndarray) -> np.ndarray:
        return store.rows(self.section, *self.cell, rows)

    @property
    def holds_strings(self) -> bool:
        return self.dtype.kind == "O"

    @property
    def second_section(self) -> str:
        return f"{self.section}+"

    @property
    def cell(self) -> tuple[np.dtype, tuple[int, ...]]:
        if self.form.is_pooled or self.holds_strings:
            return _INT64, (*self.shape, 2) if self.holds_strings else ()
        return self.dtype, self.shape

    @property
    def cell_bytes(self) -> int:
        return self.cell[0].itemsize * math.prod(self.cell[1])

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
    def from_json(stored: dict[str, Any], forms: dict[str, Any]) -> "Column":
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
            form=Form(*(name in forms.get(stored["section"], ()) for name in _FORM_NAMES)),
        )

    def form_to_json(self) -> list[str]:
        return list(itertools.compress(_FORM_NAMES, self.form))


def in_parts(count: int) -> Iterator[np.ndarray]:
    """The numbers below `count`, in parts that take little memory."""
    starts = range(0, count, SCANNED_AT_ONCE)
    return (np.arange(start, min(start + SCANNED_AT_ONCE, count)) for start in starts)


def episodes_of(store: Store, rows: np.ndarray) -> np.ndarray:
    return np.searchsorted(store.whole(STARTS, np.int64), rows, "right") - 1


def _dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        return np.dtype(require("ml_dtypes", extra="jax").bfloat16)
    dtype = np.dtype(object if name == "string" else name)
    if name != "string" and (dtype.kind not in "biufc" or dtype.name != name):
        raise ValueError(name)
    return dtype
