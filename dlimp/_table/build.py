"""Runs a dataset of trajectories once, and writes it as a frame table."""

import contextlib
import dataclasses
import os
import tempfile
import weakref
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm.auto import tqdm

from dlimp._base import references, storage, trees
from dlimp._base.extras import require_unix
from dlimp._base.names import DatasetName
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding
from dlimp._base.storage import TABLE_FILE
from dlimp._formats.fetching import Shards
from dlimp._table import sharing, store
from dlimp._table.columns import STARTS, STRINGS, Column
from dlimp._table.frame_table import FrameTable
from dlimp._table.targets import stored_marks, stored_targets
from dlimp._tf import lineage
from dlimp._tf.pipeline.fetch import unfetched_shards

_COMPARED_BYTES = 2**20


def build(
    dataset: tf.data.Dataset, known: Mapping[str, Encoding | None], path: Any, name: Any
) -> FrameTable:
    require_unix("A frame table")
    if lineage.is_endless(dataset):
        raise ValueError("to_table needs a dataset that ends. Call it before repeat().")
    if _is_random(dataset):
        warn_once(
            "to_table was given a pipeline that shuffles or draws with no seed, so each run and "
            "host may build another table. Give the loader shuffle=False and a seed."
        )
    columns = _columns(dataset.element_spec, known)
    about = _named(dataset, name)
    if path is not None and storage.is_remote(url := storage.as_path(path)):
        # Better refused now than after the whole dataset has been read.
        storage.exists(url)
        with tempfile.TemporaryDirectory(prefix="dlimp-table-") as scratch:
            built = _build_in(Path(scratch), dataset, columns, about, url)
            storage.copy(str(built._store.path), f"{url}/{TABLE_FILE}")
        return FrameTable.open(url)
    if path is not None:
        return _build_in(Path(storage.as_path(path)), dataset, columns, about)
    folder = Path(tempfile.mkdtemp(prefix="dlimp-table-"))
    try:
        table = _build_in(folder, dataset, columns, about)
    except BaseException:
        _remove(folder, os.getpid())
        raise
    weakref.finalize(table, _remove, folder, os.getpid())
    return table


def _named(dataset: tf.data.Dataset, given: Any) -> dict[str, Any]:
    """For the table's description. Episodes of several datasets have no name."""
    names = {origin.name for origin in lineage.origins(dataset)}
    names = names if given is None else {DatasetName.of("", given)}
    name = names.pop() if len(names) == 1 else None
    return {"name": [name.text, name.folder]} if name else {}


def _is_random(dataset: tf.data.Dataset) -> bool:
    unseeded = [origin for origin in lineage.origins(dataset) if not origin.is_seeded]
    later = [stage for stage in lineage.stages(dataset) if not lineage.origin_of(stage)]
    draws = (op for stage in later for op in lineage.op_types(stage) if "Random" in op)
    return bool(unseeded) and (any(origin.is_shuffled for origin in unseeded) or any(draws))


def _remove(folder: Path, owner: int) -> None:
    # A forked worker has a copy of the table, and must leave its file alone.
    if os.getpid() == owner and folder.exists():
        tf.io.gfile.rmtree(str(folder))


def _columns(spec: Any, known: Mapping[str, Encoding | None]) -> list[Column]:
    if not isinstance(spec, Mapping):
        raise ValueError(f"to_table needs trajectories that are dicts. Got {spec}.")
    columns: list[Column] = []
    for path, leaf in sorted(trees.leaves(spec), key=lambda item: trees.join(item[0])):
        key = trees.join(path)
        if not isinstance(leaf, tf.TensorSpec) or leaf.shape.rank == 0:
            raise ValueError(
                f"to_table needs dense values with a time axis, but key {key!r} is {leaf}. "
                "Pad or repeat it, or drop it with select_keys."
            )
        # from_tables draws `_seed` for each visit.
        if key != "_seed":
            encoding = known.get(key) if leaf.dtype == tf.string else None
            columns.append(Column(str(len(columns)), path, leaf.dtype, (), encoding))
    return columns


def _build_in(
    folder: Path,
    dataset: tf.data.Dataset,
    columns: list[Column],
    about: Mapping[str, Any],
    url: str | None = None,
) -> FrameTable:
    """`url` is the folder that it will be copied to."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = unfetched_shards(dataset)
    marks = stored_marks((origin.files() for origin in lineage.origins(dataset)), shards)
    with contextlib.ExitStack() as stack:
        names = [STARTS, STRINGS, *(column.section for column in columns)]
        # A file without a name, which not even a kill leaves behind.
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        sections = {name: store.Section(scratch) for name in names}
        columns = _write_sections(dataset, columns, sections, shards)
        shards, shared = sharing.upload_needs(shards, url) if url else (shards, {})
        stored = [column.to_json() for column in columns]
        description = {"columns": stored, **stored_targets(shards), **shared, **about, **marks}
        with storage.lock(str(folder / f".{TABLE_FILE}.lock")):
            storage.remove_partials(str(folder))
            with storage.replacing(str(folder / TABLE_FILE)) as draft:
                with open(draft, "wb") as file:
                    store.write(file, sections, description)
                    storage.sync(file)
                # Ranks that build the same table must not replace the file that others are reading.
                if _is_same(Path(draft), folder / TABLE_FILE):
                    os.remove(draft)
            stack.close()
            return FrameTable.open(folder)


def _is_same(draft: Path, existing: Path) -> bool:
    """Not filecmp, which remembers its answer for files of the same size and time."""
    if not existing.exists():
        return False
    with draft.open("rb") as new, existing.open("rb") as old:
        while block := new.read(_COMPARED_BYTES):
            if block != old.read(_COMPARED_BYTES):
                return False
        return not old.read(1)


def _write_sections(
    dataset: tf.data.Dataset,
    columns: list[Column],
    sections: Mapping[str, store.Section],
    shards: Shards,
) -> list[Column]:
    """Returns the columns with their shapes, and with which of them hold references."""
    starts, shapes, with_references = array("q", [0]), dict[str, Any](), set()
    count = int(dataset.cardinality())
    episodes = dataset.prefetch(2).as_numpy_iterator()
    progress = tqdm(episodes, "Building", count if count >= 0 else None, unit="episode", delay=2)
    for number, episode in enumerate(progress):
        values = dict(trees.leaves(episode))
        length, places = len(values[columns[0].path]), dict[bytes, tuple[int, int]]()
        for column in columns if length else ():
            value = values[column.path]
            _require_shape(
                column, value, (length, *shapes.setdefault(column.section, value.shape[1:])), number
            )
            if column.dtype == tf.string:
                strings = value.ravel().tolist()
                if _has_references(strings, shards, column):
                    with_references.add(column.section)
                value = _stored_strings(strings, places, sections[STRINGS])
            sections[column.section].write(value.tobytes())
        starts.append(starts[-1] + length)
    if not starts[-1]:
        raise ValueError("to_table was given no frames. Check the split and any filter.")
    sections[STARTS].write(starts.tobytes())
    return [
        dataclasses.replace(c, shape=shapes[c.section], has_references=c.section in with_references)
        for c in columns
    ]


def _has_references(strings: list[bytes], shards: Shards, column: Column) -> bool:
    ids = {found.target for found in map(references.parse, strings) if found}
    if not ids <= shards.keys():
        raise ValueError(
            f"Key {trees.join(column.path)!r} holds references that no lazy loader of this "
            "pipeline made. If they are stored text, load with lazy=True."
        )
    return bool(ids)


def _require_shape(column: Column, value: np.ndarray, shape: tuple[int, ...], number: int) -> None:
    if value.shape != shape:
        raise ValueError(
            f"In episode {number}, key {trees.join(column.path)!r} has shape {value.shape} where "
            f"{shape} is needed. In a table each key has one shape per step, and the episode's "
            "length. Pad it, or drop it with select_keys."
        )


def _stored_strings(
    strings: list[bytes], places: dict[bytes, tuple[int, int]], section: store.Section
) -> np.ndarray:
    """`places` holds those that the episode has stored already, such as its instruction."""
    for string in strings:
        if string not in places:
            places[string] = (section.size, len(string))
            section.write(string)
    return np.array([places[string] for string in strings], np.int64)
