"""Joins a lookup table to a dataset."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import VALID
from dlimp._tf.graph import checked, first_where, without_autograph


@without_autograph
def attach(
    table: Mapping[Any, Mapping[str, Any]], *, on: str, default: Mapping[str, Any] | None = None
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A transform that looks up the value at path `on`, and adds the fields of its row.

    Args:
        table: `{string or integer: {field: value}}`. All rows have the same fields and shapes.
        on: The path to look up, which may have any axes. The fields gain the same ones.
        default: The row for a value that is not in the table. If None, such a value is an error.
    """
    rows = [*table.values(), *([] if default is None else [default])]
    if not table or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError(
            "attach needs a table of the form {key: {field: value}}, and such a default."
        )
    # Outside any graph, which would hold its own copy of a large table.
    with tf.init_scope():
        keys = _stacked(list(table), "the table's keys")
        keys = keys if keys.dtype == tf.string else tf.cast(keys, tf.int64)
        order = tf.argsort(_sort_key(keys))
        sorted_keys = tf.gather(_sort_key(keys), order)
        columns = _columns(rows)

    @without_autograph
    def attached(x: Mapping[str, Any]) -> dict[str, Any]:
        wanted = _lookup_values(x, on, keys.dtype)
        flat = tf.reshape(wanted, [-1])
        row = tf.gather(
            order, tf.minimum(tf.searchsorted(sorted_keys, _sort_key(flat)), len(table) - 1)
        )
        found = tf.gather(keys, row) == flat
        if default is None:
            # Padding has no row of its own, and takes any.
            found |= _is_padding(x, wanted)
            # With the table's keys appended, there is one to name even if nothing was looked up.
            culprit = first_where(tf.concat([~found, [True]], 0), tf.concat([flat, keys[:1]], 0))
            message = (
                f"attach: the table has no row for {on} = ",
                culprit,
                ". Add one, or a default.",
            )
            row = checked(row, tf.reduce_all(found), *message)
        row = tf.reshape(tf.where(found, row, len(table)), tf.shape(wanted))
        row.set_shape(wanted.shape)
        added = [(path, tf.gather(column, row)) for path, column in columns.items()]
        return trees.nest([*trees.leaves(x), *added])

    return attached


def _is_padding(x: Mapping[str, Any], wanted: tf.Tensor) -> tf.Tensor:
    valid = tf.convert_to_tensor(x.get(VALID, True))
    return tf.reshape(~valid, [-1]) if valid.shape.rank == wanted.shape.rank else tf.constant(False)


def _sort_key(keys: tf.Tensor) -> tf.Tensor:
    """Searching these needs no table resource, which a saved pipeline would have to hold."""
    return tf.strings.to_hash_bucket_fast(keys, 2**63 - 1) if keys.dtype == tf.string else keys


def _columns(rows: list[Mapping[str, Any]]) -> dict[trees.Path, tf.Tensor]:
    flat = [dict(trees.leaves(row)) for row in rows]
    for row in flat:
        if row.keys() != flat[0].keys():
            odd = sorted(map(trees.join, row.keys() ^ flat[0].keys()))
            raise ValueError(f"attach: only some rows have the fields {odd}. All need the same.")
    return {path: _stacked([row[path] for row in flat], repr(trees.join(path))) for path in flat[0]}


def _stacked(values: list[Any], name: str) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(values)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(
            f"attach: {name} must have one type and shape throughout: {error}"
        ) from None


def _lookup_values(x: Mapping[str, Any], on: str, dtype: tf.DType) -> tf.Tensor:
    values = {trees.join(path): value for path, value in trees.leaves(x)}
    if on not in values:
        raise ValueError(f"attach: there is no key {on!r}. The keys are {list(values)}.")
    wanted = tf.convert_to_tensor(values[on])
    if not (wanted.dtype == dtype or (wanted.dtype.is_integer and dtype.is_integer)):
        raise ValueError(
            f"attach: {on!r} is {wanted.dtype.name}, but the table's keys are {dtype.name}."
        )
    return tf.cast(wanted, dtype)
