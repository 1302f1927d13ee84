"""run LeRobot's trainer on dlimp's loader; it also takes the flags of `lerobot-train --help`"""

import argparse
import os
from typing import Any

from dlimp._cli import options

# The flags that it does not know are LeRobot's, and it needs the GPUs.
WRAPS_A_TRAINER = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, metavar: str, help: str, type: Any = str) -> None:
        parser.add_argument(f"--dlimp.{name}", dest=name, metavar=metavar, help=help, type=type)

    add("resize", "SIZE", "224 or 240x320, once, and in the checkpoint too", _size)
    add("image_format", "FORMAT", "of the resized images: raw (default), png or jpeg")
    add("data", "A,B", "datasets or saved tables to mix", lambda text: text.split(","))
    add("weights", "1,3", "their shares (default: their sizes)", options.numbers)
    add("rename", "OLD=NEW,...", "renames keys; A+B=NEW joins them, and OLD= drops one")
    add("split", "SPLIT", "default: train")
    add(
        "rate", "HZ", "steps a second of the policy's windows (default: the first dataset's)", float
    )
    add("fps", "HZ", "of the datasets that state none", float)
    add("balance", "KEY", "draws the values of this key equally often, such as task")
    add("frame_weights", "KEY", "draws frames in proportion to this key")
    add("where", "KEY", "draws only the frames that this key marks")
    add("cache_dir", "FOLDER", "for resized images (default: ~/.cache/dlimp)")


def run(arguments: argparse.Namespace) -> int:
    from dlimp._lerobot import patches

    for flag in (flag for flag in arguments.others if flag.startswith("--dlimp")):
        raise ValueError(f"There is no flag {flag}. See `dlimp lerobot-train --help`.")
    # TensorFlow is loaded only to parse records, and must then leave the GPUs' memory alone.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    names = (flag.removeprefix("--dlimp.") for flag in arguments.flags if "." in flag)
    flags = argparse.Namespace(**{name: getattr(arguments, name) for name in sorted(names)})
    patches.train(flags, arguments.others)
    return 0


def _size(text: str) -> list[int]:
    sides = list(map(options.whole_number(1), text.lower().split("x", 1)))
    return [sides[0], sides[-1]]
