"""Runs a write on Apache Beam, to the same bytes as a local one.

One pipeline stores each episode's record as a part of the draft. The caller then checks their
summaries in order and assigns them to shards, and a second pipeline joins the parts.
"""

import contextlib
import functools
import importlib.util
import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from typing import Any

from tqdm.auto import tqdm

from dlimp._base import buckets, schema, storage
from dlimp._base.extras import require_unix
from dlimp._write import worker
from dlimp._write.draft import Draft
from dlimp._write.encoder import Encoder, Failure, Outcome, Record
from dlimp._write.options import Options
from dlimp._write.planner import ShardPlanner
from dlimp._write.tasks import Task

# Enough to hide the latency of an object store.
_CONCURRENT_FILES = 16


class BeamRunner:
    def __init__(
        self, encoder: Encoder, options: Options, is_current: Callable[[Task, str], bool]
    ) -> None:
        require_beam()
        self._is_current = is_current
        self._encoder = worker.packed(encoder)
        self._mapper = functools.partial(
            mapper, options.runner, options.pipeline_options, options.worker_count
        )

    def run(self, tasks: Iterable[Task], planner: ShardPlanner, draft: Draft, bar: tqdm) -> None:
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
            # The workers have written since the parts were listed.
            buckets.forget()
            outcomes = zip(parts.values(), files.map(_require_summary, parts), strict=True)
            plan = [
                (info, [_part(draft, task) for task, _ in records])
                for info, records in planner.shards(outcomes)
            ]
            numbered = enumerate(plan, len(draft.shard_infos))
            beam_map(_join, [(draft.shard_path(n), paths) for n, (_, paths) in numbered], b"")
        for info, _ in plan:
            draft.add(info)
            bar.update(len(info.fingerprints))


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
        "fields": schema.to_json(outcome.fields),
        "notices": list(outcome.notices),
        "identity": outcome.identity,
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
                    fields=schema.from_json(stored["fields"]),
                    notices=tuple(stored.get("notices", ())),
                    identity=stored.get("identity", ""),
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


Map = Callable[[Callable[..., None], list[Any], bytes], None]

# Under the name DirectRunner, Beam downloads a program and ignores the direct_ options.
_LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def require_beam() -> None:
    if importlib.util.find_spec("apache_beam") is None:
        raise ImportError("A runner needs Apache Beam: pip install 'dlimp[beam]'.")


@contextlib.contextmanager
def mapper(runner: Any, options: Any, workers: int) -> Iterator[Map]:
    """A function that calls `fn(job, shared)` for each job, as one pipeline."""
    if not isinstance(runner, str) or runner.lower() not in ("direct", "directrunner"):
        yield lambda *work: _run(runner, options, {}, *work)
        return
    require_unix("Beam's DirectRunner")
    defaults = {
        "direct_num_workers": max(workers, 1),
        "direct_running_mode": "multi_processing" if workers else "in_memory",
    }
    # Beam's workers then find the modules that the caller does.
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with worker.pool(1, environment) as pool:
            yield lambda *work: pool.submit(_run_locally, options, defaults, *work).result()
    except BrokenExecutor as error:
        raise ChildProcessError(
            "A Beam worker crashed or ran out of memory. Run again with fewer workers, or without "
            "a runner to learn the episode. Finished episodes are kept."
        ) from error


def _run_locally(*arguments: Any) -> None:
    """In a process of its own, since Beam would wait for ever for a worker that has died."""

    def on_thread_error(error: Any) -> None:
        threading.__excepthook__(error)
        if error.thread.name == "run_worker":
            os.killpg(os.getpid(), signal.SIGKILL)

    os.setpgid(0, 0)
    threading.excepthook = on_thread_error
    _run(_LOCAL_RUNNER, *arguments)


def _run(
    runner: Any,
    options: Any,
    defaults: dict[str, Any],
    fn: Callable[..., None],
    jobs: list[Any],
    shared: bytes,
) -> None:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    if isinstance(options, Mapping):
        options = PipelineOptions([], **options)
    elif not isinstance(options, PipelineOptions):
        # Never None, for which Beam reads the flags of the caller's script.
        options = PipelineOptions(
            options.split() if isinstance(options, str) else [*(options or [])]
        )
    if defaults:
        options = PipelineOptions([], **defaults | options.get_all_options(drop_default=True))
    if jobs:
        with beam.Pipeline(runner, options) as pipeline:
            pipeline | beam.Create(jobs) | beam.Map(fn, shared)
