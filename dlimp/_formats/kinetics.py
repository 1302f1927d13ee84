"""Kinetics: labelled clips, of which some have always gone missing."""

from contextlib import ExitStack
from pathlib import Path

from dlimp._base import annotations
from dlimp._base.sources import Handle, Options, Splits, Values
from dlimp._formats.finding import present, report_missing
from dlimp._media import clips


def find(root: str, options: Options) -> Splits:
    tables = {split: Path(root, "annotations", f"{split}.csv") for split in ("train", "val")}
    absent = [table for table in tables.values() if not table.exists()]
    if len(absent) == len(tables):
        raise FileNotFoundError(f"{root} has neither annotations/train.csv nor val.csv.")
    report_missing("annotations", absent, "leave out that split", skip=True)

    def handle(split: str, row: annotations.Row) -> Handle:
        start, end = row.integer("time_start"), row.integer("time_end")
        path = Path(root, split, f"{row.word('youtube_id')}_{start:06d}_{end:06d}.mp4")
        return Handle(str(path), details=(row.word("label"), options.aspect_ratio))

    splits: Splits = {}
    for split, table in tables.items():
        if table not in absent:
            rows = annotations.read_csv(table, ("label", "youtube_id", "time_start", "time_end"))
            splits[split] = present((handle(split, r) for r in rows), f"{split} clips", skip=True)
    return splits


def read(handle: Handle, opened: ExitStack) -> Values:
    label, crop = handle.details
    yield ("obs",), clips.all_frames(handle.path, crop_to_4_3=crop)
    yield ("label",), label
