"""Changes stages of a pipeline in its serialized graph, which works whatever follows them."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import tensorflow as tf

from dlimp._tf import lineage
from dlimp._tf.graph import is_warning

GraphDef: TypeAlias = tf.compat.v1.GraphDef
_RESULT = "_Retval"


def substituted(
    dataset: tf.data.Dataset, swaps: Iterable[tuple[tf.data.Dataset, tf.data.Dataset]]
) -> GraphDef:
    """The graph of `dataset`, with the second of each pair in place of the first."""
    graph = _graph_of(dataset)
    for number, (old, new) in enumerate(swaps):
        label = _label(_last_stage(_graph_of(old)))
        replaced = {node.name for node in graph.node if _label(node) == label}
        if not label or not replaced:
            raise RuntimeError(f"distribute() cannot read graphs of TensorFlow {tf.__version__}.")
        replacement = _merge(graph, _graph_of(new), f"service_{number}/")
        _rewire(graph, dict.fromkeys(replaced, replacement))
    return graph


def keep_splits(graph: GraphDef) -> None:
    """Works around a fault in tf.data by which every worker would read all the data.

    `shuffle` and `repeat` open their input late, and take the dispatcher's supply of splits from
    whichever stage calls them. `interleave` and `group_by_window` do not pass it on. A zip
    remembers it from the start, so each shuffle and repeat gets a zip of one as its caller.
    """
    late = [node for node in graph.node if node.op.startswith(("Repeat", "Shuffle"))]
    zips = {node.name: f"{node.name}/zip" for node in late}
    _rewire(graph, zips)
    for node in late:
        zipped = graph.node.add(name=zips[node.name], op="ZipDataset", input=[node.name])
        zipped.attr["N"].i = 1
        for name in ("output_types", "output_shapes"):
            zipped.attr[name].CopyFrom(node.attr[name])


def drop_warnings(graph: GraphDef) -> None:
    """dlimp's own warnings are Python ops, which workers cannot run."""
    for node in filter(is_warning, lineage.nodes_in(graph)):
        node.op = "Identity"
        node.ClearField("attr")
        node.attr["T"].type = tf.bool.as_datatype_enum


def _graph_of(dataset: tf.data.Dataset) -> GraphDef:
    return lineage.graph_of(tf.data.experimental.to_variant(dataset))


def _last_stage(graph: GraphDef) -> tf.compat.v1.NodeDef:
    (name,) = next(node.input for node in graph.node if node.op == _RESULT)
    return next(node for node in graph.node if node.name == name)


def _label(node: tf.compat.v1.NodeDef) -> bytes:
    """tf.data numbers the stages that a process makes, and keeps that in every graph."""
    return node.attr["metadata"].s if "metadata" in node.attr else b""


def _rewire(graph: GraphDef, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]


def _merge(graph: GraphDef, other: GraphDef, prefix: str) -> str:
    """Adds `other` to `graph`, and returns the name of its result there."""
    for node in other.node:
        node.name = prefix + node.name
        node.input[:] = [prefix + name for name in node.input]
    graph.node.extend(node for node in other.node if node.op != _RESULT)
    known = {function.signature.name for function in graph.library.function}
    graph.library.function.extend(
        f for f in other.library.function if f.signature.name not in known
    )
    return str(_last_stage(other).name)
