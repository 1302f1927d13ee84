import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, in_graph
from hypothesis import given, settings
from hypothesis import strategies as st

import dlimp as dl


def per_row(row):
    return {"sum": tf.reduce_sum(row["x"]), "name": row["nested"]["name"] + "!"}


@pytest.mark.parametrize("vmap", [dl.vmap, dl.parallel_vmap])
@settings(max_examples=8)
@given(length=st.integers(0, 5))
def test_equals_numpy(vmap, length):
    x = np.arange(length * 3).reshape(length, 3)
    names = tf.constant([f"n{i}" for i in range(length)], tf.string)
    result = vmap(per_row)({"x": x, "nested": {"name": names}})
    assert_same(result["sum"], x.sum(1))
    assert result["name"].numpy().tolist() == [f"n{i}!".encode() for i in range(length)]


@pytest.mark.parametrize("vmap", [dl.vmap, dl.parallel_vmap])
def test_unequal_lengths_raise(vmap):
    with pytest.raises(ValueError, match=r"differ in length: \[2, 3\]"):
        vmap(lambda row: row)({"a": np.zeros(2), "b": np.zeros(3)})
    with pytest.raises(ValueError, match="first axis"):
        vmap(lambda row: row)({"a": np.zeros(2), "b": 1})


def test_dynamic_lengths():
    assert_same(in_graph(dl.parallel_vmap(tf.add), [1, 2], [3, 4]), np.array([4, 6]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length: 2 and 3"):
        in_graph(dl.parallel_vmap(tf.add), [1, 2], [3, 4, 5])
    with pytest.raises(ValueError, match="parallel_vmap"):
        in_graph(dl.vmap(tf.negative), [1, 2])


def test_captured_tensors_and_tables():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [5]), 0)
    offset = tf.Variable(1)
    assert_same(
        dl.parallel_vmap(lambda k: table[k] + offset)(np.array(["a", "b"])), np.array([6, 1])
    )
