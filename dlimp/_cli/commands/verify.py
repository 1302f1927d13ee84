"""check every checksum, count, image and number, and list the faults"""

import argparse

from dlimp._cli import options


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


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    from dlimp._base.wording import counted
    from dlimp._tools.table_verification import TableVerification, table_folder
    from dlimp._tools.verification import Verification

    verification: Verification | TableVerification
    if folder := table_folder(arguments.dataset):
        verification = TableVerification(folder, arguments.root)
    elif arguments.root is not None:
        raise ValueError(f"--root is for frame tables, and {arguments.dataset} holds none.")
    else:
        verification = Verification(options.open_dataset(arguments), arguments.allow_nan)
    faults = 0
    for fault in verification.faults(arguments.split):
        faults += 1
        tqdm.write(str(fault))
    checked = ", ".join(counted(count, noun) for noun, count in verification.checked.items())
    print(f"{counted(faults, 'fault') if faults else 'No faults'}. Checked {checked}.")
    return 1 if faults else 0
