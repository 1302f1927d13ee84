"""write episodes as one web page to play and plot them, or as an mp4"""

import argparse
from pathlib import Path

from dlimp._cli import options

# For each flag, its least value, its default and its meaning.
_NUMBERS = {
    "--episodes": (1, 8, "how many episodes to show"),
    "--start": (0, 0, "the first one's number in the split"),
    "--fps": (1, 10, "steps per second"),
    "--size": (16, 320, "the longest side of a picture, in pixels"),
    "--max-frames": (1, 200, "the most pictures that a page keeps of one camera in one episode"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "train, or else the first")
    parser.add_argument(
        "-o",
        "--output",
        type=_output,
        default="preview.html",
        metavar="FILE",
        help="an .html or .mp4 file (default: %(default)s)",
    )
    for flag, (least, default, meaning) in _NUMBERS.items():
        parser.add_argument(
            flag,
            type=options.at_least(least),
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )


def _output(text: str) -> Path:
    if "://" in text or Path(text).suffix.lower() not in (".html", ".htm", ".mp4"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a local .html or .mp4 file")
    return Path(text).expanduser()


def run(arguments: argparse.Namespace) -> int:
    from dlimp._viewing import previews
    from dlimp._viewing.opening import open_dataset

    stored = open_dataset(arguments.dataset)
    settings = previews.Settings(
        arguments.start, arguments.episodes, arguments.fps, arguments.size, arguments.max_frames
    )
    split = arguments.split or stored.default_split
    summary = previews.write(stored, split, arguments.output, settings)
    print(f"Wrote {summary} to {arguments.output}")
    return 0
