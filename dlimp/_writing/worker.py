"""What runs in a worker process of a local write."""

import functools
import os
import pickle
import signal
import threading
import time
from typing import Any

_pickled_encoder = b""


def start(pickled_encoder: bytes, parent: int) -> None:
    global _pickled_encoder
    _pickled_encoder = pickled_encoder
    # Ctrl-C reaches every process, and the parent stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def encode(item: Any) -> Any:
    return _encoder()(item)


# Not in `start`, where an error would look like a crash.
@functools.cache
def _encoder() -> Any:
    return pickle.loads(_pickled_encoder)


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
