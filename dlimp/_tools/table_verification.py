"""Reads every block of a frame table and every image that it refers to, and yields each fault."""

import collections
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from dlimp._base import faults, references, storage, trees
from dlimp._base.storage import TABLE_FILE
from dlimp._base.wording import one_line
from dlimp._formats import fetching
from dlimp._formats.locating import located
from dlimp._table.columns import STRINGS
from dlimp._table.frame_table import FrameTable
from dlimp._tools.inventory import Fault
from dlimp._tools.reading import with_progress

# Bounds the memory that fetched images take.
_IMAGES_AT_ONCE = 64


def table_folder(given: Any) -> str | None:
    """The folder of the table that `given` names, if it names one."""
    path = located(given)
    folder = os.path.dirname(path) if os.path.basename(path) == TABLE_FILE else path
    return folder if storage.is_file(os.path.join(folder, TABLE_FILE)) else None


class TableVerification:
    """As `Verification`. The images that it counts are those left in the shards."""

    def __init__(self, folder: str, root: str | None) -> None:
        self._table = FrameTable.open(folder, root=root)
        self._file = self._table._store.name
        self.checked = collections.Counter(episode=0, frame=0, image=0)

    def faults(self, split: str | None) -> Iterator[Fault]:
        if split is not None:
            raise ValueError(f"{self._file} is a frame table, which has no splits. Drop --split.")
        table = self._table
        labels = {column.section: f"key {trees.join(column.path)!r}" for column in table._columns}
        seconds = {c.second_section: labels[c.section] for c in table._columns if any(c.form[1:])}
        damaged = set()
        for section, label in {**labels, **seconds, STRINGS: "the text of its keys"}.items():
            try:
                table._store.check(section)
            except ValueError:
                damaged.add(section)
                yield Fault(self._file, f"{label} fails its checksum (CRC). Build the table again.")

        lazy = [
            c
            for c in table._columns
            if c.has_references and not damaged & {c.section, c.second_section, STRINGS}
        ]
        for number in with_progress(range(table.num_episodes), "table", table.num_episodes):
            rows = np.arange(*table._starts[number : number + 2])
            self.checked.update(episode=1, frame=len(rows))
            for column in lazy:
                if problem := self._in_references(column.take(table._store, rows)):
                    yield Fault(
                        self._file, f"episode {number}, {labels[column.section]}: {problem}"
                    )

    def _in_references(self, strings: np.ndarray) -> str | None:
        found = list(filter(references.parse, strings.flat))
        self.checked["image"] += len(found)
        wanted = list(dict.fromkeys(found))
        for start in range(0, len(wanted), _IMAGES_AT_ONCE):
            given = wanted[start : start + _IMAGES_AT_ONCE]
            try:
                [fetched] = fetching.resolve([np.array(given, object)], self._table._shards)
            except faults.or_tensorflows(OSError, ValueError) as error:
                return one_line(error)
            if not set(given).isdisjoint(fetched):
                return "a reference is to no shard that the table lists. Build the table again."
        return None
