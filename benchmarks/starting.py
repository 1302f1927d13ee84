"""How long a large LeRobot dataset takes to start, to describe and to verify.

    python benchmarks/starting.py --beside CHECKOUT   # with another version's figures
    python benchmarks/starting.py --episodes 92000 --steps 293 --versions v3.0 --only-start

Each figure is of a new process and its workers, imports included, with the files in memory.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import lerobot_dataset
import psutil

_START = """
import sys
import dlimp as dl

window = {"action": range(16)}
if hasattr(dl, "Loader"):
    table = dl.FrameTable.from_path(sys.argv[1])
    batches = dl.Loader(table, 32, seed=0, window=window)
else:
    table = dl.DLataset.from_path(sys.argv[1], shuffle=False, seed=0, lazy=True).to_table()
    frames = dl.DLataset.from_tables(table, seed=0, window=window)
    batches = frames.frame_map(dl.transforms.decode_images).batch(32).iterator()
next(iter(batches))
print(table._store.path.stat().st_size / len(table))
"""
# The share of the episodes that is verified, which decodes every image.
_VERIFIED = "train[:25%]"


class Cost(NamedTuple):
    seconds: float
    cpu: float
    # At the peak, without the files that are mapped.
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu:.1f} s of CPU, {self.megabytes:,.0f} MB"


def cost(checkout: Path, cache: Path, *arguments: object) -> Cost:
    own = {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, *map(str, arguments)]
    start, before, peak = time.perf_counter(), os.times(), 0
    with tempfile.TemporaryFile("w+") as output:
        run = psutil.Popen(
            command, cwd=checkout, env=os.environ | own, stdout=output, stderr=output
        )
        while run.poll() is None:
            try:
                used = [one.memory_info() for one in (run, *run.children(recursive=True))]
                peak = max(peak, sum(one.rss - one.shared for one in used))
                run.wait(0.1)
            except (psutil.NoSuchProcess, psutil.TimeoutExpired):
                continue
        seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
        output.seek(0)
        if run.returncode:
            raise SystemExit(output.read())
        return Cost(seconds, cpu, peak / 1e6, output.read().splitlines()[-1])


def compare(version: str, options: argparse.Namespace, scratch: Path) -> None:
    root, count = scratch / "dataset", options.episodes
    sides = [Path(__file__).parents[1], *filter(None, [options.beside])]

    def write(episodes: range) -> None:
        lerobot_dataset.write(root, version, episodes, options.steps)
        os.sync()
        # Nothing is cached of files that have only just been written.
        time.sleep(3)

    def row(name: str, cache: str, *arguments: object) -> list[Cost]:
        costs = [cost(one, scratch / f"{cache}{n}", *arguments) for n, one in enumerate(sides)]
        ours, theirs = costs[0], costs[-1]
        ratios = f"{theirs.seconds / ours.seconds:.1f}, {theirs.cpu / ours.cpu:.1f}"
        print(f"| {name} | {' | '.join(map(str, costs))} | {ratios if costs[1:] else ''} |")
        return costs

    write(range(count))
    print(f"\n| {version}, {count:,} episodes | This | Beside | Times sooner, and less CPU |")
    first = row("First run", "start", "-c", _START, root)
    row("Second run", "start", "-c", _START, root)
    if not options.only_start:
        row("`inspect`", "inspect", "-m", "dlimp", "inspect", root)
        row("`verify`, a quarter", "verify", "-m", "dlimp", "verify", root, "--split", _VERIFIED)
        write(range(count, count + count // 100))
        row("With 1% more episodes", "start", "-c", _START, root)
    print(f"| Bytes a frame | {' | '.join(f'{float(one.output):.0f}' for one in first)} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="a checkout of another version, built")
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--versions", nargs="+", default=["v3.0", "v2.1"])
    parser.add_argument("--only-start", action="store_true")
    options = parser.parse_args()
    for version in options.versions:
        with tempfile.TemporaryDirectory() as scratch:
            compare(version, options, Path(scratch))


if __name__ == "__main__":
    main()
