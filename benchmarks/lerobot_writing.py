"""Sets `write_lerobot` beside LeRobot's own writer, at the same codec settings.

python benchmarks/lerobot_writing.py DATASET LEROBOT_PYTHON

Both write the first episodes of a LeRobot dataset, from pixels that are already in memory.
"""

import argparse
import functools
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from frame_tables import seconds
from timing import alternated, ratio

import dlimp as dl
from dlimp._formats.lerobot.cameras import pixels_of
from dlimp._formats.opening import open_dataset

FPS, OURS = 30, "`write_lerobot`"
THEIRS = {"LeRobot, by default": "default", "LeRobot, with `streaming_encoding`": "streaming"}
Episodes = list[dict[str, np.ndarray]]


def decoded(root: Path, count: int) -> Episodes:
    source = open_dataset(root).source()
    return [
        {
            c.key.replace("/", "."): np.stack(list(map(pixels_of, c.rows)))
            if c.encoding
            else c.rows
            for c in source.read(number, ["action", "observation"]).columns
        }
        for number in range(count)
    ]


def our_seconds(episodes: Episodes) -> float:
    labelled = [episode | {"language_instruction": "work"} for episode in episodes]
    with tempfile.TemporaryDirectory() as out:
        return seconds(lambda: dl.write_lerobot(labelled, out, fps=FPS, progress=False))


def their_seconds(python: str, episodes: str, way: str) -> float:
    script = Path(__file__).with_name("lerobot_writing_peer.py")
    done = subprocess.run([python, script, episodes, way, str(FPS)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout)


def report(root: Path, python: str, count: int, rounds: int) -> None:
    episodes = decoded(root, count)
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(episodes, file)
        file.flush()
        sides = {
            n: functools.partial(their_seconds, python, file.name, w) for n, w in THEIRS.items()
        }
        times = alternated({**sides, OURS: functools.partial(our_seconds, episodes)}, rounds)
    frames = sum(len(episode["action"]) for episode in episodes)
    print(f"\n### Writing LeRobot: {frames:,} frames of {root.name}\n")
    print("| | Frames/s | dlimp's ratio to it |\n|---|---|---|")
    for name, taken in times.items():
        print(f"| {name} | {frames / np.median(taken):,.0f} | {ratio(taken, times[OURS], '.2f')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("python")
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores")
    report(args.dataset, args.python, args.episodes, args.rounds)
