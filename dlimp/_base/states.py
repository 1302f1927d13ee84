"""The envelope of `state_dict`: its version, and the digests that tie it to one pipeline."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from dlimp._base import hub

VERSION = 1


def sealed(state: Mapping[str, Any], identity: Any, paths: Iterable[str] = ()) -> dict[str, Any]:
    """`paths` are those of its data. Of any on the Hub, it notes the commit."""
    state = {**state, "hub": urls} if (urls := hub.urls_of(paths)) else state
    state = {"format_version": VERSION, "pipeline": _digest(identity), **state}
    return {**state, "checksum": _digest(state)}


def require_fitting(state: Any, identity: Any) -> None:
    if not isinstance(state, Mapping) or "checksum" not in state:
        raise ValueError(f"Expected the result of state_dict(). Got {state!r:.100}.")
    if state.get("format_version") != VERSION:
        raise ValueError(f"This state has version {state.get('format_version')}. Upgrade dlimp.")
    if _digest({key: state[key] for key in state if key != "checksum"}) != state["checksum"]:
        raise ValueError("This state was damaged or edited. Store it as JSON, and unchanged.")
    if state["pipeline"] != _digest(identity):
        raise ValueError(
            "This state is from other data, another seed or another pipeline. Build the pipeline "
            f"as it was when the state was saved.{commits_in(state)}"
        )


def commits_in(state: Mapping[str, Any]) -> str:
    """A sentence for an error, since a tag on the Hub may have moved."""
    return f" It read {' and '.join(state['hub'])}." if state.get("hub") else ""


def _digest(value: Any) -> str:
    # `default` reads the NumPy integers that some checkpointers give back.
    encoder, digest = json.JSONEncoder(sort_keys=True, default=int), hashlib.sha256()
    for part in encoder.iterencode(value):
        digest.update(part.encode())
    return digest.hexdigest()[:16]
