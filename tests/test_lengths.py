"""Padding, segments and batches by length."""

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, counting, xs
from forms import examples
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T

some_lengths = st.lists(st.integers(0, 9), min_size=1, max_size=12)


@given(length=st.integers(0, 4), extra=st.integers(0, 3), side=st.sampled_from(["left", "right"]))
def test_pad_equals_numpy_and_unpad_inverts_it(length, extra, side):
    # The data holds the padding value, which must not confuse unpad.
    traj = {"a": {"x": np.full((length, 2), -1.0)}, "s": tf.fill([length], "s")}
    padded = T.pad(traj, length + extra, side=side, value=-1)
    widths = (extra, 0) if side == "left" else (0, extra)
    valid = np.pad(np.ones(length, bool), widths)
    expected = np.pad(traj["a"]["x"], [widths, (0, 0)], constant_values=-1)
    assert_same(padded["a"]["x"], expected)
    assert_same(padded["_valid"], valid)
    assert padded["s"].numpy().tolist() == [b"s" if real else b"" for real in valid]
    assert_same(T.unpad(padded), traj)


def test_pad_in_a_pipeline():
    def pad(traj):
        traj = {**traj, "words": tf.RaggedTensor.from_row_lengths([7], [1, 0]), "y": traj["x"]}
        return T.pad(T.pad(traj, 3), 4, side="left", value={"y": 9})

    padded = counting(2, 2).traj_map(pad)
    assert padded.element_spec["x"].shape == [4]
    last = list(padded)[1]
    assert last["words"].to_list() == [[], [7], [], []]
    expected = {
        "x": [0, 10, 11, 0],
        "y": [9, 10, 11, 0],
        "_valid": [False, True, True, False],
        "_len": [2] * 4,
        "_traj_index": [1] * 4,
    }
    assert {key: last[key].numpy().tolist() for key in expected} == expected


def test_padding_mistakes():
    with pytest.raises(ValueError, match=r"3 steps cannot be padded to 2.*segment"):
        T.pad({"x": np.zeros(3)}, 2)
    with pytest.raises(ValueError, match="key y has 2 steps but key x has 3"):
        T.pad({"x": np.zeros(3), "y": np.zeros(2)}, 5)
    with pytest.raises(ValueError, match="side"):
        T.pad({"x": np.zeros(3)}, 5, side="both")
    with pytest.raises(ValueError, match="_valid"):
        T.unpad({"x": np.zeros(3)})


@examples(8, 25)
@given(some_lengths, st.integers(1, 5), st.none() | st.integers(1, 6), st.booleans())
def test_segment_equals_slicing(lengths, length, stride, drop_remainder):
    expected = []
    for episode in xs(counting(*lengths)):
        for start in range(0, len(episode), stride or length):
            part = episode[start : start + length]
            expected += [part] if len(part) == length or not drop_remainder else []
            if start + length >= len(episode):
                break
    segments = counting(*lengths).segment(length, stride=stride, drop_remainder=drop_remainder)
    assert segments.element_spec["x"].shape[0] == (length if drop_remainder else None)
    parts = list(segments.iterator())
    assert [part["x"].tolist() for part in parts] == expected
    for part in parts:
        assert (part["_len"] == len(part["x"])).all()
        assert_same(part["_traj_index"] * 10 + part["_frame_index"], part["x"])


@examples(5, 25)
@given(
    lengths=some_lengths,
    max_frames=st.integers(27, 60),
    max_trajs=st.none() | st.integers(3, 5),
    multiple_of=st.integers(1, 3),
    boundaries=st.sampled_from([None, [9], [4, 1, 9]]),
    side=st.sampled_from(["left", "right"]),
)
def test_batch_by_length(lengths, max_frames, max_trajs, multiple_of, boundaries, side):
    batches = counting(*lengths).batch_by_length(
        max_frames, max_trajs=max_trajs, multiple_of=multiple_of, boundaries=boundaries, side=side
    )
    rows, sizes = [], {}
    for batch in batches.iterator():
        size, bound = batch["_valid"].shape
        assert (
            size * bound <= max_frames and size <= (max_trajs or size) and size % multiple_of == 0
        )
        assert sizes.setdefault(bound, size) == size
        for x, valid in zip(batch["x"], batch["_valid"], strict=True):
            assert valid.tolist() == sorted(valid, reverse=side == "right") and not x[~valid].any()
            if valid.any():
                rows.append(x[valid].tolist())
                assert not boundaries or bound == min(b for b in boundaries if b >= valid.sum())
    assert sorted(rows) == [episode for episode in xs(counting(*lengths)) if episode]
    assert not batches.unbatch().is_flattened


def test_images_survive_segments_and_batches(builder):
    batches = dl.DLataset.from_rlds(builder).segment(3).batch_by_length(16)
    batch = next(batches.map(lambda b: T.decode_images(b, "depth")).iterator())
    depth = batch["observation"]["depth"]
    assert depth.dtype == np.uint16
    assert_same(depth.any((2, 3, 4)), batch["_valid"])


def test_batching_mistakes():
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"Episode 1 has 9 steps.*segment\(8\)"
    ):
        xs(counting(2, 9).batch_by_length(8))
    with pytest.raises(ValueError, match="no room"):
        counting(2).batch_by_length(8, multiple_of=2, boundaries=[5])
    with pytest.raises(ValueError, match="needs trajectories"):
        counting(2).flatten().segment(2)
    with pytest.raises(ValueError, match="stride must"):
        counting(2).segment(2, stride=0)
