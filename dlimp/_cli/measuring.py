"""The workload that `demo`, `bench` and the benchmarks time, and how they time it."""

import time
from collections.abc import Iterator
from typing import Any

_OPENVLA_OPS = {
    "random_resized_crop": {"scale": [0.9, 0.9], "ratio": [1.0, 1.0]},
    "random_brightness": [0.2],
    "random_contrast": [0.8, 1.2],
    "random_saturation": [0.8, 1.2],
    "random_hue": [0.05],
}
OPENVLA_AUGMENTATION: dict[str, Any] = {**_OPENVLA_OPS, "augment_order": list(_OPENVLA_OPS)}


def frames_per_second(batches: Iterator[Any], batch_size: int, seconds: float) -> float:
    """Takes batches for about `seconds`, after the first few have filled the pipeline."""
    for _ in range(4):
        if next(batches, None) is None:
            raise ValueError("The dataset has no frames.")
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    return count * batch_size / (time.perf_counter() - start)
