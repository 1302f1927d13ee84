"""What `frame_weights` and `balance` cost: in speed on states alone, and in the start of a run.

python benchmarks/weights.py [--frames 30000000]
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from timing import SECONDS, alternated, ratio

import dlimp as dl
from dlimp._cli.measuring import frames_per_second
from dlimp._table.build import Contents, build

BATCH, EPISODE, TASKS = 1024, 300, 500
WAYS: dict[str, dict[str, Any]] = {
    "Evenly": {},
    "`balance`": {"balance": "task"},
    "`frame_weights`": {"frame_weights": "score"},
    "Both": {"balance": "task", "frame_weights": "score"},
}
START = """
import time, dlimp as dl
began, read = time.perf_counter(), dict(seed=0, window={{"action": range(16)}}, **{options})
next(iter(dl.Loader(dl.FrameTable.open({path!r}), 1024, **read)))
peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(time.perf_counter() - began, 1024 * int(peak))
"""


def table_of(frames: int, path: Any = None) -> dl.FrameTable:
    """Every frame has another score, and the tasks are of very different sizes."""
    random, steps = np.random.default_rng(0), np.arange(EPISODE, dtype=np.int32)
    episodes = (
        {
            **dict(zip(("state", "action"), random.random((2, EPISODE, 7), "f"), strict=True)),
            "score": random.lognormal(size=EPISODE).astype("f"),
            "task": np.full(EPISODE, int(TASKS * random.random() ** 2)),
            "_traj_index": np.full(EPISODE, number),
            "_frame_index": steps,
        }
        for number in range(frames // EPISODE)
    )
    return build(Contents(episodes, frames // EPISODE, {}, {}, None, {}), path)


def rate(table: dl.FrameTable, options: dict[str, Any]) -> float:
    with dl.Loader(table, BATCH, seed=0, window={"action": range(16)}, **options) as loader:
        return frames_per_second(loader, BATCH, SECONDS / 2)


def start(path: str, options: dict[str, Any]) -> list[float]:
    """In a new process: the seconds to the first batch, and the peak of its memory."""
    command = [sys.executable, "-c", START.format(path=path, options=options)]
    return list(map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()))


def report(frames: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        tables = table_of(200_000), table_of(frames, path := f"{scratch}/table")
        print(
            f"| | Of the speed, {len(tables[0]):,} frames | Of the speed, {frames:,} frames ",
            end="",
        )
        print(
            "| First start, s | Later starts, s | Index, bytes a frame | Added peak, bytes a "
            "frame |"
        )
        print("|---" * 7 + "|")
        starts, sizes = {}, [0]
        for name, options in WAYS.items():
            starts[name] = start(path, options), start(path, options)
            sizes.append(sum(file.stat().st_size for file in Path(scratch, "dlimp").rglob("*")))
        for table in tables:
            # Each block is checked as it is first read, which the first side would pay for.
            list(map(table._store.check, table._store.description["sections"]))
        speeds = [
            alternated({n: functools.partial(rate, table, o) for n, o in WAYS.items()}, rounds)
            for table in tables
        ]
        for (name, (first, later)), size in zip(starts.items(), np.diff(sizes), strict=True):
            cells = [
                ratio(s[name], s["Evenly"], ".2f") or f"{np.median(s[name]):,.0f}/s" for s in speeds
            ]
            cells += [f"{first[0]:.1f}", f"{later[0]:.2f}", f"{size / frames:.1f}"]
            print(
                f"| {name} | {' | '.join(cells)} | "
                f"{(later[1] - starts['Evenly'][1][1]) / frames:.1f} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=30_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report(args.frames, args.rounds)
