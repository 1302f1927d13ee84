"""Compares sides in alternating rounds, since a shared machine's speed drifts."""

from collections.abc import Callable, Mapping

import numpy as np

SECONDS = 3
Rates = dict[str, list[float]]


def alternated(sides: Mapping[str, Callable[[], float]], rounds: int) -> Rates:
    rates: Rates = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(rates) if number % 2 else rates:
            rates[name].append(sides[name]())
    return rates


def ratio(ours: list[float], theirs: list[float] | None, form: str) -> str:
    if theirs is None or ours is theirs:
        return ""
    low, middle, high = np.quantile(np.divide(ours, theirs), [0, 0.5, 1])
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"
