"""`from_path` with `resize` or `image_format`, and the cache behind it."""

import collections
import gzip
import os
import shutil
import time
from pathlib import Path

import forks
import h5py
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from recordings import decoded, frame_numbers, numbered_frame, psnr, write_lerobot
from recordings import write_numbered_clip as write_numbered
from test_sources import KINDS, NUMBERS, arrays, write_sample

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli import main
from dlimp._media import images, resizing
from dlimp._prepared import prepare
from dlimp._prepared.cache import held

TOP = "observation/images/top"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """In this process, and with files that count as settled at once."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr("dlimp._base.storage._TICK_SECONDS", -1)
    return tmp_path / "home/dlimp/prepared"


def flat(dataset):
    return [T.flatten_dict(episode) for episode in dataset.iterator()]


def files(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*.images")}


def load(root, **options):
    return dl.DLataset.from_path(root, **{"shuffle": False, "seed": 0, "resize": 32} | options)


def write_hdf5(path, first, count):
    with h5py.File(path, "a") as file:
        for n in range(first, first + count):
            file.create_group(f"data/demo_{n}").update(arrays([2 * n, 2 * n + 1]))
    return path


@pytest.mark.exhaustive_but("rlds", "hdf5")
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_images_change_in_any_format(kind, tmp_path):
    sample = write_sample(kind, tmp_path / "data")
    prepared = sample.load(seed=1, resize=(24, 40), image_format="raw")
    for ours, theirs in zip(flat(prepared), flat(sample.load(seed=1)), strict=True):
        frames, originals = ours.pop(sample.camera), theirs.pop(sample.camera)
        expected = T.process_images({"image": originals}, size=(24, 40))["image"]
        assert np.array_equal(decoded(frames), expected)
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[key], theirs[key]) for key in ours)
    table = sample.load(shuffle=False, seed=0, resize=16, lazy=True).to_table()
    frames = dl.DLataset.from_tables(table, shuffle=False, epochs=1)
    assert frame_numbers([frame[sample.camera] for frame in flat(frames)]) == list(range(14))
    assert T.flatten_dict(frames.map(T.decode_images).element_spec)[sample.camera].shape == (
        16,
        16,
        3,
    )


@pytest.mark.parametrize("kind", ["rlds", "tfrecord", "v3.0"])
def test_slices_and_shards_prepare_only_their_own(kind, tmp_path, cache):
    sample = write_sample(kind, tmp_path / "data")
    chosen = sample.load("train[1:]", False, episodes=[2, 0, 1], shard=(1, 2), resize=16)
    assert sample.numbers(chosen) == [NUMBERS[1], NUMBERS[2]]
    assert len(chosen) == len(files(cache)) == 2


@pytest.mark.exhaustive_but("native-jpeg-*")
@pytest.mark.parametrize(
    ("image_format", "start"), [("jpeg", b"\xff\xd8"), ("png", b"\x89P"), ("raw", b"BM")]
)
def test_formats_depth_and_missing_cameras(tmp_path, image_format, start, kernels):
    random = np.random.default_rng(0)
    photo = np.asarray(
        Image.fromarray(random.integers(0, 256, (5, 6, 3), np.uint8)).resize((45, 30))
    )
    jpeg, depth = tf.io.encode_jpeg(photo).numpy(), random.integers(0, 2**16, (2, 30, 45, 1), "u2")
    episodes = [
        {"image": [jpeg, b""], "wrist_image": [wrist] * 2, "depth": depth, "text": "BM"}
        for wrist in (b"", images.png(photo))
    ]
    path = dl.write_tfrecords(episodes, tmp_path / "data", workers=0)
    dataset = load(path, resize=None, image_format=image_format)
    assert flat(dataset)[1]["image"][0][:2] == flat(dataset)[1]["wrist_image"][0][:2] == start
    first, second = flat(dataset.frame_map(lambda x: T.decode_images(x, ["image", "depth"])))
    assert np.array_equal(first["image"], [tf.io.decode_image(jpeg), 0 * photo])
    assert np.array_equal(first["depth"], depth) and first["text"][0] == b"BM"
    assert first["wrist_image"].shape == (2, 30, 45, 3) and not first["wrist_image"].any()
    assert psnr(second["wrist_image"][0], photo) > (30 if image_format == "jpeg" else 100)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.integers(1, 40))
def test_raw_images_and_the_resize_against_tensorflow(height, width, rows, columns):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    raw = images.lossless(pixels)
    assert np.array_equal(tf.io.decode_image(raw), pixels)
    assert np.array_equal(T.process_images({"image": raw}, size=(height, width))["image"], pixels)
    expected = tf.image.resize(pixels, (rows, columns), "lanczos3", antialias=True).numpy()
    resized = resizing.for_storage(pixels, "image", (rows, columns), "stretch")
    assert np.abs(resized - expected.clip(0, 255)).max() <= 0.6


def test_a_cut_raw_image_is_an_error(kernels):
    with pytest.raises(tf.errors.InvalidArgumentError, match="decode_image"):
        raw = images.lossless(numbered_frame(1))[:-9]
        next(dl.DLataset.from_episodes([{"image": [raw]}]).frame_map(T.process_images).iterator())


def test_options_and_data_decide_what_is_reused(tmp_path, cache, monkeypatch):
    root = write_lerobot(tmp_path / "data", "v2.1", [3, 3])
    table = load(root, lazy=True).to_table()
    before = files(cache)
    with monkeypatch.context() as patch:
        patch.delattr(prepare, "_run")
        assert len(flat(load(root, resize=(32, 32), image_format="jpeg", keys=[TOP], seed=5))) == 2
    assert files(cache) == before
    for options in ({"resize": 16}, {"jpeg_quality": 50}, {"image_format": "png"}):
        load(root, **options)
    assert len(files(cache)) == 8

    (video,) = root.rglob("1.mp4")
    times = os.stat(video)
    write_numbered(video, [70, 80, 90])
    os.utime(video, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [frame_numbers(e[TOP]) for e in flat(load(root))] == [[0, 1, 2], [70, 80, 90]]
    assert len(files(cache)) == 9
    assert frame_numbers(table[3:]["observation"]["images"]["top"]) == [3, 4, 5]


def test_one_changed_pixel_is_noticed(tmp_path):
    path = write_hdf5(tmp_path / "a.hdf5", 0, 40)
    load(path, resize=None, image_format="raw")
    with h5py.File(path, "a") as file:
        file["data/demo_7/image"][1, 33, 9, 0] = 1
    assert decoded(flat(load(path, resize=None, image_format="raw"))[7]["image"])[1, 33, 9, 0] == 1


@pytest.mark.exhaustive_but("v3.0", "hdf5", "rlds")
@pytest.mark.parametrize("kind", ["v2.1", "v3.0", "hdf5", "rlds"])
def test_only_appended_episodes_are_prepared(kind, tmp_path, cache):
    def write(count):
        root = tmp_path / "data"
        shutil.rmtree(root, ignore_errors=True)
        if kind[0] == "v":
            return write_lerobot(root, kind, [2] * count, "libsvtav1")
        root.mkdir()
        if kind == "hdf5":
            return write_hdf5(root / "a.hdf5", 0, count)
        episodes = [arrays([2 * n, 2 * n + 1]) for n in range(count)]
        return dl.write_rlds(episodes, root, name="toy", workers=0)

    load(write(4))
    before = files(cache)
    episodes = flat(load(write(6)))
    assert [frame_numbers(e.get(TOP, e.get("image")))[0] for e in episodes] == [0, 2, 4, 6, 8, 10]
    assert len(files(cache)) == 6 and files(cache).items() > before.items()


def test_a_cleared_cache_gives_the_same_table_and_state(tmp_path, cache, capsys):
    root, other = (write_lerobot(tmp_path / name, "v3.0", [4, 4]) for name in ("a", "b"))
    table = load(root, lazy=True).to_table(tmp_path / "table")
    load(other, image_format="raw")
    assert main(["verify", str(tmp_path / "table")]) == 0
    assert main(["cache"]) == 0
    listing = capsys.readouterr().out
    assert "2 episode(s), jpeg, quality 95, 32x32" in listing and str(other) in listing
    size = sum(file.stat().st_size for file in cache.glob("b-*/*"))
    assert f"{size / 1000:.1f} kB  2 episode(s), raw, 32x32" in listing

    assert main(["cache", "--clear", "nothing"]) == 1
    assert main(["cache", "--clear", str(root)]) == 0
    assert [path.name[0] for path in cache.iterdir()] == ["b"]
    with pytest.raises(FileNotFoundError, match="prepare it again"):
        dl.FrameTable.open(tmp_path / "table")
    elsewhere = load(root, lazy=True, cache_dir=tmp_path / "mine").to_table()
    assert repr(elsewhere) == repr(table)
    moved = dl.FrameTable.open(tmp_path / "table", root=tmp_path / "mine")
    assert frame_numbers(moved[:]["observation"]["images"]["top"]) == list(range(8))

    (tmp_path / "mine/index").mkdir()
    assert main(["cache", "--clear", "--cache-dir", str(tmp_path / "mine")]) == 0
    assert main(["cache", "--clear"]) == 0
    assert not files(tmp_path) and (tmp_path / "mine/index").exists()


def test_damage_to_the_cache_is_mended_or_named(tmp_path, cache):
    root = write_lerobot(tmp_path / "data", "v2.1", [3, 3, 3])
    expected = [list(e[TOP]) for e in flat(load(root))]
    first, second, third = files(cache)
    first.unlink()
    second.write_bytes(second.read_bytes()[:-20])
    assert [list(e[TOP]) for e in flat(load(root))] == expected
    next(cache.rglob("catalog.json")).write_text('{"digest": 1')
    assert [list(e[TOP]) for e in flat(load(root))] == expected
    third.write_bytes(third.read_bytes()[:400] + b"???" + third.read_bytes()[403:])
    with pytest.raises(tf.errors.OpError, match=third.name):
        flat(load(root))


def test_a_bad_episode_is_named_or_skipped(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1", [2, 2, 2])
    write_numbered(next(root.rglob("1.mp4")), [9])
    with pytest.raises(ValueError, match=r"Episode 1 .*1\.mp4.*on_error"):
        load(root)
    with pytest.warns(UserWarning, match="Episode 1"):
        episodes = flat(load(root, on_error="skip"))
    assert [(e["_traj_index"][0], frame_numbers(e[TOP])) for e in episodes] == [
        (0, [0, 1]),
        (2, [4, 5]),
    ]


def test_the_disk_is_checked_first_and_is_never_an_episodes_fault(tmp_path, cache, monkeypatch):
    root = write_lerobot(tmp_path / "data", "v2.1", [5, 5])
    with monkeypatch.context() as patch:
        usage = collections.namedtuple("Usage", "free")(20_000)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(OSError, match=r"need about 31\.3 kB .* 20\.0 kB is free"):
            load(root, image_format="raw")
        assert not files(cache)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("dlimp._formats.records.framing.framed", full)
    with pytest.raises(OSError, match=r"No space.*\.images"):
        load(root, on_error="skip")


def test_mistaken_options(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1", [2])
    for options, message in [
        ({"resize": {"*wrist*": 8}}, "matches no image"),
        ({"resize": "224"}, "resize takes"),
        ({"resize": 0}, "whole number"),
        ({"image_format": "jpg"}, "image_format must be"),
        ({"jpeg_quality": 0}, "jpeg_quality"),
        ({"cache_dir": "ram://cache"}, "local or mounted"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(root, **options)
    with pytest.warns(UserWarning, match="Nothing is prepared"):
        assert len(flat(load(root, keys="action"))) == 1
    with pytest.warns(UserWarning, match="does nothing without"):
        load(root, resize=None, cache_dir=tmp_path)


def test_compressed_records_and_resuming_a_stream(tmp_path):
    (tmp_path / "zipped").mkdir()
    for shard in write_sample("tfrecord", tmp_path / "data").path.glob("*.tfrecord"):
        (tmp_path / "zipped" / shard.name).write_bytes(gzip.compress(shard.read_bytes()))
    for root in (tmp_path / "zipped", write_lerobot(tmp_path / "lerobot", "v3.0", [3, 4, 2])):
        first, second = (load(root, shuffle=True).repeat().flatten().iterator() for _ in "ab")
        for _ in range(20):
            next(first)
        second.load_state_dict(first.state_dict())
        for _ in range(10):
            a, b = T.flatten_dict(next(first)), T.flatten_dict(next(second))
            assert (
                frame_numbers([a.get(TOP, a.get("image"))]) == [a["action"][0]] == [b["action"][0]]
            )


@pytest.mark.exhaustive
def test_ranks_share_the_work_and_go_on_after_a_kill(tmp_path, cache):
    root = write_lerobot(tmp_path / "data", "v2.1", [4] * 40)
    script = (
        f"import dlimp as dl; dl.DLataset.from_path({str(root)!r}, resize=900, image_format='png')"
    )
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "2"}
    with forks.start("-c", script, env=environment) as killed:
        while len(files(cache)) < 2 and killed.poll() is None:
            time.sleep(0.01)
        killed.kill()
    kept = files(cache)
    assert 2 <= len(kept) < 40
    ranks = [forks.start("-c", script, env=environment) for _ in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert len(files(cache)) == 40 and files(cache).items() > kept.items()
    assert not list(cache.rglob("*.partial"))
    (last,) = flat(load(root, resize=900, image_format="png", episodes=[39]))
    assert frame_numbers(last[TOP]) == [156, 157, 158, 159]


def test_a_stored_cache_still_opens():
    (stored,) = held(Path(__file__).parent / "fixtures/prepared-v1")
    (entry,) = stored.read_catalog()[1].values()
    assert stored.find(entry.takes["image"].key) == entry.takes["image"]
    table = dl.FrameTable.open(stored.folder + "/../../table", root=stored.folder)
    assert frame_numbers(table[:]["image"]) == [5, 6]


def test_real_rlds(real_data):
    options = {"split": "train[:2]", "shuffle": False, "seed": 0}
    path = real_data / "rlds/bridge_dataset"
    process = lambda x: T.process_images(x, "observation/image*", size=(64, 64))  # noqa: E731
    ours = flat(load(path, resize=64, image_format="raw", **options).frame_map(process))
    for a, b in zip(
        ours, flat(dl.DLataset.from_rlds(path, **options).frame_map(process)), strict=True
    ):
        assert a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def test_statistics_open_no_video(tmp_path, monkeypatch):
    dataset = dl.DLataset.from_path(write_lerobot(tmp_path / "data", "v3.0", [3, 4, 5]))
    monkeypatch.delattr("dlimp._media.packets._index_at")
    statistics = dl.compute_statistics(dataset, "action")
    assert (statistics["num_transitions"], statistics["num_trajectories"]) == (12, 3)
    assert statistics["action"]["mean"].tolist() == [5.5, -5.5]
