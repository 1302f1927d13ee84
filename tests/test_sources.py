"""One contract for every format: as an `EpisodeSource`, through `from_path`, and in commands."""

import json
import pickle
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from factories import firsts
from recordings import (
    Bag,
    convert,
    frame_numbers,
    numbered_frame,
    read_back,
    write_lerobot,
    write_numbered_clip,
    write_zarr,
)

import dlimp as dl
from dlimp._base.sources import Options
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._formats.registry import IN_PLACE
from dlimp._formats.source import EpisodeError
from dlimp.transforms import flatten_dict

# Each step has a number, which its frame shows, and the action `[number, -number]`.
LENGTHS = [3, 5, 2, 4]
NUMBERS = [[0, 1, 2], [3, 4, 5, 6, 7], [8, 9], [10, 11, 12, 13]]


def arrays(numbers):
    frames = np.stack([numbered_frame(number) for number in numbers])
    return {"action": np.float32([[n, -n] for n in numbers]), "image": frames}


@dataclass
class Sample:
    format: str
    path: Path
    # A glob on the file that holds the last episode, and no other.
    last: str
    camera: str = "image"
    has_actions: bool = True
    arguments: dict = field(default_factory=dict)
    flags: tuple = ()

    def source(self):
        return open_dataset(self.path, None, Options(**self.arguments)).source()

    def load(self, *arguments, **options):
        return dl.DLataset.from_path(self.path, *arguments, **self.arguments, **options)

    def numbers(self, dataset):
        return [frame_numbers(flatten_dict(e)[self.camera]) for e in dataset.iterator()]

    def files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


def write_sample(kind, root):
    root.mkdir()
    episodes = [arrays(numbers) for numbers in NUMBERS]
    if kind == "rlds":
        dl.write_rlds(episodes, root, name="toy", workers=0, shard_episodes=1)
        return Sample(kind, root, "*00003-of-*")
    if kind == "tfrecord":
        dl.write_tfrecords(episodes, root, workers=0, shard_episodes=1)
        return Sample(kind, root, "*3*.tfrecord")
    if kind[0] == "v" and kind != "video":
        write_lerobot(root, kind[:4], LENGTHS, None if "images" in kind else "libx264")
        last = {"v2.1": "3.mp4", "v3.0": "1.mp4", "v2.0 images": "03.parquet"}[kind]
        return Sample("lerobot", root, last, "observation/images/top")
    for n, episode in enumerate(episodes):
        if kind == "npz":
            np.savez_compressed(root / f"{n}.npz", **episode)
        elif kind == "npy":
            steps = zip(*episode.values(), strict=True)
            np.save(root / f"{n}.npy", [dict(zip(episode, step, strict=True)) for step in steps])
        elif kind == "hdf5":
            with h5py.File(root / f"{n}.hdf5", "w") as file:
                file.update(episode)
        elif kind == "video":
            write_numbered_clip(root / f"{n}.mp4", NUMBERS[n])
        elif kind == "zarr" and n in (0, 3):
            ends = np.cumsum(LENGTHS[n : n + 3])
            write_zarr(root / f"{n}.zarr", arrays(np.concatenate(NUMBERS[n : n + 3])), ends)
        elif kind != "zarr":
            bag = Bag(kind)
            for step, number in enumerate(NUMBERS[n]):
                bag.joints(step / 10, b=-number, a=number)
                bag.image(step / 10, numbered_frame(number))
            bag.write(root / str(n))
    if kind in ("ros1", "sqlite3", "mcap"):
        topics = {"topics": {"action": "/joints", "image": "/camera"}, "reference": "/camera"}
        flags = ("--topic=action=/joints", "--topic=image=/camera", "--reference=/camera")
        return Sample("rosbag", root, "3.*", arguments=topics, flags=flags)
    if kind == "video":
        return Sample(kind, root, "3.mp4", "observation/image", has_actions=False)
    last = "3.zarr/data/image/0.0.0.0" if kind == "zarr" else "3.*"
    return Sample("numpy" if kind[:2] == "np" else kind, root, last)


KINDS = ["rlds", "tfrecord", "v2.0 images", "v2.1", "v3.0", "npz", "npy", "hdf5", "video", "zarr"]
KINDS += ["ros1", "sqlite3", "mcap"]


@pytest.fixture(scope="module", params=KINDS)
def sample(request, tmp_path_factory):
    made = write_sample(request.param, tmp_path_factory.mktemp("sample") / "data")
    before = made.files()
    yield made
    assert made.files() == before


@pytest.fixture
def damaged(sample, tmp_path):
    copy = replace(sample, path=Path(shutil.copytree(sample.path, tmp_path / "data")))
    (file,) = copy.path.rglob(copy.last)
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:12] + b"\7" * (size - 12))
    return copy


def columns(episode):
    return {column.key: column.rows for column in episode.columns}


def test_every_format_is_under_contract(tmp_path):
    assert {write_sample(kind, tmp_path / kind).format for kind in KINDS} == set(IN_PLACE)


def test_schema_and_length(sample):
    source = sample.source()
    assert (source.format, len(source)) == (sample.format, 4)
    # TFRecords do not declare what their strings hold.
    encoding = source.schema.fields[sample.camera].encoding
    assert sample.format == "tfrecord" or encoding.shape == (64, 64, 3)
    assert source.schema.fields.keys() == columns(source.read(0)).keys()
    assert not sample.has_actions or source.schema.fields["action"].shape == (2,)


def test_reads_in_any_order_and_after_pickling(sample):
    for source in (sample.source(), pickle.loads(pickle.dumps(sample.source()))):
        for index in (2, 0, 3, 3, 1):
            episode = source.read(index)
            assert episode.length == LENGTHS[index]
            assert frame_numbers(columns(episode)[sample.camera]) == NUMBERS[index]
            if sample.has_actions:
                assert (columns(episode)["action"] == arrays(NUMBERS[index])["action"]).all()


def test_references_give_the_same_frames_in_any_order(sample):
    source = sample.source()
    lazy = [s for n in (3, 1) for s in columns(source.read(n, lazy=True))[sample.camera]]
    eager = [s for n in (3, 1) for s in columns(source.read(n))[sample.camera]]
    picks = [8, 0, 6, 6, 3]
    assert source.fetch([*(lazy[n] for n in picks), b""]) == [*(eager[n] for n in picks), b""]


@pytest.mark.exhaustive_but("tfrecord", "v*", "np*", "hdf5", "zarr", "ros1")
def test_keys(sample):
    assert list(columns(sample.source().read(1, [sample.camera]))) == [sample.camera]
    (episode, *_) = sample.load(keys=sample.camera).iterator()
    assert [key for key in flatten_dict(episode) if key[0] != "_"] == [sample.camera]
    with pytest.raises(ValueError, match="acton"):
        sample.load(keys=["acton"])


def test_damage_is_named_or_skipped(damaged):
    source = damaged.source()
    assert source.read(0).length == 3
    with pytest.raises(EpisodeError, match=re.escape(str(damaged.path))):
        source.read(3)
    with pytest.raises(Exception, match=re.escape(str(damaged.path))):
        list(damaged.load().iterator())
    assert main(["verify", str(damaged.path), *damaged.flags]) == 1


@pytest.mark.exhaustive_but("rlds", "v2.1", "v3.0", "npz", "hdf5", "video", "zarr", "mcap")
@pytest.mark.filterwarnings("ignore:dlimp.*(kipp|amaged)")
def test_skipping_keeps_the_others(damaged):
    assert damaged.numbers(damaged.load(shuffle=False, on_error="skip")) == NUMBERS[:3]


@pytest.mark.exhaustive_but("v3.0")
def test_order_shards_and_slices(sample):
    assert len(sample.load()) == 4
    epochs = list(sample.load(seed=1).repeat(4).iterator())
    order = [episode["_traj_index"][0] for episode in epochs]
    assert order == firsts(sample.load(seed=1, num_parallel_reads=1, lazy=True).repeat(4))
    assert [frame_numbers(flatten_dict(e)[sample.camera]) for e in epochs] == [
        NUMBERS[index] for index in order
    ]
    assert len({tuple(order[n : n + 4]) for n in range(0, 16, 4)}) > 1
    assert len({tuple(seed) for episode in epochs for seed in episode["_seed"]}) == 14 * 4
    shards = [firsts(sample.load(shard=(n, 3))) for n in range(3)]
    assert sorted(index for shard in shards for index in shard) == [0, 1, 2, 3]
    assert sample.numbers(sample.load("train[1:3]", False)) == NUMBERS[1:3]
    assert sample.numbers(sample.load(shuffle=False, episodes=[1, 3])) == NUMBERS[1::2]


@pytest.mark.exhaustive_but("rlds", "v2.0*", "v3.0", "npz", "hdf5", "video", "zarr", "mcap")
def test_a_table_of_references(sample, tmp_path):
    sample.load(shuffle=False, lazy=True).to_table(tmp_path / "t")
    frames = dl.DLataset.from_tables(dl.FrameTable.open(tmp_path / "t"), seed=0, epochs=1)
    (batch,) = frames.batch(14).iterator()
    steps = zip(batch["_traj_index"], batch["_frame_index"], strict=True)
    expected = [NUMBERS[episode][step] for episode, step in steps]
    assert frame_numbers(flatten_dict(batch)[sample.camera]) == expected and sorted(
        expected
    ) == list(range(14))


@pytest.mark.exhaustive_but("v3.0", "hdf5", "video", "zarr", "mcap")
def test_commands(sample, tmp_path, capsys):
    def run(command, *flags):
        capsys.readouterr()
        assert main([command, str(sample.path), *sample.flags, *map(str, flags)]) == 0
        return capsys.readouterr().out

    report = json.loads(run("inspect", "--json"))
    assert (report["format"], report["num_frames"]) == (sample.format, 14)
    assert report == dl.describe(sample.path, **sample.arguments)
    assert "64x64x3" in run("inspect")
    assert "4 episodes" in run("verify")
    assert "4 episodes" in run("index")
    run("preview", "-o", tmp_path / "page.html")
    assert "data:image" in (tmp_path / "page.html").read_text()
    if sample.has_actions:
        run("stats", "--keys", "action", "-o", tmp_path / "s.json")
        assert dl.Statistics.load(tmp_path / "s.json")["action"]["mean"].tolist() == [6.5, -6.5]
    assert convert("auto", sample.path, tmp_path / "out", *sample.flags) == 0
    assert [frame_numbers(e[sample.camera]) for e in read_back(tmp_path / "out")] == NUMBERS
