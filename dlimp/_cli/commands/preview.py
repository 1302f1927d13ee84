"""write episodes as one web page to play and plot them, or as an mp4"""

import argparse
import contextlib
import shlex
from pathlib import Path

from dlimp._cli import options
from dlimp._cli.options import add_dataset, whole_number


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.01 <= float(text) <= 1000:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.01 to 1000")


# For each flag, its type, its default and its meaning.
_NUMBERS = {
    "--start": (whole_number(0), 0, "with a count of episodes, the first one's number"),
    "--fps": (_rate, None, "steps per second (default: the dataset's, or 10)"),
    "--size": (whole_number(16, 2048), 320, "the longest side of a picture, in pixels"),
    "--max-frames": (whole_number(1), 200, "the most pictures on a page per camera and episode"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser, "train, or else the first")
    parser.add_argument(
        "-o",
        "--output",
        type=_output,
        default="preview.html",
        metavar="FILE",
        help="an .html or .mp4 file (default: %(default)s)",
    )
    parser.add_argument(
        "--episodes",
        type=_episodes,
        default=8,
        metavar="N|LIST",
        help="how many episodes to play (default: %(default)s), or which: a list such as 3,7-9 "
        "or 5-5, or a file of them",
    )
    for flag, (kind, default, meaning) in _NUMBERS.items():
        described = meaning if default is None else f"{meaning} (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=described)


def _episodes(text: str) -> int | str:
    try:
        count = int(text)
    except ValueError:
        return text
    if count < 1:
        raise argparse.ArgumentTypeError("one number is a count, of at least 1. Episode 0 is 0-0")
    return count


def _output(text: str) -> Path:
    if "://" in text or Path(text).suffix.lower() not in (".html", ".htm", ".mp4"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a local .html or .mp4 file")
    return Path(text).expanduser()


def _command(arguments: argparse.Namespace, dataset: str) -> str:
    """This one without its choice of episodes. Its paths are absolute, so it works anywhere."""
    given = [
        ("--split", arguments.split),
        ("--format", arguments.format),
        *(("--topic", "=".join(pair)) for pair in arguments.topic),
        ("--reference", arguments.reference),
        ("--rate", arguments.rate),
        ("--max-age", arguments.max_age),
        ("--fps", arguments.fps),
        ("--size", arguments.size),
        ("--max-frames", arguments.max_frames),
        ("--output", arguments.output.absolute()),
    ]
    defaults = {flag: default for flag, (_, default, _) in _NUMBERS.items()}
    # With `=`, a value that starts with a dash is not taken for a flag.
    flags = [
        f"{flag}={shlex.quote(str(value))}" for flag, value in given if value != defaults.get(flag)
    ]
    return " ".join(["dlimp preview", shlex.quote(dataset), *flags])


def run(arguments: argparse.Namespace) -> int:
    from dlimp._base import hub
    from dlimp._tools import previews

    stored = options.open_dataset(arguments)
    settings = previews.Settings(
        arguments.start,
        arguments.episodes,
        arguments.fps,
        arguments.size,
        arguments.max_frames,
        _command(arguments, str(hub.Location.behind(stored.path) or stored.path)),
    )
    split = arguments.split or stored.default_split
    summary = previews.write(stored, split, arguments.output, settings)
    print(f"Wrote {summary} to {arguments.output}")
    return 0
