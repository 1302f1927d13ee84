"""`dlimp demo` and `dlimp bench`, and the workload that they and the benchmarks time."""

import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import loky

from dlimp import _native, transforms
from dlimp._base.extras import require_unix
from dlimp._base.keys import METADATA
from dlimp._base.schema import Encoding
from dlimp._formats.opening import StoredDataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._formats.registry import RLDS, TFRECORD
from dlimp._tf import subclass
from dlimp.dataset import DLataset, _from_stored

_BATCH, _DEMO_SIZE = 64, 224
_ADVICE = {
    "reading": "Load fewer keys with keys=, use a faster disk, or prepare video with resize=.",
    "decoding": "Decode fewer cameras, or pass from_path resize= and image_format='raw'.",
    "augmenting": "Use more cores, or pass from_path the size that you train on as resize=.",
}
_OPENVLA_OPS = {
    "random_resized_crop": {"scale": [0.9, 0.9], "ratio": [1.0, 1.0]},
    "random_brightness": [0.2],
    "random_contrast": [0.8, 1.2],
    "random_saturation": [0.8, 1.2],
    "random_hue": [0.05],
}
OPENVLA_AUGMENTATION: dict[str, Any] = {**_OPENVLA_OPS, "augment_order": list(_OPENVLA_OPS)}


def frames_per_second(batches: Iterator[Any], batch_size: int, seconds: float) -> float:
    """Takes batches for about `seconds`, after the first few have filled the pipeline."""
    for _ in range(4):
        if next(batches, None) is None:
            raise ValueError("The dataset has no frames.")
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    return count * batch_size / (time.perf_counter() - start)


def demo(stored: StoredDataset, split: str | None, seconds: float) -> None:
    """Streams augmented batches, and reports their speed."""
    split, is_lazy = split or stored.default_split, _decodes_frames(stored)
    keys = [key for key in stored.source(split).schema.fields if not key.startswith(f"{METADATA}/")]
    episodes = _from_stored(stored, split, keys, ReadOptions(seed=0), is_lazy)
    cameras, reason = _cameras(episodes), _native.reason_unused()
    print(f"Dataset:       {stored.path} ({len(episodes)} episodes in {split})")
    print(f"Image kernels: {'native' if reason is None else f'TensorFlow fallbacks ({reason})'}")
    print(f"Cameras:       {', '.join(cameras) or 'none'}", flush=True)

    frames = episodes.flatten().repeat().shuffle(1000, seed=0).fetch()
    frames = _augmented(frames, cameras, _DEMO_SIZE) if cameras else frames
    work = f", as {_DEMO_SIZE}x{_DEMO_SIZE} with OpenVLA's augmentation" if cameras else ""
    with frames.batch(_BATCH).iterator(prefetch=2) as batches:
        rate = frames_per_second(batches, _BATCH, seconds)
    print(f"Speed:         {rate:,.0f} frames/s in batches of {_BATCH}{work}")


def bench(
    stored: StoredDataset,
    split: str | None,
    keys: list[str] | None,
    use_table: bool,
    size: int,
    seconds: float,
) -> None:
    """Times a pipeline stage by stage, to show which stage limits it."""
    before, is_lazy = _peak_megabytes(), use_table or _decodes_frames(stored)
    episodes = _from_stored(stored, split, keys, ReadOptions(not use_table, seed=0), is_lazy)
    cameras = _cameras(episodes)
    if use_table:
        frames = DLataset.from_tables(episodes.to_table(), seed=0)
    else:
        frames = episodes.flatten().repeat().fetch()
    print(f"Dataset:  {stored.path}, {'from a frame table' if use_table else 'streamed'}")
    print(f"Cameras:  {', '.join(cameras) or 'none'}")
    print(f"Machine:  {loky.cpu_count()} cores, {_native.reason_unused() or 'native kernels'}\n")

    def is_camera(key: str, _: object) -> bool:
        return key in cameras

    stages = {"reading": frames}
    if cameras:
        stages["decoding"] = frames.map(lambda frame: transforms.decode_images(frame, is_camera))
        stages["augmenting"] = _augmented(frames, cameras, size)
    costs = [0.0]
    for name, dataset in stages.items():
        with dataset.batch(_BATCH).iterator() as batches:
            rate = frames_per_second(batches, _BATCH, seconds)
        costs.append(1 / rate)
        print(f"Up to {name + ':':12}{rate:10,.0f} frames/s", flush=True)

    added = [max(0.0, later - earlier) for earlier, later in itertools.pairwise(costs)]
    most, limit = max(zip(added, stages, strict=True))
    peak = _peak_megabytes()
    print(f"\nMemory:   {peak:,.0f} MB at the peak, {peak - before:,.0f} MB of it for loading")
    print(f"Limit:    {limit}, which takes {most / sum(added):.0%} of the time. {_ADVICE[limit]}")


def _peak_megabytes() -> float:
    require_unix("dlimp bench")
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _decodes_frames(stored: StoredDataset) -> bool:
    """Whole episodes of such a format may not fit in memory."""
    return stored.format not in (RLDS, TFRECORD)


def _cameras(episodes: DLataset) -> list[str]:
    known = subclass.encodings_by_key(episodes)
    return [key for key in known if isinstance(known[key], Encoding)]


def _augmented(frames: DLataset, cameras: list[str], side: int) -> DLataset:
    return frames.map(
        lambda frame: transforms.process_images(
            frame, lambda key, _: key in cameras, size=(side, side), augment=OPENVLA_AUGMENTATION
        )
    )
