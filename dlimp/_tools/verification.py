"""Reads every episode of a dataset, and yields each fault with its place."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import loky

from dlimp._base.notices import warn_once
from dlimp._base.sources import Handle
from dlimp._base.wording import counted
from dlimp._formats.opening import StoredDataset, end_to_end
from dlimp._formats.records.spans import episode_count
from dlimp._formats.registry import RLDS, TFRECORD, reader_of
from dlimp._formats.source import Source
from dlimp._tools.checks import BLANK, Checker, listed
from dlimp._tools.inventory import Fault, Inventory
from dlimp._tools.reading import split_names, with_progress
from dlimp._tools.suspects import Place, Suspects
from dlimp._write import local
from dlimp._write.tags import Tagger

# How many episodes a worker gets at once, at most.
_PART_EPISODES = 32


class Verification:
    """`faults` does the work. `checked` then holds how many episodes, frames and images it read,
    and `suspects` has seen every episode that has no fault.
    """

    def __init__(self, stored: StoredDataset, allow_nan: Sequence[str] = ()) -> None:
        self._stored, self._allow_nan = stored, allow_nan
        self._cameras: set[str] = set()
        # For each thing that is odd but no fault, the episodes of the split that have it.
        self._oddities: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        self.checked = collections.Counter(episode=0, frame=0, image=0)
        self.suspects = Suspects()
        self._handles: dict[Place, tuple[str, Handle]] = {}
        self._tagger = Tagger(self._handles)
        self._numbering = functools.cache(functools.partial(_numbering, stored))

    def place(self, split: str, number: int) -> Place:
        """Where an episode of a slice or a union lies in its own whole split."""
        return (split, number) if split in self._stored.splits else self._numbering(split)(number)

    def tag(self, place: Place) -> str:
        """How the episode's line in a list ends. That of a lost shard has only its number."""
        return f" {self._tagger.tag(place)}" if place in self._handles else ""

    def faults(self, split: str | None) -> Iterator[Fault]:
        for name in split_names(self._stored, split):
            self._cameras.clear()
            if self._stored.format in (RLDS, TFRECORD):
                yield from self._in_records(Inventory(self._stored, name), name)
            else:
                source = self._stored.source(name, defers_missing=True)
                yield from self._in_source(source, name, collections.Counter())
            self._warn_of_oddities(name)

    def _warn_of_oddities(self, split: str) -> None:
        for (key, oddity), episodes in sorted(self._oddities.items()):
            # Empty strings are a missing camera only if other episodes show that it is one.
            if oddity != BLANK or key in self._cameras:
                where = f"{counted(len(episodes), 'episode')} of {split}: {listed(episodes)}"
                warn_once(f"Key {key!r} {oddity} in {where}.")
        self._oddities.clear()

    def _in_source(
        self, source: Source, split: str, frames_by_file: collections.Counter[str]
    ) -> Iterator[Fault]:
        # Each process would import TensorFlow to parse records, so threads decode their images.
        count, workers = len(source), 1 if source.holds_records else loky.cpu_count()
        size = 1 if source.holds_records else min(_PART_EPISODES, 1 + count // (16 * workers))
        parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
        found = local.results(Checker(source, self._allow_nan), parts, workers)
        findings = with_progress(itertools.chain.from_iterable(found), split, count)
        for index, finding in enumerate(findings):
            handle = source.locate(index)
            # A record keeps the number that it was written with, even after a missing shard.
            number = getattr(handle.details, "episode", index)
            self._handles[self.place(split, number)] = self._stored.format, handle
            for message in finding.said:
                warn_once(*message)
            for oddity in finding.oddities:
                self._oddities[oddity].append(number)
            if finding.summary:
                self.suspects.add(self.place(split, number), finding.summary)
            self._cameras.update(finding.cameras)
            self.checked.update(episode=1, frame=finding.length, image=finding.images)
            frames_by_file[handle.path] += finding.length
            for problem in finding.problems:
                yield Fault(handle.path, problem, split, range(number, number + 1), handle.part)

    def _in_records(self, inventory: Inventory, split: str) -> Iterator[Fault]:
        frames_by_file: collections.Counter[str] = collections.Counter()
        faulty_files = set()
        for fault in itertools.chain(
            inventory.faults, self._in_source(inventory.source, split, frames_by_file)
        ):
            faulty_files.add(fault.path)
            yield fault
        for span in inventory.present:
            shard, frames = inventory.listed.get(span.path), frames_by_file[span.path]
            is_whole = episode_count([span]) == span.records_in_file
            if shard and is_whole and span.path not in faulty_files and frames != shard.frames:
                held = f"the file holds {counted(frames, 'frame')}"
                yield Fault(span.path, f"{held}, but its manifest counts {shard.frames:,}.")


def _numbering(stored: StoredDataset, split: str) -> Callable[[int], Place]:
    if stored.format == RLDS:
        handles_of = functools.partial(reader_of(RLDS).handles_of, stored.path)
        handles = handles_of(split)
        starts = {s.path: (n, s.traj_index) for n in stored.splits for s in handles_of(n).spans}

        def in_shard(number: int) -> Place:
            name, start = starts[handles[number].path]
            return name, start + handles[number].details.number

        return in_shard
    if stored.format == TFRECORD:
        # These are never sliced, and the episodes of a lost file still count.
        spans = {name: Inventory(stored, name).present for name in stored.splits}
        counts = {n: sum(max(s.stop, s.records_in_file) for s in spans[n]) for n in spans}
        splits = end_to_end(counts)
        numbers: Sequence[int] = range(sum(counts.values()))
    else:
        source = stored.source(split, defers_missing=True)
        splits, numbers = dict(source.splits), source.numbers
    places = {one: (name, place) for name in splits for place, one in enumerate(splits[name])}

    def in_split(number: int) -> Place:
        return places[numbers[number]]

    return in_split
