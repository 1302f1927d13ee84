"""`dlimp demo` and `dlimp bench`, and the workload that they and the benchmarks time."""

import functools
import itertools
import sys
import time
from collections.abc import Iterable
from typing import Any

import loky

import dlimp as dl
from dlimp._base.extras import require_unix
from dlimp._base.keys import METADATA
from dlimp._formats.opening import StoredDataset
from dlimp._formats.records.spans import ReadOptions
from dlimp._media import kernels

_BATCH, _DEMO_SIZE = 64, 224
_ADVICE = {
    "reading": "Load fewer keys with keys=, use a faster disk, or prepare video with resize=.",
    "decoding": "Decode fewer cameras, or pass from_path resize= and image_format='raw'.",
    "augmenting": "Use more cores, or pass from_path the size that you train on as resize=.",
}
OPENVLA_AUGMENTATION: dict[str, Any] = {
    "random_resized_crop": {"scale": [0.9, 0.9], "ratio": [1.0, 1.0]},
    "random_brightness": [0.2],
    "random_contrast": [0.8, 1.2],
    "random_saturation": [0.8, 1.2],
    "random_hue": [0.05],
}


class _Stream:
    """Records as they are streamed, with the stages that `_Table` has."""

    def __init__(self, stored: StoredDataset, split: str, keys: Any, buffer: int = 0) -> None:
        from dlimp import _native
        from dlimp._tf.subclass import encodings_by_key
        from dlimp.dataset import _from_stored

        episodes = _from_stored(stored, split, keys, ReadOptions(seed=0), False)
        self.count, reason = len(episodes), _native.reason_unused()
        self.kernels = f"TensorFlow fallbacks ({reason})" if reason else "native"
        self.cameras = [k for k, one in encodings_by_key(episodes).items() if hasattr(one, "dtype")]
        frames = episodes.flatten().repeat()
        self._frames = frames.shuffle(buffer, seed=0) if buffer else frames

    def batches(self, recipe: Any) -> Any:
        decode = functools.partial(
            dl.transforms.decode_images, match=lambda k, _: k in self.cameras
        )
        return (
            self._frames.map(recipe.train if recipe else decode).batch(_BATCH).iterator(prefetch=2)
        )


class _Table:
    def __init__(self, stored: StoredDataset, split: str, keys: Any, **images: Any) -> None:
        bags = {n: getattr(stored.options, n) for n in ("topics", "reference", "rate", "max_age")}
        self._table = dl.FrameTable.from_path(
            stored.path, split, format=stored.format, keys=keys, **bags, **images
        )
        self.count, self.cameras = self._table.num_episodes, list(self._table._encodings)
        self.kernels = f"NumPy fallbacks ({why})" if (why := kernels.reason_unused()) else "native"

    def batches(self, recipe: Any, workers: int | None = None) -> Any:
        return dl.Loader(self._table, _BATCH, seed=0, recipe=recipe, workers=workers)


def frames_per_second(batches: Iterable[Any], batch_size: int, seconds: float) -> float:
    """Takes batches for about `seconds`, after the first few have filled the pipeline."""
    batches = iter(batches)
    for _ in range(4):
        if next(batches, None) is None:
            raise ValueError("The dataset has no frames.")
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    return count * batch_size / (time.perf_counter() - start)


def demo(stored: StoredDataset, split: str | None, seconds: float) -> None:
    """Loads augmented batches, and reports their speed."""
    split = split or stored.default_split
    keys = [key for key in stored.source(split).schema.fields if not key.startswith(f"{METADATA}/")]
    data = (
        _Stream(stored, split, keys, 1000) if stored.stated_splits else _Table(stored, split, keys)
    )
    cameras = data.cameras
    print(f"Dataset:       {stored.path} ({data.count} episodes in {split})")
    print(f"Image kernels: {data.kernels}")
    print(f"Cameras:       {', '.join(cameras) or 'none'}", flush=True)
    work = f", as {_DEMO_SIZE}x{_DEMO_SIZE} with OpenVLA's augmentation" if cameras else ""
    with data.batches(_augmenting(cameras, _DEMO_SIZE)) as batches:
        rate = frames_per_second(batches, _BATCH, seconds)
    print(f"Speed:         {rate:,.0f} frames/s in batches of {_BATCH}{work}")


def bench(
    stored: StoredDataset,
    split: str | None,
    keys: list[str] | None,
    table: dict[str, Any] | None,
    size: int,
    seconds: float,
    workers: list[int] | None,
) -> None:
    """Times a pipeline stage by stage, or with each number of workers, to show what limits it.

    `table` has more arguments for `FrameTable.from_path`, or is None to stream records.
    """
    before, split = _peak_megabytes(), split or stored.default_split
    is_streamed = bool(stored.stated_splits) and table is None
    data = (
        _Stream(stored, split, keys) if is_streamed else _Table(stored, split, keys, **table or {})
    )
    print(f"Dataset:  {stored.path}, {'streamed' if is_streamed else 'from a frame table'}")
    print(f"Cameras:  {', '.join(data.cameras) or 'none'}")
    print(f"Machine:  {loky.cpu_count()} cores, {data.kernels} kernels\n")
    if workers is not None:
        doubling = [0, *(2**n for n in range((2 * loky.cpu_count()).bit_length()))]
        return _sweep(
            data, _augmenting(data.cameras, size), sorted({*workers}) or doubling, seconds
        )

    stages: dict[str, Any] = {"reading": dl.Recipe()}
    if data.cameras:
        stages |= {"decoding": None, "augmenting": _augmenting(data.cameras, size)}
    costs = [0.0]
    for name, recipe in stages.items():
        with data.batches(recipe) as batches:
            rate = frames_per_second(batches, _BATCH, seconds)
        costs.append(1 / rate)
        print(f"Up to {name + ':':12}{rate:10,.0f} frames/s", flush=True)

    added = [max(0.0, later - earlier) for earlier, later in itertools.pairwise(costs)]
    most, limit = max(zip(added, stages, strict=True))
    peak = _peak_megabytes()
    print(f"\nMemory:   {peak:,.0f} MB at the peak, {peak - before:,.0f} MB of it for loading")
    print(f"Limit:    {limit}, which takes {most / sum(added):.0%} of the time. {_ADVICE[limit]}")


def _sweep(data: Any, recipe: Any, counts: list[int], seconds: float) -> None:
    print("Workers  Frames/s  Times the first  Cores busy")
    rates = []
    for count in counts:
        start, spent = time.perf_counter(), time.process_time()
        with data.batches(recipe, count) as batches:
            rates.append(frames_per_second(batches, _BATCH, seconds))
        busy = (time.process_time() - spent) / (time.perf_counter() - start)
        print(f"{count:7}{rates[-1]:10,.0f}{rates[-1] / rates[0]:17.2f}{busy:12.1f}", flush=True)
    enough = next(n for n, rate in zip(counts, rates, strict=True) if rate >= 0.9 * max(rates))
    print(f"\nLimit:    workers={enough} comes within a tenth of the best rate.")


def _peak_megabytes() -> float:
    require_unix("dlimp bench")
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _augmenting(cameras: list[str], side: int) -> Any:
    images = {"match": lambda key, _: key in cameras, "size": side, "augment": OPENVLA_AUGMENTATION}
    return dl.Recipe(images=images if cameras else None)
