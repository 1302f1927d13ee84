import numpy as np
import pytest
from factories import assert_same, encode

import dlimp as dl
from dlimp import transforms as T

DEPTH = np.full((4, 4), 1000, np.uint16)


def robot(**fields):
    return dl.DLataset.from_episodes([fields])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": np.zeros((3, 2), np.float32)}, "'a' is float32"),
        ({"a": np.zeros((3, 2)), "o": {"b": 1}}, "'o/b' is int64 .* but missing in dataset 0"),
    ],
)
def test_differences_are_named_when_the_mixture_is_built(other, message):
    with pytest.raises(ValueError, match=message):
        dl.DLataset.sample_from_datasets([robot(a=np.zeros((2, 2))), robot(**other)])


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weights must be 2"):
        dl.DLataset.sample_from_datasets([robot(a=[1])] * 2, weights)


@pytest.mark.parametrize("flatten", [False, True])
def test_align_datasets(flatten):
    narrow = robot(action=np.ones((2, 2)), same=[1, 1])
    wide = robot(action=np.ones((2, 3)), same=[2, 2], obs={"depth": [encode(DEPTH)] * 2})
    parts = dl.align_datasets([part.flatten() if flatten else part for part in (narrow, wide)])
    mixed = dl.DLataset.sample_from_datasets(parts, seed=0)
    frames = (mixed if flatten else mixed.flatten()).frame_map(
        lambda frame: T.process_images(frame, "*depth", size=(4, 4))
    )
    frames = list(frames.iterator())
    assert sorted(frame["same"] for frame in frames) == [1, 1, 2, 2]
    for frame in frames:
        is_wide = frame["same"] == 2
        real = np.array([True, True, is_wide])
        assert_same(frame["_present"], {"action": real, "obs/depth": is_wide})
        assert_same(frame["action"], real * 1.0)
        assert_same(frame["obs"]["depth"][..., 0], DEPTH * is_wide)


def test_what_cannot_be_aligned():
    with pytest.raises(ValueError, match=r"'a' is float32 .* Cast"):
        dl.align_datasets([robot(a=np.zeros(2)), robot(a=np.zeros(2, np.float32))])
    with pytest.raises(ValueError, match="both frames and trajectories"):
        dl.align_datasets([robot(a=[1]), robot(a=[1]).flatten()])


def test_flags_are_never_made_up():
    aligned = dl.align_datasets([robot(a=[1]), robot(a=[1], b=[1])])
    padded = robot(a=[1]).traj_map(lambda t: T.pad(t, 2))
    for datasets, key in [(aligned, "_present/b"), ([padded, robot(a=[1])], "_valid")]:
        with pytest.raises(ValueError, match=f"cannot fill in '{key}'"):
            dl.align_datasets(datasets)
