"""Times dlimp against stock TensorFlow and TFDS, in alternating rounds of one run.

python benchmarks/throughput.py PHOTOS
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import photo_dataset
import pipelines
import tensorflow as tf

from dlimp._cli.demo import frames_per_second
from dlimp._images import native

BATCH = 64
STOCK = "Stock TensorFlow ops"
TFDS = "No image work: TFDS with `SkipDecoding`"
# Each pipeline, and the one that it is compared with.
ROWS = {
    STOCK: (pipelines.stock_images, STOCK),
    "`decode_image`, `resize_image`, `augment_image`": (pipelines.client_images, STOCK),
    "`process_images`": (pipelines.processed_images, STOCK),
    "JPEG decoding alone": (pipelines.decoded_images, STOCK),
    TFDS: (pipelines.tfds_frames, TFDS),
    "No image work: `from_rlds`, `flatten`": (pipelines.dlimp_frames, TFDS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5, help="for each pipeline in a round")
    args = parser.parse_args()
    kernels = native.reason_unused() or "native kernels"
    print(f"TensorFlow {tf.__version__}, {os.cpu_count()} cores, {kernels}")

    rates: dict[str, list[float]] = {name: [] for name in ROWS}
    with tempfile.TemporaryDirectory() as scratch:
        folder = photo_dataset.build(args.photos, Path(scratch))
        batches = {name: build(folder).batch(BATCH) for name, (build, _) in ROWS.items()}
        for number in range(args.rounds):
            for name in reversed(ROWS) if number % 2 else ROWS:
                rates[name].append(frames_per_second(batches[name], BATCH, args.seconds))

    print("\n| Pipeline | Frames/s | Ratio | Range of the ratio |\n|---|---|---|---|")
    for name, (_, baseline) in ROWS.items():
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[baseline], strict=True)]
        print(
            f"| {name} | {statistics.median(rates[name]):,.0f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
