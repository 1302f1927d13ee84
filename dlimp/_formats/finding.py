"""Listing a dataset's files, and reporting those that are missing."""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from dlimp._base import storage
from dlimp._base.names import TRAIN, split_called
from dlimp._base.notices import warn_once
from dlimp._base.sources import Handle
from dlimp._base.storage import natural_key

Name = TypeVar("Name", str, Path)
SKIP_EPISODES = "leave out those episodes with episodes= or on_error='skip'"


def report_missing(
    what: str, missing: Sequence[Any], remedy: str, *, skip: bool, instead: str = ""
) -> None:
    if missing:
        examples = ", ".join(map(str, missing[:2])) + (" and more" if missing[2:] else "")
        problem = f"Missing {what} ({len(missing)}): {examples}."
        stop_or_warn(problem, remedy, skip=skip, instead=instead)


def stop_or_warn(problem: str, remedy: str, *, skip: bool, instead: str = "") -> None:
    """Raises, or with `skip` warns that it goes on to `remedy`.

    `instead` is what a caller of `from_path` can do. The commands offer --skip-missing.
    """
    if not skip:
        raise FileNotFoundError(f"{problem} Restore what is missing{instead and ', or '}{instead}.")
    warn_once(f"{problem} Going on to {remedy}.")


def present(handles: Iterable[Handle], what: str, *, skip: bool) -> list[Handle]:
    """The handles whose files exist."""
    found: list[Handle] = []
    missing: list[Handle] = []
    for handle in handles:
        (found if storage.exists(handle.path) else missing).append(handle)
    report_missing(what, missing, "leave out those episodes", skip=skip, instead=SKIP_EPISODES)
    return found


def in_natural_order(paths: Iterable[Name]) -> list[Name]:
    return sorted(paths, key=lambda path: natural_key(str(path)))


def walk(root: str, *, skips_errors: bool = False) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, through links and past hidden folders. Clearing the subfolders skips them."""

    def refuse(error: OSError) -> None:
        raise error

    visited = set()
    for folder, subfolders, names in storage.walk(root, None if skips_errors else refuse):
        # A link such as `latest` would bring its episodes twice.
        if storage.resolved(folder) in visited:
            subfolders.clear()
            continue
        visited.add(storage.resolved(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield folder, subfolders, names


def files_of(paths: Collection[str]) -> list[str]:
    """Those that are files, and then the files in those that are folders."""
    folders = (found for path in paths if storage.is_folder(path) for found in walk(path))
    inside = (os.path.join(folder, n) for folder, _, names in folders for n in sorted(names))
    return [*filter(storage.is_file, paths), *inside]


def files_under(root: str, suffixes: Sequence[str]) -> list[str]:
    """`root` if it is a file, else the files at any depth in it that are not hidden."""
    if storage.is_file(root):
        return [root]
    paths = (os.path.join(f, n) for f, _, names in walk(root) for n in names if n[0] != ".")
    files = [path for path in paths if suffix_of(path) in suffixes]
    if not files:
        raise FileNotFoundError(f"{root} holds no files that end in {', '.join(suffixes)}.")
    return in_natural_order(files)


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def matching(pattern: str) -> list[str]:
    """As a glob, but any leading part that exists is literal, even a folder named `run[1]`."""
    if storage.exists(pattern):
        return [pattern]
    if not re.search(r"[*?\[]", pattern):
        return []
    parent, name = os.path.split(pattern)
    return [
        os.path.join(folder, entry)
        for folder in matching(parent)
        if storage.is_folder(folder)
        for entry in storage.names_in(folder)
        if fnmatchcase(entry, name) and not entry.startswith(".")
    ]


def splits_by_path(root: str, handles: Sequence[Handle]) -> list[str]:
    """For each episode, the split that its folder or file is named after, at any depth."""
    parts = [handle.path.removeprefix(root).split(os.sep)[1:] or [""] for handle in handles]
    stems = [names[-1].partition(".")[0] for names in parts]
    called = functools.cache(split_called)
    # A lone `test.npz` is more likely a trial than a held-out split.
    has_train_file = TRAIN in map(called, stems)
    has_train = any(called(f, beside_train=True) == TRAIN for names in parts for f in names[:-1])

    def split(folders: list[str], stem: str) -> str:
        named = [called(folder, beside_train=has_train) for folder in folders]
        named += [called(stem, beside_train=True)] if has_train_file else []
        return next((name for name in named if name not in (None, TRAIN)), None) or TRAIN

    return [split(names[:-1], stem) for names, stem in zip(parts, stems, strict=True)]


def stamps_under(root: str) -> dict[str, list[Any]]:
    """Of the files that `files_of` gives, with one call for each."""
    stamps, is_folder = {}, storage.is_folder(root)
    inside = (f"{folder}/{name}" for folder, _, names in walk(root) for name in sorted(names))
    for path in inside if is_folder else [root]:
        # It may be a link to nothing.
        try:
            stamps[path] = storage.stamp(path)
        except FileNotFoundError:
            continue
    return stamps
