"""The envelope of `state_dict`: its version, and the digests that tie it to one pipeline."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dlimp._core import lineage
from dlimp._core.notices import warn_once

VERSION = 1


def sealed(state: Mapping[str, Any], identity: Any) -> dict[str, Any]:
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
            "as it was when the state was saved."
        )


def refusal(reason: str) -> ValueError:
    return ValueError(f"This pipeline cannot be resumed exactly: {reason}.")


def warn_of_own_draws(dataset: tf.data.Dataset) -> None:
    for stage in lineage.stages(dataset):
        ops = [] if lineage.origin_of(stage) else sorted(lineage.op_types(stage))
        if drawing := [op for op in ops if op.startswith(("Random", "Multinomial", "Truncated"))]:
            warn_once(
                f"This pipeline has a {drawing[0]} op, whose draws no state holds. It resumes "
                "with other random numbers. To keep them, use stateless ops seeded with `_seed`."
            )


def _digest(value: Any) -> str:
    # `default` reads the NumPy integers that some checkpointers give back.
    text = json.dumps(value, sort_keys=True, default=int)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
