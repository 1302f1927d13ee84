"""Sets dlimp's ways to read a LeRobot dataset beside LeRobot's own loader.

python benchmarks/video.py DATASET LEROBOT_PYTHON

LEROBOT_PYTHON is the interpreter of an environment with LeRobot and torchcodec.
"""

import argparse
import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import plot
import psutil
import simplejpeg
from frame_tables import in_new_process, private_megabytes, seconds
from loader import BATCH, CHUNK, SIDE, WAYS, WORK, loader_of
from timing import SECONDS, alternated, ratio

import dlimp as dl
from dlimp._cli import main as command
from dlimp._cli.measuring import frames_per_second
from dlimp._media import clips, decoders, packets, resizing
from dlimp._media.rendering import renderings

LEROBOT = "LeRobot, torchcodec"


def table_of(root: Path, way: str, cache: Path) -> dl.FrameTable:
    return dl.FrameTable.from_path(root, cache_dir=cache, **WAYS[way])


def our_rate(table: dl.FrameTable, work: str, duration: float = SECONDS) -> float:
    with loader_of(table, work) as loader:
        return frames_per_second(loader, BATCH, duration)


def their_rate(python: str, root: Path, work: str) -> float:
    script = Path(__file__).with_name("lerobot_peer.py")
    arguments = map(str, [python, script, root, work, BATCH, CHUNK])
    return float(subprocess.run([*arguments], stdout=subprocess.PIPE, check=True).stdout)


def floor_rate(root: Path, way: str, work: str) -> float:
    """The codec and the image kernel alone, with their input in memory: one core's rate, on all."""
    videos = [packets.index_of(str(path)) for path in sorted(root.glob("videos/**/*.mp4"))[:16]]
    features = json.loads((root / "meta/info.json").read_text())["features"]
    cameras = sum(feature["dtype"] == "video" for feature in features.values())
    pixels = clips.as_pixels(next(decoders.decoded(videos[0], [videos[0].frames["stamp"][0]])))
    pixels = (
        pixels if way == "in place" else resizing.for_storage(pixels, "", (SIDE, SIDE), "stretch")
    )
    jpeg = simplejpeg.encode_jpeg(pixels, 95, "RGB", "444")
    settings, batch = {"size": SIDE, "augment": WORK[work]}, np.stack([pixels] * 16)
    (rendering,) = renderings({("image",): batch}, {}, settings).values()
    seeds = np.arange(32).reshape(16, 2)
    out = rendering.apply(batch, seeds)

    start, count = time.process_time(), 0
    while time.process_time() - start < SECONDS / 2:
        for video in random.choices(videos, k=len(batch)):
            if way == "in place":
                clips.as_pixels(*decoders.decoded(video, [random.choice(video.frames["stamp"])]))
            elif way == "prepared as JPEG":
                simplejpeg.decode_jpeg(jpeg, fastdct=True)
        count += len(rendering.apply(batch, seeds, out))
    return count / (time.process_time() - start) * len(os.sched_getaffinity(0)) / cameras


def in_scratch(fn: Callable[[Path], Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        return seconds(lambda: fn(Path(scratch)))


def peak_megabytes(root: Path, way: str) -> tuple[float, float]:
    """What preparing adds, with its workers, and what training adds."""

    def peak(fn: Callable[[], Any]) -> tuple[float, Any]:
        most = 0.0
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(fn)
            while not result.done():
                try:
                    workers = [child.memory_info() for child in psutil.Process().children()]
                except psutil.Error:
                    continue
                most = max(most, private_megabytes() + sum(m.rss - m.shared for m in workers) / 1e6)
                time.sleep(0.02)
        return most - before, result.result()

    before = private_megabytes()
    with tempfile.TemporaryDirectory() as cache:
        loading, table = peak(lambda: table_of(root, way, Path(cache)))
        return loading, peak(lambda: our_rate(table, "jitter", 5 * SECONDS))[0]


def report(root: Path, python: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        tables = {way: table_of(root, way, Path(cache)) for way in WAYS}
        sides = {}
        for work in WORK:
            sides[f"{LEROBOT} {work}"] = functools.partial(their_rate, python, root, work)
            sides |= {f"{w} {work}": functools.partial(our_rate, tables[w], work) for w in WAYS}
            sides |= {
                f"floor {w} {work}": functools.partial(floor_rate, root, w, work) for w in WAYS
            }
        frames = len(tables["in place"])
        jobs: dict[str, Callable[[Path], Any]] = {
            f"Preparing, {way}": functools.partial(table_of, root, way) for way in list(WAYS)[1:]
        }
        flags = ["--resize", str(SIDE)]
        jobs["`convert --resize`"] = lambda out: command(
            ["convert", "lerobot", f"{root}", f"{out}", *flags]
        )
        sides |= {name: functools.partial(in_scratch, job) for name, job in jobs.items()}
        rates = alternated(sides, rounds)

    print(f"\n### LeRobot: {frames:,} frames of {root.name}\n")
    print("| | Work | Frames/s | Times LeRobot | The floor, times LeRobot |\n" + "|---" * 5 + "|")
    for work, way in itertools.product(WORK, (LEROBOT, *WAYS)):
        ours, theirs = rates[f"{way} {work}"], rates[f"{LEROBOT} {work}"]
        cells = [
            ratio(r or theirs, theirs, ".1f") for r in (ours, rates.get(f"floor {way} {work}"))
        ]
        print(f"| {way} | {work} | {np.median(ours):,.0f} | {' | '.join(cells)} |")
    epochs = [frames / rate for rate in rates[f"{LEROBOT} resize"]]
    print("\n| | Seconds | In LeRobot's epochs |\n|---|---|---|")
    for name in jobs:
        print(f"| {name} | {np.median(rates[name]):.1f} | {ratio(rates[name], epochs, '.2f')} |")
    medians = {f"dlimp, {way}": float(np.median(rates[f"{way} jitter"])) for way in WAYS}
    medians[LEROBOT] = float(np.median(rates[f"{LEROBOT} jitter"]))
    plot.update("lerobot", "LeRobot video to 224x224 with crop and jitter", medians)


def report_memory(root: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        copies = [shutil.copytree(root, f"{scratch}/{number}") for number in range(10)]
        command(["convert", "lerobot", *copies, f"{scratch}/all", "--format", "lerobot"])
        print("\n| Added memory, MB | Loading | Training | Both at ten times the episodes |")
        print("|---" * 4 + "|")
        for way in WAYS:
            own, large = (
                in_new_process(peak_megabytes, p, way) for p in (root, Path(scratch, "all"))
            )
            print("| {} | {:.0f} | {:.0f} | {:.0f}, {:.0f} |".format(way, *own, *large), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("python")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores")
    report(args.dataset, args.python, args.rounds)
    report_memory(args.dataset)
