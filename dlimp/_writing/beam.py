"""Runs a write on Apache Beam, to the same bytes as a local one.

One pipeline stores each episode's record as a part of the draft. The caller then checks their
summaries in order and assigns them to shards, and a second pipeline joins the parts.
"""

import contextlib
import functools
import json
import os
import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from dlimp._formats import storage
from dlimp._writing import beam_pipelines, fields, worker
from dlimp._writing.draft import Draft
from dlimp._writing.ledger import Ledger
from dlimp._writing.options import Options
from dlimp._writing.records import Encoder, Failure, Outcome, Record
from dlimp._writing.sources import Task

# Enough to hide the latency of an object store.
_CONCURRENT_FILES = 16


class BeamRunner:
    def __init__(
        self, encoder: Encoder, options: Options, is_current: Callable[[Task, str], bool]
    ) -> None:
        beam_pipelines.require_beam()
        self._is_current = is_current
        self._encoder = worker.packed(encoder)
        self._mapper = functools.partial(
            beam_pipelines.mapper, options.runner, options.pipeline_options, options.worker_count
        )

    def run(self, tasks: Iterable[Task], ledger: Ledger, draft: Draft, bar: tqdm) -> None:
        parts = {_part(draft, task): task for task in tasks}
        if not parts:
            return
        storage.system(draft.folder).makedirs(draft.parts_folder)
        with self._mapper() as beam_map, ThreadPoolExecutor(_CONCURRENT_FILES) as files:
            earlier = zip(parts, files.map(_read_summary, parts), strict=True)
            done = {path: found for path, found in earlier if isinstance(found, Record)}
            probe = next(iter(done), None)
            if probe and not self._is_current(parts[probe], done[probe].checksum):
                list(files.map(storage.remove, map(_summary, done)))
                done = {}
            jobs = [(p, worker.packed(task.item)) for p, task in parts.items() if p not in done]
            beam_map(_encode_part, jobs, self._encoder)
            outcomes = zip(parts.values(), files.map(_require_summary, parts), strict=True)
            plan = [
                (receipt, [_part(draft, task) for task, _ in records])
                for receipt, records in ledger.shards(outcomes)
            ]
            numbered = enumerate(plan, len(draft.receipts))
            beam_map(_join, [(draft.shard_path(n), paths) for n, (_, paths) in numbered], b"")
        for receipt, _ in plan:
            draft.add(receipt)
            bar.update(len(receipt.fingerprints))


def _part(draft: Draft, task: Task) -> str:
    return os.path.join(draft.parts_folder, f"{task.number}-{task.fingerprint:08x}")


def _summary(part: str) -> str:
    return f"{part}.json"


def _encode_part(job: tuple[str, bytes], encoder: bytes) -> None:
    path, handle = job
    outcome = worker.unpacked(encoder)(pickle.loads(handle))
    storage.remove(_summary(path))
    if isinstance(outcome, Record):
        with storage.creating(path) as file:
            file.write(outcome.contents)
    storage.write_json(_summary(path), _to_json(outcome))


def _to_json(outcome: Outcome) -> dict[str, Any]:
    """Part of version 1 of an unfinished write."""
    if isinstance(outcome, Failure):
        return {"reason": outcome.reason, "trace": outcome.trace}
    return {
        "size": outcome.size,
        "checksum": outcome.checksum,
        "frames": outcome.frames,
        "fields": fields.to_json(outcome.fields),
        "notices": list(outcome.notices),
    }


def _read_summary(part: str) -> Outcome | None:
    if storage.exists(_summary(part)):
        # A power cut can leave a file empty.
        with contextlib.suppress(ValueError):
            stored = json.loads(storage.read(_summary(part)))
            if "reason" in stored:
                return Failure(stored["reason"], stored["trace"])
            if storage.size(part) == stored["size"]:
                return Record(
                    contents=b"",
                    size=stored["size"],
                    checksum=stored["checksum"],
                    frames=stored["frames"],
                    fields=fields.from_json(stored["fields"]),
                    notices=tuple(stored.get("notices", ())),
                )
    return None


def _require_summary(part: str) -> Outcome:
    outcome = _read_summary(part)
    if outcome is None:
        raise FileNotFoundError(
            f"Beam finished without writing {part}. The output must be on storage that this "
            "machine shares with every worker."
        )
    return outcome


def _join(job: tuple[str, list[str]], _: bytes) -> None:
    shard, parts = job
    with storage.creating(shard) as file:
        for part in parts:
            file.write(storage.read(part))
