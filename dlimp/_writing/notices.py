"""What a user should know about an episode. It travels with the record, from any worker."""

import contextlib
import contextvars
from collections.abc import Iterator

_collected: contextvars.ContextVar[list[str]] = contextvars.ContextVar("notices")


def notice(message: str) -> None:
    """A write shows each message once, with its first episode, so leave out what varies."""
    collected = _collected.get([])
    if message not in collected:
        collected.append(message)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
