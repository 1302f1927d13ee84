"""`dlimp convert lerobot`: each frame must stay with its row."""

import json
import math
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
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
    write_deep_clip,
    write_lerobot,
    write_numbered_clip,
)

import dlimp as dl
from dlimp._media import clips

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
    stamps = clips.stamps_for_rows(str(clip), rows / FPS, FPS, first / FPS, (first + 10) / FPS)
    frames = clips.part_of_clip(str(clip), lambda: stamps)
    assert frame_numbers([encode(frame) for frame in frames]) == (first + rows).tolist()


def test_a_clip_with_too_few_frames_is_an_error(clip):
    with pytest.raises(ValueError, match="40 frames for 41 rows, and none for row 40"):
        clips.stamps_for_rows(str(clip), np.arange(41) / FPS, FPS, 0, math.inf)


def test_missing_files(tmp_path, capsys):
    root = write_lerobot(tmp_path / "in", "v2.1", [2, 3, 4])
    (root / "rows/0/00.parquet").unlink()
    (root / f"films/0/{CAMERA}/1.mp4").unlink()
    assert convert("lerobot", root, tmp_path / "out") == 1
    assert (
        "(episode 0). Restore what is missing, or go on with --skip-missing"
        in capsys.readouterr().err
    )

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
        ("tasks.jsonl", '"task_index": 1', '"task_index": 0', "line 2 gives task_index 0 the text"),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, capsys, file, old, new, message):
    path = write_lerobot(tmp_path / "in", "v2.1", [3], None) / "meta" / file
    write(path, path.read_text().replace(old, new))
    assert convert("lerobot", tmp_path / "in", tmp_path / "out") == 1
    assert message in capsys.readouterr().err


def edit_table(path, change):
    """`change` takes and returns a list of rows."""
    table = pq.read_table(path)
    write(path, pa.Table.from_pylist(change(table.to_pylist())))


def edit_entries(root, change):
    for path in root.glob("meta/episodes/*/*.parquet"):
        edit_table(path, lambda entries: [entry | change(entry) for entry in entries])


def edit_features(root, features):
    info = json.loads((root / "meta/info.json").read_text())
    write(root / "meta/info.json", info | {"features": info["features"] | features})


def assert_frames_fit_rows(episodes, numbers):
    assert [episode["action"][:, 0].tolist() for episode in episodes] == numbers
    assert [frame_numbers(episode[IMAGES]) for episode in episodes] == numbers


FROM, TO = (f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to"))
FOURS = np.arange(20).reshape(5, 4).tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda e: {
            f"dataset_{end}_index": e["episode_index"] % 2 * 4 + n
            for end, n in (("from", 0), ("to", 4))
        },
        lambda e: {"data/file_index": 0},
        lambda e: {TO: e[TO] - 1 / FPS},
        lambda e: {TO: e[TO] + 2 / FPS},
    ],
    ids=["ranges restart", "wrong file", "to is the last frame", "to overshoots"],
)
def test_the_rows_outweigh_the_metadata(tmp_path, change):
    root = write_lerobot(tmp_path / "in", "v3.0", [4] * 5)
    edit_entries(root, change)
    assert_frames_fit_rows(converted("lerobot", root, tmp_path / "out"), FOURS)


def test_rows_out_of_order_or_missing(tmp_path):
    root = write_lerobot(tmp_path / "in", "v3.0", [4, 4])
    edit_table(root / "rows/0/0.parquet", lambda rows: [rows[n] for n in (7, 0, 4, 3, 2, 1, 5)])
    edit_entries(root, lambda e: {"length": 4 - e["episode_index"], TO: e[TO] - 1 / FPS})
    assert_frames_fit_rows(converted("lerobot", root, tmp_path / "out"), [[0, 1, 2, 3], [4, 5, 7]])
    _, gapped = dl.DLataset.from_tfrecords(tmp_path / "out/train", False, keys="action").iterator()
    assert gapped["_frame_index"].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    "change, kept, message",
    [
        (lambda e: {FROM: 0.0, TO: 0.4} if e["episode_index"] == 1 else {}, [2], "episode 0 too"),
        # By its length, episode 0 reaches into episode 1, and either entry may be the wrong one.
        (lambda e: {FROM: 0.1} if e["episode_index"] == 0 else {}, [2], "episode 1 too"),
    ],
)
def test_no_episode_takes_the_frames_of_another(tmp_path, capsys, change, kept, message):
    root = write_lerobot(tmp_path / "in", "v3.0", [4] * 3)
    edit_entries(root, change)
    episodes = converted("lerobot", root, tmp_path / "out", "--on-error", "skip")
    assert_frames_fit_rows(episodes, [FOURS[n] for n in kept])
    assert message in capsys.readouterr().err


def test_files_that_were_swapped(tmp_path, capsys):
    root = write_lerobot(tmp_path / "in", "v2.1", [4, 4])
    shutil.copy(root / "rows/0/01.parquet", root / "rows/0/00.parquet")
    assert convert("lerobot", root, tmp_path / "out") == 1
    assert "Other rows have the episode_index 1" in capsys.readouterr().err


def test_tasks_that_differ_from_those_listed_are_pointed_out(tmp_path, capsys):
    root = write_lerobot(tmp_path / "in", "v3.0", [2], None)
    edit_entries(root, lambda _: {"tasks": [TASKS[0]]})
    converted("lerobot", root, tmp_path / "out")
    assert "other tasks than meta/episodes lists" in capsys.readouterr().err


@pytest.mark.parametrize(
    "info",
    [
        {"is_depth_map": True},
        {"video.is_depth_map": True, "video.depth_max": 2.0, "video.shift": 0.5},
        {"is_depth_map": True, "video.depth_min": 0.5, "video.use_log": False},
    ],
)
def test_depth_video_gives_millimetres(tmp_path, info):
    root = write_lerobot(tmp_path / "in", "v3.0", [2, 1])
    low, high = info.get("video.depth_min", 0.01), info.get("video.depth_max", 10)
    shift = info.get("video.shift", 3.5)
    scale = (lambda d: np.log(d + shift)) if info.get("video.use_log", True) else (lambda d: d)
    codes = np.random.default_rng(0).integers(0, 4096, (3, 64, 66), np.uint16)
    write_deep_clip(root / f"films/{CAMERA}/0/0.mp4", codes)
    edit_features(root, {CAMERA: {"dtype": "video", "info": info}})
    episodes = converted("lerobot", root, tmp_path / "out", "--format", "rlds")
    found = decoded(np.concatenate([episode[IMAGES] for episode in episodes]))
    assert found.dtype == np.uint16
    # By LeRobot's formula for encoding, each code lies within half a millimetre of the result.
    below, above = (
        4095 * (scale((found + half) / 1000) - scale(low)) / (scale(high) - scale(low))
        for half in (-0.501, 0.501)
    )
    assert ((below <= codes) & (codes <= above)).all()


@pytest.mark.parametrize(
    "values, info",
    [
        (np.uint16([[0, 1000], [1002, 65535]]), {}),
        (np.float32([[np.nan, 1], [1.002, 70]]), {"is_depth_map": True}),
        (np.float32([[0, 1000], [1002, 65535]]), {"is_depth_map": True, "depth_unit": "mm"}),
    ],
)
def test_tiff_depth_gives_millimetres(tmp_path, values, info):
    root = write_lerobot(tmp_path / "in", "v3.0", [2], None)
    cell = {CAMERA: {"bytes": encode(values, "TIFF"), "path": "frame-000000.tiff"}}
    edit_table(root / "rows/0/0.parquet", lambda rows: [row | cell for row in rows])
    edit_features(root, {CAMERA: {"dtype": "image", "info": info}})
    (episode,) = converted("lerobot", root, tmp_path / "out")
    expected = np.uint16([[[0, 1000], [1002, 65535]]] * 2)
    assert_array_equal(decoded(episode[IMAGES]), expected, strict=True)


def test_language_columns_and_subtasks(tmp_path):
    root = write_lerobot(tmp_path / "in", "v3.0", [2, 1, 1], None)
    said = {"role": "user", "content": 'Halt, "jetzt" öffnen', "timestamp": 0.5, "camera": None}
    added = [
        {"language_persistent": [said] * n, "language_events": [], "subtask_index": n - 1}
        for n in (0, 2, 1, 0)
    ]
    for path in root.glob("rows/0/*"):
        edit_table(path, lambda rows: [row | added[row["index"]] for row in rows])
    edit_features(root, {"language_persistent": {"dtype": "language"}})
    write(
        root / "meta/subtasks.parquet", pa.table({"subtask_index": [1, 0], "subtask": ["b", "a"]})
    )
    episodes = converted("lerobot", root, tmp_path / "out", "--format", "rlds")
    for key in ("language_persistent", "language_events"):
        found = [json.loads(text) for episode in episodes for text in episode[key]]
        assert found == [row[key] for row in added]
    assert [text for e in episodes for text in e["subtask"]] == [b"", b"b", b"a", b""]
    write(root / "meta/subtasks.parquet", pa.table({"other": [1]}))
    assert len(converted("lerobot", root, tmp_path / "without", "--drop", "subtask*")) == 3


@pytest.mark.parametrize("group_size", [7, 1000])
def test_each_row_is_read_once(tmp_path, monkeypatch, group_size):
    root = write_lerobot(tmp_path / "in", "v3.0", [3] * 20, None)
    table = pa.concat_tables(pq.read_table(root / f"rows/0/{n}.parquet") for n in range(10))
    shutil.rmtree(root / "rows/0"), (root / "rows/0").mkdir()
    pq.write_table(table, root / "rows/0/0.parquet", row_group_size=group_size)
    edit_entries(root, lambda _: {"data/file_index": 0})
    tables = []

    def counted(read):
        return lambda *args, **kwargs: tables.append(read(*args, **kwargs)) or tables[-1]

    for name in ("read", "read_row_group", "read_row_groups"):
        monkeypatch.setattr(pq.ParquetFile, name, counted(getattr(pq.ParquetFile, name)))
    episodes = converted("lerobot", root, tmp_path / "out")
    assert_frames_fit_rows(episodes, np.arange(60).reshape(20, 3).tolist())
    assert sum(len(table) for table in tables if "action" in table.column_names) == 60


def test_a_stopped_conversion_notices_new_task_texts(tmp_path):
    root = write_lerobot(tmp_path / "in", "v2.1", [1, 1, 1], None)
    last = root / "rows/1/02.parquet"
    whole = last.read_bytes()
    write(last, b"cut")
    assert convert("lerobot", root, tmp_path / "out", "--shard-size", 1) == 1
    write(last, whole)
    write(root / "meta/tasks.jsonl", (root / "meta/tasks.jsonl").read_text().replace("die", "eine"))
    episodes = converted("lerobot", root, tmp_path / "out", "--shard-size", 1)
    assert episodes[1]["language_instruction"][0].decode() == "öffne eine Tür"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name, cameras", [("lerobot_v21", 1), ("lerobot_v3", 2)])
def test_real_datasets_equal_an_independent_read(real_data, tmp_path, name, cameras):
    root = real_data / "raw" / name
    episodes = converted("lerobot", root, tmp_path, "--skip-missing", "--workers", 2)
    found = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    table = pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))
    for key, values in table.to_pydict().items():
        assert found[key.replace(".", "/")].tolist() == values
    assert all(len(set(episode["episode_index"])) == 1 for episode in episodes)

    folders = {path for path in root.glob("videos/**/*.*") if path.is_dir()}
    assert len(folders) == cameras
    for folder in folders:
        images, row = found[folder.name.replace(".", "/")], 0
        for path in sorted(folder.rglob("*.mp4")):
            with av.open(str(path)) as clip:
                for frame in clip.decode(video=0):
                    # The same encoder gives the same bytes only for the very same frame.
                    pixels = np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
                    assert images[row] == simplejpeg.encode_jpeg(pixels, 95, "RGB", "420")
                    row += 1
        assert row == len(images) == len(table)


def test_real_metadata_that_is_not_of_its_version(real_data, tmp_path, capsys):
    assert convert("lerobot", real_data / "raw/lerobot_v3_droid", tmp_path, "--skip-missing") == 1
    assert "does not follow LeRobot v3.0: it lacks the columns" in capsys.readouterr().err
