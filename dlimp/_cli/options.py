"""Arguments that several commands take."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from dlimp._formats.registry import IN_PLACE


def add_dataset(parser: argparse.ArgumentParser, default_split: str) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder or file of any known format")
    add_reading(parser, default_split)


def add_reading(parser: argparse.ArgumentParser, default_split: str) -> None:
    parser.add_argument("--split", help=f"default: {default_split}")
    parser.add_argument("--format", choices=IN_PLACE, help="default: found from the files")
    add_bags(parser)


def add_bags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for ROS bags").add_argument
    add(
        "--topic",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=TOPIC",
        help="such as observation/state=/joint_states; repeat for more",
    )
    add("--reference", metavar="TOPIC", help="the topic whose messages each make a step")
    add("--rate", type=float, metavar="HZ", help="steps per second, in place of --reference")
    add("--max-age", type=float, metavar="SECONDS", help="of a message in a step (default: 0.1)")


def read_options(arguments: argparse.Namespace, **others: Any) -> Any:
    from dlimp._base.sources import Options

    if len(topics := dict(arguments.topic)) < len(arguments.topic):
        raise ValueError("--topic gives one key twice.")
    timing = {name: getattr(arguments, name) for name in ("reference", "rate", "max_age")}
    return Options(topics=topics, **timing, **others)


def open_dataset(
    arguments: argparse.Namespace, split: Any = None, keys: Any = None, **fetching: bool
) -> Any:
    """From the Hub, it fetches only these keys of this split, by default that of the arguments."""
    from dlimp._base import hub
    from dlimp._cli import messages
    from dlimp._formats import opening
    from dlimp._formats.detection import detect
    from dlimp._formats.locating import located
    from dlimp._formats.registry import RLDS, TFRECORD

    keys = keys if hub.is_url(arguments.dataset) else None
    options, split = read_options(arguments, keys=keys), split or arguments.split
    path = located(
        arguments.dataset, split, format=arguments.format, keys=keys, options=options, **fetching
    )
    if (format := arguments.format or detect(path, prefers_records=True)) in (RLDS, TFRECORD):
        messages.import_tensorflow_quietly(f"{path} is {format}, which")
    return opening.open_dataset(path, arguments.format, options, prefers_records=True)


def _pair(text: str) -> tuple[str, str]:
    key, _, topic = text.partition("=")
    if not key or not topic:
        raise argparse.ArgumentTypeError(f"must be like action=/commands, not {text!r}")
    return key, topic


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return parse


def numbers(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be numbers, as in 1,3. Got {text!r}") from None
