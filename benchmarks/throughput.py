"""Times dlimp's pipelines against stock TensorFlow and TFDS, in alternating rounds."""

import statistics
from pathlib import Path

import pipelines

from dlimp._cli.streaming_demo import frames_per_second

SECONDS = 5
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


def report(folder: Path, rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in ROWS}
    batches = {name: build(folder).batch(BATCH) for name, (build, _) in ROWS.items()}
    for number in range(rounds):
        for name in reversed(ROWS) if number % 2 else ROWS:
            rates[name].append(frames_per_second(batches[name], BATCH, SECONDS))

    print("\n| Pipeline | Frames/s | Ratio | Range of the ratio |\n|---|---|---|---|")
    for name, (_, baseline) in ROWS.items():
        ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[baseline], strict=True)]
        print(
            f"| {name} | {statistics.median(rates[name]):,.0f} | {statistics.median(ratios):.2f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )
