"""check every checksum, count, image and number, and list the faults and suspect episodes"""

import argparse
import collections
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from dlimp._cli import messages, options

_NONE_FOUND = "# No episode is faulty or suspect.\n"
# How a list begins, unlike any file of a dataset.
_LIST = re.compile(rb"(\S+:)?\d+  # |" + re.escape(_NONE_FOUND.encode()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser, "each one")
    parser.add_argument(
        "--allow-nan",
        action="append",
        default=[],
        metavar="GLOB",
        help="keys in which NaN and infinity are no fault, such as '*depth*' (repeatable)",
    )
    parser.add_argument(
        "--root", help="if DATASET is a frame table whose shards have moved, their new folder"
    )
    parser.add_argument(
        "--suspects",
        type=_local_file,
        metavar="FILE",
        help="write the suspect and the faulty episodes there, for `dlimp convert --exclude`",
    )


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from dlimp._base.wording import counted
    from dlimp._tools.table_verification import TableVerification, table_folder
    from dlimp._tools.verification import Verification

    verification: Verification | TableVerification
    if folder := table_folder(arguments.dataset):
        if arguments.suspects:
            raise ValueError("--suspects is not for frame tables. Give it the table's dataset.")
        verification = TableVerification(folder, arguments.root)
    elif arguments.root is not None:
        raise ValueError(f"--root is for frame tables, and {arguments.dataset} holds none.")
    else:
        stored = options.open_dataset(arguments, "all")
        if arguments.suspects:
            _require_replaceable(arguments.suspects, Path(stored.path))
        verification = Verification(stored, arguments.allow_nan)
    faults = []
    for fault in verification.faults(arguments.split):
        faults.append(fault)
        tqdm.write(str(fault))
    if isinstance(verification, Verification):
        suspects, has_splits = verification.suspects.found(), len(stored.splits) > 1
        for (split, number), reasons in suspects.items():
            episode = f"{split} episode" if has_splits else "episode"
            # Scripts take each line of standard output but the last for a fault.
            messages.say(f"{episode} {number}: {'; '.join(reasons)}.", "suspect: ")
        if arguments.suspects:
            listed = collections.defaultdict(list, suspects)
            for fault in faults:
                for number in fault.episodes:
                    place = verification.place(fault.split, number)
                    listed[place].append(f"fault: {fault.problem.removesuffix('.')}")
            _write_list(arguments.suspects, listed, has_splits, verification.tag)
    checked = ", ".join(counted(count, noun) for noun, count in verification.checked.items())
    print(f"{counted(len(faults), 'fault') if faults else 'No faults'}. Checked {checked}.")
    return 1 if faults else 0


def _local_file(text: str) -> Path:
    if not text or "://" in text:
        raise argparse.ArgumentTypeError(f"{text!r} is not a local file")
    return Path(text).expanduser()


def _require_replaceable(path: Path, dataset: Path) -> None:
    """Goes by the contents, since links and globs put a dataset's files anywhere."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1024)
        if _LIST.match(start) or not (start or path.resolve().is_relative_to(dataset.resolve())):
            return
    raise ValueError(f"{path} is there, and is no list of suspects. Give --suspects another name.")


def _write_list(
    path: Path,
    reasons: Mapping[tuple[str, int], list[str]],
    has_splits: bool,
    tag: Callable[[tuple[str, int]], str],
) -> None:
    from dlimp._base import storage
    from dlimp._base.wording import one_line

    lines = [
        f"{f'{split}:' if has_splits else ''}{number}  # {one_line('; '.join(found))}"
        f"{tag((split, number))}\n"
        for (split, number), found in sorted(reasons.items())
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.creating(str(path)) as file:
        file.write(("".join(lines) or _NONE_FOUND).encode())
