"""Checks the writers' arguments before any work is done."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import loky

from dlimp._base.arguments import require_choice, require_whole
from dlimp._base.storage import as_path
from dlimp._media.images import ImageOptions, Size
from dlimp._numeric.boxes import read_fit

# The longest side that libjpeg takes.
_LONGEST_SIDE = 65_500


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of every writer. `write_tfrecords` describes them."""

    load: Callable[[Any], Any] | None = None
    workers: int | None = None
    overwrite: bool = False
    on_error: str = "raise"
    image_format: str = "jpeg"
    jpeg_quality: int = 95
    resize: int | Sequence[int] | Mapping[str, int | Sequence[int]] | None = None
    fit: str = "stretch"
    shard_bytes: int = 128 * 2**20
    shard_episodes: int | None = None
    runner: Any = None
    pipeline_options: Any = None
    progress: bool = True

    def __post_init__(self) -> None:
        require_choice("on_error", self.on_error, ("raise", "skip"))
        require_choice("image_format", self.image_format, ("jpeg", "png"))
        self.images()
        require_whole("shard_bytes", self.shard_bytes, 1)
        if self.shard_episodes is not None:
            require_whole("shard_episodes", self.shard_episodes, 1)
        if self.workers is not None:
            require_whole("workers", self.workers, 0, 1024)
        if self.load is not None and not callable(self.load):
            raise TypeError(f"load must be a function from a handle to an episode: {self.load!r}.")
        if self.runner is None and self.pipeline_options:
            raise ValueError("pipeline_options are for Beam. Pass a runner too.")
        if self.runner is not None and self.load is None:
            raise ValueError("Beam's workers read the episodes themselves. Pass handles and load=.")

    @property
    def worker_count(self) -> int:
        return loky.cpu_count() if self.workers is None else int(self.workers)

    def settings(self) -> dict[str, Any]:
        """What a run must share with an earlier one to use its shards."""
        shards = [int(self.shard_bytes), int(self.shard_episodes or 0)]
        return {"images": asdict(self.images()), "shards": shards}

    def images(self) -> ImageOptions:
        return image_options(self.image_format, self.jpeg_quality, self.resize, self.fit)


def image_options(
    image_format: str, jpeg_quality: int, resize: Any, fit: str = "stretch"
) -> ImageOptions:
    require_choice("image_format", image_format, ("jpeg", "png", "raw"))
    require_whole("jpeg_quality", jpeg_quality, 1, 100)
    sizes = {} if resize is None else resize if isinstance(resize, Mapping) else {"*": resize}
    if read_fit(fit) != "stretch" and not sizes:
        raise ValueError(f"fit {fit!r} needs a size to fit images to. Give resize too.")
    sizes = {str(glob): _as_size(size) for glob, size in sizes.items()}
    return ImageOptions(image_format, int(jpeg_quality), sizes, fit)


def output_folder(path: Any) -> str:
    if not os.fsdecode(path):
        raise ValueError("The output path is empty. Name a folder.")
    return as_path(path)


def _as_size(size: Any) -> Size:
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        size = (size, size)
    if isinstance(size, str) or not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"resize takes a side, (height, width) or {{glob: size}}: {size!r}.")
    for side in size:
        require_whole("Each side of resize", side, 1, _LONGEST_SIDE)
    return int(size[0]), int(size[1])
