"""How `from_tfrecords` uses the manifest."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from factories import firsts, record_starts

import dlimp as dl
from dlimp._formats.records import framing


@pytest.fixture
def folder(tmp_path):
    """Three episodes in two shards, as version 1 stores them."""
    return Path(shutil.copytree(Path(__file__).parent / "fixtures/tfrecords-v1", tmp_path / "set"))


def xs(path, **options):
    return firsts(dl.DLataset.from_tfrecords(path, shuffle=False, **options), "x")


def edit(folder, change):
    path = folder / "dlimp-manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_version_1_is_read_without_a_scan(folder, monkeypatch):
    monkeypatch.delattr(framing, "_walk")
    assert xs(folder) == xs(folder / "*.tfrecord") == [0, 1, 2]


def test_a_folder_reads_the_same_without_it(folder):
    (folder / "dlimp-manifest.json").unlink()
    assert xs(folder) == [0, 1, 2]


def test_a_missing_shard_is_named(folder):
    (folder / "1.tfrecord").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks 1 .* 1\.tfrecord"):
        xs(folder)
    assert xs(folder / "*.tfrecord") == [0, 1]


@pytest.mark.filterwarnings("ignore:dlimp")
def test_a_cut_between_records_is_noticed(folder):
    shard = folder / "0.tfrecord"
    shard.write_bytes(shard.read_bytes()[: record_starts(shard)[1]])
    with pytest.raises(tf.errors.OpError, match=r"0\.tfrecord"):
        xs(folder)
    with pytest.warns(UserWarning, match=r"1\.tfrecord has 0 bytes"):
        (folder / "1.tfrecord").write_bytes(b"")
        assert xs(folder, on_error="skip") == [0]


def test_a_count_that_is_too_low_loses_nothing_in_silence(folder):
    edit(folder, lambda manifest: manifest["shards"][0].update(episodes=1))
    with pytest.raises(tf.errors.OpError, match=r"0\.tfrecord"):
        xs(folder)


def test_compressed_and_added_shards_are_read(folder):
    (folder / "0.tfrecord.gz").write_bytes(gzip.compress((folder / "0.tfrecord").read_bytes()))
    (folder / "0.tfrecord").rename(folder / "2.tfrecord")
    with pytest.warns(UserWarning, match=r"2\.tfrecord are not in its manifest"):
        assert xs(folder) == [0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"finished": False}, "has not finished"),
        ({"version": 2}, "has version 2.* Upgrade"),
        ({"shards": [{}]}, "manifest.json is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_used(folder, change, message):
    edit(folder, lambda manifest: manifest.update(change))
    for path in (folder, folder / "0.tfrecord"):
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            xs(path)
