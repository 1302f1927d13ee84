"""The frames of a table that `where=` lets be drawn."""

from typing import Any

import numpy as np

from dlimp._base import trees
from dlimp._table.columns import in_parts
from dlimp._table.frame_table import FrameTable


class Marks:
    """Kept as runs of marked frames, of which an episode has only a few."""

    def __init__(self, table: FrameTable, key: Any, number: int, trimmed: int = 0) -> None:
        """Without a key, all are marked. The last `trimmed` frames of an episode never are."""
        usable = [trees.join(c.path) for c in table._columns if c.dtype == bool and not c.shape]
        if key is not None and (not isinstance(key, str) or key not in usable):
            raise ValueError(
                f"where must name a key with one bool for each frame, and the table has {usable}. "
                f"Got {key!r}. Add it with the table's map, as T.non_idle gives it."
            )
        column, found, last = table._column(key), [], False
        for rows in in_parts(len(table)):
            flags = column.take(table._store, rows) if column else np.ones(len(rows), bool)
            if trimmed:
                stops = table._starts[np.searchsorted(table._starts, rows, "right")]
                flags = flags & (rows < stops - trimmed)
            found.append(rows[np.diff(flags, prepend=last)])
            last = flags[-1]
        if not len(edges := np.concatenate([*found, np.full(int(last), len(table))])):
            raise ValueError(
                f"where: {key!r} marks no frame of table {number}. Loosen what sets it, such as "
                "the threshold or min_run of T.non_idle, or leave that table out."
                if key
                else f"No episode of table {number} has over {trimmed} frames, which are dropped."
            )
        self.key, self._stops = [key, trimmed] if trimmed else key, edges[1::2]
        # How many frames are marked up to the end of each run.
        self._counts = np.cumsum(edges[1::2] - edges[::2])

    def __len__(self) -> int:
        return int(self._counts[-1])

    def rows(self, ranks: np.ndarray) -> np.ndarray:
        """The table's rows of the marked frames with these numbers."""
        runs = np.searchsorted(self._counts, ranks, "right")
        return self._stops[runs] - (self._counts[runs] - ranks)
