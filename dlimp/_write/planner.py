"""Takes outcomes in input order, checks their fields, and decides where each shard ends."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dlimp._base import schema
from dlimp._base.schema import Fields
from dlimp._write.draft import ShardInfo
from dlimp._write.encoder import Failure, Outcome, Record
from dlimp._write.tasks import Task


@dataclass(frozen=True)
class Rules:
    shard_bytes: int
    shard_episodes: int | None
    skips: bool
    # The fields that the rest of the dataset has, and what errors call that rest.
    expected: Fields
    expected_in: str


class ShardPlanner:
    def __init__(self, rules: Rules, finished: list[ShardInfo]) -> None:
        self._rules, self._shown = rules, set[str]()
        self.fields = schema.from_json(finished[-1].fields) if finished else {}
        self.skipped: list[dict[str, Any]] = [s for info in finished for s in info.skipped]

    def shards(
        self, outcomes: Iterable[tuple[Task, Outcome]]
    ) -> Iterator[tuple[ShardInfo, Iterator[tuple[Task, Record]]]]:
        """Each shard's `ShardInfo`, which is complete once its records are consumed, and those."""
        outcomes = iter(outcomes)
        while True:
            info = ShardInfo()
            records = self._fill(info, outcomes)
            first = list(itertools.islice(records, 1))
            if not first:
                return
            yield info, _starting_with(first, records)

    def _fill(
        self, info: ShardInfo, outcomes: Iterator[tuple[Task, Outcome]]
    ) -> Iterator[tuple[Task, Record]]:
        for task, outcome in outcomes:
            info.fingerprints.append(task.fingerprint)
            outcome = self._checked(outcome)
            if isinstance(outcome, Failure):
                info.skipped.append(self._skip(task, outcome))
                continue
            self._show(task, outcome.notices)
            if not info.episodes:
                info.first_number, info.first_checksum = task.number, outcome.checksum
            info.identities += filter(None, [outcome.identity])
            info.episodes += 1
            info.frames += outcome.frames
            info.bytes += outcome.size
            yield task, outcome
            rules = self._rules
            if info.bytes >= rules.shard_bytes or info.episodes == rules.shard_episodes:
                break
        info.fields = schema.to_json(self.fields)

    def _checked(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Record):
            try:
                merged = schema.merge(self.fields, outcome.fields, "earlier episodes")
                schema.merge(self._rules.expected, merged, self._rules.expected_in)
            except ValueError as error:
                return Failure(str(error))
            self.fields = merged
        return outcome

    def _show(self, task: Task, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._shown:
                self._shown.add(notice)
                warnings.warn(f"dlimp: {task}, and any like it: {notice}", stacklevel=1)

    def _skip(self, task: Task, failure: Failure) -> dict[str, Any]:
        if not self._rules.skips:
            cause = RuntimeError(f"\n{failure.trace}") if failure.trace else None
            raise ValueError(f"{task}: {failure.reason}") from cause
        self.skipped.append(
            {"episode": task.episode, "source": task.source, "reason": failure.reason}
        )
        return self.skipped[-1]


def _starting_with(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """Unlike itertools.chain, this lets go of the first record, which may be large."""
    yield first.pop()
    yield from rest
