"""Numbers that point at texts keep them, and version 2.1 is as its readers need it.

The files are read with pyarrow, PyAV and Pillow, in the way that GR00T and openpi read them.
"""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from recordings import CAMERA, FPS, convert, decoded, frame_numbers, write, write_lerobot

import dlimp as dl
from dlimp._formats.opening import open_dataset

LABEL, VALIDITY = "annotation.human.task", "annotation.human.validity"
MODALITY = {
    "state": {"corner": {"start": 0, "end": 2, "original_key": "action.matrix"}},
    "action": {"x": {"start": 0, "end": 1}, "y": {"start": 1, "end": 2, "absolute": False}},
    "video": {"top": {"original_key": CAMERA}},
    "annotation": {"human.task": {}, "human.validity": {}},
}
V21 = ["--format", "lerobot", "--lerobot-version", "2.1"]
QUIET = {"fps": FPS, "version": "2.1", "workers": 0, "progress": False}


def meta(root, name):
    return json.loads((root / "meta" / name).read_text())


def lines(root, name):
    return [json.loads(line) for line in (root / "meta" / name).read_text().splitlines()]


def rows_of(root):
    return [pq.read_table(path).to_pydict() for path in sorted(root.glob("data/*/*.parquet"))]


def texts_of(root, column):
    """The first of each episode."""
    tasks = {row["task_index"]: row["task"] for row in lines(root, "tasks.jsonl")}
    return [tasks[rows[column][0]] for rows in rows_of(root)]


def write_labelled(root, tasks, subtasks, first=0):
    """An episode for each task but "valid", whose steps go through the subtasks."""
    own = [number for number, text in tasks.items() if text != "valid"]
    (valid,) = tasks.keys() - own
    write_lerobot(root, "v2.1", [3] * len(own), codec=None)
    for episode, number in enumerate(own):
        table = pq.read_table(path := root / f"rows/{episode // 2}/{episode:02d}.parquet")
        added = {"task_index": [number] * 3, LABEL: [number] * 3, VALIDITY: [valid] * 3}
        added |= {"subtask_index": [0, 1, -1], "id": [first + episode] * 3}
        table = table.drop_columns("task_index")
        for name, values in added.items():
            table = table.append_column(name, [values])
        pq.write_table(table, path)
    info = meta(root, "info.json")
    info["features"] |= {name: {"dtype": "int64", "shape": [1]} for name in added}
    write(root / "meta/info.json", info)
    listed = ({"task_index": number, "task": text} for number, text in tasks.items())
    write(root / "meta/tasks.jsonl", "".join(f"{json.dumps(row)}\n" for row in listed))
    write(root / "meta/subtasks.parquet", pa.table({"subtask_index": [0, 1], "subtask": subtasks}))
    return write(root / "meta/modality.json", MODALITY).parents[1]


@pytest.fixture
def days(tmp_path):
    monday = write_labelled(tmp_path / "monday", {0: "lift", 1: "valid", 2: "pour"}, ["a", "b"])
    return monday, write_labelled(tmp_path / "friday", {0: "valid", 3: "stir"}, ["c", "a"], 2)


def assert_merged(root):
    assert texts_of(root, LABEL) == texts_of(root, "task_index") == ["lift", "pour", "stir"]
    assert texts_of(root, VALIDITY) == ["valid"] * 3
    subtasks = pq.read_table(root / "meta/subtasks.parquet").to_pydict()
    assert subtasks["subtask_index"] == [0, 1, 2]
    steps = [[n < 0 or subtasks["subtask"][n] for n in r["subtask_index"]] for r in rows_of(root)]
    assert steps == [["a", "b", True], ["a", "b", True], ["c", "a", True]]
    assert meta(root, "modality.json") == MODALITY


@pytest.mark.parametrize("way", ["merged", "appended", "by way of rlds"])
def test_texts_outlast_a_merge(tmp_path, days, way):
    out, between = tmp_path / "out", tmp_path / "between"
    if way == "merged":
        assert convert("auto", *days, out, *V21) == 0
    elif way == "appended":
        assert [convert("auto", day, out, *V21, "--append") for day in days] == [0, 0]
    else:
        assert [convert("auto", d, between, "--format", "rlds", "--append") for d in days] == [0, 0]
        assert dl.describe(between)["texts"]["subtask_index"] == {"0": "a", "1": "b", "2": "c"}
        assert convert("auto", between, out, *V21) == 0
    assert_merged(out)


def test_labels_and_groups_follow_the_edits(tmp_path, days):
    flags = ["--rename", "action=command", "--rename", "annotation/human/task=label"]
    out = tmp_path / "out"
    flags += ["--drop", "observation", "--exclude", 0, "--instruction", "tip"]
    assert convert("auto", days[0], tmp_path / "once", "--format", "lerobot", *flags) == 0
    assert convert("auto", tmp_path / "once", out, *V21) == 0
    assert (texts_of(out, "label"), texts_of(out, VALIDITY)) == (["tip"], ["valid"])
    assert lines(out, "episodes.jsonl")[0]["tasks"] == ["tip", "valid"]
    assert meta(out, "modality.json") == MODALITY | {
        "action": {n: e | {"original_key": "command"} for n, e in MODALITY["action"].items()},
        "video": {},
        "annotation": {"human.task": {"original_key": "label"}, "human.validity": {}},
    }


def test_the_writers_keep_the_texts_of_a_pipeline_or_refuse(tmp_path, days):
    monday, friday = (dl.DLataset.from_path(day, shuffle=False) for day in days)
    dl.write_lerobot(monday.skip(1), tmp_path / "out", **QUIET)
    assert texts_of(tmp_path / "out", LABEL) + texts_of(tmp_path / "out", VALIDITY) == [
        "pour",
        "valid",
    ]
    for episodes, message in [
        (monday.concatenate(friday), "stand for other texts"),
        (list(monday.iterator()), "whose texts are not known here"),
    ]:
        with pytest.raises(ValueError, match=message):
            dl.write_lerobot(episodes, tmp_path / "other", **QUIET)


def test_groups_that_disagree_are_not_merged(tmp_path, days, capsys):
    write(days[1] / "meta/modality.json", MODALITY | {"action": {"x": {"start": 1, "end": 2}}})
    assert convert("auto", *days, tmp_path / "out", *V21) == 1
    assert "The action 'x' of meta/modality.json" in capsys.readouterr().err


def test_a_modality_file_of_ones_own_is_never_lost(tmp_path, days):
    out = tmp_path / "out"
    for day in days:
        (day / "meta/modality.json").unlink()
    assert convert("auto", days[0], out, *V21) == 0
    own = write(out / "meta/modality.json", '{"video": {"later": {}}}')
    assert convert("auto", days[1], out, *V21, "--append") == 0
    assert convert("auto", days[1], out, *V21, "--overwrite") == 0
    assert own.read_text() == '{"video": {"later": {}}}'


def test_the_real_dataset_of_gr00t(real_data, tmp_path):
    source = real_data / "raw/lerobot_v2"
    assert convert("auto", source, tmp_path, *V21, "--skip-missing") == 0
    for column in ("annotation.human.action.task_description", VALIDITY, "task_index"):
        assert texts_of(tmp_path, column) == texts_of(source, column)
    assert meta(tmp_path, "modality.json") == meta(source, "modality.json")
    assert lines(tmp_path, "episodes.jsonl") == lines(source, "episodes.jsonl")
    figures = meta(tmp_path, "stats.json")["action"].values()
    assert {len(figure) for figure in figures} == {44}


@pytest.mark.exhaustive_but("libx264")
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "libvpx-vp9"])
def test_a_file_of_version_2_holds_its_own_frames_and_no_others(tmp_path, codec):
    source = write_lerobot(tmp_path / "in", "v3.0", [3, 4, 5, 5], codec)
    assert convert("auto", source, tmp_path / "out", *V21) == 0
    found = []
    for path in sorted((tmp_path / "out").rglob("*.mp4")):
        with av.open(str(path), options={"ignore_editlist": "1"}) as clip:
            stripes = (f.to_ndarray(format="gray")[32, 4::8] > 125 for f in clip.decode(video=0))
            found.append([np.packbits(bits)[0] for bits in stripes])
    assert found == [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9, 10, 11], [12, 13, 14, 15, 16]]


def test_version_2_has_only_what_its_lerobot_reads(tmp_path):
    deep, events = np.full((2, 8, 8, 1), 40_000, np.uint16), json.dumps([{"role": "user"}])
    episode = {"depth": deep, "ids": deep, "image": np.full((2, 8, 8, 1), 51, np.uint8)}
    episode |= {"blob": [b"\xff", b"\0"], "language_events": [events] * 2, "task": "go"}
    dl.write_lerobot([episode], tmp_path, **QUIET)
    (rows,) = rows_of(tmp_path)
    for key in ("depth", "ids"):
        image = Image.open(io.BytesIO(rows[key][0]["bytes"]))
        assert (image.mode, image.getpixel((0, 0))) == ("I", 40_000)
    assert isinstance(rows["blob"][0], str) and rows["language_events"][0] == events
    assert lines(tmp_path, "episodes_stats.jsonl")[0]["stats"]["image"]["mean"] == [[[0.2]]] * 3

    ours = {c.key: c.rows for c in open_dataset(tmp_path).source().read(0).columns}
    assert all(np.array_equal(decoded(ours[key]), deep[..., 0]) for key in ("depth", "ids"))
    assert (
        ours["blob"].tolist() == episode["blob"] and ours["language_events"][0] == events.encode()
    )


@pytest.mark.parametrize("column", ["frame_index", "timestamp"])
@pytest.mark.parametrize("to", ["lerobot", "tfrecord"])
def test_a_gap_outlasts_a_conversion(tmp_path, column, to):
    root, steps = write_lerobot(tmp_path / "in", "v2.1", [4], codec=None), np.array([0, 1, 50, 51])
    rows = pq.read_table(path := root / "rows/0/00.parquet")
    values = steps if column == "frame_index" else np.float32(steps / FPS)
    pq.write_table(rows.set_column(rows.column_names.index(column), column, [values]), path)
    assert convert("auto", root, tmp_path / "out", "--format", to) == 0
    episode = open_dataset(tmp_path / "out").source().read(0)
    assert episode.steps.tolist() == steps.tolist()
    (camera,) = (column for column in episode.columns if "top" in column.key)
    assert frame_numbers(camera.rows) == [0, 1, 2, 3]


def test_a_gap_that_a_pipeline_made_is_written_too(tmp_path):
    episode = {"x": np.arange(3), "_frame_index": np.array([4, 5, 9]), "task": "go"}
    dl.write_lerobot([episode], tmp_path, **QUIET)
    assert rows_of(tmp_path)[0]["frame_index"] == [0, 1, 5]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_rows_that_the_metadata_does_not_list_stop_a_conversion(tmp_path, capsys, version):
    root = write_lerobot(tmp_path / "in", version, [2, 2], codec=None)
    write(root / "meta/info.json", meta(root, "info.json") | {"total_episodes": 1})
    if version == "v3.0":
        (root / "meta/episodes/chunk-000/file-001.parquet").unlink()
    else:
        write(root / "meta/episodes.jsonl", lines(root, "episodes.jsonl")[0])
    assert convert("auto", root, tmp_path / "out") == 1
    assert "does not list 1 episode(s) with rows" in (error := capsys.readouterr().err)
    assert "--skip-missing" in error
    assert convert("auto", root, tmp_path / "out", "--skip-missing") == 0
