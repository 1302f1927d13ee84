"""Sets a frame table beside a shuffle buffer that holds as many frames: time, memory and speed."""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets  # noqa: F401  Imported now, so that no side is timed importing it.
from photo_dataset import Datasets, evict, warm

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli.measuring import frames_per_second

BUFFER, BATCH, SECONDS = 50_000, 64, 5


def episodes(folder: Path, **arguments: Any) -> dl.DLataset:
    return dl.DLataset.from_rlds(folder, seed=0, index_dir=folder.parent / ".index", **arguments)


def buffered(folder: Path) -> dl.DLataset:
    return episodes(folder).repeat().flatten().shuffle(BUFFER)


def lazily_buffered(folder: Path) -> dl.DLataset:
    return episodes(folder, lazy=True).repeat().flatten().shuffle(BUFFER).fetch()


def stored_table(folder: Path) -> dl.DLataset:
    return dl.DLataset.from_tables(dl.FrameTable.open(folder.parent / ".table"), seed=0)


def new_table(folder: Path) -> dl.DLataset:
    return dl.DLataset.from_tables(episodes(folder, shuffle=False, lazy=True).to_table(), seed=0)


SIDES = {
    "Shuffle buffer": buffered,
    "The same with `lazy=True`": lazily_buffered,
    "Table, built from the index": new_table,
    "Table, opened": stored_table,
}


def status_megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1000


def private_megabytes() -> float:
    """Not mapped files, which the system can drop and processes share."""
    return status_megabytes("RssAnon")


def run_side(make: Callable[[Path], dl.DLataset], folder: Path) -> tuple[float, float, float]:
    """Seconds to the first batch, added megabytes, and frames/s once it runs."""
    # Starts TensorFlow's runtime, which every side needs.
    next(dl.DLataset.range(1).map(lambda x: x).iterator())
    before, start = private_megabytes(), time.perf_counter()
    batches = make(folder).frame_map(T.decode_images).batch(BATCH).iterator(prefetch=2)
    next(batches)
    first = time.perf_counter() - start
    rate = frames_per_second(batches, BATCH, SECONDS)
    return first, private_megabytes() - before, rate


def in_new_process(fn: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(fn, *arguments).result()


def seconds(fn: Callable[[], Any]) -> float:
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def index_seconds(folder: Path) -> float:
    shutil.rmtree(folder.parent / ".index", ignore_errors=True)
    return seconds(lambda: episodes(folder, lazy=True))


def pass_seconds(folder: Path) -> float:
    return seconds(lambda: sum(1 for _ in episodes(folder).flatten().batch(BATCH).iterator()))


def table_seconds(folder: Path) -> float:
    lazy = episodes(folder, shuffle=False, lazy=True)
    return seconds(lambda: lazy.to_table(folder.parent / ".table"))


def resume_seconds(folder: Path, step: int) -> float:
    """From `load_state_dict` to the next batch in hand."""
    table = dl.FrameTable.open(folder.parent / ".table")
    state = dl.DLataset.from_tables(table, seed=0, start=step * BATCH).iterator().state_dict()
    batches = stored_table(folder).frame_map(T.decode_images).batch(BATCH).iterator()
    return seconds(lambda: batches.load_state_dict(state)) + seconds(lambda: next(batches))


def report(data: Datasets, rounds: int) -> None:
    folder, rounds = data["pair"], -(-rounds // 2)
    for name, prepare in {"warm": warm, "cold": evict}.items():
        builds: dict[Any, list[float]] = {index_seconds: [], pass_seconds: []}
        for _ in range(rounds):
            for timed, times in builds.items():
                prepare(folder)
                times.append(timed(folder))
        ours, theirs = builds.values()
        print(
            f"\nCache {name}: index {np.median(ours):.2f} s, pass {np.median(theirs):.2f} s,",
            end=" ",
        )
        print(
            f"ratio {np.median(np.divide(ours, theirs)):.2f}; table {table_seconds(folder):.2f} s"
        )
        results: dict[str, list[Any]] = {side: [] for side in SIDES}
        for number in range(rounds):
            for side in reversed(SIDES) if number % 2 else SIDES:
                prepare(folder.parent)
                results[side].append(in_new_process(run_side, SIDES[side], folder))
        print("\n| | First batch, s | Added memory, MB | Frames/s |\n|---|---|---|---|")
        for side, rows in results.items():
            ratios = np.median(np.divide(rows, results["Shuffle buffer"]), 0) ** [-1, -1, 1]
            first, memory, rate = np.median(rows, 0)
            print(
                f"| {side} | {first:.2f} ({ratios[0]:.1f}x sooner) | {memory:,.0f} "
                f"({ratios[1]:.1f}x less) | {rate:,.0f} ({ratios[2]:.2f}x) |",
                flush=True,
            )
    for step in (0, 10**9):
        print(f"Resume at step {step:,}: {in_new_process(resume_seconds, folder, step):.2f} s")


def build_and_read(folder: Path, split: str) -> tuple[float, ...]:
    before = private_megabytes()
    with tempfile.TemporaryDirectory(dir=folder.parent.parent) as scratch:
        start = time.perf_counter()
        lazy = dl.DLataset.from_rlds(folder, split, False, lazy=True, index_dir=scratch)
        indexed = time.perf_counter()
        table = lazy.to_table(scratch)
        built = time.perf_counter()
        batches = dl.DLataset.from_tables(table, seed=0).batch(256).iterator(prefetch=2)
        first = seconds(lambda: next(batches))
        rate = frames_per_second(batches, 256, SECONDS)
        return (
            len(table),
            indexed - start,
            built - indexed,
            first,
            rate,
            private_megabytes() - before,
        )


def report_scale(data: Datasets, rounds: int) -> None:
    """Once, on up to 30 million frames with one tiny image each. It needs 40 GB of disk."""
    print("\n| Frames | Index, s | Table, s | First batch, s | Frames/s | Added memory, MB |")
    print("|---|---|---|---|---|---|")
    for split in ("train[:125]", "train[:1250]", "train"):
        row = in_new_process(build_and_read, data["long"], split)
        print("| {:,} | {:.1f} | {:.1f} | {:.2f} | {:,.0f} | {:,.0f} |".format(*row), flush=True)
