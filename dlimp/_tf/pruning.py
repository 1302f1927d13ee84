"""Cuts the function of a map or a filter down to the ops that some of its results need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dlimp._tf import lineage


def pruned(
    stage: tf.data.Dataset, results: Sequence[int], costly: Collection[int]
) -> tuple[list[int], Callable[[Mapping[int, Any]], list[Any]]]:
    """The leaves of its input that these leaves of its output need, and a function of only those.

    Leaves go by their numbers. Checks stay, unless they need a `costly` input that no result does.
    """
    (graph,) = lineage.function_graphs(stage)
    count = len(graph.inputs) - len(graph.external_captures)
    outputs = [graph.outputs[number] for number in results]
    # A result's own op only waits for the function's checks.
    needed = _before([tensor.op.inputs[0].op for tensor in outputs])
    unused = [graph.inputs[number].op for number in costly if graph.inputs[number].op not in needed]
    wasted = _after(unused)
    checks = [op for op in graph.get_operations() if op.type == "Assert" and op not in wasted]
    kept = needed | _before(checks)

    whole, names = graph.as_graph_def(), {op.name for op in kept}
    definition = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
    for node in whole.node:
        if node.name in names:
            definition.node.append(node)
            definition.node[-1].input[:] = [n for n in node.input if n[0] != "^" or n[1:] in names]
    inputs = [number for number, tensor in enumerate(graph.inputs) if tensor.op in kept]

    def function(leaves: Mapping[int, Any]) -> list[Any]:
        given = {**leaves, **dict(enumerate(graph.external_captures, count))}
        found = tf.graph_util.import_graph_def(
            definition,
            {graph.inputs[number].name: tf.identity(given[number]) for number in inputs},
            [*(tensor.op.inputs[0].name for tensor in outputs), *(op.name for op in checks)],
        )
        with tf.control_dependencies(found[len(outputs) :]):
            return [tf.ensure_shape(a, b.shape) for a, b in zip(found, outputs, strict=False)]

    return [number for number in inputs if number < count], function


def _before(ops: Sequence[tf.Operation]) -> set[Any]:
    """These ops, and all that give them values."""
    found, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return found


def _after(ops: Sequence[tf.Operation]) -> set[Any]:
    found, pending = set(), list(ops)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [user for tensor in op.outputs for user in tensor.consumers()]
    return found
