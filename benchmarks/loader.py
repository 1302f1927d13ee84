"""What a `Loader` costs apart from its speed: its start, its serial work, and a busy caller.

python benchmarks/loader.py DATASET
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
from timing import SECONDS, alternated, ratio

import dlimp as dl
from dlimp._cli.measuring import OPENVLA_AUGMENTATION, frames_per_second
from dlimp._media import kernels

BATCH, CHUNK, SIDE, STEP_SECONDS = 32, 16, 224, 0.01
WAYS: dict[str, dict[str, Any]] = {
    "in place": {},
    "prepared as JPEG": {"resize": SIDE},
    "prepared raw": {"resize": SIDE, "image_format": "raw"},
}
WORK = {"resize": None, "jitter": OPENVLA_AUGMENTATION}
READ: dict[str, Any] = {"seed": 0, "window": {"action": range(CHUNK)}}
STARTS = {
    "`Loader`": "dl.Loader(dl.FrameTable.from_path(path, **options), {batch}, recipe=recipe, "
    "**read)",
    "`from_tables`": "dl.DLataset.from_tables(dl.DLataset.from_path(path, shuffle=False, seed=0, "
    "lazy=True, **options).to_table(), **read).frame_map(recipe.train).batch({batch}).iterator()",
}
FIRST_BATCH = """
import time, dlimp as dl
path, options, read, recipe = {path!r}, {options}, {read}, dl.Recipe(images={images})
batches = iter({start})
next(batches)
print(time.process_time(), time.time() - {began})
for _ in range(100):
    next(batches)
print(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1000)
"""


def loader_of(table: dl.FrameTable, work: str, batch: int = BATCH) -> dl.Loader:
    recipe = dl.Recipe(images={"size": SIDE, "augment": WORK[work]})
    return dl.Loader(table, batch, recipe=recipe, **READ)


def start_costs(start: str, path: str, options: Any) -> list[float]:
    """In a new process: CPU and wall seconds to the first batch, and its peak megabytes."""
    images = {
        "size": (SIDE, SIDE),
        "augment": {**OPENVLA_AUGMENTATION, "augment_order": [*OPENVLA_AUGMENTATION]},
    }
    given = {"path": path, "options": options, "read": READ, "images": images, "began": time.time()}
    script = FIRST_BATCH.format(start=start.format(batch=BATCH), **given)
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    return list(map(float, output.split()))


def serial_share(table: dl.FrameTable, work: str) -> float:
    """All CPU outside the native call counts, though NumPy and the system free the lock too."""
    library: Any = kernels._library()
    native, spent = library.augment_strings, list[float]()

    def timed(*arguments: Any) -> None:
        start = time.thread_time()
        native(*arguments)
        spent.append(time.thread_time() - start)

    with mock.patch.object(library, "augment_strings", timed), loader_of(table, work, 64) as loader:
        frames_per_second(loader, 64, 1)
        start, first = time.process_time(), len(spent)
        frames_per_second(loader, 64, SECONDS)
    return 1 - sum(spent[first:]) / (time.process_time() - start)


def step() -> None:
    """It holds Python's lock for so much of its own CPU time."""
    stop = time.thread_time() + STEP_SECONDS
    while time.thread_time() < stop:
        sum(range(1000))


def serve_steps(connection: Any) -> None:
    while connection.recv():
        connection.send(step())  # type: ignore[func-returns-value]


def rate_beside(table: dl.FrameTable, work: str, take_step: Callable[[], Any]) -> float:
    with loader_of(table, work, 64) as loader:
        return frames_per_second(([take_step()] for _ in loader), 64, SECONDS)


def report(path: str, rounds: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve_steps, args=[theirs], daemon=True).start()

    def step_elsewhere() -> None:
        ours.send(True)
        ours.recv()

    with tempfile.TemporaryDirectory() as cache:
        options = {way: {**own, "cache_dir": cache} for way, own in WAYS.items()}
        tables = {way: dl.FrameTable.from_path(path, **own) for way, own in options.items()}
        print("\n| | To the first batch: CPU, s | Wall, s | Peak memory, MB |\n|---|---|---|---|")
        for way in WAYS:
            sides: Any = {
                n: functools.partial(start_costs, s, path, options[way]) for n, s in STARTS.items()
            }
            for name, costs in alternated(sides, rounds).items():
                print(
                    "| {}, {} | {:.2f} | {:.2f} | {:.0f} |".format(name, way, *np.median(costs, 0))
                )
        print("\n| | Work | Serial share of the CPU | Beside a busy step, of its speed elsewhere |")
        print("|---" * 4 + "|")
        for way, work in ((way, work) for way in WAYS for work in WORK):
            sides = {
                s: functools.partial(rate_beside, tables[way], work, s)
                for s in (step, step_elsewhere)
            }
            shares = [serial_share(tables[way], work) for _ in range(rounds * bool(WAYS[way]))]
            share = f"{np.median(shares):.1%}" if shares else ""
            here, there = alternated(sides, rounds).values()
            print(f"| {way} | {work} | {share} | {ratio(here, there, '.2f')} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report(args.dataset, args.rounds)
