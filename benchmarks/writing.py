"""Times `write_rlds` against a TFDS builder on the same raw episodes, and measures its memory.

Both map each episode from an .npy file of uint8 frames, and store it as 4:2:0 JPEG at quality 95.
The clock covers all that a script does after its imports, so it includes starting workers.
"""

import contextlib
import io
import multiprocessing
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import dlimp as dl

EPISODES = 1000
# Files are used in turn, so that all of them stay in the page cache.
FILES = 25
WORKERS = 2


def load(file: Path) -> dict[str, Any]:
    images = np.load(file, mmap_mode="r")
    state, action = np.random.default_rng(0).normal(size=(2, len(images), 7)).astype(np.float32)
    return {
        "observation": {"image": images, "state": state},
        "action": action,
        "language_instruction": "put the carrot on the plate",
    }


def with_dlimp(files: list[Path], output: Path) -> Path:
    return Path(
        dl.write_rlds(files, output, name="photos", load=load, workers=WORKERS, progress=False)
    )


def with_tfds(files: list[Path], output: Path) -> Path:
    # Not at the top, since the workers of `with_dlimp` import this module.
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    vector = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    # TFDS encodes with tf.image.encode_jpeg, whose default quality is 95.
    image = tfds.features.Image(shape=np.load(files[0]).shape[1:], encoding_format="jpeg")
    step = {
        "observation": {"image": image, "state": vector},
        "action": vector,
        "language_instruction": tfds.features.Text(),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }

    class Photos(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = "photos"
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tfds.core.Path(output)

        def _info(self) -> Any:
            features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
            # dlimp keeps the order too, so TFDS is spared its shuffle.
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, Any]]:
            for number, file in enumerate(files):
                yield number, {"steps": as_steps(load(file))}

    builder = Photos(data_dir=str(output))
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=config)
    return Path(builder.data_dir)


def as_steps(episode: dict[str, Any]) -> list[dict[str, Any]]:
    last = len(episode["action"]) - 1
    return [
        {
            "observation": {key: rows[i] for key, rows in episode["observation"].items()},
            "action": episode["action"][i],
            "language_instruction": episode["language_instruction"],
            "is_first": i == 0,
            "is_last": i == last,
            "is_terminal": i == last,
        }
        for i in range(last + 1)
    ]


def raw_episodes(folder: Path, scratch: Path) -> list[Path]:
    files = []
    episodes = dl.DLataset.from_rlds(folder, shuffle=False).map(dl.transforms.decode_images)
    for number, episode in enumerate(episodes.take(FILES).iterator()):
        files.append(scratch / f"{number}.npy")
        np.save(files[-1], episode["observation"]["image"])
    return files


def in_turn(files: list[Path], count: int) -> list[Path]:
    return [files[number % len(files)] for number in range(count)]


def timed(write: Callable[..., Path], files: list[Path], output: Path) -> tuple[float, int]:
    """Seconds, and the bytes of the shards."""
    start = time.perf_counter()
    folder = write(files, output)
    seconds = time.perf_counter() - start
    size = sum(shard.stat().st_size for shard in folder.glob("*.tfrecord-*"))
    shutil.rmtree(output)
    return seconds, size


def peak_megabytes(files: list[Path], output: Path) -> float:
    """The most that this process and its workers hold beyond what it held at the start."""
    process, is_done, peak = psutil.Process(), threading.Event(), 0
    before = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not is_done.wait(0.02):
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue

    threading.Thread(target=watch, daemon=True).start()
    timed(with_dlimp, files, output)
    is_done.set()
    return (peak - before) / 1e6


def report(data: Any, rounds: int) -> None:
    folder = data["bridge"]
    with tempfile.TemporaryDirectory() as scratch:
        raw, output = raw_episodes(folder, Path(scratch)), Path(scratch) / "output"
        files, frames = in_turn(raw, EPISODES), EPISODES * len(np.load(raw[0]))
        # TFDS imports much on first use, which is no part of its speed.
        timed(with_tfds, raw[:1], output)
        results: dict[Any, list[tuple[float, int]]] = {with_tfds: [], with_dlimp: []}
        for number in range(rounds):
            for write in reversed(results) if number % 2 else results:
                results[write].append(timed(write, files, output))
        (theirs, their_bytes), (ours, our_bytes) = map(np.transpose, results.values())
        # The settings are the same, but the libraries round the DCT differently.
        np.testing.assert_allclose(our_bytes, their_bytes, rtol=0.02)
        ratios = theirs / ours
        print(
            f"\nWriting: TFDS builder {frames / np.median(theirs):,.0f} frames/s, "
            f"write_rlds with {WORKERS} workers {frames / np.median(ours):,.0f} frames/s"
        )
        print(f"Ratio {np.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")
        for count in (250, 2500):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(peak_megabytes, in_turn(raw, count), output).result()
            print(f"Peak memory added by writing {count:,} episodes, with workers: {peak:,.0f} MB")
