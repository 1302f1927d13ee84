"""Checks of arguments, with errors that name them."""

import numbers
from typing import Any


def require_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}. Got {value!r}.")


def require_whole(name: str, value: Any, low: int, high: int | None = None) -> None:
    is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if not is_whole or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be a whole number {bounds}. Got {value!r}.")


def positive(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1. Got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 1e-9 < float(value) < 1e9
    ):
        raise ValueError(f"{name} must be a positive number. Got {value!r}.")
    return int(float(value)) if float(value).is_integer() else float(value)
