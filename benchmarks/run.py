"""Runs the benchmarks on a dataset made from photographs.

python benchmarks/run.py PHOTOS
"""

import argparse
import os
import tempfile
from pathlib import Path

import device_prefetch
import photo_dataset
import statistics_pass
import tensorflow as tf
import throughput
import writing

from dlimp import _native

REPORTS = {
    "throughput": throughput.report,
    "statistics": statistics_pass.report,
    "prefetch": device_prefetch.report,
    "writing": writing.report,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=REPORTS)
    args = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    kernels = _native.reason_unused() or "native kernels"
    print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores, {kernels}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = photo_dataset.build(args.photos, Path(scratch))
        for name in [args.only] if args.only else REPORTS:
            REPORTS[name](folder, args.rounds)


if __name__ == "__main__":
    main()
