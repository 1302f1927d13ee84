"""The public writers.

dl.write_rlds(paths, "~/tensorflow_datasets", name="my_robot", load=read_one_recording)
"""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from dlimp._base.arguments import require_whole
from dlimp._base.schema import Schema
from dlimp._base.sources import EpisodeSink, OutputFlags
from dlimp._formats.registry import FORMATS, LEROBOT, RLDS, TFRECORD
from dlimp._formats.rlds.sink import RldsSink
from dlimp._formats.tfrecords.sink import TfrecordSink
from dlimp._write import outputs, tasks
from dlimp._write.options import Options, output_folder
from dlimp._write.write import write

_Writer = TypeVar("_Writer", bound=Callable[..., str])


def _with_options(writer: _Writer) -> _Writer:
    """Shows `help` and editors each keyword of `Options`, in the place of `**options`."""
    signature = inspect.signature(writer)
    *own, _ = signature.parameters.values()
    shared = inspect.signature(Options).parameters.values()
    added = [one for one in shared if one.name not in signature.parameters]
    writer.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    return writer


@_with_options
def write_tfrecords(episodes: Iterable[Any], path: str | os.PathLike[str], **options: Any) -> str:
    """Writes `0.tfrecord`, `1.tfrecord`, ... and a manifest in the folder `path`, and returns it.

    A write that was stopped goes on from its finished shards when it is called again.

    Args:
        episodes: Nested dicts of arrays with a time axis, a `DLataset`, or handles for `load`.
            Scalars, strings and all under `traj_metadata` belong to the whole episode. A camera
            is a uint8 array `[T, H, W, 3]` or a list of encoded images, with `""` for none.
        options: Any of these keywords.

    - `load`: Turns a handle, such as a path, into an episode. It runs in worker processes.
    - `workers`: How many work at once: by default one for each core. 0 uses the calling thread.
    - `overwrite`: Whether to replace an earlier dataset, once the new one is complete.
    - `on_error`: "raise", or "skip" to leave out bad episodes and list them.
    - `image_format`: "jpeg", the default, or "png". Encoded images are kept unless resized.
    - `jpeg_quality`: From 1 to 100, and by default 95.
    - `resize`: `(height, width)` or one side for all images, or `{glob: size}`.
    - `fit`: For another aspect ratio: "stretch" by default, "pad" with bars, or "crop".
    - `shard_bytes`: A shard ends with the episode that brings it to this size, by default 128 MiB.
    - `shard_episodes`: The most episodes in a shard.
    - `runner`: An Apache Beam runner or its name, to run the write there.
    - `pipeline_options`: Beam's `PipelineOptions`, or a list of its flags, or a dict of them.
    - `progress`: Whether to show a progress bar.
    """
    return _write(TFRECORD, {"": episodes}, TfrecordSink(output_folder(path)), Options(**options))


@_with_options
def write_rlds(
    episodes: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    name: str,
    split: str = "train",
    **options: Any,
) -> str:
    """Writes one split of the RLDS dataset `path/name/1.0.0`, and returns that folder.

    `tfds.builder(name, data_dir=path)` opens it. Call again to add another split. `overwrite`
    replaces this split only. `is_first` and `is_last` are set by position, and `is_terminal` is
    added where an episode lacks it. The other arguments are those of `write_tfrecords`.
    """
    sink = RldsSink(output_folder(path), name)
    if options.get("overwrite"):
        outputs.require_no_rival(output_folder(path), RLDS)
    return _write(RLDS, {str(split): episodes}, sink, Options(**options))


@_with_options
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
    image_format: str = "video",
    **options: Any,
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
    # Only now, since it needs the extra [lerobot].
    from dlimp._formats.lerobot.sink import LerobotSink

    require_whole("fps", fps, 1)
    if not isinstance(robot_type, str | None):
        raise ValueError(f"robot_type must be text. Got {robot_type!r}.")
    if not isinstance(names := names or {}, Mapping) or not all(map(_is_texts, names.values())):
        raise ValueError(f"names takes {{key: a list of texts}}. Got {names!r}.")
    named = {str(key): list(map(str, given)) for key, given in names.items()}
    flags = OutputFlags(False, None, str(version).removeprefix("v"), video_codec, crf, image_format)
    sink = LerobotSink(output_folder(path), flags)
    images = Options(**options, image_format="png" if image_format == "video" else image_format)
    about = {"fps": int(fps), "robot_type": robot_type, "names": named}
    return _write(LEROBOT, {"train": episodes}, sink, images, **about)


def _write(
    format: str, splits: Mapping[str, Any], sink: EpisodeSink, options: Options, **known: Any
) -> str:
    (episodes,), about = splits.values(), Schema()
    if (pipeline := tasks.pipeline_of(episodes)) is not None:
        from dlimp._write import pipelines

        about = pipelines.texts_and_groups(pipeline)
    elif isinstance(episodes, Iterator) and options.overwrite:
        splits = {split: outputs.apart_from(episodes, sink.folder(split)) for split in splits}
    about = replace(about, **known)
    write(splits, sink, sink.record_format(about), options, about)
    if options.overwrite and not FORMATS[format].shares_folder:
        outputs.remove_other_formats(sink.root, format)
    return sink.root


def _is_texts(value: Any) -> bool:
    is_list = isinstance(value, Collection) and not isinstance(value, str)
    return is_list and all(isinstance(item, str) for item in value)
