"""Times a recipe in training and on the robot, and the statistics of action chunks.

python benchmarks/recipes.py
"""

import functools
import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from frame_tables import in_new_process, seconds, status_megabytes
from timing import SECONDS, alternated, ratio

import dlimp as dl
from dlimp._cli.measuring import frames_per_second

BATCH, EPISODE = 1024, 500
KEYS = ["action", "state"]
JOINTS: dict[str, Any] = {"to": {"action": "state"}, "mask": [True] * 6}
POSE: dict[str, Any] = {"to": {"action": "state"}, "poses": {0: "rotvec"}}


def table_of(frames: int, width: int) -> dl.FrameTable:
    walks = np.random.default_rng(0).normal(0, 0.01, (frames // EPISODE, EPISODE + 1, width))
    episodes = [{"state": w[:-1], "action": w[1:]} for w in walks.cumsum(1, np.float32)]
    return dl.DLataset.from_episodes(episodes, seed=0).to_table()


def report_training(rounds: int) -> None:
    table = table_of(200_000, 7)
    load = functools.partial(dl.DLataset.from_tables, seed=0, window={"action": range(16)})

    def rate(batches: dl.DLataset) -> float:
        with batches.iterator() as iterator:
            return frames_per_second(iterator, BATCH, SECONDS)

    sides = {"The table alone": functools.partial(rate, load(table).batch(BATCH))}
    for name, relative in {"joints": JOINTS, "a pose": POSE}.items():
        recipe = dl.Recipe(relative=relative, normalize={"mode": "quantile"})
        recipe = recipe.with_statistics(load(table, epochs=1), KEYS, progress=False)
        batches = load(table).batch(BATCH).frame_map(recipe.train)
        sides[f"`recipe.train` on batches, {name}"] = functools.partial(rate, batches)
    rates = alternated(sides, rounds)
    print("\n| | Frames/s | Of the table's speed |\n|---|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {np.median(own):,.0f} | {ratio(own, rates['The table alone'], '.2f')} |")


def chunk_statistics(per_offset: bool) -> tuple[float, float]:
    frames = dl.DLataset.from_tables(table_of(10**6, 14), epochs=1, window={"action": range(50)})
    # Resets the peak. `getrusage` would give that of the process that started this one.
    Path("/proc/self/clear_refs").write_text("5")
    recipe, before = dl.Recipe(relative={"to": JOINTS["to"]}), status_megabytes("VmHWM")
    took = seconds(
        lambda: recipe.with_statistics(frames, KEYS, progress=False, per_offset=per_offset)
    )
    return took, status_megabytes("VmHWM") - before


def milliseconds_on_the_robot(method: str) -> float:
    recipe, times = dl.Recipe(images={"size": (224, 224), "fit": "pad", "method": method}), []
    raw = {"image": np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)}
    for _ in range(200):
        start = time.perf_counter()
        recipe.observation(raw)
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def report(_: object = None, rounds: int = 5) -> None:
    print("\n### Recipes")
    report_training(rounds)
    print(
        "\n| Statistics of a million relative chunks | Seconds | Added memory, MB |\n|---|---|---|"
    )
    for name, per_offset in {"Pooled": False, "For each offset": True}.items():
        print(
            "| {} | {:.1f} | {:.0f} |".format(name, *in_new_process(chunk_statistics, per_offset))
        )
    print("\n| `observation` of a 640x480 camera, ms | lanczos3 | bilinear |\n|---|---|---|")
    for name, switch in {"Native kernel": "1", "NumPy": "0"}.items():
        with mock.patch.dict(os.environ, DLIMP_NATIVE=switch):
            times = map(milliseconds_on_the_robot, ("lanczos3", "bilinear"))
            print("| {} | {:.1f} | {:.1f} |".format(name, *times))


if __name__ == "__main__":
    report()
