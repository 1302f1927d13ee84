"""Times `compute_statistics` against a loop over TFDS episodes, and measures its memory."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from photo_dataset import Datasets

import dlimp as dl


def with_tfds(folder: Path) -> np.ndarray:
    episodes = tfds.builder_from_directory(folder).as_dataset(
        split="train", read_config=tfds.ReadConfig(try_autocache=False)
    )
    rows = [step["action"] for episode in tfds.as_numpy(episodes) for step in episode["steps"]]
    return np.quantile(np.array(rows, np.float64), 0.99, axis=0)


def with_dlimp(folder: Path, passes: int = 1) -> np.ndarray:
    episodes = dl.DLataset.from_rlds(folder, shuffle=False, keys=["action"]).repeat(passes)
    return dl.compute_statistics(episodes, progress=False)["action"]["q99"]


def peak_megabytes(folder: Path, passes: int) -> float:
    with_dlimp(folder, passes)
    # Not getrusage, whose peak a spawned process inherits from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def report(data: Datasets, rounds: int) -> None:
    folder, seconds = data["bridge"], []
    for _ in range(rounds):
        start = time.perf_counter()
        expected = with_tfds(folder)
        middle = time.perf_counter()
        np.testing.assert_allclose(with_dlimp(folder), expected)
        seconds.append((middle - start, time.perf_counter() - middle))
    theirs, ours = np.transpose(seconds)
    ratios = theirs / ours
    print(f"\nStatistics: TFDS loop {np.median(theirs):.2f} s, dlimp {np.median(ours):.2f} s")
    print(f"Ratio {np.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")
    for passes in (1, 10, 100):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak = fresh.submit(peak_megabytes, folder, passes).result()
        print(f"Peak memory of the process over {passes} times the frames: {peak:,.0f} MB")
