"""Maps a function over jobs with Apache Beam."""

import contextlib
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from typing import Any

from dlimp._writing import worker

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
