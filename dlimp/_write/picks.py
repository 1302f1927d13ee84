"""The episodes of a conversion, and the flags that name some of them by number."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dlimp._base import annotations, episode_lists, hub
from dlimp._base.notices import warn_once
from dlimp._base.sources import Handle
from dlimp._base.storage import as_path
from dlimp._formats.locating import located
from dlimp._write.tags import Tagger

_COLUMNS = ("episode", "instruction")
_OTHER_NAMES = {
    "episode": ("episodes", "episode_index", "episode_number"),
    "instruction": ("language_instruction", "instructions", "task"),
}
# It ends as a file's name does, starts as a path does, or is one word with a slash in it.
_PATH = re.compile(
    r".*\S\.[a-z][a-z0-9]{0,6}|.*,[ct]sv|[.~]{0,2}/.*|\S*[/\\]\S*", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True)
class Input:
    kind: str
    root: str
    # Its path from the folder that holds all inputs, or "" if it is the only one.
    name: str = ""


@dataclass(frozen=True)
class Pick:
    """One episode of one input, as a worker gets it."""

    input: Input
    # Its split and its number in that input, as `dlimp verify` gives them.
    split: str
    number: int
    handle: Handle
    # From `--instruction`. It is "" where that gives a text only to other episodes.
    instruction: str | None = None
    # The identity that an earlier conversion gave it, which outlasts all further ones.
    identity: str = ""
    # Whether `--episodes` names it.
    is_named: bool = False

    @property
    def place(self) -> "Place":
        return self.input, self.split, self.number

    def __str__(self) -> str:
        return str(self.handle)


# How many numbers each split of each input has. Some may belong to lost episodes.
Counts = Mapping[Input, Mapping[str, int]]
Place = tuple[Input, str, int]


@dataclass(frozen=True)
class Choice:
    """The values of `--episodes`, `--exclude` and `--instruction`. Each may begin with `INPUT=`."""

    episodes: Sequence[str] = ()
    exclude: Sequence[str] = ()
    instructions: Sequence[str] = ()

    def apply(self, picks: Sequence[Pick], counts: Counts) -> tuple[list[Pick], list[Pick]]:
        """The episodes that stay, and those that are taken out for good.

        `--episodes` takes the others out of a dataset, but of recordings only passes them over.
        """
        numbering = _Numbering(counts, picks)
        kept = numbering.listed(self.episodes, "--episodes")
        excluded = numbering.listed(self.exclude, "--exclude")
        limited = {i for text in self.episodes for i in numbering.scope(text)[0]}
        texts, rows = numbering.instructions(self.instructions)
        unset = "" if self.instructions else None
        chosen, taken_out = [], []
        for pick in picks:
            is_passed_over = pick.input in limited and pick.place not in kept
            if pick.place in excluded or (is_passed_over and pick.identity):
                taken_out.append(pick)
            elif not is_passed_over:
                instruction = rows.get(pick.place, texts.get(pick.input, unset))
                chosen.append(replace(pick, instruction=instruction, is_named=pick.place in kept))
        return chosen, taken_out


@dataclass(frozen=True)
class _Numbering:
    """In each split, numbers run on from one input to the next, unless a value names its input."""

    counts: Counts
    picks: Sequence[Pick]

    def scope(self, text: str) -> tuple[list[Input], str]:
        """The inputs that a flag's value is for, and the rest of it."""
        for sign in re.finditer("=", text):
            start = text[: sign.start()]
            for one in self.counts if start else ():
                if one.root == (located(start) if hub.is_url(start) else as_path(start)):
                    return [one], text[sign.end() :]
        return list(self.counts), text

    def listed(self, values: Sequence[str], flag: str) -> set[Place]:
        places: set[Place] = set()
        for inputs, text in map(self.scope, values):
            totals = self._totals(inputs)
            listed = episode_lists.read(text, totals, flag)
            for split, numbers in listed.numbers.items():
                places.update(self._places(inputs, split, numbers))
                if numbers:
                    self._explain(inputs, split, flag)
            if listed.tagged:
                own = {p.place: (p.input.kind, p.handle) for p in self.picks if p.input in inputs}
                places.update(found := [*filter(None, map(Tagger(own).find, listed.tagged))])
                if not found and all(p.identity for p in self.picks if p.input in inputs):
                    raise ValueError(
                        f"{flag}: {text} names no episode of this dataset. If it was made for the "
                        "recordings, convert those with it, or make a list for the dataset."
                    )
        return places

    def instructions(self, values: Sequence[str]) -> tuple[dict[Input, str], dict[Place, str]]:
        """The texts for whole inputs, and those of tables, which come before them."""
        texts: dict[tuple[Input, ...], str] = {}
        rows: dict[Place, str] = {}
        for inputs, text in map(self.scope, values):
            path = os.path.expanduser(text)
            if os.path.exists(path) and not os.path.isdir(path):
                self._read_table(Path(path), inputs, rows)
                continue
            _require_text(text, has_inputs=len(inputs) > 1)
            if texts.setdefault(tuple(inputs), text) != text:
                raise ValueError("--instruction gives the same episodes two texts. Remove one.")
        # One input's own text comes before that for all.
        widest_first = sorted(texts, key=len, reverse=True)
        return {one: texts[inputs] for inputs in widest_first for one in inputs}, rows

    def _read_table(self, path: Path, inputs: list[Input], rows: dict[Place, str]) -> None:
        totals, table = self._totals(inputs), annotations.read_csv(path, _COLUMNS, _OTHER_NAMES)
        if not table:
            raise ValueError(f"{path} has no rows below its header. Fill it in, or leave it out.")
        named = set()
        for row in table:
            cell, text = episode_lists.as_entries(row), row.word("instruction")
            own_split = row.values.get("split", "")
            for split, numbers in episode_lists.parse(cell, totals, row.where, own_split):
                named.add(split)
                for place in self._places(inputs, split, numbers):
                    if rows.setdefault(place, text) != text:
                        raise ValueError(
                            f"{row.where} gives {cell[1:-1]!r} a second instruction. Remove one."
                        )
        for split in sorted(named):
            self._explain(inputs, split, "--instruction")

    def _totals(self, inputs: list[Input]) -> dict[str, int]:
        splits = dict.fromkeys(split for one in inputs for split in self.counts[one])
        return {split: sum(self.counts[one].get(split, 0) for one in inputs) for split in splits}

    def _spans(self, inputs: list[Input], split: str) -> Iterator[tuple[Input, range]]:
        start = 0
        for one in inputs:
            if count := self.counts[one].get(split, 0):
                yield one, range(start, start + count)
                start += count

    def _places(self, inputs: list[Input], split: str, numbers: Sequence[int]) -> Iterator[Place]:
        for one, span in self._spans(inputs, split):
            yield from ((one, split, number - span.start) for number in numbers if number in span)

    def _explain(self, inputs: list[Input], split: str, flag: str) -> None:
        """A list that was made for the second input alone would name episodes of the first."""
        _warn_of_own_numbers(self.picks)
        spans = [f"{one.name} is {s[0]}-{s[-1]}" for one, s in self._spans(inputs, split)]
        if len(spans) > 1:
            shown = spans if len(spans) <= 6 else [*spans[:4], "...", spans[-1]]
            warn_once(
                f"{flag} counts on through the inputs: in {split}, {', '.join(shown)}. For the "
                f"numbers that `dlimp verify` gives one input, write {flag} {inputs[-1].root}=..."
            )


def _require_text(text: str, has_inputs: bool) -> None:
    """So that a slip in a path does not label every episode."""
    if not text.strip():
        raise ValueError("--instruction is empty. Give a text, or the path of a table.")
    if has_inputs and (found := re.match(r"(\S+?)=", text)):
        raise ValueError(f"--instruction: {found[1]!r} is none of the inputs. Correct its path.")
    path = os.path.expanduser(text)
    lacks_suffix = any(os.path.isfile(path + suffix) for suffix in (".csv", ".tsv"))
    if _PATH.fullmatch(text.strip()) or lacks_suffix or os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(
            f"--instruction: {text!r} looks like the path of a table, but there is no such file. "
            "Correct it, or if it is the text, put it in a table."
        )


def _warn_of_own_numbers(picks: Sequence[Pick]) -> None:
    for pick in picks:
        if pick.handle.number not in (None, pick.number):
            warn_once(
                f"Episodes count from 0 without gaps, as in `dlimp verify`. In {pick.input.root}, "
                f"number {pick.number} has the episode_index {pick.handle.number}.",
                topic=f"episode_index {pick.input.root}",
            )
