"""`FrameTable`: random access to every frame of a dataset."""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base import buckets, downloads, storage, trees
from dlimp._base.arguments import positive_number
from dlimp._base.keys import FRAME_INDEX
from dlimp._base.names import DatasetName
from dlimp._base.schema import Leaf, Member
from dlimp._base.storage import TABLE_FILE, is_remote
from dlimp._base.trees import Tree
from dlimp._formats import fetching
from dlimp._formats.fetching import Shards
from dlimp._formats.locating import located
from dlimp._table import sharing
from dlimp._table.columns import SCANNED_AT_ONCE, STARTS, STRINGS, Column
from dlimp._table.store import MISFITS, Store
from dlimp._table.targets import open_targets


class FrameTable:
    """The frames of a dataset, as nested dicts of NumPy values. A `Loader` batches them.

    `table[i]` is a frame, with its images fetched but still encoded. A slice or a list of numbers
    gives a batch. It can be pickled, and so serves as a source for Grain or a torch `DataLoader`.
    """

    def __init__(self, store: Store, shards: Shards) -> None:
        """Use `FrameTable.from_path`, `FrameTable.open` or `DLataset.to_table`."""
        self._store, self._shards = store, shards
        try:
            forms = store.description.get("forms", {})
            self._columns = [Column.from_json(one, forms) for one in store.description["columns"]]
            self._digest: str = store.description["digest"]
            self._fps = store.description.get("fps")
            self._starts = store.whole(STARTS, np.int64)
            named = store.description.get("name")
            self._name = named and DatasetName(*named)
            is_consistent = self._is_consistent()
        except MISFITS:
            is_consistent = False
        if not is_consistent:
            raise store.damaged()

    @staticmethod
    def from_path(path: Any, split: Any = "train", **options: Any) -> "FrameTable":
        """The frames of a dataset of any format, in stored order. Images stay where they are.

        The table is kept in the cache, and built again only once a file under `path` has changed.
        Only building one of RLDS or TFRecords needs TensorFlow.

        Args:
            path: RLDS, TFRecords, LeRobot, HDF5, NumPy, Zarr, ROS bags or a folder of clips, on
                a disk, in a bucket, or at `hf://datasets/OWNER/NAME[@REVISION][/FOLDER]`.
            split: As for `DLataset.from_path`.
            options: Those of `DLataset.from_path` that describe the source, such as `keys`,
                `episodes`, `resize`, `image_format`, `name` and `cache_dir`.
        """
        from dlimp._table.cache import cached_table

        return cached_table(path, split, options)

    def map(self, fn: Callable[[Tree], Tree | None]) -> "FrameTable":
        """A temporary table of `fn(episode)` for each episode, or without it where that is None.

        Values are NumPy arrays with a time axis. A scalar or a text is repeated for each step.
        Images are references, which `fn` may move, drop or replace by `""`, but not look into.
        """
        from dlimp._table.deriving import mapped

        return mapped(self, fn)

    def join(self, columns: Any, on: str | Sequence[str] | None = None) -> "FrameTable":
        """A temporary table with more keys, for each frame, episode or instruction.

        Each frame needs exactly one row. Rows for other frames, such as held-out ones, are ignored.

        Args:
            columns: A parquet or CSV file, or a dict of arrays or tensors.
            on: The key, or keys, that the table and the rows share. By default `index`, or
                `episode_index` and `frame_index`, or `episode_index`. Arrays with none of those
                have a row for each of the table's frames, or for each of its episodes.
        """
        from dlimp._table.joining import joined

        return joined(self, columns, on)

    def save(self, path: Any) -> "FrameTable":
        """Stores it in the folder `path` for `open`, in the place of any table that is there.

        A folder in a bucket also gets the prepared images, so that any host can open it.
        """
        from dlimp._table.deriving import rebuilt

        return rebuilt(self, self._episodes(), self._encodings, path)

    @staticmethod
    def open(
        path: Any,
        *,
        root: Any = None,
        cache_dir: Any = None,
        cache_bytes: float = downloads.DEFAULT_BYTES,
    ) -> "FrameTable":
        """Opens the table that `save` or `to_table` stored, with the transforms that it had then.

        If the dataset has moved since, `root` is its new folder. With `cache_dir`, up to
        `cache_bytes` of the images that are fetched from a bucket are kept there.
        """
        file = os.path.join(folder := located(path), TABLE_FILE)
        # Its data may be in a bucket even if it is not.
        buckets.forget()
        if not storage.is_file(file):
            raise FileNotFoundError(f"{folder} has no frame table. For a dataset, use from_path.")
        store = sharing.download(folder, cache_dir) if is_remote(folder) else Store(Path(file))
        shards = open_targets(store, None if root is None else located(root))
        if cache_dir is not None:
            downloads.keep(fetching.in_buckets(shards), cache_dir, cache_bytes)
        return FrameTable(store, shards)

    def __len__(self) -> int:
        """The number of frames."""
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Tree:
        """One frame, or for a slice or an array of numbers, a batch."""
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.array(index)
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"A table's frames are numbered by integers. Got {index!r}.")
        if rows.size and not -len(self) <= int(rows.min()) <= int(rows.max()) < len(self):
            raise IndexError(f"Frame {index} is outside a table of {len(self)} frames.")
        flat = rows.ravel().astype(np.int64) % len(self)
        values = {column: column.take(self._store, flat) for column in self._columns}
        lazy = [column for column in values if column.has_references]
        fetched = fetching.resolve([values[column] for column in lazy], self._shards)
        values.update(zip(lazy, fetched, strict=True))
        return trees.nest(
            (c.path, value.reshape(rows.shape + c.shape)[()]) for c, value in values.items()
        )

    @property
    def name(self) -> str | None:
        """Which robot or dataset this is: the loader's `name`, by default that of its folder.

        A recipe keeps its statistics by it. None for frames that came from no one dataset.
        """
        return self._name.text if self._name else None

    @property
    def fps(self) -> float | None:
        """How many steps its dataset recorded in a second, if that is known. It can be set."""
        return self._fps

    @fps.setter
    def fps(self, fps: float) -> None:
        self._fps = positive_number("fps", fps)

    @property
    def num_episodes(self) -> int:
        """The number of trajectories."""
        return len(self._starts) - 1

    def episode(self, number: int) -> Tree:
        """The whole trajectory that was stored as the `number`-th."""
        if not -self.num_episodes <= operator.index(number) < self.num_episodes:
            raise IndexError(f"Episode {number} is outside a table of {self.num_episodes}.")
        number %= self.num_episodes
        return self[self._starts[number] : self._starts[number + 1]]

    def __repr__(self) -> str:
        # Grain compares this between runs, so it names the contents and no path.
        return f"FrameTable({len(self)} frames, {self.num_episodes} episodes, {self._digest})"

    def __reduce__(self) -> tuple[Any, ...]:
        caches = {path: buckets.cache_for(path) for path in fetching.in_buckets(self._shards)}
        return _reopen, (self._store.path, self._shards, self._digest, caches, self._fps)

    @functools.cached_property
    def _paths(self) -> list[str]:
        """The files and folders that it refers to or was built from."""
        files, sources = fetching.split(self._shards)
        referred = [*(one.path for one in files.values()), *(one.root for one in sources.values())]
        return [*referred, *self._store.description.get("read_from", ())]

    @property
    def _encodings(self) -> dict[str, Any]:
        return {trees.join(c.path): c.encoding for c in self._columns if c.encoding}

    @property
    def _leaves(self) -> dict[trees.Path, Leaf]:
        return {column.path: Leaf(column.shape, column.dtype) for column in self._columns}

    @property
    def _member(self) -> Member:
        return Member(self._name, self._digest, tuple(self._encodings.items()))

    def _episodes(self) -> Iterator[Tree]:
        """With their references unresolved."""
        return map(self._episode, range(self.num_episodes))

    def _episode(self, number: int) -> Tree:
        rows = np.arange(*self._starts[number : number + 2])
        return trees.nest((c.path, c.of_episode(self._store, number, rows)) for c in self._columns)

    def _column(self, key: Any) -> Column | None:
        return next((c for c in self._columns if trees.join(c.path) == key), None)

    @functools.cached_property
    def _stretch_starts(self) -> np.ndarray:
        """As `_starts`, with the rows that follow a gap, which `trajectories.gaps_in` defines."""
        column = self._column(FRAME_INDEX)
        if column is None or column.shape or column.dtype.kind not in "iu" or any(column.form):
            return self._starts
        index = self._store.whole(column.section, column.dtype)
        uneven = set[int]()
        for start in range(0, len(index), SCANNED_AT_ONCE):
            # The last of three frames whose two strides differ. It may belong to the next episode.
            rows = (
                np.flatnonzero(np.diff(index[start : start + SCANNED_AT_ONCE + 2], 2)) + start + 2
            )
            episodes = np.searchsorted(self._starts, rows, "right") - 1
            uneven.update(episodes[rows - self._starts[episodes] >= 2].tolist())
        starts = [self._starts]
        for first, stop in (self._starts[episode : episode + 2] for episode in uneven):
            strides = np.abs(np.diff(index[first:stop].astype(np.int64)))
            starts.append(first + 1 + np.flatnonzero(strides > strides[strides > 0].min()))
        return np.sort(np.concatenate(starts)) if uneven else self._starts

    def _is_consistent(self) -> bool:
        store, starts = self._store, self._starts
        if starts[0] != 0 or not len(self) or (starts[1:] < starts[:-1]).any():
            return False
        counts = len(self), self.num_episodes
        sizes = {c.section: counts[c.form.by_episode] * c.cell_bytes for c in self._columns}
        sizes |= {c.second_section: 16 * counts[1] for c in self._columns if c.form.has_prefixes}
        return STRINGS in store.description["sections"] and all(
            store.size(name) == sizes[name] for name in sizes
        )


def _reopen(
    file: Path, shards: Shards, digest: str, caches: Any = (), fps: Any = None
) -> FrameTable:
    buckets.caches.update({path: caches[path] for path in caches if caches[path]})
    if not file.exists():
        raise FileNotFoundError(
            f"{file} is gone, with the cache or with the temporary table that was pickled. Build "
            "it again, and save it if it must last."
        )
    table = FrameTable(Store(file), shards)
    if table._digest != digest:
        raise ValueError(f"{file} was built again, with other contents, since it was pickled.")
    table._fps = fps or table._fps
    return table
