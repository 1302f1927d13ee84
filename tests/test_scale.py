"""Reading by the file, on several processes, and among ranks, against one episode at a time."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lerobot_dataset
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from recordings import frame_numbers, write_lerobot
from test_writing_runs import needs_beam

import dlimp as dl
from dlimp._cli import main
from dlimp._formats.lerobot import source as lerobot
from dlimp._formats.source import Source
from dlimp._media import packets
from dlimp._prepared.prepare import Preparer
from dlimp._table import reading
from dlimp._write import local

pytestmark = pytest.mark.filterwarnings("ignore:dlimp")
# Each changes one column of the row with the index 7, in the second episode.
ODDITIES = {
    "none": ("index", 7),
    "a gap": ("frame_index", 40),
    "a late row": ("timestamp", 2.3 / lerobot_dataset.FPS),
    "a row with no frame": ("timestamp", 9),
    "another task": ("task_index", 3),
    "an unknown task": ("task_index", 10**6),
    "a row of another episode": ("episode_index", 0),
    "a missing number": ("index", None),
}


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    monkeypatch.setattr("dlimp._base.storage.is_settled", lambda stamp: True)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_reading_by_the_file_changes_nothing(version, oddity, tmp_path, monkeypatch):
    lerobot_dataset.write(root := tmp_path / "data", version, range(4), 5)
    key, value = ODDITIES[oddity]
    for path in root.glob("data/*/*"):
        rows = (table := pq.read_table(path)).to_pylist()
        rows = [row | {key: value} if row["index"] == 7 else row for row in rows]
        pq.write_table(pa.Table.from_pylist(rows, table.schema), path)

    def table(name):
        return dl.FrameTable.from_path(root, on_error="skip", cache_dir=tmp_path / name)

    reads = counting(monkeypatch, Source, "read")
    quick = table("quick")
    assert bool(reads) == (oddity != "none")
    monkeypatch.delattr(lerobot, "plain")
    np.testing.assert_equal(quick[:], table("slow")[:])


def test_a_frame_takes_under_150_bytes(tmp_path):
    lerobot_dataset.write(tmp_path / "data", "v3.0", range(20), 300)
    table = dl.FrameTable.from_path(tmp_path / "data").save(tmp_path / "table")
    assert (tmp_path / "table/frames.table").stat().st_size < 150 * len(table)


def test_only_appended_videos_are_scanned(tmp_path, monkeypatch):
    lerobot_dataset.write(tmp_path, "v2.1", range(3), 5)
    dl.FrameTable.from_path(tmp_path)
    lerobot_dataset.write(tmp_path, "v2.1", range(3, 4), 5)
    packets._index_at.cache_clear()
    scans = counting(monkeypatch, packets, "_scan")
    assert dl.FrameTable.from_path(tmp_path)[:]["index"].tolist() == [*range(20)]
    assert [os.path.basename(path) for (path,) in scans] == ["episode_000003.mp4"] * 3


def reword_a_task(root, table):
    (path,) = root.glob("meta/tasks.*")
    if path.suffix == ".jsonl":
        return path.write_text(path.read_text().replace('"task 1"', '"other"'))
    rows = pq.read_table(path).to_pylist()
    pq.write_table(pa.Table.from_pylist([rows[0], rows[1] | {"task": "other"}, *rows[2:]]), path)


def edit_an_action(root, table):
    rows = (old := pq.read_table(path := min(root.glob("data/*/*")))).to_pylist()
    rows[0]["action"][0] = 99
    pq.write_table(pa.Table.from_pylist(rows, old.schema), path)


def damage_the_table(root, table):
    action = next(column for column in table._columns if column.path == ("action",))
    with open(table._store.path, "r+b") as file:
        file.seek(table._store.description["sections"][action.section][0])
        file.write(b"damage")


@pytest.mark.parametrize(
    ("version", "options", "change", "read"),
    [
        ("v3.0", {}, None, [4, 5, 6]),
        ("v2.1", {}, None, [4, 5, 6]),
        ("v2.1", {"resize": {"*wrist": 8}}, None, [4, 5, 6]),
        ("v2.1", {"rotate": 180}, None, [4, 5, 6]),
        ("v2.1", {}, edit_an_action, [0, 1, 4, 5, 6]),
        ("v3.0", {}, edit_an_action, [0, 1, 4, 5, 6]),
        ("v2.1", {}, reword_a_task, range(7)),
        ("v3.0", {}, reword_a_task, range(7)),
        ("v3.0", {}, damage_the_table, range(7)),
    ],
)
def test_an_append_reads_only_what_changed(version, options, change, read, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PART_EPISODES", 2)
    monkeypatch.setattr(lerobot_dataset, "PER_FILE", 2)
    lerobot_dataset.write(root := tmp_path / "data", version, range(4), 5)
    before = dl.FrameTable.from_path(root, **options)
    lerobot_dataset.write(root, version, range(4, 7), 5)
    if change:
        change(root, before)
    reads = counting(monkeypatch, Source, "read_many")
    table = dl.FrameTable.from_path(root, **options)
    assert sorted(index for _, part in reads for index in part) == list(read)
    monkeypatch.delattr(lerobot, "plain")
    fresh = dl.FrameTable.from_path(root, cache_dir=tmp_path / "fresh", **options)
    assert table._digest == fresh._digest
    np.testing.assert_equal(table[:], fresh[:])


@pytest.mark.parametrize("images", ["video", "png"])
def test_a_dataset_that_dlimp_appends_to(images, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PART_EPISODES", 2)
    random, root = np.random.default_rng(0), tmp_path / "data"
    for day in range(3):
        episodes = [
            {
                "action": random.normal(size=(length, 2)).astype(np.float32),
                "image": random.integers(0, 256, (length, 32, 32, 3), np.uint8),
                "language_instruction": f"day {day}",
                "traj_metadata": {"score": random.random()},
            }
            for length in (1, 3 + day)
        ]
        dl.write_lerobot(episodes, new := tmp_path / f"day{day}", fps=10, image_format=images)
        flags = ["--append", "--workers=0", *["--image-format=png"] * (images == "png")]
        assert main(["convert", "lerobot", str(new), str(root), "--format=lerobot", *flags]) == 0
        reads = counting(monkeypatch, Source, "read_many")
        table = dl.FrameTable.from_path(root)
        assert not any(0 in part for _, part in reads) or day < 2
        fresh = dl.FrameTable.from_path(root, cache_dir=tmp_path / str(day))
        assert table._digest == fresh._digest
        np.testing.assert_equal(table[:], fresh[:])


def test_describing_opens_one_episode(tmp_path, monkeypatch):
    lerobot_dataset.write(tmp_path, "v2.1", range(6), 5)
    scans, report = counting(monkeypatch, packets, "_scan"), dl.describe(tmp_path)
    assert (report["num_frames"], report["is_estimate"], len(scans)) == (30, False, 3)
    images = [one for field in report["fields"] for one in field["images"]]
    assert [(one["shape"], one["num_episodes"]) for one in images] == [([16, 16, 3], 6)] * 3


def test_processes_give_what_one_does(tmp_path, monkeypatch, capsys):
    lerobot_dataset.write(root := tmp_path / "data", "v2.1", range(6), 8)
    next(root.rglob("episode_000004.mp4")).write_bytes(b"damaged")
    monkeypatch.setattr(reading, "_PART_EPISODES", 2)
    monkeypatch.setattr("loky.cpu_count", lambda: 3)
    pools, found = counting(monkeypatch, local, "_processes"), []
    for seconds in (1000, 0):
        monkeypatch.setattr(local, "_SECONDS_ALONE", seconds)
        table = dl.FrameTable.from_path(root, on_error="skip", cache_dir=tmp_path / str(seconds))
        status = main(["verify", str(root), "--suspects", str(listed := tmp_path / "list")])
        found.append([repr(table), status, capsys.readouterr().out, listed.read_text()])
    assert found[0] == found[1] and len(pools) == 2 and "episode 4" in found[1][2]


@pytest.mark.parametrize(("job", "options"), [(reading._Reader, {}), (Preparer, {"resize": 32})])
def test_ranks_share_the_work(job, options, tmp_path, monkeypatch):
    root = write_lerobot(tmp_path / "data", "v2.1", [2] * 8)
    done, work, both = [], job.__call__, threading.Barrier(2, timeout=60)

    def noted(self, item):
        done.append((threading.get_ident(), json.dumps(item[0])))
        # Neither goes on until the other has begun, and the helper then gets ahead.
        if sum(thread == done[-1][0] for thread, _ in done) == 1:
            both.wait()
            time.sleep(0.5 * (item[0] == 0))
        return work(self, item)

    monkeypatch.setattr(job, "__call__", noted)
    monkeypatch.setattr(reading, "_PART_EPISODES", 1)
    monkeypatch.setattr(
        local, "outcomes", lambda f, tasks, *_, **__: ((t, f(t.item)) for t in tasks)
    )
    with ThreadPoolExecutor(2) as ranks:
        tables = list(ranks.map(lambda _: dl.FrameTable.from_path(root, **options), range(2)))
    assert tables[0]._store.path == tables[1]._store.path and len(done) < 12
    (batch,) = dl.Loader(tables[1], 16, shuffle=False, epochs=1, recipe=dl.Recipe())
    assert batch["action"][:, 0].tolist() == [*range(16)]
    assert options or frame_numbers(batch["observation"]["images"]["top"]) == [*range(16)]


@needs_beam
def test_beam_prepares_the_same_images(tmp_path, monkeypatch):
    root = write_lerobot(tmp_path / "data", "v2.1", [2, 3])
    expected = dl.FrameTable.from_path(root, resize=8, cache_dir=tmp_path / "local")
    monkeypatch.setattr("dlimp._write.ranks.own_cores", lambda: 1)
    here = counting(monkeypatch, Preparer, "unpacked")
    table = dl.FrameTable.from_path(root, resize=8, runner="DirectRunner")
    assert repr(table) == repr(expected) and len(here) == 2
