"""`dlimp bench`: times a dataset's pipeline stage by stage, to show which stage limits it."""

import itertools
import resource
import sys

import loky

from dlimp import _native, transforms
from dlimp._cli.measuring import OPENVLA_AUGMENTATION, frames_per_second
from dlimp._core import subclass
from dlimp._viewing.opening import StoredDataset
from dlimp.dataset import DLataset

_BATCH = 64
_ADVICE = {
    "reading": "Load fewer keys with keys=, or move the data to a faster disk.",
    "decoding": "Decode fewer cameras, or store smaller JPEGs with `dlimp convert rlds --resize`.",
    "augmenting": "Use more cores, or store images nearer to the size that you train on.",
}


def run(
    stored: StoredDataset,
    split: str | None,
    keys: list[str] | None,
    use_table: bool,
    size: int,
    seconds: float,
) -> None:
    before = _peak_megabytes()
    episodes = stored.load(split, seed=0, keys=keys, lazy=use_table, shuffle=not use_table)
    cameras = [key for key, known in subclass.encodings_by_key(episodes).items() if known]
    if use_table:
        frames = DLataset.from_tables(episodes.to_table(), seed=0)
    else:
        frames = episodes.flatten().repeat()
    print(f"Dataset:  {stored.path}, {'from a frame table' if use_table else 'streamed'}")
    print(f"Cameras:  {', '.join(cameras) or 'none'}")
    print(f"Machine:  {loky.cpu_count()} cores, {_native.reason_unused() or 'native kernels'}\n")

    def is_camera(key: str, _: object) -> bool:
        return key in cameras

    stages = {"reading": frames}
    if cameras:
        stages["decoding"] = frames.map(lambda frame: transforms.decode_images(frame, is_camera))
        stages["augmenting"] = frames.map(
            lambda frame: transforms.process_images(
                frame, is_camera, size=(size, size), augment=OPENVLA_AUGMENTATION
            )
        )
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
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
