"""Refuses pipelines that workers could not run, or that would give other data once shared out."""

import tensorflow as tf

from dlimp._tf import lineage
from dlimp._tf.graph import is_warning
from dlimp._tf.pipeline.fetch import unfetched_shards

_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
# Stages that count, pair up or replay elements. Each worker would do that to its own part.
_WHOLE_STREAM = {
    "AssertCardinality": "assert_cardinality()",
    "Cache": "cache()",
    "Shard": "shard()",
    "Skip": "skip()",
    "Snapshot": "snapshot()",
    "Take": "take()",
    "TakeWhile": "take_while()",
    "Unique": "unique()",
    "Zip": "zip() or enumerate()",
}


def require_distributable(dataset: tf.data.Dataset) -> None:
    # From the sources on, since one call such as cache() can add stages that the user never named.
    stages = list(lineage.stages(dataset))[::-1]
    # subsample() numbers its input only to draw by, which each worker can do for itself.
    harmless = {id(lineage.inputs(stage)[0]) for stage in stages if _is_subsample(stage)}
    for stage in stages:
        if id(stage) not in harmless and (reason := _obstacle(stage)):
            raise _refusal(reason)
    for stage in stages:
        if not lineage.origin_of(stage):
            require_no_python(
                lineage.function_nodes(stage), f"its {lineage.kind(stage).lower()} stage"
            )


def require_no_python(nodes: list[tf.compat.v1.NodeDef], place: str) -> None:
    if any(node.op in _PYTHON_OPS and not is_warning(node) for node in nodes):
        raise _refusal(
            f"workers run no Python, but {place} does, as tap(), from_generator, tf.py_function "
            "and tf.numpy_function do. Move that after distribute(), or use TensorFlow ops"
        )


def _obstacle(stage: tf.data.Dataset) -> str | None:
    kind, origin = lineage.kind(stage), lineage.origin_of(stage)
    if kind.startswith("DataService"):
        return "it is distributed already. Call distribute() once, after mixing"
    if origin:
        return _loader_obstacle(origin)
    if kind in _WHOLE_STREAM:
        return (
            f"{_WHOLE_STREAM[kind]} needs the whole stream, but each worker sees a part. Call it "
            "after distribute()"
        )
    is_part_of_known = lineage.is_enumeration(stage) or lineage.choices_behind(stage) is not None
    if not lineage.is_known(stage) and not is_part_of_known:
        return f"dlimp does not know the stage {type(stage).__name__}. Call it after distribute()"
    if kind == "Concatenate" and len({bool(lineage.origins(s)) for s in lineage.inputs(stage)}) > 1:
        return (
            "only one worker would get what concatenate() adds to the loader's "
            "data. Call it after distribute()"
        )
    if _is_fetch(stage) and lineage.op_types(stage) & _PYTHON_OPS:
        return (
            "workers run no Python, which fetch() needs for remote files or without the native "
            "ops. Call fetch() after distribute(), or load without lazy=True"
        )
    return None


def _loader_obstacle(origin: lineage.Origin) -> str | None:
    if origin.frames:
        return (
            "workers run no Python, which from_tables needs. Give each host a shard= of the "
            "table, or stream with from_rlds or from_tfrecords"
        )
    if origin.unknown_part:
        return origin.unknown_part
    if origin.python_use:
        return f"workers run no Python, which its loader needs for {origin.python_use}"
    if not origin.build_for_service:
        return "workers share out files, and from_episodes has none. Use write_tfrecords first"
    return None


def _is_subsample(stage: tf.data.Dataset) -> bool:
    return lineage.kind(stage) == "Filter" and bool(lineage.constants(stage))


def _is_fetch(stage: tf.data.Dataset) -> bool:
    return any(map(unfetched_shards, lineage.inputs(stage))) and not unfetched_shards(stage)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"This pipeline cannot be distributed: {reason}.")
