"""Takes outcomes in input order, checks their fields, and decides where each shard ends."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dlimp._writing import fields
from dlimp._writing.draft import Receipt
from dlimp._writing.fields import Fields
from dlimp._writing.records import Failure, Outcome, Record
from dlimp._writing.sources import Task


@dataclass(frozen=True)
class Rules:
    shard_bytes: int
    shard_episodes: int | None
    skips: bool
    # The fields of the dataset's other splits.
    expected: Fields


class Ledger:
    def __init__(self, rules: Rules, finished: list[Receipt]) -> None:
        self._rules, self._shown = rules, set[str]()
        self.fields = fields.from_json(finished[-1].fields) if finished else {}
        self.skipped: list[dict[str, Any]] = [s for receipt in finished for s in receipt.skipped]

    def shards(
        self, outcomes: Iterable[tuple[Task, Outcome]]
    ) -> Iterator[tuple[Receipt, Iterator[tuple[Task, Record]]]]:
        """Each shard's receipt and records. The receipt is whole once the records are consumed."""
        outcomes = iter(outcomes)
        while True:
            receipt = Receipt()
            records = self._fill(receipt, outcomes)
            first = list(itertools.islice(records, 1))
            if not first:
                return
            yield receipt, _starting_with(first, records)

    def _fill(
        self, receipt: Receipt, outcomes: Iterator[tuple[Task, Outcome]]
    ) -> Iterator[tuple[Task, Record]]:
        for task, outcome in outcomes:
            receipt.fingerprints.append(task.fingerprint)
            outcome = self._checked(outcome)
            if isinstance(outcome, Failure):
                receipt.skipped.append(self._skip(task, outcome))
                continue
            self._show(task, outcome.notices)
            if not receipt.episodes:
                receipt.first_number, receipt.first_checksum = task.number, outcome.checksum
            receipt.episodes += 1
            receipt.frames += outcome.frames
            receipt.bytes += outcome.size
            yield task, outcome
            rules = self._rules
            if receipt.bytes >= rules.shard_bytes or receipt.episodes == rules.shard_episodes:
                break
        receipt.fields = fields.to_json(self.fields)

    def _checked(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Record):
            try:
                merged = fields.merge(self.fields, outcome.fields, "earlier episodes")
                fields.merge(self._rules.expected, merged, "the dataset's other splits")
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
            {"episode": task.number, "source": task.source, "reason": failure.reason}
        )
        return self.skipped[-1]


def _starting_with(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """Unlike itertools.chain, this lets go of the first record, which may be large."""
    yield first.pop()
    yield from rest
