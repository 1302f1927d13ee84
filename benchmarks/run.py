"""Runs the benchmarks on datasets made from photographs, and redraws docs/performance.svg.

python benchmarks/run.py PHOTOS
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

# By name, since worker processes import this file and must start without TensorFlow.
REPORTS = {
    "throughput": "throughput.report",
    "tables": "frame_tables.report",
    "statistics": "statistics_pass.report",
    "recipes": "recipes.report",
    "prefetch": "device_prefetch.report",
    "writing": "writing.report",
    "scale": "frame_tables.report_scale",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=REPORTS, nargs="+", help="default: all but scale")
    parser.add_argument("--data", type=Path, help="a folder to keep the datasets in, for next time")
    args = parser.parse_args()

    import tensorflow as tf
    from photo_dataset import Datasets

    from dlimp import _native

    tf.config.set_visible_devices([], "GPU")
    kernels = _native.reason_unused() or "native kernels"
    print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores, {kernels}")
    with tempfile.TemporaryDirectory() as scratch:
        data = Datasets(args.photos, args.data or Path(scratch))
        for name in args.only or [name for name in REPORTS if name != "scale"]:
            module, function = REPORTS[name].split(".")
            getattr(importlib.import_module(module), function)(data, args.rounds)


if __name__ == "__main__":
    main()
