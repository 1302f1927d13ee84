"""Ego4D, already cut into folders of frames that a manifest lists."""

from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from dlimp._base import annotations
from dlimp._base.sources import Deferred, Handle, Options, Splits, Values
from dlimp._formats.finding import report_missing


def find(root: str, options: Options) -> Splits:
    handles, absent = [], []
    for row in annotations.read_csv(
        Path(root, "manifest.csv"), ("directory", "num_frames", "text")
    ):
        # The rest of the path is where the clips lay when the manifest was made.
        folder = Path(root, *PurePosixPath(row.word("directory").replace("\\", "/")).parts[-2:])
        count = row.integer("num_frames")
        if lacking := next(
            (p for n in range(count) if not (p := _frame(folder, n)).exists()), None
        ):
            absent.append(lacking)
        else:
            handles.append(Handle(str(folder), details=(count, row.text("text"))))
    report_missing("frames of clips", absent, "leave out those clips", skip=options.skip_missing)
    return {"train": handles}


def read(handle: Handle, opened: ExitStack) -> Values:
    count, text = handle.details
    yield (
        ("obs",),
        Deferred(lambda: [_frame(Path(handle.path), n).read_bytes() for n in range(count)]),
    )
    yield ("lang",), text


def _frame(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.jpg"
