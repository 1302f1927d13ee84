"""Episodes as people list them: `3,7-9`, `val:2`, or a file with such entries and `#` comments.

In a list that dlimp writes, each comment ends in a tag, which names the episode wherever it moves.
"""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dlimp._base import annotations
from dlimp._base.notices import warn_once

# A spreadsheet may write 3 as 3.0.
_NUMBER = r"([0-9]{1,18})(?:\.00?)?"
_ENTRY = re.compile(rf"(?:(\w[\w.-]*):)?{_NUMBER}(?:-{_NUMBER})?")
_COLUMNS = ("episode", "episodes", "episode_index", "episode_number")
_HEADER = re.compile(r"episodes?|episode_?(index|number)|sep=.?", re.IGNORECASE)
# What a spreadsheet writes for a formula that failed, which would pass for a comment.
_FAILED_CELL = re.compile(r'"?#(N/A\b|[A-Z/0]+[!?])')
# 1,002 anywhere, 1,200 as a quoted cell, and 1 200 as a whole line.
_THOUSANDS = re.compile(r'\b[1-9]\d{0,2},0\d\d\b|"\d{1,3},\d{3}"|^"?\d{1,3}\s\d{3}"?$')
# The one split of undivided TFRecords goes by both names.
_UNDIVIDED = {"all", "train"}
# The words of a column that says which rows are meant, by what they say.
_VERDICTS = (
    {"yes", "y", "true", "1", "x", "keep", "ok", "good", "success"},
    {"no", "n", "false", "0", "drop", "exclude", "bad", "fail", "failed", "failure"},
)
_TAG = re.compile(r"@(\d+)\.([0-9a-f]+)\.([0-9a-f]+)(\.twin)?", re.IGNORECASE)
_TAG_VERSION = 1


class Tag(NamedTuple):
    """Digests of what an episode holds, and of where it lay."""

    contents: str
    place: str
    # Whether another episode held the same.
    is_twin: bool = False

    def __str__(self) -> str:
        return f"@{_TAG_VERSION}.{self.contents}.{self.place}{'.twin' * self.is_twin}"


class Line(NamedTuple):
    where: str
    entries: str
    # For entries that name none.
    split: str = ""
    tag: Tag | None = None


class Listed(NamedTuple):
    # By split, in order.
    numbers: dict[str, list[int]]
    # The numbers of these lines are out of date if episodes have come or gone, and do not count.
    tagged: list[Line]


def read(text: str, counts: Mapping[str, int], flag: str) -> Listed:
    """`counts` has the size of each split. Ranges include their end."""
    chosen: dict[str, set[int]] = {split: set() for split in counts}
    lines = _lines(text, flag)
    for line in (line for line in lines if not line.tag):
        for split, numbers in parse(line.entries, counts, line.where, line.split):
            chosen[split].update(numbers)
    return Listed({s: sorted(own) for s, own in chosen.items()}, [one for one in lines if one.tag])


def parse(
    text: str, counts: Mapping[str, int], where: str, split: str = ""
) -> list[tuple[str, range]]:
    """The entries of one line. `split` is for those that name none."""
    if found := _THOUSANDS.search(text.strip()):
        raise ValueError(
            f"{where}: {found[0]} may be one episode or two. Write one as 1200, and two as 1;200."
        )
    return [_entry(entry, counts, where, split) for entry in _split(text)]


def _entry(entry: str, counts: Mapping[str, int], where: str, split: str) -> tuple[str, range]:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(
            f"{where}: {entry[:100]!r} is no episode. Give only numbers and ranges such as 3,7-9. "
            "In a list, put a # before any title or note, or give the columns a header."
        )
    split, some = match[1] or split, next(iter(counts), "train")
    if len(counts) == 1 and (not split or {split, some} <= _UNDIVIDED):
        split = some
    if split not in counts:
        raise ValueError(
            f"{where}: {entry!r} must name one of the splits {list(counts)}, as in "
            f"{some}:{match[2]}."
        )
    first, last = int(match[2]), int(match[3] or match[2])
    if first > last:
        raise ValueError(f"{where}: {entry!r} runs backwards. Write {last}-{first}.")
    if last >= counts[split]:
        held = f"which are 0-{counts[split] - 1}" if counts[split] else "which has none"
        raise ValueError(f"{where}: {entry!r} is not among the episodes of {split}, {held}.")
    return split, range(first, last + 1)


def _lines(text: str, flag: str) -> list[Line]:
    entries, path = _split(text), os.path.expanduser(text)
    if entries and all(map(_ENTRY.fullmatch, entries)):
        return [Line(flag, text)]
    if not os.path.exists(path) or os.path.isdir(path):
        raise ValueError(
            f"{flag}: {text[:200]!r} is neither a file nor numbers and ranges such as 3,7-9."
        )
    contents = annotations.read_text(Path(path))
    lines = list(io.StringIO(contents, newline=None))
    found = list(_rows(path) if _is_table(lines) else _plain_lines(path, lines))
    if not found and "#" not in contents:
        warn_once(f"{flag}: {path} lists no episodes.")
    return found


def _is_table(lines: list[str]) -> bool:
    """Whether a header with several columns comes before the first entry."""
    for line in lines:
        words = _split(line.partition("#")[0])
        if words and _ENTRY.fullmatch(words[0]):
            break
        cells = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line.partition("#")[0])]
        if len(cells) > 1 and not {*cells}.isdisjoint(_COLUMNS):
            return True
    return False


def _rows(path: str) -> Iterator[Line]:
    rows = annotations.read_csv(path, _COLUMNS[:1], {_COLUMNS[0]: _COLUMNS[1:]})
    rows = [row for row in rows if not next(iter(row.values.values())).startswith("# ")]
    for name in {name for row in rows for name in row.values} - {_COLUMNS[0], "split"}:
        said = {row.values.get(name, "").lower() for row in rows}
        answers = {word in _VERDICTS[0] for word in said}
        if len(answers) > 1 and said <= {"", *_VERDICTS[0], *_VERDICTS[1]}:
            raise ValueError(
                f"The column {name!r} of {path} seems to say which rows are meant. Save only "
                "those rows, or take that column out."
            )
    for row in rows:
        entries, notes = as_entries(row), " ".join(row.values.values())
        tag = _tag_in(notes, _split(entries), row.where)
        yield Line(row.where, entries, row.values.get("split", ""), tag)


def as_entries(row: annotations.Row) -> str:
    """The cell `episode` of a table, as `parse` takes it."""
    cell = row.word("episode")
    # A spreadsheet may write 3 with a decimal comma.
    cell = str(row.integer("episode")) if re.fullmatch(r"\d+,0+", cell) else cell
    return f'"{cell}"'


def _plain_lines(path: str, lines: list[str]) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        where, (listed, _, comment) = f"{path}, line {number}", line.partition("#")
        if failed := _FAILED_CELL.match(line):
            raise ValueError(f"{where}: {failed[0]} is a spreadsheet's error. Fill in the episode.")
        if (words := _split(listed)) and not _HEADER.fullmatch("".join(words)):
            yield Line(where, _before_notes(listed), tag=_tag_in(comment, words, where))


def _before_notes(listed: str) -> str:
    """A line such as `3,dropped the towel` is a row of a table without a header."""
    if all(map(_ENTRY.fullmatch, words := _split(listed))):
        return listed
    first, *notes = cells if len(cells := _cells(listed)) > 1 else words
    # A slip such as 7-9x is no note.
    if not all(map(_ENTRY.fullmatch, _split(first))) or any(map(_is_like_entries, notes)):
        return listed
    return f'"{first}"'


def _is_like_entries(note: str) -> bool:
    words = _split(note)
    return bool(words) and all(re.search(r"\d", word) and len(word) < 12 for word in words)


def _tag_in(comment: str, words: list[str], where: str) -> Tag | None:
    """The last counts, since a user's text comes before it."""
    if not (found := _TAG.findall(comment)):
        return None
    version, contents, place, twin = found[-1]
    if int(version) != _TAG_VERSION:
        raise ValueError(f"{where} is from a later dlimp. Upgrade, or delete its text from the @.")
    if words[1:] or not (entry := _ENTRY.fullmatch(words[0])) or entry[3]:
        raise ValueError(f"{where} is tagged as one episode. Put others on a line of their own.")
    return Tag(contents.lower(), place.lower(), bool(twin))


def _cells(line: str) -> list[str]:
    separator = next((sign for sign in "\t;,|" if sign in line), ",")
    cells = next(csv.reader([line.strip()[: csv.field_size_limit()]], delimiter=separator), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _split(text: str) -> list[str]:
    # Word processors turn the hyphen of a range into a dash.
    text = " ".join(text.replace("\N{EN DASH}", "-").split())
    return re.findall(r'[^ ,;"\[\]]+', re.sub(r" ?([-:]) ?", r"\1", text))
