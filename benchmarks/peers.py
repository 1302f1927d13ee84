"""The OpenVLA workload on Grain and WebDataset, both with OpenCV.

They get the quickest OpenCV calls for the job: one bilinear resampling for the crop and the resize,
and colour in 8 bits. Their workers import this module, so it imports no TensorFlow.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

SIDE, WORKERS = 224, 2
_LEVELS = np.arange(256, dtype=np.float32)
_RANDOM = np.random.default_rng()
Frame = dict[str, Any]

cv2.setNumThreads(1)


def process(frame: Frame) -> Frame:
    image = cv2.imdecode(np.frombuffer(frame["image"], np.uint8), cv2.IMREAD_COLOR_RGB)
    assert image is not None
    top, left, brightness, contrast, saturation, hue = _RANDOM.random(6)
    full, kept = len(image), round(len(image) * 0.9**0.5)
    crop = image[round(top * (full - kept)) :, round(left * (full - kept)) :][:kept, :kept]
    image = cv2.resize(crop, (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)

    # One table does brightness and contrast, and one saturation and hue.
    shift = (0.4 * brightness - 0.2) * 255
    means = np.array(cv2.mean(image)[:3]) + shift
    levels = (np.clip(_LEVELS + shift, 0, 255)[:, None] - means) * (0.8 + 0.4 * contrast) + means
    image = cv2.LUT(image, np.clip(levels, 0, 255).astype(np.uint8)[None])
    hues = (_LEVELS + round((0.1 * hue - 0.05) * 256)) % 256
    saturations = np.minimum(_LEVELS * (0.8 + 0.4 * saturation), 255)
    table = np.stack([hues, saturations, _LEVELS], 1).astype(np.uint8)[None]
    image = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table)
    return {**frame, "image": cv2.cvtColor(image, cv2.COLOR_HSV2RGB_FULL)}


def with_grain(source: Any, batch_size: int, in_processes: bool) -> Iterator[Frame]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    frames = grain.MapDataset.source(source).shuffle(0).repeat().map(process)
    threads = (
        grain.ReadOptions(0, 0) if in_processes else grain.ReadOptions(WORKERS, 2 * batch_size)
    )
    batches = frames.to_iter_dataset(threads).batch(batch_size)
    if in_processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(WORKERS, 2))
    return iter(batches)


def write_tars(frames: list[Frame], folder: Path, shards: int = 8) -> list[str]:
    import webdataset

    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{shard}.tar") for shard in range(shards)]
    for shard, path in enumerate(paths):
        with webdataset.TarWriter(path, encoder=False) as writer:
            for number, frame in enumerate(frames[shard::shards]):
                numbers = np.stack([frame["state"], frame["action"]]).tobytes()
                writer.write({"__key__": f"{number}", "jpg": frame["image"], "bin": numbers})
    return paths


def with_webdataset(tars: list[str], batch_size: int) -> Iterator[Any]:
    import webdataset

    frames = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).map(_from_tar)
    loader = webdataset.WebLoader(
        frames.batched(batch_size),
        batch_size=None,
        num_workers=WORKERS,
        multiprocessing_context="spawn",
    )
    return iter(loader)


def _from_tar(sample: Frame) -> tuple[Any, ...]:
    state, action = np.frombuffer(sample["bin"], np.float32).reshape(2, -1)
    return process({"image": sample["jpg"]})["image"], state, action
