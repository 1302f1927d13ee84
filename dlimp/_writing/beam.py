"""Runs a write on Apache Beam, to the same bytes as a local one.

One pipeline stores each episode's record as a part of the draft. The caller then checks their
summaries in order and assigns them to shards, and a second pipeline joins the parts.
"""

import contextlib
import json
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from tqdm.auto import tqdm

from dlimp._writing import fields, storage, worker
from dlimp._writing.draft import Draft
from dlimp._writing.ledger import Ledger
from dlimp._writing.records import Encoder, Failure, Outcome, Record
from dlimp._writing.sources import Task

try:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
except ImportError as error:
    raise ImportError("A runner needs Apache Beam: pip install 'dlimp[beam]'.") from error

# Enough to hide the latency of an object store.
_CONCURRENT_FILES = 16


class BeamRunner:
    def __init__(self, encoder: Encoder, workers: int, runner: Any, options: Any) -> None:
        self._encoder = worker.packed(encoder)
        self._options = _as_pipeline_options(options)
        self._runner = runner
        if isinstance(runner, str) and runner.lower() in ("direct", "directrunner"):
            # Beam's own choice for this name downloads a program, and ignores the direct_ options.
            self._runner = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
            given = self._options.get_all_options(drop_default=True)
            direct = self._options.view_as(DirectOptions)
            direct.direct_num_workers = given.get("direct_num_workers", max(workers, 1))
            mode = "multi_processing" if workers else "in_memory"
            direct.direct_running_mode = given.get("direct_running_mode", mode)

    def run(self, tasks: Iterable[Task], ledger: Ledger, draft: Draft, bar: tqdm) -> None:
        parts = {_part(draft, task): task for task in tasks}
        storage.system(draft.folder).makedirs(draft.parts_folder)
        with ThreadPoolExecutor(_CONCURRENT_FILES) as pool:
            earlier = dict(zip(parts, pool.map(_read_summary, parts), strict=True))
            done = {path: found for path, found in earlier.items() if isinstance(found, Record)}
            # The first is made again, to see that `load` still gives what it gave.
            probe = next(iter(done), None)
            self._encode({p: task for p, task in parts.items() if p not in done or p == probe})
            if probe and _read_summary(probe) != done[probe]:
                for path in done:
                    storage.remove(_summary(path))
                self._encode({path: parts[path] for path in done})
            outcomes = zip(parts.values(), pool.map(_require_summary, parts), strict=True)
            plan = [
                (receipt, [_part(draft, task) for task, _ in records])
                for receipt, records in ledger.shards(outcomes)
            ]
        first = len(draft.receipts)
        self._map("Join", _join, [(draft.shard_path(n), p) for n, (_, p) in enumerate(plan, first)])
        for receipt, _ in plan:
            draft.add(receipt)
            bar.update(len(receipt.fingerprints))

    def _encode(self, parts: Mapping[str, Task]) -> None:
        jobs = [(path, worker.packed(task.item)) for path, task in parts.items()]
        self._map("Encode", _encode_part, jobs, self._encoder)

    def _map(self, label: str, fn: Callable[..., None], jobs: list[Any], *shared: Any) -> None:
        if jobs:
            with beam.Pipeline(self._runner, self._options) as pipeline:
                pipeline | beam.Create(jobs) | label >> beam.Map(fn, *shared)


def _as_pipeline_options(options: Any) -> PipelineOptions:
    if isinstance(options, PipelineOptions):
        options = options.get_all_options(drop_default=True, retain_unknown_options=True)
    # Always with flags, or Beam reads those of the caller's script.
    if isinstance(options, Mapping):
        return PipelineOptions([], **options)
    return PipelineOptions(options.split() if isinstance(options, str) else list(options or []))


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
        outcome = replace(outcome, contents=b"")
    stored = {key: value for key, value in asdict(outcome).items() if key != "contents"}
    storage.write_json(_summary(path), stored)


def _read_summary(part: str) -> Outcome | None:
    if storage.exists(_summary(part)):
        # A power cut can leave a file empty.
        with contextlib.suppress(ValueError):
            stored = json.loads(storage.read(_summary(part)))
            if "reason" in stored:
                return Failure(**stored)
            if storage.size(part) == stored["size"]:
                return Record(b"", **{**stored, "fields": fields.from_json(stored["fields"])})
    return None


def _require_summary(part: str) -> Outcome:
    outcome = _read_summary(part)
    if outcome is None:
        raise FileNotFoundError(
            f"Beam finished without writing {part}. The output must be on storage that this "
            "machine shares with every worker."
        )
    return outcome


def _join(job: tuple[str, list[str]]) -> None:
    shard, parts = job
    with storage.creating(shard) as file:
        for part in parts:
            file.write(storage.read(part))
