"""What runs in a worker process, and how work gets there."""

import functools
import os
import pickle
import signal
import threading
import time
from typing import Any

import cloudpickle

_packed_encoder = b""


def start(packed_encoder: bytes, parent: int) -> None:
    global _packed_encoder
    _packed_encoder = packed_encoder
    # Ctrl-C reaches every process, and the parent stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def encode(item: Any) -> Any:
    # Not unpacked in `start`, where an error would look like a crash.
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


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
