"""The folder that a conversion writes in, and the datasets that are there already."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import filelock

from dlimp._base import storage
from dlimp._base.notices import warn_once
from dlimp._base.sources import EpisodeSink
from dlimp._formats.records.manifest import DRAFT
from dlimp._formats.registry import FORMATS, WRITTEN, output_of
from dlimp._formats.source import READS
from dlimp._write.draft import Draft

_LOCK = ".dlimp-appending"


def require_usable(folder: str, inputs: Sequence[str]) -> None:
    for root in inputs:
        storage.require_outside(root, folder)
    if os.path.isfile(folder):
        raise FileExistsError(f"{folder} is a file. Name a folder to write to.")


@contextlib.contextmanager
def taking_turns(folder: str, appends: bool) -> Iterator[None]:
    """An append waits for any other, since what is new depends on what that one adds.

    In a bucket, any other conversion is refused, whatever its format and its splits.
    """
    path, is_new = os.path.join(folder, _LOCK), not storage.exists(folder)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(storage.lock(path, timeout=0))
        except filelock.Timeout:
            if not appends:
                raise FileExistsError(f"Another process is writing {folder}.") from None
            warn_once(f"Waiting for another process, which is appending to {folder}.")
            held.enter_context(storage.lock(path))
        try:
            yield
        finally:
            if not storage.is_bucket(folder):
                storage.remove(path)
            if is_new:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


def require_own_format(folder: str, format: str, *, appends: bool, overwrites: bool) -> None:
    """Readers of a folder with two datasets would get one of them, and perhaps the older."""
    if appends and output_of(format).files_in(folder):
        return
    for other in (name for name in WRITTEN if name != format and output_of(name).files_in(folder)):
        problem = f"{folder} holds a dataset of another format. Pass --format {other}"
        if appends:
            raise ValueError(f"{problem}.")
        if FORMATS[other].shares_folder:
            raise FileExistsError(f"{problem}, or delete that dataset, or write elsewhere.")
        if not overwrites:
            raise FileExistsError(f"{problem} and --append, or --overwrite, or write elsewhere.")


def require_no_rival(folder: str, format: str) -> None:
    """For a writer that replaces nothing but its own split."""
    if any(output_of(other).files_in(folder) for other in WRITTEN if other != format):
        raise FileExistsError(
            f"{folder} holds a dataset of another format, which readers would go on finding. "
            "Delete that dataset, or write elsewhere."
        )


def apart_from(episodes: Iterator[Any], folder: str) -> Iterator[Any]:
    """Raises at their end, before anything is replaced, if they were read from the folder."""
    before = READS.copy()
    yield from episodes
    for root in READS.copy() - before:
        storage.require_outside(root, folder)


def remove_other_formats(folder: str, format: str) -> None:
    for other in WRITTEN:
        if other != format and not FORMATS[other].shares_folder:
            storage.remove_under(folder, output_of(other).files_in(folder))


def require_empty(sink: EpisodeSink, splits: Sequence[str], appends: bool) -> None:
    """A run that was stopped while it published may go on."""
    last = "train" if "train" in splits else splits[0]
    is_resuming = storage.exists(sink.draft_folder(last)) and not sink.is_taken(last)
    if is_resuming or all(name.startswith(".") for name in storage.names_in(sink.root)):
        return
    if appends:
        raise FileExistsError(
            f"{sink.root} is not empty, and holds no dataset to append to. Name another folder."
        )
    raise FileExistsError(
        f"{sink.root} is not empty. Pass --overwrite to replace the dataset in it, or --append to "
        "add to it, or write elsewhere."
    )


def remove_earlier_drafts(sink: EpisodeSink) -> None:
    """A conversion that was stopped may have had other splits."""
    folder = os.path.dirname(sink.draft_folder("train"))
    for name in storage.names_in(folder):
        if name.startswith(DRAFT):
            Draft(os.path.join(folder, name)).discard()
