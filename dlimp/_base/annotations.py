"""CSV and JSON files, as people and their spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from dlimp._base import storage

_SEPARATORS = ",;\t|"
# How far down a header may lie, below titles and notes.
_HEADER_LINES = 20
# Not with three zeros after the point, which may be thousands.
_WHOLE_NUMBER = re.compile(r"\+?\d+([.,]00?|([.,]\d+)?E\+?\d\d?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """A line of a table or an entry of a list, whose errors say where it is."""

    where: str
    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        if not hasattr(self.values, "get") or self.values.get(name) is None:
            raise ValueError(f"{self.where} has no {name!r}.")
        return self.values[name]

    def text(self, name: str) -> str:
        value = self.get(name)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError(f"{self.where}: {name!r} must be text. Got {value!r}.")
        return str(value)

    def word(self, name: str) -> str:
        """Text that cannot be empty."""
        if not (text := self.text(name).strip()):
            raise ValueError(f"{self.where}: {name!r} is empty. Fill it in, or remove the row.")
        return text

    def integer(self, name: str) -> int:
        value = self.get(name)
        if type(value) is int and value >= 0:
            return value
        text = str(value).strip()
        if _WHOLE_NUMBER.fullmatch(text):
            number = Decimal(text.replace(",", "."))
            # A spreadsheet's 1.23E+03 has lost its last digit.
            if number == int(number) and int(number.as_tuple().exponent) <= 0:
                return int(number)
        raise ValueError(f"{self.where}: {name!r} must be a whole number. Got {value!r}.")


def read_csv(
    path: Path | str,
    columns: Sequence[str],
    other_names: Mapping[str, Sequence[str]] | None = None,
    instead: Sequence[Sequence[str]] = (),
) -> list[Row]:
    """The rows below the header that names `columns`, in any order and letter case.

    A column that is not there may go by one of its `other_names`. Or the header names one of the
    lists in `instead`.
    """
    lines = io.StringIO(read_text(path), newline="").readlines()
    start, separator, header = _find_header(path, lines, [columns, *instead], other_names or {})
    names = _standard_names(header, other_names or {})
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            where = f"{path}, line {start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"{where} has more cells than the header. Quote text that holds {separator!r}."
                )
            if any(cell.strip() for cell in cells) and _column_names(cells) != header:
                rows.append(Row(where, dict(zip(names, map(str.strip, cells), strict=False))))
    except csv.Error as error:
        line = start + reader.line_num
        raise ValueError(f"{path}, line {line}: {error}. Check the quotation marks.") from None
    return rows


def read_json(path: Path | str, expected: type) -> Any:
    value = _parse_json(read_text(path), str(path))
    if not isinstance(value, expected):
        raise ValueError(f"{path} must hold a JSON {'list' if expected is list else 'object'}.")
    return value


def read_json_lines(path: Path | str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield Row(where, _parse_json(line, where))


def first_line(path: Path | str) -> str:
    """The first that is not blank."""
    return re.split("[\r\n]", read_text(path).strip())[0].strip()


def read_text(path: Path | str) -> str:
    if (contents := storage.read(str(path))).startswith(storage.GIT_LFS):
        storage.refuse_pointer(str(path))
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}.") from None


def _find_header(
    path: Path | str,
    lines: list[str],
    choices: Sequence[Sequence[str]],
    other_names: Mapping[str, Sequence[str]],
) -> tuple[int, str, list[str]]:
    """The number of the header's line, the separator and the names of all columns."""
    candidates = itertools.product(enumerate(lines[:_HEADER_LINES], 1), _SEPARATORS)
    for (number, line), separator in candidates:
        try:
            header = _column_names(next(csv.reader([line], delimiter=separator), []))
        except csv.Error:
            continue
        names = _standard_names(header, other_names)
        for columns in (columns for columns in choices if {*columns} <= {*names}):
            for name in filter(None, names if choices[1:] else columns):
                if names.count(name) > 1:
                    raise ValueError(f"{path} has two columns named {name!r}. Remove one.")
            return number, separator, header
    raise ValueError(
        f"{path} needs a header with the columns {' or '.join(map(', '.join, choices))}. "
        f"It starts with {''.join(lines[:1])[:100]!r}."
    )


def _standard_names(header: list[str], other_names: Mapping[str, Sequence[str]]) -> list[str]:
    standard = {
        next((other for other in (name, *others) if other in header), name): name
        for name, others in other_names.items()
    }
    return [standard.get(name, name) for name in header]


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().strip('"').lower()) for cell in cells]
