"""What the sources have in common."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dlimp._core import key_names
from dlimp._core.key_names import METADATA
from dlimp._formats.paths import natural_key

Name = TypeVar("Name", str, Path)

INSTRUCTION = "language_instruction"
ORIGIN = (METADATA, "converted_from")


@dataclass(frozen=True)
class Handle:
    """One episode, small enough to send to a worker."""

    path: str
    # Tells apart the episodes of one file.
    part: str = ""
    # Whatever else its source needs to read it.
    details: Any = None
    # The input in which it was found, for sources that record `origin`.
    root: str = ""

    def __str__(self) -> str:
        return f"{self.path} ({self.part})" if self.part else self.path

    @property
    def origin(self) -> str:
        """From the input folder on, so that the output does not depend on where that lay."""
        is_inside = self.root and self.root != self.path
        name = os.path.relpath(self.path, self.root) if is_inside else os.path.basename(self.path)
        return f"{name} {self.part}".strip()


Key = tuple[str, ...]
Splits = dict[str, list[Handle]]
Fields = Iterator[tuple[Key, Any]]


@dataclass(frozen=True)
class Options:
    """The flags that sources read."""

    skip_missing: bool = False
    drop: Sequence[str] = ()
    captions: str | None = None
    depth: int = 5
    aspect_ratio: bool = False
    label_path: str | None = None


def say(message: str) -> None:
    print(f"dlimp: {message}", file=sys.stderr)


def report_missing(what: str, missing: Sequence[Any], remedy: str, *, skip: bool) -> None:
    if missing:
        examples = ", ".join(map(str, missing[:2])) + (" and more" if missing[2:] else "")
        stop_or_say(f"Missing {what} ({len(missing)}): {examples}.", remedy, skip=skip)


def stop_or_say(problem: str, remedy: str, *, skip: bool) -> None:
    """Raises, or with `skip` says that the conversion will `remedy`."""
    if not skip:
        raise FileNotFoundError(f"{problem} Pass --skip-missing to {remedy}.")
    say(f"{problem} Going on to {remedy}.")


def present(handles: Iterable[Handle], what: str, *, skip: bool) -> list[Handle]:
    """The handles whose files exist."""
    found: list[Handle] = []
    missing: list[Handle] = []
    for handle in handles:
        (found if os.path.exists(handle.path) else missing).append(handle)
    report_missing(what, missing, "leave out those episodes", skip=skip)
    return found


def is_selected(key: Key, globs: Iterable[str]) -> bool:
    return key_names.is_selected("/".join(key), globs)


def in_natural_order(paths: Iterable[Name]) -> list[Name]:
    return sorted(paths, key=lambda path: natural_key(str(path)))


def files_under(root: str, suffixes: Sequence[str]) -> list[Path]:
    """`root` if it is a file, else the files at any depth in it that are not hidden."""
    if os.path.isfile(root):
        return [Path(root)]

    def refuse(error: OSError) -> None:
        raise error

    files, visited = [], set()
    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        # A link such as `latest` would bring its episodes twice.
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        files += [path for path in paths if path.suffix.lower() in suffixes]
    if not files:
        raise FileNotFoundError(f"{root} holds no files that end in {', '.join(suffixes)}.")
    return in_natural_order(files)
