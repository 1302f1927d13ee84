"""A table in a bucket: built by one host, and opened by all.

Its folder also holds what only the builder's disk had: the prepared images, and the indexes that
each host would otherwise read the whole dataset to make. The table's own file comes last.
"""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from dlimp._base import storage
from dlimp._base.notices import warn_once
from dlimp._base.storage import PREPARED_SUFFIX, TABLE_FILE
from dlimp._formats import fetching, fingerprints
from dlimp._formats.fetching import Shards
from dlimp._table.store import MISFITS, Store

_FOLDER = "downloaded-tables"
_INDEXES = "indexes"
# Below the cache folder. A table may name nothing else there.
_INDEX_NAME = re.compile(r"(fingerprints|packets)/[0-9a-f]{16}\.(json|index)")


def upload_needs(shards: Shards, folder: str) -> tuple[Shards, dict[str, Any]]:
    """Returns the shards as other hosts will find them, and what to add to the description."""
    files, sources = fetching.split(shards)
    moved = {
        key: shard._replace(path=f"{folder}/images/{key}{PREPARED_SUFFIX}")
        for key, shard in files.items()
        if shard.path.endswith(PREPARED_SUFFIX)
    }
    # They are named by their contents, so one that is there is the same.
    copies = [(files[k].path, s.path) for k, s in moved.items() if storage.size(s.path) != s.size]
    remote = [source for source in sources.values() if storage.is_remote(source.root)]
    notes = [fingerprints.note_path(source.files, source.settings) for source in remote]
    notes += [storage.packets_path(file) for source in remote for file in source.files]
    names = {os.path.relpath(n, storage.cache_folder()): n for n in notes if os.path.exists(n)}
    copies += [(note, f"{folder}/{_INDEXES}/{name}") for name, note in names.items()]
    for parent in {folder, *(os.path.dirname(new) for _, new in copies)}:
        storage.system(parent).makedirs(parent)
    storage.each(lambda pair: storage.copy(*pair), copies, folder)
    paths = [shard.path for shard in (files | moved).values()] + [s.root for s in sources.values()]
    if local := [path for path in paths if not storage.is_remote(path)]:
        warn_once(
            f"The table in {folder} refers to {local[0]}, on this host. Others need that path too, "
            "or FrameTable.open(path, root=...). Or load the dataset from a bucket."
        )
    return {**shards, **moved}, {_INDEXES: sorted(names)}


def download(folder: str, cache_dir: Any) -> Store:
    """A table is mapped into memory, so each host keeps a copy of its latest version."""
    remote = f"{folder}/{TABLE_FILE}"
    kept = os.path.join(storage.cache_folder(cache_dir), _FOLDER, storage.digest_of(folder))
    file = os.path.join(kept, f"{storage.digest_of(storage.stamp(remote))}.table")
    os.makedirs(kept, exist_ok=True)
    with storage.lock(f"{kept}.lock"):
        if not os.path.exists(file):
            storage.remove_matches(kept, re.compile(".*"))
            storage.copy(remote, file)
        store = Store(Path(file), f"{remote} (copied to {file})")
        _download_indexes(store, folder)
    return store


def _download_indexes(store: Store, folder: str) -> None:
    def fetch(name: str) -> None:
        path = os.path.join(storage.cache_folder(), name)
        # They only save time.
        with contextlib.suppress(OSError):
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                storage.copy(f"{folder}/{_INDEXES}/{name}", path)

    try:
        names = list(filter(_INDEX_NAME.fullmatch, store.description.get(_INDEXES, [])))
    except MISFITS:
        raise store.damaged() from None
    storage.each(fetch, names, folder)
