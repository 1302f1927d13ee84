"""What the names of folders say: which split one holds, and what its dataset is called."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dlimp._base import hub, storage

TRAIN = "train"
_TRAINING = r"train(ing)?([_-](set|data|split))?"
_HELD_OUT = (
    r"(val|valid|validation|test|testing|eval|evaluation|hold[_-]?out|held[_-]?out)"
    r"([_-](set|data|split|seen|unseen))?"
)
_NUMBERED = r"([_ -]?\d+)?"
_VALIDATION = ("val", "valid", "validation")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def split_called(name: str, *, beside_train: bool = False) -> str | None:
    """The split that a folder or a list of this name holds, if it is a usual name for one.

    Without a `train` beside them, `test1` and `dev` are more likely trials than splits.
    """
    name = name.lower()
    if re.fullmatch(_TRAINING + _NUMBERED * beside_train, name):
        return TRAIN
    held_out = f"({_HELD_OUT}|dev){_NUMBERED}" if beside_train else _HELD_OUT
    return name.replace(" ", "_") if re.fullmatch(held_out, name) else None


def stored_name(asked: str, splits: Iterable[str]) -> str:
    """Tools spell the validation split in three ways, and any of them finds it."""
    splits = list(splits)
    others = [name for name in splits if name in _VALIDATION and asked in _VALIDATION]
    return others[0] if asked not in splits and len(others) == 1 else asked


@dataclass(frozen=True)
class DatasetName:
    text: str
    # The folder that it is named after, which tells namesakes apart. None if the user chose it.
    folder: str | None = None

    @staticmethod
    def of(path: str, given: Any = None) -> "DatasetName":
        """The splits and versions of one dataset share their name."""
        if given is not None:
            if not isinstance(given, str) or not given.strip():
                raise ValueError(f"name must be a text, such as 'left_arm'. Got {given!r}.")
            return DatasetName(given)
        if on_hub := hub.Location.behind(path):
            inner = DatasetName.of(f"/{on_hub.repo.replace('/', '--')}{on_hub.folder}").folder or ""
            text = inner[1:].replace("--", "/", 1)
            return DatasetName(text, f"{storage.HUB}datasets/{text}")
        text = os.path.basename(path)
        if text.endswith(".zarr") or storage.is_file(path):
            text = os.path.splitext(text.removesuffix(".zip"))[0]
        # Nothing is asked of the folders above, to which a caller may have no right.
        while split_called(text) or _VERSION.fullmatch(text):
            if not (name := os.path.basename(above := os.path.dirname(path))):
                break
            path, text = above, name
        return DatasetName(text, storage.resolved(path))
