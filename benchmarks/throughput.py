"""Times every side of every workload in alternating rounds, and writes tables and the plot."""

import functools
import gc
import multiprocessing
import os
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import photo_dataset
import plot
from photo_dataset import Datasets
from timing import SECONDS, Rates, alternated, ratio
from workloads import FLOOR, STOCK, WORKLOADS, Workload

from dlimp._cli.measuring import frames_per_second

# What another process needs to build a workload: its number, and the arguments of `Datasets`.
Which = tuple[int, Path, Path]


@functools.lru_cache(1)
def _workload(number: int, photos: Path, folder: Path) -> Workload:
    return WORKLOADS[number](Datasets(photos, folder))


def rate(which: Which, side: str, cold: bool = False) -> float:
    workload = _workload(*which)
    for folder in workload.folders:
        (photo_dataset.evict if cold else photo_dataset.warm)(folder)
    result = frames_per_second(workload.sides[side](), workload.batch_size, SECONDS)
    # Stops the side's threads and workers before the next starts.
    gc.collect()
    return result


def _conditions(which: Which, side: str, rounds: int, one_core: Executor) -> list[str]:
    """A cold cache over a warm one, and all cores over one. Measured in turn, as machines drift."""
    runs = {
        "cold": lambda: rate(which, side, cold=True),
        "warm": lambda: rate(which, side),
        "single": lambda: one_core.submit(rate, which, side).result(),
    }
    cold, warm, single = alternated(runs, rounds).values()
    return [ratio(cold, warm, ".2f"), ratio(warm, single, ".2f")]


def report(data: Datasets, rounds: int) -> None:
    for number in range(len(WORKLOADS)):
        _report_one((number, data.photos, data.folder), rounds, None)


def report_conditions(data: Datasets, rounds: int) -> None:
    """The same tables, with each side's speed from a cold disk and on one core."""
    # A process of its own, since TensorFlow counts its cores once.
    pinning = (0, {min(os.sched_getaffinity(0))})
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.sched_setaffinity, pinning) as one_core:
        for number in range(len(WORKLOADS)):
            _report_one((number, data.photos, data.folder), rounds, one_core)


def _report_one(which: Which, rounds: int, one_core: Executor | None) -> None:
    workload = _workload(*which)
    rates = alternated({s: functools.partial(rate, which, s) for s in workload.sides}, rounds)
    print(f"\n### {workload.title}\n")
    columns = ["", "Frames/s", "Times stock", "Of the floor"]
    columns += ["Cold over warm", "Over one core"] if one_core else []
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for side, ours in rates.items():
        cells = [ratio(ours, rates.get(STOCK), ".2f"), ratio(ours, rates.get(FLOOR), ".0%")]
        cells += _conditions(which, side, rounds, one_core) if one_core else []
        print(f"| {side} | {np.median(ours):,.0f} | {' | '.join(cells)} |", flush=True)
    if which[0] == 0:
        _compare_with_peers(rates)
        # The side that leaves its augmentation to the device does less than the title says.
        medians = {s: float(np.median(found)) for s, found in rates.items() if "host only" not in s}
        plot.update("rlds", workload.title, medians)


def _compare_with_peers(rates: Rates) -> None:
    best = max((name for name in rates if "OpenCV" in name), key=lambda n: np.median(rates[n]))
    print(f"\nTimes the best peer ({best}):")
    for name in (name for name in rates if name.startswith("dlimp")):
        print(f"- {name}: {ratio(rates[name], rates[best], '.2f')}")
