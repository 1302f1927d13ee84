"""No action, neighbour or frame that a recording lacks reaches a model as a real one."""

from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from factories import noise
from hypothesis import given
from hypothesis import strategies as st
from recordings import (
    CAMERA,
    FPS,
    converted,
    decoded,
    frame_numbers,
    numbered_frame,
    write_lerobot,
)

import dlimp as dl
from dlimp import transforms as T

ACTIONS, FRAMES = np.arange(1, 9, dtype=np.float32).reshape(4, 2), noise(5, 8, 8, 3)
OFFSETS = [-2, 0, 1, 2]


def only(dataset):
    (episode,) = dataset.iterator()
    return T.flatten_dict(episode)


@pytest.fixture(params=["npz", "hdf5"])
def one_action_short(request, tmp_path):
    arrays = {"state": np.arange(5.0), "image": FRAMES, "action": ACTIONS}
    if request.param == "npz":
        np.savez(tmp_path / "0.npz", **arrays)
    else:
        with h5py.File(tmp_path / "0.hdf5", "w") as file:
            file.update(arrays)
    return tmp_path / f"0.{request.param}"


def test_the_last_observation_is_dropped_if_it_has_no_action(one_action_short, tmp_path):
    path = one_action_short
    loaded = dl.DLataset.from_path(path)
    for episode in (
        only(loaded),
        only(dl.DLataset.from_path(path, lazy=True, image_format="png").fetch()),
        *converted("auto", path, tmp_path / "out", "--image-format", "png"),
    ):
        assert episode["action"].tolist() == ACTIONS.tolist()
        assert episode["state"].tolist() == [0, 1, 2, 3]
        assert np.array_equal(decoded(episode["image"]), FRAMES[:4])
    assert dl.compute_statistics(loaded, "action")["action"]["min"].tolist() == [1, 2]
    assert dl.describe(path)["num_frames"] == 4


@pytest.mark.parametrize(("choice", "last"), [("zero", [0, 0]), ("repeat", [7, 8])])
def test_a_last_action_can_be_asked_for(one_action_short, choice, last):
    episode = only(dl.DLataset.from_path(one_action_short, last_action=choice, lazy=True).fetch())
    assert episode["action"].tolist() == [*ACTIONS.tolist(), last]
    assert np.array_equal(decoded(episode["image"]), FRAMES)


def test_the_only_reward_is_not_dropped_with_the_last_observation(tmp_path):
    np.savez(tmp_path / "0.npz", state=np.arange(5.0), action=ACTIONS, reward=np.eye(5)[4])
    assert only(dl.DLataset.from_path(tmp_path))["reward"].tolist() == [0, 0, 0, 1]
    with pytest.raises(ValueError, match="last_action must be one of"):
        dl.DLataset.from_path(tmp_path, last_action="pad")


def reachable(index):
    """Whether each offset from each step stays among steps that follow one another."""
    step = min(np.diff(index), default=1)
    return [
        [0 <= t + o < len(index) and index[t + o] == index[t] + o * step for o in OFFSETS]
        for t in range(len(index))
    ]


INDICES = st.lists(st.sampled_from([1, 1, 1, 2, 49]), max_size=7).map(lambda s: np.cumsum([0, *s]))


@pytest.fixture(scope="module")
def windowed():
    def window(index):
        return T.window({"x": index, "_frame_index": index}, {"x": OFFSETS})

    return tf.function(window, input_signature=[tf.TensorSpec([None], tf.int32)])


@given(INDICES)
def test_a_window_stops_at_a_gap(windowed, index):
    result, expected = windowed(np.int32(index)), reachable(index)
    assert result["_mask"]["x"].numpy().tolist() == expected
    # What is masked repeats the nearest step on this side of the gap.
    step = min(np.diff(index), default=1)
    assert (abs(result["x"].numpy() - index[:, None]) <= 2 * step).all()


def test_the_windows_of_a_table_stop_at_the_same_gaps(windowed):
    random = np.random.default_rng(0)
    indices = [np.cumsum([0, *random.choice([1, 1, 1, 2, 49], n % 8)]) for n in range(40)]
    episodes = dl.DLataset.from_episodes([{"x": np.int32(index)} for index in indices], seed=0)
    table = episodes.traj_map(lambda t: {**t, "_frame_index": t["x"]}).to_table()
    frames = dl.DLataset.from_tables(table, shuffle=False, epochs=1, window={"x": OFFSETS})
    batch = next(frames.batch(999).iterator())
    assert batch["_mask"]["x"].tolist() == [row for index in indices for row in reachable(index)]
    expected = np.concatenate([windowed(np.int32(index))["x"] for index in indices])
    assert np.array_equal(batch["x"], expected)


@pytest.mark.parametrize("column", ["frame_index", "timestamp"])
def test_a_gap_in_the_recording_itself(tmp_path, column):
    root = write_lerobot(tmp_path / "in", "v2.1", [4], codec=None)
    rows, recorded = pq.read_table(root / "rows/0/00.parquet"), np.array([0, 1, 50, 51])
    values = recorded if column == "frame_index" else np.float32(recorded / FPS)
    rows = rows.set_column(rows.column_names.index(column), column, [values])
    pq.write_table(rows, root / "rows/0/00.parquet")
    episodes = dl.DLataset.from_path(root, keys="action")
    episode = only(episodes.traj_map(lambda t: T.window(t, {"action": OFFSETS})))
    assert episode["_mask/action"].tolist() == reachable(recorded)


def write_timed_clip(path, ticks):
    """Each frame spells the tick at which it is shown."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, options={"bf": "0", "crf": "12"})
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(numbered_frame(tick), format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_the_rows_of_a_stalled_camera_do_not_get_later_frames(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", [6, 6])
    write_timed_clip(root / f"films/0/{CAMERA}/0.mp4", [0, 1, 2, 7, 8, 9])
    write_timed_clip(root / f"films/0/{CAMERA}/1.mp4", range(6))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"0\.mp4 .* none for row 3 .* stalled"
    ):
        list(dl.DLataset.from_path(root))
    with pytest.warns(UserWarning, match="stalled"):
        episode = only(dl.DLataset.from_path(root, on_error="skip"))
    assert frame_numbers(episode[CAMERA.replace(".", "/")]) == list(range(6))
