"""turn recordings into a dataset of TFRecords or RLDS"""

import argparse
import re

from dlimp._cli import options
from dlimp._formats.registry import FORMATS

_KINDS = {"auto": "whichever of these INPUT is, apart from the last four"}
_KINDS |= {name: known.summary for name, known in FORMATS.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s KIND INPUT OUTPUT [options]"
    parser.epilog = "kinds:" + "".join(f"\n  {kind:20}{text}" for kind, text in _KINDS.items())
    parser.add_argument("kind", choices=_KINDS, metavar="KIND", help="one of those below")
    parser.add_argument("input", metavar="INPUT", help="the recordings")
    parser.add_argument("output", metavar="OUTPUT", help="the folder to write in")

    add = parser.add_argument_group("output").add_argument
    add("--format", choices=["tfrecord", "rlds"], default="tfrecord", help="default: tfrecord")
    add("--name", help="the name of an RLDS dataset (default: from INPUT)")
    add("--overwrite", action="store_true", help="replace a dataset once the new one is complete")
    add("--train-proportion", type=_proportion, metavar="P", help="the rest becomes the split val")
    add("--seed", type=int, help="chooses the episodes of val (default: 0)")
    add("--shard-size", type=_count, metavar="N", help="episodes per file (default: go by bytes)")

    add = parser.add_argument_group("keys and images", "Repeat a flag for more globs.").add_argument
    globs: dict = {"action": "append", "default": [], "metavar": "GLOB"}
    add("--drop", **globs, help="leave out these keys")
    add("--metadata", **globs, help="these keys describe the episode, and have no time axis")
    add("--bgr", **globs, help="swap red and blue in these images")
    add("--float32", **globs, help="store these keys as float32, as Octo and OpenVLA need")
    add(
        "--resize",
        type=_size,
        action="append",
        default=[],
        metavar="[GLOB=]HxW",
        help="such as 224, 240x320 or '*wrist*=128'",
    )
    add("--image-format", choices=["jpeg", "png"], help="default: jpeg, but encoded images stay")
    add("--jpeg-quality", type=_count, metavar="Q", help="default: 95")
    add(
        "--last-action",
        choices=["zero", "repeat", "drop"],
        help="for a last observation without an action: add zeros (the default), repeat the last "
        "action, or drop the observation",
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
    if arguments.pipeline_option and not arguments.runner:
        raise ValueError("--pipeline-option needs a --runner, such as DirectRunner.")

    from dlimp._write.convert import Conversion

    names = ["skip_missing", "drop", "metadata", "last_action"]
    names += ["captions", "depth", "aspect_ratio", "label_path"]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    Conversion(
        kind=arguments.kind,
        input=arguments.input,
        output=arguments.output,
        options=options.read_options(arguments, **given),
        bgr=arguments.bgr,
        float32=arguments.float32,
        format=arguments.format,
        name=arguments.name,
        train_proportion=arguments.train_proportion,
        seed=arguments.seed,
        shard_size=arguments.shard_size,
        resize=dict(arguments.resize),
        image_format=arguments.image_format,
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


def _size(text: str) -> tuple[str, tuple[int, int]]:
    if not (match := re.fullmatch(r"(?:(.+)=)?([1-9]\d{0,3})(?:[xX,]([1-9]\d{0,3}))?", text)):
        raise argparse.ArgumentTypeError(f"must be like 224 or 240x320, below 10000, not {text!r}")
    glob, height, width = match.groups()
    return glob or "*", (int(height), int(width or height))
