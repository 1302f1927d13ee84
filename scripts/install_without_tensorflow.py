"""Installs this checkout with some extras, and with all that it needs but TensorFlow.

python scripts/install_without_tensorflow.py [--editable] lerobot torch

pip has no way to leave out one dependency, so this asks it for the others.
"""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ONLY_WITH_TENSORFLOW = ("tensorflow", "dm-tree", "absl-py")


def requirements(extras: set[str]) -> list[str]:
    found = []
    for line in metadata.requires("dlimp") or ():
        extra = re.search(r'(;| and) extra == "(.*)"$', line)
        if (not extra or extra[2] in extras) and not line.startswith(ONLY_WITH_TENSORFLOW):
            line = line[: extra.start()] if extra else line
            own = re.fullmatch(r"dlimp\[(.*)\]", line)
            found += requirements({*own[1].split(",")}) if own else [line]
    return found


def install(*arguments: str) -> None:
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", *arguments], check=True
    )


if __name__ == "__main__":
    extras = {*sys.argv[1:]} - {"--editable"}
    install("--no-deps", *{*sys.argv[1:]} - extras, str(Path(__file__).resolve().parents[1]))
    known = metadata.metadata("dlimp").get_all("Provides-Extra") or []
    if unknown := extras - {*known}:
        sys.exit(f"There is no extra {min(unknown)!r}. The extras are {', '.join(known)}.")
    install(*requirements(extras))
