"""Measures how much loading time the device iterator hides behind a step of the same length."""

import time

import jax
import numpy as np
import workloads
from photo_dataset import Datasets

import dlimp as dl

BATCH = 64
STEPS = 150


def waiting_per_step(batches: dl.DLataset, step_seconds: float) -> float:
    """A sleep stands for the accelerator's step, which takes none of the host's cores."""
    with batches.iterator(sharding=jax.devices()[0]) as iterator:
        # Taken with no pause, so that timing starts with the buffers empty.
        for _ in range(10):
            next(iterator)
        start = time.perf_counter()
        for _ in range(STEPS):
            jax.block_until_ready(next(iterator))
            time.sleep(step_seconds)
        return (time.perf_counter() - start) / STEPS - step_seconds


def report(data: Datasets, rounds: int) -> None:
    batches = workloads.streamed(data["bridge"]).map(workloads.process_openvla).batch(BATCH)
    loading, hidden = [], []
    for _ in range(rounds):
        loading.append(waiting_per_step(batches, 0))
        hidden.append(100 * (1 - waiting_per_step(batches, loading[-1]) / loading[-1]))
    print(
        f"\nDevice prefetch on {jax.devices()[0].device_kind}: "
        f"{np.median(loading) * 1000:.0f} ms to load a batch"
    )
    print(f"Hidden: {np.median(hidden):.0f}% ({min(hidden):.0f}% to {max(hidden):.0f}%)")
