"""Checks the writers' arguments before any work is done."""

import numbers
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import loky

from dlimp._base.schema import Schema
from dlimp._base.storage import as_path
from dlimp._media.images import ImageOptions, Size
from dlimp._numeric.boxes import read_fit

if TYPE_CHECKING:
    from dlimp._formats.lerobot.sink import LerobotSink

# The longest side that libjpeg takes.
_LONGEST_SIDE = 65_500
# LeRobot finds a frame to within 1e-4 seconds.
_HIGHEST_FPS = 5_000
_CRF_RANGES = {"av1": (1, 63), "h264": (1, 51)}


@dataclass(frozen=True)
class Options:
    load: Callable[[Any], Any] | None
    workers: int | None
    overwrite: bool
    on_error: str
    image_format: str
    jpeg_quality: int
    resize: Any
    shard_bytes: int
    shard_episodes: int | None
    runner: Any
    pipeline_options: Any
    progress: bool
    fit: str = "stretch"

    def __post_init__(self) -> None:
        _require_choice("on_error", self.on_error, ("raise", "skip"))
        _require_choice("image_format", self.image_format, ("jpeg", "png"))
        self.images()
        _require_whole("shard_bytes", self.shard_bytes, 1)
        if self.shard_episodes is not None:
            _require_whole("shard_episodes", self.shard_episodes, 1)
        if self.workers is not None:
            _require_whole("workers", self.workers, 0, 1024)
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
        images = self.images()
        return {
            "images": [images.format, images.jpeg_quality, list(images.sizes.items())],
            "shards": [int(self.shard_bytes), int(self.shard_episodes or 0)],
            # Only if given, since earlier releases knew no other.
            **({} if images.fit == "stretch" else {"fit": images.fit}),
        }

    def images(self) -> ImageOptions:
        return image_options(self.image_format, self.jpeg_quality, self.resize, self.fit)


def image_options(
    image_format: str, jpeg_quality: int, resize: Any, fit: str = "stretch"
) -> ImageOptions:
    _require_choice("image_format", image_format, ("jpeg", "png", "raw"))
    _require_whole("jpeg_quality", jpeg_quality, 1, 100)
    sizes = {} if resize is None else resize if isinstance(resize, Mapping) else {"*": resize}
    if read_fit(fit) != "stretch" and not sizes:
        raise ValueError(f"fit {fit!r} needs a size to fit images to. Give resize too.")
    sizes = {str(glob): _as_size(size) for glob, size in sizes.items()}
    return ImageOptions(image_format, int(jpeg_quality), sizes, fit)


def lerobot_sink(
    root: str,
    about: Schema,
    version: Any,
    image_format: str,
    video_codec: str,
    crf: int,
    codecs: Mapping[str, str] | None = None,
) -> "LerobotSink":
    version = str(version).removeprefix("v")
    _require_choice("version", version, ("3.0", "2.1"))
    _require_whole("fps", about.fps, 1, _HIGHEST_FPS)
    _require_choice("image_format", image_format, ("video", "jpeg", "png"))
    _require_choice("video_codec", video_codec, tuple(_CRF_RANGES))
    _require_whole("crf", crf, *_CRF_RANGES[video_codec])
    if not isinstance(about.robot_type, str | None):
        raise ValueError(f"robot_type must be text. Got {about.robot_type!r}.")
    if not isinstance(about.names, Mapping) or not all(map(_is_texts, about.names.values())):
        raise ValueError(f"names takes {{key: a list of texts}}. Got {about.names!r}.")

    # Only now, since it needs the extra [lerobot].
    from dlimp._formats.lerobot.cameras import Video
    from dlimp._formats.lerobot.sink import LerobotSink

    fps = int(about.fps or 0)
    names = {str(key): list(map(str, given)) for key, given in about.names.items()}
    video = Video(fps, video_codec, int(crf), codecs or {}) if image_format == "video" else None
    return LerobotSink(root, version, replace(about, fps=fps, names=names), video)


def output_folder(path: Any) -> str:
    if not os.fsdecode(path):
        raise ValueError("The output path is empty. Name a folder.")
    return as_path(path)


def _is_texts(value: Any) -> bool:
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    return is_list and all(isinstance(item, str) for item in value)


def _as_size(size: Any) -> Size:
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        size = (size, size)
    if isinstance(size, str) or not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"resize takes a side, (height, width) or {{glob: size}}: {size!r}.")
    for side in size:
        _require_whole("Each side of resize", side, 1, _LONGEST_SIDE)
    return int(size[0]), int(size[1])


def _require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}. Got {value!r}.")


def _require_whole(name: str, value: Any, low: int, high: int | None = None) -> None:
    is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if not is_whole or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {bounds}. Got {value!r}.")
