"""turn recordings into a dataset of TFRecords, RLDS or LeRobot"""

import argparse
import re

from dlimp._base.keys import METADATA, RESERVED
from dlimp._cli import messages, options
from dlimp._formats.registry import FORMATS, RLDS, TFRECORD, WRITTEN

_KINDS = {"auto": "whichever of these each INPUT is, apart from the last four"}
_KINDS |= {name: known.summary for name, known in FORMATS.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s KIND INPUT... OUTPUT [options]"
    parser.epilog = "kinds:" + "".join(f"\n  {kind:20}{text}" for kind, text in _KINDS.items())
    parser.add_argument("kind", choices=_KINDS, metavar="KIND", help="one of those below")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="the recordings; several are merged"
    )
    parser.add_argument("output", metavar="OUTPUT", help="the folder to write in")

    add = parser.add_argument_group("output").add_argument
    add(
        "--format",
        choices=WRITTEN,
        default="tfrecord",
        help="default: tfrecord",
    )
    add("--name", help="the name of an RLDS dataset (default: from the first INPUT)")
    add("--fps", type=_rate, help="the frame rate to record (default: that of the inputs)")
    add("--overwrite", action="store_true", help="replace a dataset once the new one is complete")
    add("--append", action="store_true", help="add the episodes that the dataset does not hold yet")
    add(
        "--allow-other-edits",
        action="store_true",
        help="append or merge episodes that are turned, recoloured or labelled unlike the others",
    )
    add("--train-proportion", type=_proportion, metavar="P", help="the rest becomes the split val")
    add("--seed", type=int, help="chooses the episodes of val (default: 0)")
    add("--shard-size", type=_count, metavar="N", help="episodes per file (default: go by bytes)")

    add = parser.add_argument_group("for --format lerobot").add_argument
    add("--lerobot-version", choices=["3.0", "2.1"], help="default: 3.0. openpi and GR00T need 2.1")
    add("--video-codec", choices=["av1", "h264"], help="default: av1, or that of a LeRobot input")
    add("--crf", type=_count, help="encode all video with this loss (default: 30, or copy it)")

    add = parser.add_argument_group(
        "episodes",
        "LIST is like 3,7-9 or val:2, or a file of those, numbered as by `dlimp verify`.\n"
        "Numbers count on through the inputs, unless a value begins with INPUT=.",
    ).add_argument
    repeated: dict = {"action": "append", "default": []}
    add("--episodes", **repeated, metavar="LIST", help="keep only these")
    add("--exclude", **repeated, metavar="LIST", help="leave these out")
    add("--require-camera", **repeated, metavar="GLOB", help="leave out those that lack its frames")
    add(
        "--instruction",
        **repeated,
        metavar="TEXT|CSV",
        help="one for all, or a table with the columns episode and instruction",
    )

    add = parser.add_argument_group("keys and images", "Repeat a flag for more globs.").add_argument
    globs: dict = {**repeated, "metavar": "GLOB"}
    add("--drop", **globs, help="leave out these keys")
    add("--metadata", **globs, help="these keys describe the episode, and have no time axis")
    add("--rename", **repeated, type=_names, metavar="OLD=NEW", help="a key, or a group of them")
    add("--names", **repeated, type=_dimensions, metavar="KEY=A,B", help="name a key's dimensions")
    add(
        "--rotate",
        **repeated,
        type=_rotation,
        metavar="[GLOB=]DEGREES",
        help="90, 180 or 270, clockwise",
    )
    add(
        "--flip",
        **repeated,
        type=_flip,
        metavar="[GLOB=]WAY",
        help="vertical (top to bottom) or horizontal",
    )
    add("--bgr", **globs, help="swap red and blue in these images")
    add("--no-bgr", action="store_true", help="do not swap them for ALOHA's and RoboTwin's JPEGs")
    add("--float32", **globs, help="store these keys as float32, as Octo and OpenVLA need")
    add(
        "--resize",
        type=_size,
        action="append",
        default=[],
        metavar="[GLOB=]HxW",
        help="such as 224, 240x320 or '*wrist*=128'",
    )
    add(
        "--fit",
        choices=["stretch", "pad", "crop"],
        default="stretch",
        help="how --resize meets another aspect ratio (default: stretch)",
    )
    add("--image-format", choices=["jpeg", "png"], help="default: jpeg, but encoded images stay")
    add("--jpeg-quality", type=_count, metavar="Q", help="default: 95")
    add(
        "--last-action",
        choices=["zero", "repeat", "drop"],
        help="for a last observation without an action: drop it (the default), add zeros, or "
        "repeat the last action",
    )

    add = parser.add_argument_group("running").add_argument
    add("--workers", type=int, metavar="N", help="processes, or 0 for none (default: one per core)")
    add("--skip-missing", action="store_true", help="go on without a declared camera or file")
    add("--on-error", choices=["raise", "skip"], help="stop at a bad episode, or list it and go on")
    add("--runner", help="run on this Apache Beam runner")
    add(
        "--pipeline-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option for Beam; repeat for more",
    )

    add = parser.add_argument_group("for one kind").add_argument
    add("--captions", metavar="CSV", help="video: columns file and caption (default: captions.csv)")
    add("--depth", type=_count, help="bridgedata: the level of the dated folders (default: 5)")
    add("--aspect-ratio", action="store_const", const=True, help="kinetics: crop to 4:3 first")
    add("--label-path", metavar="JSON", help="somethingsomething: keys are the templates to keep")
    options.add_bags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.name and arguments.format != "rlds":
        raise ValueError("--name is only for --format rlds.")
    for flag in ("lerobot_version", "video_codec", "crf"):
        if getattr(arguments, flag) and arguments.format != "lerobot":
            raise ValueError(f"--{flag.replace('_', '-')} is only for --format lerobot.")
    if arguments.append and arguments.overwrite:
        raise ValueError("--append keeps a dataset, and --overwrite replaces it. Pass only one.")
    if arguments.pipeline_option and not arguments.runner:
        raise ValueError("--pipeline-option needs a --runner, such as DirectRunner.")

    for flag in ("rename", "rotate"):
        first: dict = {}
        for name, value in getattr(arguments, flag):
            if first.setdefault(name, value) != value:
                raise ValueError(f"--{flag} gives {name!r} both {first[name]!r} and {value!r}.")

    from dlimp._base.buckets import serves
    from dlimp._base.sources import OutputFlags
    from dlimp._base.storage import HUB, is_remote
    from dlimp._write import inputs
    from dlimp._write.convert import Conversion
    from dlimp._write.edits import Edits
    from dlimp._write.picks import Choice

    names = ["skip_missing", "drop", "metadata", "last_action"]
    names += ["captions", "depth", "aspect_ratio", "label_path"]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    reading = options.read_options(arguments, **given)
    remote = filter(is_remote, (*arguments.inputs, arguments.output))
    if any(not (serves(path) or path.startswith(HUB)) for path in remote):
        messages.import_tensorflow_quietly("That URL")
    sources = inputs.named(arguments.kind, arguments.inputs, reading)
    if any(one.kind in (RLDS, TFRECORD) for one in sources):
        messages.import_tensorflow_quietly("Reading RLDS or TFRecords")
    Conversion(
        sources=sources,
        output=arguments.output,
        format=arguments.format,
        flags=OutputFlags(
            appends=arguments.append,
            name=arguments.name,
            lerobot_version=arguments.lerobot_version,
            video_codec=arguments.video_codec,
            crf=arguments.crf,
            image_format=arguments.image_format,
        ),
        options=reading,
        choice=Choice(arguments.episodes, arguments.exclude, arguments.instruction),
        edits=Edits(
            bgr=arguments.bgr,
            no_bgr=arguments.no_bgr,
            float32=arguments.float32,
            rename=dict(arguments.rename),
            rotate=arguments.rotate,
            flip=arguments.flip,
            require_camera=arguments.require_camera,
        ),
        allows_other_edits=arguments.allow_other_edits,
        fps=arguments.fps,
        names=dict(arguments.names),
        train_proportion=arguments.train_proportion,
        seed=arguments.seed,
        shard_size=arguments.shard_size,
        resize=dict(arguments.resize),
        fit=arguments.fit,
        jpeg_quality=arguments.jpeg_quality,
    ).run(
        overwrite=arguments.overwrite,
        on_error=arguments.on_error,
        workers=arguments.workers,
        runner=arguments.runner,
        pipeline_options=[f"--{option.removeprefix('--')}" for option in arguments.pipeline_option],
    )
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _proportion(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+|\d\.", text) or not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, such as 0.9, not {text!r}")
    return float(text)


def _rate(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d{1,6}", text) or not float(text):
        raise argparse.ArgumentTypeError(f"must be a number above 0, such as 30, not {text!r}")
    return int(float(text)) if float(text).is_integer() else float(text)


def _names(text: str) -> tuple[str, str]:
    old, _, new = (part.strip().strip("/") for part in text.rpartition("="))
    if not old or not all(new.split("/")) or re.search(r"[*?]", new):
        raise argparse.ArgumentTypeError(f"must be like obs/rgb=observation/image, not {text!r}")
    if new == METADATA or new.split("/")[0] in RESERVED:
        raise argparse.ArgumentTypeError(f"dlimp has its own use for the name {new!r}")
    return old, new


def _dimensions(text: str) -> tuple[str, list[str]]:
    key, _, listed = text.partition("=")
    if not key.strip() or not all(names := [name.strip() for name in listed.split(",")]):
        raise argparse.ArgumentTypeError(f"must be like action=x,y,gripper, not {text!r}")
    return key.strip(), names


def _rotation(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:(.+)=)?(0|-?(?:90|180|270))", text)):
        raise argparse.ArgumentTypeError(f"must be like 180, or '*wrist*=90' or 270, not {text!r}")
    return match[1] or "*", int(match[2]) % 360


def _flip(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(?:(.+)=)?(vertical|horizontal)", text)):
        raise argparse.ArgumentTypeError(
            f"must be vertical or horizontal, or like '*wrist*=vertical', not {text!r}"
        )
    return match[1] or "*", match[2]


def _size(text: str) -> tuple[str, tuple[int, int]]:
    if not (match := re.fullmatch(r"(?:(.+)=)?([1-9]\d{0,3})(?:[xX,]([1-9]\d{0,3}))?", text)):
        raise argparse.ArgumentTypeError(f"must be like 224 or 240x320, below 10000, not {text!r}")
    glob, height, width = match.groups()
    return glob or "*", (int(height), int(width or height))
