"""A folder of clips, each an episode, with optional captions."""

import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from dlimp._convert import annotations, clips
from dlimp._convert.source import (
    INSTRUCTION,
    ORIGIN,
    Fields,
    Handle,
    Options,
    Splits,
    files_under,
    report_missing,
    say,
)

_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg")


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, _SUFFIXES)
    folder = Path(root if os.path.isdir(root) else os.path.dirname(root))
    tables = [path for path in Path(root).glob("*") if path.suffix.lower() == ".csv"]
    table = options.captions or next((t for t in tables if t.stem.lower() == "captions"), None)
    if table is None:
        if tables:
            say(f"{tables[0]} is not read. If it holds captions, pass it as --captions.")
        return {"train": [Handle(str(path), root=root) for path in paths]}
    captions = _read_captions(Path(table), folder, paths, options.skip_missing)
    lacking = [path for path in paths if path not in captions]
    report_missing(f"captions in {table}", lacking, "leave them empty", skip=options.skip_missing)
    return {
        "train": [Handle(str(path), details=captions.get(path, ""), root=root) for path in paths]
    }


def read(handle: Handle) -> Fields:
    yield ("observation", "image"), clips.all_frames(handle.path)
    if handle.details is not None:
        yield (INSTRUCTION,), handle.details
    yield ORIGIN, handle.origin


def _read_captions(table: Path, folder: Path, paths: list[Path], skip: bool) -> dict[Path, str]:
    """A row may name its clip by its path in the folder or its name, with or without the suffix."""
    by_path: dict[str, list[Path]] = defaultdict(list)
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        relative = path.relative_to(folder)
        for spelling in (path, relative, relative.with_suffix("")):
            by_path[spelling.as_posix()].append(path)
        for name in (path.name, path.stem):
            by_name[name].append(path)

    captions: dict[Path, str] = {}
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
    report_missing(f"clips that {table} names", absent, "ignore those rows", skip=skip)
    return captions
