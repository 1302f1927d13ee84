"""Times every side of every workload in alternating rounds, and writes tables and the plot."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import photo_dataset
from photo_dataset import Datasets
from workloads import FLOOR, STOCK, WORKLOADS, Workload

from dlimp._cli.measuring import frames_per_second

SECONDS = 3
PLOT = Path(__file__).parents[1] / "docs/performance.svg"
Rates = dict[str, list[float]]


def measure(workload: Workload, rounds: int, cold: bool = False) -> Rates:
    rates: Rates = {name: [] for name in workload.sides}
    for number in range(rounds):
        for name in reversed(rates) if number % 2 else rates:
            for folder in workload.folders:
                (photo_dataset.evict if cold else photo_dataset.warm)(folder)
            rates[name].append(
                frames_per_second(workload.sides[name](), workload.batch_size, SECONDS)
            )
            # Stops the side's threads and workers before the next starts.
            gc.collect()
    return rates


def on_one_core(data: Datasets, rounds: int) -> dict[str, Rates]:
    """In a new process, since TensorFlow counts its cores once."""
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, __file__]
    output = subprocess.check_output([*command, data.photos, data.folder, str(rounds)])
    return dict(json.loads(output.splitlines()[-1]))


def report(data: Datasets, rounds: int) -> None:
    # The further columns are there to show a trend, and get fewer rounds.
    few = -(-rounds // 3)
    single = on_one_core(data, few)
    for number, build in enumerate(WORKLOADS):
        workload = build(data)
        cold = measure(workload, few, cold=True)
        warm = measure(workload, rounds)
        print(f"\n### {workload.title}\n")
        print(
            "| | Frames/s | Times stock | Of the floor | Cold cache | One core |",
            "|---" * 6 + "|",
            sep="\n",
        )
        for name, rates in warm.items():
            others = (cold[name], single[workload.title][name])
            cells = [_ratio(rates, warm.get(STOCK), ".2f"), _ratio(rates, warm.get(FLOOR), ".0%")]
            cells += [f"{np.median(column):,.0f}" for column in others]
            print(f"| {name} | {np.median(rates):,.0f} | {' | '.join(cells)} |", flush=True)
        if number == 0:
            _compare_with_peers(warm)
            _plot(workload.title, warm)


def _ratio(ours: list[float], theirs: list[float] | None, form: str) -> str:
    if theirs is None or ours is theirs:
        return ""
    low, middle, high = np.quantile(np.divide(ours, theirs), [0, 0.5, 1])
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def _compare_with_peers(rates: Rates) -> None:
    best = max((name for name in rates if "OpenCV" in name), key=lambda n: np.median(rates[n]))
    print(f"\nTimes the best peer ({best}):")
    for name in (name for name in rates if name.startswith("dlimp")):
        print(f"- {name}: {_ratio(rates[name], rates[best], '.2f')}")


def _plot(title: str, rates: Rates) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = sorted(rates, key=lambda name: np.median(rates[name]))
    colours = [
        "#1f6feb" if n.startswith("dlimp") else "#d0d7de" if n == FLOOR else "#8c959f"
        for n in names
    ]
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    medians = [np.median(rates[name]) for name in names]
    bars = axes.barh([name.replace("`", "") for name in names], medians, color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    figure.suptitle(
        f"Frames per second on {len(os.sched_getaffinity(0))} cores: {title}", fontsize=11
    )
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.margins(x=0.1)
    axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dlimp"}):
        figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    datasets = Datasets(Path(sys.argv[1]), Path(sys.argv[2]))
    built = (build(datasets) for build in WORKLOADS)
    print(json.dumps({workload.title: measure(workload, int(sys.argv[3])) for workload in built}))
