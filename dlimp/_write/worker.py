"""Worker processes, and how work gets to them.

loky neither forks a process that has threads nor runs the caller's script again, so a write works
from a notebook, without a `__main__` guard, and after TensorFlow or JAX has started.
"""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import cloudpickle
import loky

# The workers already fill the cores.
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

_packed_encoder = b""


@contextlib.contextmanager
def pool(workers: int, environment: dict[str, str], packed_encoder: bytes = b"") -> Iterator[Any]:
    executor = loky.ProcessPoolExecutor(
        workers,
        initializer=_start,
        initargs=(packed_encoder, os.getpid()),
        env={name: os.environ.get(name, "1") for name in _THREAD_LIMITS} | environment,
    )
    try:
        yield executor
    except BaseException:
        executor.shutdown(kill_workers=True)
        raise
    executor.shutdown()


def encode(item: Any) -> Any:
    # Not unpacked in `_start`, where an error would look like a crash.
    return unpacked(_packed_encoder)(item)


def packed(value: Any) -> bytes:
    """cloudpickle takes lambdas, and what a script or a notebook defines."""
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"load and its handles must be sent to workers, but: {error}. "
            "Open files inside load, or pass workers=0."
        ) from error


unpacked = functools.lru_cache(maxsize=1)(pickle.loads)


def _start(packed_encoder: bytes, parent: int) -> None:
    global _packed_encoder
    _packed_encoder = packed_encoder
    # Ctrl-C reaches every process, and the parent stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    if os.getpgrp() == os.getpid():
        # This process leads Beam's workers.
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
