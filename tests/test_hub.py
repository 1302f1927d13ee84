"""`hf://datasets/...`, through the real client against a mock on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import mock_hub
import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from recordings import write_lerobot
from test_sources import KINDS, write_sample

import dlimp as dl
from dlimp._cli import main

URL = "hf://datasets/lab/pick"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with mock_hub.served() as served:
        monkeypatch.setattr(constants, "ENDPOINT", served.url)
        template = f"{served.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        as_new_host(monkeypatch, tmp_path / "host")
        yield served


def as_new_host(monkeypatch, home):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hf"))


@pytest.fixture
def pick(hub, tmp_path):
    hub.push("lab/pick", folder := write_lerobot(tmp_path / "pick", "v2.1", [3, 5, 2, 4]))
    return folder


def assert_same(url, local, *arguments, **options):
    tables = [dl.FrameTable.from_path(path, *arguments, **options) for path in (url, local)]
    np.testing.assert_equal(tables[0][:], tables[1][:])
    return tables[0]


def data_sent(hub):
    return sorted(Path(name).name for name in hub.sent if "meta/" not in name)


@pytest.mark.exhaustive_but("rlds", "tfrecord", "v3.0", "npz", "hdf5", "video", "zarr", "sqlite3")
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_reads_as_from_a_disk(hub, kind, tmp_path):
    sample = write_sample(kind, tmp_path / "data")
    hub.push("lab/pick", sample.path, below="arm/")
    table = assert_same(f"{URL}/arm", sample.path, episodes=[1], **sample.arguments)
    assert table.name.startswith("lab/pick/arm")
    if kind not in ("tfrecord", "hdf5", "zarr"):
        last = str(next(sample.path.rglob(sample.last)).relative_to(sample.path))
        assert not any(name.endswith(last) for name in hub.sent)
    assert_same(f"{URL}/arm", sample.path, **sample.arguments)
    assert len(hub.sent) == len(set(hub.sent))
    assert main(["verify", f"{URL}/arm", *sample.flags]) == 0


def test_only_the_chosen_files_are_fetched(hub, pick, recwarn):
    assert assert_same(URL, pick, "train[2:]", keys="action").name == "lab/pick"
    assert data_sent(hub) == ["02.parquet", "03.parquet"]
    assert main(["stats", URL]) == 0 and not any(name.endswith(".mp4") for name in hub.sent)
    hub.sent.clear()
    first = assert_same(URL, pick, episodes=[1])
    assert data_sent(hub) == ["1.mp4"]
    assert_same(URL, pick, resize=8)
    assert repr(dl.FrameTable.from_path(URL, episodes=[1])) == repr(first)
    assert not [one for one in recwarn if "dlimp" in str(one.message)]


def test_rows_are_found_where_the_metadata_is_wrong(hub, tmp_path):
    folder = write_lerobot(tmp_path / "pick", "v3.0", [3, 5, 2, 4])
    rows = pq.read_table(first := folder / "rows/0/0.parquet")
    pq.write_table(rows.slice(0, 3), first)
    pq.write_table(rows.slice(3), first.with_name("7.parquet"))
    hub.push("lab/pick", folder)
    assert len(assert_same(URL, folder, episodes=[1])) == 5


def test_the_streaming_loaders_and_the_commands(hub, pick, builder, tmp_path, capsys):
    hub.push("lab/rlds", builder.data_dir)
    assert len(list(dl.DLataset.from_rlds("hf://datasets/lab/rlds", "val"))) == 5
    assert not any("train" in name for name in hub.sent)
    hub.push("lab/records", write_sample("tfrecord", tmp_path / "records").path)
    for end, count in {"": 4, "/2.tfrecord": 1, "/*.tfrecord": 4}.items():
        assert len(list(dl.DLataset.from_tfrecords(f"hf://datasets/lab/records{end}"))) == count
    assert dl.describe(URL)["num_frames"] == 14
    assert "lab/pick@" in dl.DLataset.from_path(URL, seed=0).iterator().state_dict()["hub"][0]
    flags = ["--workers=0", f"--exclude={URL}=0"]
    assert main(["convert", "auto", URL, str(tmp_path / "out"), *flags]) == 0
    assert dl.describe(tmp_path / "out")["num_frames"] == 11
    assert main(["preview", URL, "-o", str(tmp_path / "a.html")]) == 0
    assert main(["convert", "auto", str(pick), URL]) == 1 and "hf upload" in capsys.readouterr().err


def test_a_moved_tag_changes_no_run(hub, pick, tmp_path, monkeypatch):
    tagged = hub.push("lab/pick", pick, "v2.1")
    hub.push("lab/pick", other := write_lerobot(tmp_path / "other", "v2.1", [6, 2]), "main")
    assert_same(f"{URL}@main", other)
    table = assert_same(URL, pick).save(tmp_path / "table")
    next(iter(loader := dl.Loader(table, 2, seed=0)))
    state = json.loads(json.dumps(loader.state_dict()))
    hub.push("lab/pick", other, "v2.1")
    with pytest.raises(ValueError, match=f"It read {URL}@{tagged}"):
        dl.Loader(assert_same(URL, other), 2).load_state_dict(state)
    expected = next(iter(loader))
    shutil.rmtree(tmp_path / "host")
    as_new_host(monkeypatch, tmp_path / "second host")
    for again in (dl.FrameTable.open(tmp_path / "table"), dl.FrameTable.from_path(state["hub"][0])):
        (resumed := dl.Loader(again, 2)).load_state_dict(state)
        np.testing.assert_equal(next(iter(resumed)), expected)


def test_what_was_fetched_opens_offline(hub, pick, monkeypatch):
    assert_same(URL, pick, episodes=[0, 1])
    hub.faults = [503] * 99
    with pytest.warns(UserWarning, match="from the cache"):
        assert_same(URL, pick, episodes=[0, 1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(URL, pick, episodes=[1], keys="action")
    for url in (URL, "hf://datasets/lab/other"):
        with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
            dl.FrameTable.from_path(url)


@pytest.mark.parametrize(
    ("url", "access", "message"),
    [
        (f"{URL}s", None, "Check its name"),
        (URL, "private", "If it is private, log in"),
        (URL, "gated", "gated. Ask for access"),
        (f"{URL}@v9", None, "no such branch, tag or commit"),
        (f"{URL}/arm", None, "holds .*'meta'"),
        (f"{URL}/videos/../..", None, "must be like"),
        ("hf://lab/pick", None, "must be like hf://datasets/"),
        ("lab/pick", None, f"give it as {URL}"),
    ],
)
def test_errors_give_the_fix(hub, pick, url, access, message, monkeypatch, tmp_path):
    hub.access["lab/pick"] = access
    with pytest.raises((OSError, ValueError), match=message):
        dl.FrameTable.from_path(url)
    if access:
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        assert_same(URL, pick).save(tmp_path / "table")
        assert not any(b"hf_secret" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.filterwarnings("ignore:.*limits how fast")
@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [("/api/", 429, "rate limit"), ("1.mp4", 429, "rate limit"), ("GET /data", "cut", "again")],
)
def test_faults_end_in_the_right_data_or_an_error(hub, pick, target, fault, message):
    hub.target, hub.faults = target, [fault] * 10**4
    with pytest.raises(ConnectionError, match=message):
        dl.FrameTable.from_path(URL)
    hub.faults = [fault] * 2
    assert_same(URL, pick)
    assert not hub.faults


def test_a_damaged_cache_is_fetched_again(hub, pick, tmp_path):
    assert_same(URL, pick)
    first, second = list((tmp_path / "host/hf").rglob("*.mp4"))[:2]
    first.resolve().unlink()
    second.write_bytes(b"cut")
    assert_same(URL, pick)


def test_a_full_disk_is_noticed_first(hub, pick, monkeypatch):
    dl.FrameTable.from_path(URL, keys="action")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"needs .* where 1.0 kB is free.*HF_HUB_CACHE"):
        dl.FrameTable.from_path(URL)
    assert not any(name.endswith(".mp4") for name in hub.sent)


def test_a_new_process_describes_a_dataset_from_its_metadata(hub, pick):
    command = [sys.executable, "-m", "dlimp", "inspect", URL, "--json"]
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(pick.parent / "hf"), "HF_HUB_OFFLINE": "0"}
    report = json.loads(subprocess.check_output(command, env=os.environ | own))
    assert report | {"path": 0} == dl.describe(pick) | {"path": 0} and len(data_sent(hub)) == 2
