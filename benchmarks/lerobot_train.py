"""`dlimp lerobot-train` beside `lerobot-train`: their loaders alone, and whole steps of ACT.

.venv-lerobot/bin/python benchmarks/lerobot_train.py DATASET
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import numpy as np
from timing import alternated, ratio

BATCH = 32
ACT = "--policy.type=act --policy.push_to_hub=false --policy.pretrained_backbone_weights=null"
# Both sides run the stock trainer, which this times from its first batch on.
TIMED = """
import sys, time
import lerobot.scripts.lerobot_train as trainer
from dlimp._cli import main

def timed(batches, count):
    for _ in range({workers} * 2):
        next(batches)
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    return count * {batch} / (time.perf_counter() - start)

class Tracker(trainer.MetricsTracker):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        if {count}:
            sys.exit(print("rate", timed(sys._getframe(1).f_locals["dl_iter"], {count})))

    def step(self, times=[]):
        times.append(time.perf_counter())
        if len(times) == 4:
            sys.exit(print("rate", 3 * {batch} / (times[-1] - times[0])))

trainer.MetricsTracker = Tracker
if __name__ == "__main__":
    main(["lerobot-train", *sys.argv[1:]]) if {is_ours} else trainer.main()
"""
SIDES = {
    "`lerobot-train`": None,
    "dlimp, in place": [],
    "dlimp, `--dlimp.resize=224`": ["--dlimp.resize=224"],
}


def rate(root: str, flags: list[str] | None, is_whole: bool) -> float:
    batch, workers = 2 if is_whole else BATCH, len(os.sched_getaffinity(0))
    count = 0 if is_whole else workers * (200 if flags else 8)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(
            TIMED.format(batch=batch, count=count, workers=workers, is_ours=flags is not None)
        )
        script.flush()
        given = [f"--dataset.root={root}", "--dataset.repo_id=local/benchmark", *ACT.split()]
        given += [f"--batch_size={batch}", f"--num_workers={workers}", *(flags or ())]
        run = subprocess.run([sys.executable, script.name, *given], capture_output=True, text=True)
    if "rate" not in run.stdout:
        raise RuntimeError(run.stderr[-2000:])
    return float(run.stdout.split()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    print("| | Samples/s | Times LeRobot |\n|---|---|---|")
    for title, is_whole in {"The loader alone": False, "Whole steps": True}.items():
        sides = {n: functools.partial(rate, args.dataset, f, is_whole) for n, f in SIDES.items()}
        rates = alternated(sides, args.rounds)
        for name, own in rates.items():
            cell = ratio(own, rates["`lerobot-train`"], ".1f")
            print(f"| {title}: {name} | {np.median(own):,.1f} | {cell} |", flush=True)
