"""`dlimp convert lerobot`: each frame must stay with its row."""

import json
import math
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from factories import encode
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from recordings import (
    CAMERA,
    FPS,
    TASKS,
    convert,
    converted,
    decoded,
    frame_numbers,
    psnr,
    write,
    write_lerobot,
    write_numbered_clip,
)

from dlimp._convert import clips

IMAGES = CAMERA.replace(".", "/")


def test_real_dataset(real_data, tmp_path, capsys):
    root = real_data / "raw/lerobot_v2"
    assert convert("lerobot", root, tmp_path) == 1
    assert "observation.images.egoview" in capsys.readouterr().err
    episodes = converted("lerobot", root, tmp_path, "--skip-missing")
    assert "leave out that camera" in capsys.readouterr().err

    listed = map(json.loads, (root / "meta/episodes.jsonl").read_text().splitlines())
    for n, (episode, entry) in enumerate(zip(episodes, listed, strict=True)):
        rows = pq.read_table(root / f"data/chunk-000/episode_{n:06d}.parquet").to_pydict()
        for name, values in rows.items():
            assert_array_equal(episode[name.replace(".", "/")], np.array(values), strict=True)
        assert set(episode["language_instruction"]) == {entry["tasks"][0].encode()}
        assert "observation/images/egoview" not in episode

        with av.open(str(next(root.glob(f"videos/*/*/episode_{n:06d}.mp4")))) as clip:
            frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
        images = episode["observation/images/ego_view"]
        assert len(images) == len(frames)
        for row in (1, 100, 200, len(frames) - 2):
            scores = [psnr(decoded(images[[row]])[0], frames[row + d]) for d in (-1, 0, 1)]
            assert scores[1] == max(scores) > 38


@pytest.mark.parametrize(
    "version, codec, output_format",
    [
        ("v2.0", None, "rlds"),
        ("v2.1", "libsvtav1", "tfrecord"),
        ("v3.0", "libx264", "rlds"),
        ("v3.0", "libsvtav1", "tfrecord"),
        ("v3.0", None, "tfrecord"),
    ],
)
def test_frames_and_text_stay_with_their_rows(tmp_path, version, codec, output_format):
    lengths = [7, 1, 9, 4, 6]
    root = write_lerobot(tmp_path / "in", version, lengths, codec)
    episodes = converted("lerobot", root, tmp_path / "out", "--format", output_format)
    assert [len(episode["action"]) for episode in episodes] == lengths

    def column(key):
        return np.concatenate([episode[key] for episode in episodes])

    numbers = range(sum(lengths))
    assert frame_numbers(column(IMAGES)) == list(numbers)
    assert_array_equal(column("action"), np.float32([[n, -n] for n in numbers]), strict=True)
    assert column("action.matrix").tolist() == [[[n, 0.1], [0.2, 0.3]] for n in numbers]
    assert column("language_instruction").tolist() == [TASKS[n % 2].encode() for n in numbers]


@pytest.fixture(scope="module", params=["libx264", "libsvtav1"])
def clip(request, tmp_path_factory):
    return write_numbered_clip(tmp_path_factory.mktemp("clip") / "x.mp4", range(40), request.param)


@given(first=st.integers(0, 30), rows=st.sets(st.integers(0, 9), min_size=1))
def test_rows_find_their_frames_anywhere_in_a_clip(clip, first, rows):
    rows = np.array(sorted(rows))
    frames = clips.frames_for_rows(str(clip), rows / FPS, FPS, first / FPS, (first + 10) / FPS)
    assert frame_numbers([encode(frame) for frame in frames]) == (first + rows).tolist()


def test_a_clip_with_too_few_frames_is_an_error(clip):
    with pytest.raises(ValueError, match="40 frames for 41 rows, and none for row 40"):
        list(clips.frames_for_rows(str(clip), np.arange(41) / FPS, FPS, 0, math.inf))


def test_missing_files(tmp_path, capsys):
    root = write_lerobot(tmp_path / "in", "v2.1", [2, 3, 4])
    (root / "rows/0/00.parquet").unlink()
    (root / f"films/0/{CAMERA}/1.mp4").unlink()
    assert convert("lerobot", root, tmp_path / "out") == 1
    assert "00.parquet (episode 0). Pass --skip-missing" in capsys.readouterr().err

    blind, whole = converted("lerobot", root, tmp_path / "out", "--skip-missing")
    assert blind[IMAGES].tolist() == [b""] * 3
    assert frame_numbers(whole[IMAGES]) == [5, 6, 7, 8]
    said = capsys.readouterr().err
    assert "00.parquet" in said and "1.mp4" in said


def test_a_dropped_camera_need_not_be_there(tmp_path):
    root = write_lerobot(tmp_path / "in", "v3.0", [2])
    shutil.rmtree(root / "films")
    (episode,) = converted("lerobot", root, tmp_path / "out", "--drop", "observation/images")
    assert IMAGES not in episode


@pytest.mark.parametrize(
    "file, old, new, message",
    [
        ("info.json", "v2.1", "v1.6", "has the version 'v1.6'"),
        ("info.json", "{episode_chunk}", "{chunk}", "but may only use episode_chunk"),
        ("info.json", '"total_episodes": 1', '"total_episodes": 2', "lists only 1 of the 2"),
        ("info.json", '"action"', '"effort"', "column 'effort' is missing"),
        ("episodes.jsonl", '"length": 3', '"length": 4', "3 rows, but meta/episodes gives 4"),
        ("tasks.jsonl", '"task_index": 1', '"task_index": 5', "task_index 1 is not among"),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, capsys, file, old, new, message):
    path = write_lerobot(tmp_path / "in", "v2.1", [3], None) / "meta" / file
    write(path, path.read_text().replace(old, new))
    assert convert("lerobot", tmp_path / "in", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
