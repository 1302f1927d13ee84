"""A folder of clips, each an episode, with optional captions."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from dlimp._base import annotations, storage
from dlimp._base.keys import INSTRUCTION
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import ORIGIN, Handle, Options, Splits, Values
from dlimp._formats.finding import files_under, report_missing, suffix_of
from dlimp._formats.registry import FORMATS
from dlimp._media import clips

_SKIP = "go on without it with on_error='skip'"


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, FORMATS["video"].suffixes)
    folder = root if storage.is_folder(root) else os.path.dirname(root)
    tables = [f"{root}/{n}" for n in storage.listing(root)[1] if suffix_of(n) == ".csv"]
    usual = (path for path in tables if os.path.basename(path).lower() == "captions.csv")
    table = options.captions or next(usual, None)
    if table is None:
        if tables:
            warn_once(f"{tables[0]} is not read. If it holds captions, name it captions.csv.")
        return {"train": [Handle(path, root=root) for path in paths]}
    skip = options.skip_missing or options.defers_missing
    captions = _read_captions(str(table), folder, paths, skip)
    lacking = [path for path in paths if path not in captions]
    report_missing(f"captions in {table}", lacking, "leave them empty", skip=skip, instead=_SKIP)
    return {
        "train": [
            Handle(path, details=captions.get(path, ""), root=root, files=(str(table),))
            for path in paths
        ]
    }


def read(handle: Handle, opened: ExitStack) -> Values:
    yield ("observation", "image"), clips.whole_clip(handle.path)
    if handle.details is not None:
        yield (INSTRUCTION,), handle.details
    yield ORIGIN, handle.origin


def _read_captions(table: str, folder: str, paths: list[str], skip: bool) -> dict[str, str]:
    """A row may name its clip by its path in the folder or its name, with or without the suffix."""
    by_path: dict[str, list[str]] = defaultdict(list)
    by_name: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        relative = Path(path).relative_to(folder)
        for spelling in (Path(path), relative, relative.with_suffix("")):
            by_path[spelling.as_posix()].append(path)
        for name in (relative.name, relative.stem):
            by_name[name].append(path)

    captions: dict[str, str] = {}
    absent = []
    for row in annotations.read_csv(table, ("file", "caption")):
        name, caption = str(PurePosixPath(row.word("file").replace("\\", "/"))), row.text("caption")
        matches = by_path.get(name) or by_name.get(name)
        if not matches:
            absent.append(name)
        elif len(matches) > 1:
            raise ValueError(f"{row.where}: {name!r} fits several clips. Give its whole path.")
        elif captions.setdefault(matches[0], caption) != caption:
            raise ValueError(f"{row.where} gives {name!r} a second caption. Remove one.")
    report_missing(
        f"clips that {table} names", absent, "ignore those rows", skip=skip, instead=_SKIP
    )
    return captions


def describe(root: str, handles: Sequence[Handle]) -> Schema:
    return Schema(fps=clips.frame_rate(handles[0].path))
