"""Applies a function along the first axis of nested tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dlimp._tf import encodings
from dlimp._tf.graph import checked, without_autograph
from dlimp._tf.padding import as_tensor
from dlimp._tf.trajectories import length_of

# Frames in flight for AUTOTUNE. The thread pool bounds how many of them really run at once.
_DEFAULT_PARALLELISM = 16


def vmap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `fn` over a first axis of known length, such as a window, by unrolling it.

    Arguments may be nested, and may hold strings. The results are stacked.
    """

    def unrolled(*args: Any) -> Any:
        columns = _columns(args)
        length = _static_length(columns)
        if length is None:
            raise ValueError("vmap needs a first axis of known length. Use parallel_vmap instead.")
        if length == 0:
            return parallel_vmap(fn)(*args)
        rows = _rows(columns, length)
        results = [fn(*tf.nest.pack_sequence_as(args, row)) for row in rows]
        return tf.nest.map_structure(lambda *values: tf.stack(values), *results)

    return unrolled


def parallel_vmap(
    fn: Callable[..., Any], num_parallel_calls: int | None = tf.data.AUTOTUNE
) -> Callable[..., Any]:
    """Maps `fn` over a first axis of any length, in parallel, keeping the order."""
    parallelism = resolve_parallelism(num_parallel_calls, _DEFAULT_PARALLELISM)

    def looped(*args: Any) -> Any:
        columns = _columns(args)
        row_specs = [_row_spec(column) for column in columns]
        found: list[Any] = []
        on_row = encodings.tracking(
            lambda *row: fn(*tf.nest.pack_sequence_as(args, row)),
            encodings.encodings_of(columns),
            found,
        )
        traced = tf.function(on_row).get_concrete_function(*row_specs)
        result = _loop(traced, columns, parallelism)
        encodings.tag(result, found)
        return result

    # Only a graph runs its loop in parallel.
    compiled = tf.function(looped, reduce_retracing=True)

    def mapped(*args: Any) -> Any:
        if tf.executing_eagerly():
            return compiled(*tf.nest.pack_sequence_as(args, _columns(args)))
        return looped(*args)

    return mapped


@without_autograph
def resolve_parallelism(requested: int | None, automatic: int) -> int:
    count = 1 if requested is None else operator.index(requested)
    if count == tf.data.AUTOTUNE:
        return automatic
    if count < 1:
        raise ValueError(f"Parallelism must be at least 1, or tf.data.AUTOTUNE. Got {count}.")
    return count


@without_autograph
def _columns(args: tuple[Any, ...]) -> list[Any]:
    columns = [as_tensor(leaf) for leaf in tf.nest.flatten(args)]
    if not columns or any(column.shape.rank == 0 for column in columns):
        shapes = tf.nest.pack_sequence_as(args, [str(column.shape) for column in columns])
        raise ValueError(f"Every value needs a first axis to map over, but the shapes are {shapes}")
    return columns


@without_autograph
def _static_length(columns: Sequence[Any]) -> int | None:
    lengths = {column.shape[0] for column in columns} - {None}
    if len(lengths) > 1:
        raise ValueError(f"First axes differ in length: {sorted(lengths)}. Cut or pad them alike.")
    return lengths.pop() if lengths else None


@without_autograph
def _rows(columns: Sequence[Any], length: int) -> list[tuple[Any, ...]]:
    unstacked = [
        [column[i] for i in range(length)]
        if isinstance(column, tf.RaggedTensor)
        else tf.unstack(column, length)
        for column in columns
    ]
    return list(zip(*unstacked, strict=True))


@without_autograph
def _row_spec(column: Any) -> tf.TypeSpec:
    if isinstance(column, tf.RaggedTensor) and column.ragged_rank > 1:
        splits = column.row_splits.dtype
        return tf.RaggedTensorSpec(column.shape[1:], column.dtype, column.ragged_rank - 1, splits)
    return tf.TensorSpec(column.shape[1:], column.dtype)


@without_autograph
def _loop(traced: Any, columns: Sequence[Any], parallelism: int) -> Any:
    static_length = _static_length(columns)
    lengths = tf.stack([length_of(column) for column in columns])
    length = checked(
        lengths[0],
        tf.reduce_all(lengths == lengths[0]),
        *("First axes differ in length: ", tf.reduce_min(lengths), " and ", tf.reduce_max(lengths)),
        ". Cut or pad every key alike.",
    )
    outputs = [leaf for leaf in tf.nest.flatten(traced.structured_outputs) if leaf is not None]
    specs = _result_specs(traced, columns, outputs)

    def call(index: tf.Tensor) -> list[Any]:
        row = [_row(column, index) for column in columns]
        # Called the usual way, a function with any stateful op, even an assertion, makes the loop
        # run one row at a time and blocks iterator checkpoints.
        results = tf.raw_ops.PartitionedCall(
            args=tf.nest.flatten(row, expand_composites=True) + list(traced.captured_inputs),
            Tout=[tensor.dtype for tensor in traced.outputs],
            f=traced,
        )
        for result, tensor in zip(results, traced.outputs, strict=True):
            result.set_shape(tensor.shape)
        return tf.nest.pack_sequence_as(outputs, results, expand_composites=True)

    def stack() -> list[Any]:
        return tf.map_fn(
            call, tf.range(length), fn_output_signature=specs, parallel_iterations=parallelism
        )

    traced.add_to_graph()
    if all(spec.shape.is_fully_defined() for spec in specs):
        stacked = stack()
    else:
        # An empty loop cannot tell the shape of its rows.
        stacked = tf.cond(length > 0, stack, lambda: [_no_rows(spec) for spec in specs])
    for column, spec in zip(stacked, specs, strict=True):
        if isinstance(spec, tf.TensorSpec):
            column.set_shape(tf.TensorShape([static_length]).concatenate(spec.shape))
    remaining = iter(stacked)
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else next(remaining), traced.structured_outputs
    )


def _row(column: Any, index: tf.Tensor) -> Any:
    return column[index] if isinstance(column, tf.RaggedTensor) else tf.gather(column, index)


def _result_specs(traced: Any, columns: Sequence[Any], outputs: Sequence[Any]) -> list[tf.TypeSpec]:
    """A row of unknown length stacks into a ragged tensor if it was made from a ragged column."""
    rows = tf.nest.pack_sequence_as(
        traced.structured_input_signature[0],
        traced.inputs[: len(traced.inputs) - len(traced.captured_inputs)],
        expand_composites=True,
    )
    from_ragged = {
        tensor.op.name
        for column, row in zip(columns, rows, strict=True)
        if isinstance(column, tf.RaggedTensor)
        for tensor in tf.nest.flatten(row, expand_composites=True)
    }
    for op in traced.graph.get_operations() if from_ragged else ():
        if any(tensor.op.name in from_ragged for tensor in op.inputs):
            from_ragged.add(op.name)

    def spec(output: Any) -> tf.TypeSpec:
        if isinstance(output, tf.RaggedTensor):
            return tf.RaggedTensorSpec.from_value(output)
        if output.op.name in from_ragged and output.shape.rank and output.shape[0] is None:
            return tf.RaggedTensorSpec(output.shape, output.dtype, ragged_rank=0)
        return tf.TensorSpec(output.shape, output.dtype)

    return [spec(output) for output in outputs]


def _no_rows(spec: tf.TypeSpec) -> Any:
    sides = [side or 0 for side in spec.shape] if spec.shape.rank is not None else []
    empty = tf.zeros([0, *sides], spec.dtype)
    if isinstance(spec, tf.TensorSpec):
        return empty
    empty = tf.zeros([0, *sides[spec.ragged_rank + 1 :]], spec.dtype)
    splits = [tf.zeros([1], spec.row_splits_dtype)] * (spec.ragged_rank + 1)
    return tf.RaggedTensor.from_nested_row_splits(empty, splits, validate=False)


def map_rows(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The quicker of the two for a function that is used once: eagerly, tracing costs too much."""
    return vmap(fn) if tf.executing_eagerly() else parallel_vmap(fn)


def map_leading_axes(fn: Callable[..., tf.Tensor], axes: int, *tensors: tf.Tensor) -> tf.Tensor:
    """Applies `fn` at every position of the first `axes` axes, which `tensors` share."""
    for _ in range(axes):
        fn = map_rows(fn)
    return fn(*tensors)
