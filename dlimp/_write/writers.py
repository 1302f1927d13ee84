"""The public writers.

dl.write_rlds(paths, "~/tensorflow_datasets", name="my_robot", load=read_one_recording)
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from dlimp._base.schema import Schema
from dlimp._formats.rlds.sink import RldsSink
from dlimp._formats.tfrecords.sink import TfrecordSink
from dlimp._write.options import Options, lerobot_sink, output_folder
from dlimp._write.write import write

SHARD_BYTES = 128 * 2**20
Size = int | Sequence[int]


def write_tfrecords(
    episodes: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    load: Callable[[Any], Any] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    on_error: str = "raise",
    image_format: str = "jpeg",
    jpeg_quality: int = 95,
    resize: Size | Mapping[str, Size] | None = None,
    fit: str = "stretch",
    shard_bytes: int = SHARD_BYTES,
    shard_episodes: int | None = None,
    runner: Any = None,
    pipeline_options: Any = None,
    progress: bool = True,
) -> str:
    """Writes `0.tfrecord`, `1.tfrecord`, ... and a manifest in the folder `path`, and returns it.

    A write that was stopped goes on from its finished shards when it is called again.

    Args:
        episodes: Nested dicts of arrays with a time axis, a `DLataset`, or handles for `load`.
            Scalars, strings and all under `traj_metadata` belong to the whole episode. A camera
            is a uint8 array `[T, H, W, 3]` or a list of encoded images, with `""` for none.
        load: Turns a handle, such as a path, into an episode. It runs in worker processes.
        workers: How many work at once: by default one for each core. 0 uses the calling thread.
        overwrite: Whether to replace an earlier dataset, once the new one is complete.
        on_error: "raise", or "skip" to leave out bad episodes and list them.
        image_format: "jpeg" or "png", for colour images. Encoded ones are kept unless resized.
        jpeg_quality: From 1 to 100.
        resize: `(height, width)` or one side for all images, or `{glob: size}`.
        fit: For another aspect ratio: "stretch", "pad" with black bars, or "crop" the centre.
        shard_bytes: A shard ends with the episode that brings it to this size.
        shard_episodes: The most episodes in a shard.
        runner: An Apache Beam runner or its name, to run the write there.
        pipeline_options: Beam's `PipelineOptions`, or a list of its flags, or a dict of them.
        progress: Whether to show a progress bar.
    """
    options = Options(
        load, workers, overwrite, on_error, image_format, jpeg_quality, resize,
        shard_bytes, shard_episodes, runner, pipeline_options, progress, fit,
    )  # fmt: skip
    sink = TfrecordSink(output_folder(path))
    write({"": episodes}, sink, options)
    return sink.root


def write_rlds(
    episodes: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    name: str,
    split: str = "train",
    load: Callable[[Any], Any] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    on_error: str = "raise",
    image_format: str = "jpeg",
    jpeg_quality: int = 95,
    resize: Size | Mapping[str, Size] | None = None,
    fit: str = "stretch",
    shard_bytes: int = SHARD_BYTES,
    shard_episodes: int | None = None,
    runner: Any = None,
    pipeline_options: Any = None,
    progress: bool = True,
) -> str:
    """Writes one split of the RLDS dataset `path/name/1.0.0`, and returns that folder.

    `tfds.builder(name, data_dir=path)` opens it. Call again to add another split. `overwrite`
    replaces this split only. `is_first` and `is_last` are set by position, and `is_terminal` is
    added where an episode lacks it. The other arguments are those of `write_tfrecords`.
    """
    options = Options(
        load, workers, overwrite, on_error, image_format, jpeg_quality, resize,
        shard_bytes, shard_episodes, runner, pipeline_options, progress, fit,
    )  # fmt: skip
    sink = RldsSink(output_folder(path), name)
    write({str(split): episodes}, sink, options)
    return sink.root


def write_lerobot(
    episodes: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    fps: int,
    version: str = "3.0",
    robot_type: str | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
    video_codec: str = "av1",
    crf: int = 30,
    load: Callable[[Any], Any] | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    on_error: str = "raise",
    image_format: str = "video",
    jpeg_quality: int = 95,
    resize: Size | Mapping[str, Size] | None = None,
    fit: str = "stretch",
    shard_bytes: int = SHARD_BYTES,
    shard_episodes: int | None = None,
    runner: Any = None,
    pipeline_options: Any = None,
    progress: bool = True,
) -> str:
    """Writes a LeRobot dataset in the folder `path`, and returns that.

    Nested keys are joined with dots, and `language_instruction` becomes the task. The other
    arguments are those of `write_tfrecords`.

    Args:
        fps: The steps in a second, as a whole number.
        version: "3.0", or "2.1" for openpi and GR00T.
        robot_type: The robot's name.
        names: For some keys, such as "observation/state", a name for each dimension.
        video_codec: "av1" or "h264".
        crf: The video's loss. Lower gives better and larger files.
        image_format: "video", or "png" or "jpeg" to keep colour images in the parquet files.
    """
    is_video = image_format == "video"
    about = Schema(fps=fps, robot_type=robot_type, names=cast(Any, names or {}))
    sink = lerobot_sink(output_folder(path), about, version, image_format, video_codec, crf)
    options = Options(
        load, workers, overwrite, on_error, "png" if is_video else image_format, jpeg_quality,
        resize, shard_bytes, shard_episodes, runner, pipeline_options, progress, fit,
    )  # fmt: skip
    write({"train": episodes}, sink, options, settings=sink.settings())
    return sink.root
