"""What each kind of input brings besides its module."""

import importlib
from dataclasses import dataclass
from typing import Any

from dlimp._writing.images import Size


@dataclass(frozen=True)
class Kind:
    # The defaults of the flags with these names.
    resize: Size | None = None
    train_proportion: float | None = None
    on_error: str = "raise"
    # Whether its files leave open which arrays have a time axis.
    is_loose: bool = False
    # Whether an episode can have one more observation than actions.
    may_end_on_observation: bool = False


KINDS = {
    "hdf5": Kind(is_loose=True, may_end_on_observation=True),
    "lerobot": Kind(),
    "numpy": Kind(is_loose=True, may_end_on_observation=True),
    "rlds": Kind(),
    "video": Kind(),
    "bridgedata": Kind(resize=(256, 256), train_proportion=0.9, may_end_on_observation=True),
    "ego4d": Kind(resize=(224, 224), train_proportion=0.9),
    "kinetics": Kind(resize=(240, 240), on_error="skip"),
    "somethingsomething": Kind(resize=(240, 240)),
}


def source_of(kind: str) -> Any:
    return importlib.import_module(f"dlimp._convert.sources.{kind}")
