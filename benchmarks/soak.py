"""Runs each read path for a long time, and reports whether memory, threads and files stay level.

    python benchmarks/soak.py --minutes 20 --rate 200

Each path mixes two generated datasets and augments their images, in a process of its own,
with a pause now and then. The exit status is 1 if a path fails or grows.
"""

import argparse
import csv
import ctypes
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import dlimp as dl
from dlimp._cli.measuring import OPENVLA_AUGMENTATION

PATHS = ("stream", "lazy", "table", "raw", "video")
BATCH = 32
WEIGHTS = [0.7, 0.3]
# The image size of each dataset. Both are small, so that a run makes many passes over them.
SIDES = (256, 192)
EPISODES, STEPS = 64, 30
WARM_UP = 0.25
MOST_GROWTH = 0.02
# Reading ahead opens and closes files, and tf.data starts threads for each pass.
SLACK = 8
# Training stops now and then to evaluate or save, and buffers that tune themselves react to that.
PAUSES, PAUSE_SHARE = 40, 0.1


class Sample(NamedTuple):
    seconds: float
    frames: int
    private_mb: float
    in_use_mb: float
    threads: int
    files: int


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def in_use_mb() -> float:
    """What glibc has handed out, without the freed memory that it keeps.

    With oneDNN on, TensorFlow pools freed tensors itself, and the whole pool counts as in use.
    """
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    counts = mallinfo().counts
    mapped, in_arenas = counts[4], counts[7]
    return float(mapped + in_arenas) / 1e6


def write_dataset(folder: Path, side: int, is_video: bool) -> str:
    def episode(number: int) -> dict[str, Any]:
        random, steps = np.random.default_rng([side, number]), STEPS + number % 20
        blocks = random.integers(0, 256, (steps, side // 16, side // 16, 3), np.uint8)
        return {
            "observation": {"image": blocks.repeat(16, 1).repeat(16, 2)},
            "action": random.normal(size=(steps, 7)).astype(np.float32),
            "language_instruction": f"task {number}",
        }

    episodes = map(episode, range(EPISODES))
    if is_video:
        return dl.write_lerobot(episodes, folder / f"video{side}", fps=30, progress=False)
    return dl.write_rlds(episodes, folder, name=f"robot{side}", shard_episodes=8, progress=False)


def mixture(path: str, folders: list[str]) -> Any:
    window = {"action": range(8)}
    if path not in ("stream", "lazy"):
        options: Any = {"resize": 224, "image_format": "raw"} if path == "raw" else {}
        load = functools.partial(dl.DLataset.from_path, shuffle=False, seed=0, lazy=True)
        tables = [load(folder, **options).to_table() for folder in folders]
        return dl.DLataset.from_tables(tables, WEIGHTS, seed=0, window=window)
    parts = [
        dl.DLataset.from_rlds(folder, seed=0, lazy=path == "lazy")
        .repeat()
        .traj_map(lambda trajectory: dl.transforms.window(trajectory, window))
        .flatten()
        for folder in folders
    ]
    frames = dl.DLataset.sample_from_datasets(parts, WEIGHTS, seed=0).shuffle(1000, seed=0)
    return frames.fetch() if path == "lazy" else frames


def soak(path: str, folders: list[str], seconds: float, rate: float | None) -> list[Sample]:
    frames = mixture(path, folders).frame_map(
        lambda f: dl.transforms.process_images(f, size=(224, 224), augment=OPENVLA_AUGMENTATION)
    )
    batches, process = frames.batch(BATCH).iterator(), psutil.Process()
    next(batches)
    samples: list[Sample] = []
    start, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - start) < seconds:
        count += len(next(batches)["action"])
        if not samples or elapsed - samples[-1].seconds >= seconds / 400:
            memory = process.memory_info()
            # Without the pages of mapped files, which the system can take back.
            private = (memory.rss - memory.shared) / 1e6
            samples.append(
                Sample(
                    elapsed, count, private, in_use_mb(), process.num_threads(), process.num_fds()
                )
            )
        if elapsed * PAUSES / seconds % 1 > 1 - PAUSE_SHARE:
            time.sleep(PAUSE_SHARE * seconds / PAUSES)
        if rate:
            time.sleep(max(0, start + count / rate - time.monotonic()))
    batches.close()
    return samples


def report(path: str, samples: list[Sample]) -> bool:
    """Compares the medians of the first and last fifths after warm-up. True if they are level."""
    steady = [sample for sample in samples if sample.seconds >= WARM_UP * samples[-1].seconds]
    fifth = max(1, len(steady) // 5)
    first, last = (
        Sample(*map(statistics.median_low, zip(*part, strict=True)))
        for part in (steady[:fifth], steady[-fifth:])
    )
    growth, end = last.private_mb / first.private_mb - 1, samples[-1]
    added = max(last.threads - first.threads, last.files - first.files)
    is_level = growth < MOST_GROWTH and added <= SLACK
    print(
        f"| {path} | {end.frames:,} | {end.frames / max(end.seconds, 1e-3):,.0f} "
        f"| {first.private_mb:,.0f} to {last.private_mb:,.0f} | {growth:+.1%} "
        f"| {first.in_use_mb:,.0f} to {last.in_use_mb:,.0f} "
        f"| {first.threads} to {last.threads} | {first.files} to {last.files} "
        f"| {'yes' if is_level else 'NO'} |"
    )
    return is_level


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20, help="the first quarter is warm-up")
    parser.add_argument("--rate", type=float, help="the most frames/s to take from each path")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS, help="run side by side")
    parser.add_argument("--csv", type=Path, help="a file for every sample")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="dlimp-soak-") as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        kinds = [path == "video" for path in arguments.paths]
        written = {k: [write_dataset(Path(scratch), side, k) for side in SIDES] for k in set(kinds)}
        run = functools.partial(soak, seconds=60 * arguments.minutes, rate=arguments.rate)
        with ProcessPoolExecutor(
            len(arguments.paths), multiprocessing.get_context("spawn")
        ) as pool:
            samples = pool.map(run, arguments.paths, map(written.get, kinds))
            results = dict(zip(arguments.paths, samples, strict=True))

    if arguments.csv:
        rows = [(path, *sample) for path in results for sample in results[path]]
        with arguments.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("path", *Sample._fields), *rows])
    print(
        "| Path | Frames | Frames/s | Private MB | Growth | In use | Threads | Open files | Level |"
    )
    print("|---" * 9 + "|")
    level = [report(path, results[path]) for path in results]
    return 0 if all(level) else 1


if __name__ == "__main__":
    sys.exit(main())
