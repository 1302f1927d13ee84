"""From the path that a user gives for a dataset to one that readers can open.

For the Hub, a reader first lists the episodes in a skeleton: the metadata, with empty files in
the place of all others. Only the files of the chosen episodes are then fetched.
"""

import os
import re
import tempfile
from dataclasses import asdict, replace
from typing import Any

from dlimp._base import hub, notices, storage
from dlimp._base.keys import is_selected, read_globs
from dlimp._base.sources import Options
from dlimp._formats.detection import detect
from dlimp._formats.finding import files_of, suffix_of
from dlimp._formats.opening import ALL, chosen, open_dataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.registry import FORMATS, IN_PLACE, LEROBOT, RLDS, TFRECORD

_METADATA = re.compile(r"(.*/)?(meta/.*|[^/]*\.(jsonl?|ya?ml|csv|zarray|zattrs|zgroup))", re.I)


def located(
    path: Any,
    split: Any = ALL,
    *,
    format: str | None = None,
    episodes: Any = None,
    keys: Any = None,
    options: Options | None = None,
    is_described: bool = False,
) -> str:
    """The other arguments say what will be read there. A `split` of None is the default one."""
    if not hub.is_url(path):
        local, is_id = storage.as_path(path), isinstance(path, str) and hub.ID.fullmatch(path)
        # The loaders of records say what lies near a wrong path.
        is_near = format in (RLDS, TFRECORD) and os.path.exists(os.path.dirname(local))
        if is_id and not (is_near or os.path.lexists(local)):
            raise FileNotFoundError(
                f"There is no file or folder {local}. If it is on the Hub, give it as "
                f"hf://datasets/{path}."
            )
        return local
    place, options = hub.Location.of(path).pinned(), options or Options()
    keys = None if keys is None else read_globs(keys)
    if is_described and f"{place.folder}/meta/info.json"[1:] in place.listing():
        # The metadata of a LeRobot dataset tells of the others.
        split, episodes = ALL, [0]
    question = ascii([place.folder, str(split), format, episodes, keys, asdict(options)])
    plan = place.remembered(question, lambda: _plan(place, split, format, episodes, keys, options))
    return place.view(*plan)


def holds_table(path: str) -> bool:
    if not hub.is_url(path):
        return storage.is_file(f"{storage.as_path(path)}/{storage.TABLE_FILE}")
    place = hub.Location.of(path).pinned()
    return f"{place.folder}/{storage.TABLE_FILE}"[1:] in place.listing()


def _plan(
    place: hub.Location, split: Any, format: Any, episodes: Any, keys: Any, options: Options
) -> tuple[list[str], list[str]]:
    """The files to fetch, and those that only need to be listed."""
    names = list(place.listing())
    if format not in (None, *IN_PLACE) or place.folder[1:] in names or "*" in place.folder:
        return names, []
    if holds_table(str(place)):
        return names, []
    metadata = [name for name in names if _METADATA.fullmatch(name)]
    fetched = replace(place, folder="").view(metadata)

    with tempfile.TemporaryDirectory(prefix="dlimp-") as scratch, notices.holding():

        def needed(real: list[str], root: str) -> tuple[str, list[str], bool]:
            links = {name: os.path.realpath(f"{fetched}/{name}") for name in real}
            hub.lay_out(root, links, {*names} - {*real})
            try:
                found = _needed(root + place.folder, split, format, episodes, keys, options)
            except (OSError, ValueError) as error:
                kind = FileNotFoundError if isinstance(error, OSError) else ValueError
                raise kind(str(error).replace(root, str(replace(place, folder="")))) from None
            return found[0], [path.removeprefix(f"{root}/") for path in found[1]], found[2]

        kind, own, _ = needed(metadata, f"{scratch}/first")
        if kind == LEROBOT:
            # Merging datasets can leave the metadata wrong about which file has which rows.
            rows = [*metadata, *(name for name in own if name.endswith(".parquet"))]
            fetched = replace(place, folder="").view({*rows})
            if not needed(rows, f"{scratch}/second")[2]:
                own += [name for name in names if name.endswith(".parquet")]
            # A camera that is stored as images may keep them in files beside the rows.
            own += [name for name in names if f"/{name}".startswith(f"{place.folder}/images/")]
    wanted = {*metadata, *own} & {*names}
    return sorted(wanted), [] if kind == LEROBOT else sorted({*names} - wanted)


def _needed(
    path: str, split: Any, format: Any, episodes: Any, keys: Any, options: Options
) -> tuple[str, list[str], bool]:
    """The skeleton's format, the files that will be read, and whether every episode was found."""
    format, files = format or detect(path), files_of([path])
    if format == "hdf5" or (format == "zarr" and any(suffix_of(one) == ".zip" for one in files)):
        # Only the files themselves say which episodes they hold.
        endings = (*FORMATS[format].suffixes, ".zip")
        return format, [file for file in files if file.lower().endswith(endings)], True
    stored = open_dataset(path, format, options)
    if format == TFRECORD:
        is_folder = split in stored.splits and split != ALL
        return format, files_of([f"{path}/{split}"]) if is_folder else files, True
    if format == "rosbag" and not options.topics:
        return format, files, True
    how = ReadOptions(on_error="skip", episodes=episodes)
    source, indices = chosen(stored, split, None if format == RLDS else keys, how)
    # The first file of a dataset gives its frame rate or its names.
    first = [source.handles[0].path] if format in ("rosbag", "video") else []
    files = files_of([*source.paths_of(indices), *first])
    if format == "zarr" and keys:
        files = [file for file in files if is_selected(file.rpartition("/data/")[2], keys)]
    is_packed = format == LEROBOT and os.path.isdir(f"{path}/meta/episodes")
    return format, files, not is_packed or all(source.locate(n).details.rows for n in indices)
