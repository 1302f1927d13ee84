"""The formats by name: how each is recognised, and the module that reads it."""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Format:
    summary: str
    # It is recognised by files with these endings, or by a folder that holds one of `markers`.
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    # Below `dlimp._formats`, if that is not its name. It offers `_base.sources.Reader`.
    module: str = ""
    # If it can be written, the module that offers `_base.sources.Output`.
    output: str = ""
    # Whether several datasets of it share the folder that a conversion writes in.
    shares_folder: bool = False
    # The options that no other format takes.
    options: tuple[str, ...] = ()
    # Whether `find` can list the episodes that lack a file, if `Options.defers_missing` is set.
    lists_missing: bool = False
    # Whether its files leave open which arrays have a time axis.
    is_loose: bool = False
    # Whether an episode can have one more observation than actions.
    may_end_on_observation: bool = False
    # The defaults of the flags of `dlimp convert` with these names.
    resize: tuple[int, int] | None = None
    train_proportion: float | None = None
    on_error: str = "raise"


LEROBOT, RLDS, TFRECORD = "lerobot", "rlds", "tfrecord"
_ARRAYS: dict[str, Any] = {"is_loose": True, "may_end_on_observation": True}
FORMATS = {
    "hdf5": Format(
        "robomimic, LIBERO, ManiSkill, ALOHA, D4RL and others: a file, or a folder",
        (".hdf5", ".h5", ".hdf"),
        **_ARRAYS,
    ),
    LEROBOT: Format(
        "a LeRobot dataset of version 2.0, 2.1 or 3.0",
        markers=("meta/info.json",),
        module="lerobot.source",
        output="lerobot.output",
        lists_missing=True,
    ),
    "numpy": Format(
        "a folder with one .npz or .npy file per episode",
        (".npz", ".npy"),
        **_ARRAYS,
    ),
    RLDS: Format(
        "an RLDS dataset",
        markers=("dataset_info.json", "features.json"),
        module="rlds.source",
        output="rlds.sink",
        shares_folder=True,
    ),
    "rosbag": Format(
        "ROS 1 or ROS 2 bags, one per episode",
        (".bag", ".mcap", ".db3", ".mcap.zstd", ".db3.zstd", ".mcap.zst", ".db3.zst"),
        module="rosbag.source",
        options=("topics", "reference", "rate", "max_age"),
    ),
    TFRECORD: Format(
        "dlimp's TFRecords",
        (".tfrecord", ".tfrecords"),
        module="tfrecords.source",
        output="tfrecords.sink",
    ),
    "video": Format(
        "a folder of clips",
        (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
        options=("captions",),
    ),
    "zarr": Format(
        "a Zarr replay buffer, as a folder or a zip, or a folder of them",
        (".zarr.zip",),
        markers=(".zgroup", "zarr.json", "meta/episode_ends"),
        module="zarr.source",
    ),
    "bridgedata": Format(
        "raw BridgeData",
        options=("depth",),
        may_end_on_observation=True,
        resize=(256, 256),
        train_proportion=0.9,
    ),
    "ego4d": Format(
        "folders of Ego4D frames, with manifest.csv", resize=(224, 224), train_proportion=0.9
    ),
    "kinetics": Format(
        "Kinetics clips, with annotations/",
        options=("aspect_ratio",),
        resize=(240, 240),
        on_error="skip",
    ),
    "somethingsomething": Format(
        "Something-Something V2 clips, with annotations/",
        options=("label_path",),
        resize=(240, 240),
    ),
}
# Those that are found by themselves, and read where they lie. The others are only converted.
IN_PLACE = [name for name, known in FORMATS.items() if known.suffixes or known.markers]
# Those that open their files through `storage`. The library for bags wants local ones.
IN_BUCKETS = [name for name in IN_PLACE if name != "rosbag"]
WRITTEN = [name for name, known in FORMATS.items() if known.output]


def output_of(name: str) -> Any:
    return importlib.import_module(f"dlimp._formats.{FORMATS[name].output}")


def reader_of(name: str) -> Any:
    """Imported only now, since most formats need a package of their own."""
    return importlib.import_module(f"dlimp._formats.{FORMATS[name].module or name}")
