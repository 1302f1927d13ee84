"""Something-Something V2: clips of hands, each described by filling in a template."""

import re
from contextlib import ExitStack
from pathlib import Path

from dlimp._base import annotations
from dlimp._base.annotations import Row
from dlimp._base.notices import warn_once
from dlimp._base.sources import Handle, Options, Splits, Values
from dlimp._formats.finding import present, report_missing
from dlimp._media import clips

_LISTS = {"train": "train.json", "val": "validation.json"}


def find(root: str, options: Options) -> Splits:
    paths = {split: Path(root, "annotations", name) for split, name in _LISTS.items()}
    absent = [path for path in paths.values() if not path.exists()]
    report_missing("annotations", absent, "leave out that split", skip=options.skip_missing)
    rows = {split: _entries(path) for split, path in paths.items() if path not in absent}
    if options.label_path is not None:
        rows = _with_templates(rows, Path(options.label_path))

    def handle(row: Row) -> Handle:
        path = Path(root, "20bn-something-something-v2", f"{row.word('id')}.webm")
        return Handle(str(path), details=row.text("label"))

    return {
        split: present(map(handle, entries), f"{split} clips", skip=options.skip_missing)
        for split, entries in rows.items()
    }


def read(handle: Handle, opened: ExitStack) -> Values:
    yield ("obs",), clips.all_frames(handle.path, crop_to_4_3=True)
    yield ("lang",), handle.details


def _entries(path: Path) -> list[Row]:
    entries = annotations.read_json(path, list)
    return [Row(f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1)]


def _with_templates(rows: dict[str, list[Row]], label_path: Path) -> dict[str, list[Row]]:
    wanted = {_plain(template): template for template in annotations.read_json(label_path, dict)}
    kept = {
        split: [row for row in entries if _plain(row.text("template")) in wanted]
        for split, entries in rows.items()
    }
    used = {_plain(row.text("template")) for entries in kept.values() for row in entries}
    if unused := [template for plain, template in wanted.items() if plain not in used]:
        warn_once(
            f"No clip has {len(unused)} of the templates in {label_path}, such as {unused[0]!r}."
        )
    return kept


def _plain(template: str) -> str:
    return " ".join(re.sub(r"[\[\]]", "", template).casefold().split())
