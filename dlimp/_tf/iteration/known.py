"""The stages and options that are known to resume exactly. Any other is refused.

Each function gives the reason and the fix, or None.
"""

from typing import Any

import tensorflow as tf

from dlimp._tf import lineage
from dlimp._tf.iteration import snapshots

# Options that change only the speed, or that `snapshots` looks at itself.
_OPTIONS = {"autotune", "dataset_name", "framework_type", "threading"}
_OPTIONS |= {f"experimental_{name}" for name in ("distribute", "optimization", "service", "slack")}
_OPTIONS |= {"experimental_symbolic_checkpoint", "experimental_warm_start"}
# The others have one harmless value.
_VALUES = {
    "deterministic": True,
    "experimental_deterministic": True,
    "experimental_external_state_policy": tf.data.experimental.ExternalStatePolicy.FAIL,
}
# Which input of each random dataset op is its seed.
_SEED_INPUTS = {"RandomDataset": 0, "ShuffleDataset": 2}
_UNORDERED = (
    "it has a stage with deterministic=False, whose order is left to chance. Leave that out"
)


def unknown_part(dataset: tf.data.Dataset) -> str | None:
    for stage in lineage.stages(dataset):
        if origin := lineage.origin_of(stage):
            reason = origin.unknown_part
        elif (choices := lineage.choices_behind(stage)) is not None:
            reason = unknown_part(choices) or snapshots.obstacle(choices)
        elif lineage.is_enumeration(stage):
            continue
        else:
            reason = unknown_stage(stage) or _unknown_inside(stage)
        if reason:
            return reason
    return unknown_option(dataset)


def unknown_option(dataset: tf.data.Dataset) -> str | None:
    for name, value in lineage.options_set(dataset).items():
        if name not in _OPTIONS and value != _VALUES.get(name):
            return f"it has the option {name}={value}. Unset that"
    return None


def unknown_stage(stage: tf.data.Dataset) -> str | None:
    if not lineage.is_known(stage):
        return (
            f"dlimp does not know the stage {type(stage).__name__}. Build the pipeline from the "
            "methods of DLataset"
        )
    return _UNORDERED if lineage.setting(stage, "deterministic") == "false" else None


def _unknown_inside(stage: tf.data.Dataset) -> str | None:
    if lineage.hidden_inputs(stage):
        return (
            "dlimp cannot see the datasets that are its elements, or that a function takes from "
            "outside. Join them with sample_from_datasets, choose_from_datasets or concatenate"
        )
    nodes = lineage.function_nodes(stage)
    if any(map(_draws_unseeded, lineage.function_graphs(stage))):
        return "a function of it shuffles or samples without a seed. Pass seed= there"
    if lineage.kind(stage) == "Interleave" and lineage.setting(stage, "num_parallel_calls"):
        # This one's Python object does not keep its `deterministic`.
        nodes = lineage.nodes_in(lineage.graph_of(tf.data.experimental.to_variant(stage)))
    return _UNORDERED if any(map(_is_unordered, nodes)) else None


def _is_unordered(node: Any) -> bool:
    return "deterministic" in node.attr and node.attr["deterministic"].s == b"false"


def _draws_unseeded(graph: Any) -> bool:
    for op in graph.get_operations():
        place = next((n for name, n in _SEED_INPUTS.items() if op.type.startswith(name)), None)
        if place is not None and tf.get_static_value(op.inputs[place]) == 0:
            return True
        if any(map(_draws_unseeded, lineage.called_graphs(op))):
            return True
    return False
