"""Today's code writes the bytes that version 1 of each format had, whatever its classes hold."""

import dataclasses
import json
from pathlib import Path

import pytest

import dlimp as dl
from dlimp._base.schema import Encoding, Field

FIXTURES = Path(__file__).parent / "fixtures"


def grown(cls):
    """`cls` as a later release might have it."""
    return dataclasses.make_dataclass(cls.__name__, [("added", int, 7)], bases=(cls,), frozen=True)


@pytest.fixture(params=["as they are", "with one more field"])
def classes(request, monkeypatch):
    if request.param != "as they are":
        monkeypatch.setattr("dlimp._tf.images.decode.Encoding", grown(Encoding))
        monkeypatch.setattr("dlimp._base.episodes.Field", grown(Field))


def test_the_digest_of_a_table_with_images(classes):
    episodes = dl.DLataset.from_tfrecords(FIXTURES / "table-v1", False, seed=0, lazy=True)
    table = episodes.traj_map(lambda t: {"image": t["image"], "x": t["x"]}).to_table()
    assert repr(table) == "FrameTable(5 frames, 2 episodes, 59e8198495d8590c)"
    state = json.loads((FIXTURES / "states-v1.json").read_text())["position"]
    frames = dl.DLataset.from_tables(table, seed=0, epochs=1).iterator()
    frames.load_state_dict(state["state"])
    assert [frame["x"] for frame in frames] == state["rest"]


def test_the_manifest_and_an_unfinished_write(classes, tmp_path):
    options = {"workers": 0, "shard_episodes": 2}
    with pytest.raises(ValueError, match="Episode 2"):
        dl.write_tfrecords(range(3), tmp_path, load=lambda n: {"x": [[0, 1][n], 7]}, **options)
    for stored in (FIXTURES / "draft-v2").iterdir():
        assert (tmp_path / ".dlimp-unfinished" / stored.name).read_bytes() == stored.read_bytes()
    dl.write_tfrecords(range(3), tmp_path, load=lambda n: {"x": [n, 7]}, **options)
    for stored in (FIXTURES / "tfrecords-v1").iterdir():
        assert (tmp_path / stored.name).read_bytes() == stored.read_bytes()
