import contextlib
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import forks
import numpy as np
import pytest
import tensorflow as tf
from factories import (
    F,
    assert_same,
    copy_of,
    encode,
    firsts,
    flip_byte,
    noise,
    numbered_episodes,
    numbered_records,
    raw,
    record_starts,
    write_records,
    write_with_tfds,
)
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp import transforms as T
from dlimp._base import references
from dlimp._cli import main
from dlimp._formats.records import index
from dlimp._formats.records.strip import ImageStripper, MalformedRecordError

IMAGES = [encode(noise(8, 8, 3, seed=n), kind) for n, kind in enumerate(["PNG", "JPEG"] * 2)]


def everything(dataset):
    return list(dataset.iterator())


def with_images(folder, shards=1):
    for n in range(shards):
        records = [{"id": np.int64([n] * 4), "image": IMAGES[n % 2 :] + IMAGES[: n % 2]}] * 2
        write_records(folder / f"{n}.tfrecord", records)
    return folder


@pytest.fixture
def scans(monkeypatch):
    """The names of the shards that get indexed."""
    names, build = [], index.Index._build

    def counted(self, path, *arguments):
        names.append(os.path.basename(path))
        build(self, path, *arguments)

    monkeypatch.setattr(index.Index, "_build", counted)
    return names


@pytest.mark.exhaustive_but("native-arguments0", "fallback-arguments1")
@pytest.mark.parametrize(
    "arguments", [{}, {"split": "train[3:17]+val", "shard": (1, 2), "decode_tensors": True}]
)
def test_fetching_gives_what_the_plain_loader_does(builder, kernels, arguments):
    def load(lazy):
        return dl.DLataset.from_rlds(builder, seed=3, lazy=lazy, **arguments)

    assert load(True).element_spec == load(False).element_spec
    assert len(load(True).fetch()) == len(load(False))
    assert_same(everything(load(True).fetch().repeat(2)), everything(load(False).repeat(2)))
    observation = everything(load(True))[0]["observation"]
    assert {len(s) for key in ("image", "depth", "range") for s in observation[key]} == {52}


@pytest.mark.exhaustive_but("native")
def test_references_survive_transforms_at_any_rank(builder, kernels):
    def run(lazy):
        episodes = dl.DLataset.from_rlds(builder, seed=0, lazy=lazy).filter(
            lambda t: t["_len"][0] > 2
        )
        episodes = episodes.traj_map(lambda t: T.window(t, {"observation": [-1, 0]}, fill=0))
        frames = episodes.flatten().shuffle(20, seed=0).batch(3).fetch()
        return everything(frames.map(lambda b: T.decode_images(b, ["image", "depth"])))

    assert_same(run(True), run(False))


@pytest.mark.exhaustive_but("native")
def test_every_way_that_records_hold_images(tmp_path, kernels):
    record = {
        "tensor": [[IMAGES[0], b""], [IMAGES[1], IMAGES[2]]],
        "list": raw(*IMAGES[:2]),
        "one": raw(IMAGES[3]),
        "text": "BM is no image, nor is \0",
        "numbers": np.frombuffer(IMAGES[0][:16], np.uint8).reshape(2, 8),
    }
    path = write_records(tmp_path / "a.tfrecord", [record])
    lazy = dl.DLataset.from_tfrecords(path, seed=0, lazy=True)
    assert_same(everything(lazy.fetch()), everything(dl.DLataset.from_tfrecords(path, seed=0)))
    (stripped,) = everything(lazy)
    assert [len(s) for s in [*stripped["tensor"].flat, *stripped["list"], *stripped["one"]]] == [
        52,
        0,
    ] + [52] * 6
    pairs = lazy.map(lambda t: (t["one"][0], tf.RaggedTensor.from_tensor(t["tensor"]))).fetch()
    one, ragged = next(iter(pairs))
    assert one == IMAGES[3] and ragged.to_list() == record["tensor"]


def test_packed_numbers_that_begin_like_an_image(tmp_path):
    features = F.FeaturesDict(
        {"steps": F.Dataset({"x": F.Tensor(shape=(4,), dtype=np.uint8, encoding="bytes")})}
    )
    steps = [{"x": np.uint8([0xFF, 0xD8, 0xFF, 1])}]
    builder = write_with_tfds(tmp_path, {"train": [{"steps": steps}]}, features)
    episodes = dl.DLataset.from_rlds(builder, lazy=True, decode_tensors=True)
    assert firsts(episodes, "x") == [[0xFF, 0xD8, 0xFF, 1]]


@pytest.mark.exhaustive_but("native")
def test_stored_text_cannot_name_another_file(tmp_path, kernels):
    victim = dl.DLataset.from_tfrecords(with_images(tmp_path / "victim"), lazy=True)
    stolen = everything(victim)[0]["image"][0]
    forged = write_records(
        tmp_path / "b.tfrecord", [{"id": np.int64([9] * 4), "image": [stolen] * 4}]
    )

    def load(lazy):
        return dl.DLataset.from_tfrecords(forged, shuffle=False, lazy=lazy)

    for episodes in (load(False), load(True), load(True).fetch(), load(True).concatenate(victim)):
        assert everything(episodes.fetch())[0]["image"][0] == stolen
    assert load(True).to_table()[0]["image"] == stolen
    with pytest.raises(ValueError, match="'image' holds references that no lazy loader"):
        load(False).to_table()
    inside = dl.DLataset.from_tensors(load(False)).flat_map(lambda episodes: episodes)
    assert everything(inside.fetch())[0]["image"][0] == stolen
    beyond = stolen[:24] + b"f" * 12 + stolen[36:]
    assert everything(victim.map(lambda _: beyond).fetch())[0] == beyond


@pytest.mark.exhaustive_but("native-*0")
@pytest.mark.parametrize(
    "joined",
    [
        lambda parts: dl.DLataset.from_tensor_slices(parts).interleave(lambda d: d, 1),
        lambda parts: dl.DLataset(tf.data.Dataset.from_tensor_slices(parts).flat_map(lambda d: d)),
        lambda parts: dl.DLataset.range(1).flat_map(lambda _: parts[0].concatenate(parts[1])),
    ],
)
def test_loaders_inside_other_datasets_are_fetched(builder, joined, kernels):
    def load(lazy):
        return joined(
            [dl.DLataset.from_rlds(builder, s, seed=0, lazy=lazy) for s in ("val", "train[:2]")]
        )

    expected = everything(load(False))
    assert_same(everything(load(True).fetch()), expected)
    assert_same(load(True).to_table().episode(-1)["observation"], expected[-1]["observation"])


def test_later_passes_read_no_shard(tmp_path):
    episodes = dl.DLataset.from_tfrecords(with_images(tmp_path / "data"), lazy=True)
    (tmp_path / "data/0.tfrecord").unlink()
    assert firsts(episodes, "id") == [0, 0]


def test_the_index_is_kept_elsewhere_and_notices_changes(tmp_path, scans):
    folder = with_images(tmp_path / "data", 3)

    def ids():
        return firsts(
            dl.DLataset.from_tfrecords(folder, False, lazy=True, index_dir=tmp_path / "i"), "id"
        )

    assert ids() == ids() == [0, 0, 1, 1, 2, 2] and len(scans) == 3
    assert len(os.listdir(folder)) == 3
    before = (folder / "0.tfrecord").stat()
    shutil.copyfile(folder / "2.tfrecord", folder / "0.tfrecord")
    os.utime(folder / "0.tfrecord", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids() == [2, 2, 1, 1, 2, 2] and scans[3:] == ["0.tfrecord"]
    assert len(list((tmp_path / "i").rglob("*.records"))) == 3


def test_a_touched_shard_leaves_a_running_job_its_index(tmp_path):
    running = dl.DLataset.from_tfrecords(with_images(tmp_path), lazy=True)
    os.utime(tmp_path / "0.tfrecord", (1, 1))
    dl.DLataset.from_tfrecords(tmp_path, lazy=True)
    assert firsts(running, "id") == [0, 0]


def test_writers_store_images_and_never_references(tmp_path):
    lazy = dl.DLataset.from_tfrecords(with_images(tmp_path / "data"), lazy=True)
    images = lazy.map(lambda t: {"image": t["image"][::2]})
    written = dl.write_tfrecords(images, tmp_path / "out", workers=0)
    assert everything(dl.DLataset.from_tfrecords(written))[0]["image"].tolist() == IMAGES[::2]
    with pytest.raises(ValueError, match=r"'image'.*fetch\(\)"):
        dl.write_tfrecords(everything(images), tmp_path / "other", workers=0)


def test_eight_at_once_scan_each_shard_once(tmp_path, scans):
    paths = [str(path) for path in with_images(tmp_path / "data", 6).iterdir()]
    with ThreadPoolExecutor(8) as pool:
        found = list(
            pool.map(lambda _: index.Index(tmp_path / "i", (), True).ensure(paths), range(8))
        )
    assert all(one == found[0] for one in found) and len(found[0]) == len(scans) == 6


def test_a_killed_build_resumes(tmp_path, scans):
    folder = with_images(tmp_path / "data", 4)
    script = """
import os, signal, sys
import dlimp as dl
from dlimp._formats.records import index
index._SHARDS_AT_ONCE, calls, strip = 1, [], index.ImageStripper.strip
def fatal(*arguments):
    calls.append(1)
    return os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 6 else strip(*arguments)
index.ImageStripper.strip = fatal
dl.DLataset.from_tfrecords(sys.argv[1], lazy=True)
"""
    assert forks.run("-c", script, folder).returncode == -signal.SIGKILL
    lazy = dl.DLataset.from_tfrecords(folder, seed=0, lazy=True)
    assert sorted(scans) == ["2.tfrecord", "3.tfrecord"]
    assert_same(everything(lazy.fetch()), everything(dl.DLataset.from_tfrecords(folder, seed=0)))


def test_damaged_shards_are_named_or_skipped(builder, tmp_path):
    folder, shards = copy_of(builder, tmp_path / "copy")
    flip_byte(shards[0], record_starts(shards[0])[2] + 400)
    os.truncate(shards[1], record_starts(shards[1])[3])
    with pytest.raises(ValueError, match=f"Record 2 of {shards[0]}.*on_error"):
        dl.DLataset.from_rlds(folder, lazy=True)
    with pytest.raises(ValueError, match=f"Record 3 of {shards[1]}"):
        dl.DLataset.from_rlds(folder, "train[3:]", lazy=True)
    shards[3].unlink()

    def load(lazy):
        return dl.DLataset.from_rlds(folder, shuffle=False, seed=0, on_error="skip", lazy=lazy)

    with pytest.warns(UserWarning, match="Skipped"):
        assert_same(everything(load(True).fetch()), everything(load(False)))


def test_a_shard_that_changes_under_a_running_job(tmp_path, kernels):
    path = with_images(tmp_path / "data") / "0.tfrecord"
    episodes = dl.DLataset.from_tfrecords(path, lazy=True).fetch()
    flip_byte(path, path.read_bytes().index(IMAGES[1]) + 50)
    with pytest.raises(tf.errors.OpError, match=f"{path} is damaged at byte"):
        everything(episodes)
    path.unlink()
    with pytest.raises(tf.errors.OpError, match=str(path)):
        everything(episodes)


def test_a_damaged_index_is_rebuilt_or_named(tmp_path, scans):
    def load():
        return dl.DLataset.from_tfrecords(tmp_path / "data", lazy=True, index_dir=tmp_path / "i")

    with_images(tmp_path / "data")
    load()
    (records,) = (tmp_path / "i").rglob("*.records")
    os.truncate(records, 20)
    assert firsts(load(), "id") == [0, 0] and len(scans) == 2
    flip_byte(records, 40)
    with pytest.raises(tf.errors.OpError, match=f"from its index, {records}. Delete"):
        everything(load())


def test_containers_without_byte_ranges(tmp_path):
    packed = write_records(tmp_path / "a.tfrecord.gz", numbered_records([0]), "GZIP")
    with pytest.raises(ValueError, match=r"a.tfrecord.gz is compressed.*gunzip"):
        dl.DLataset.from_tfrecords(packed, lazy=True)
    builder = write_with_tfds(tmp_path, {"train": numbered_episodes(1)}, file_format="array_record")
    with pytest.raises(ValueError, match=r"array_record.*dlimp convert rlds"):
        dl.DLataset.from_rlds(builder, lazy=True)


def test_a_remote_file_system(tmp_path):
    local = with_images(tmp_path) / "0.tfrecord"
    remote = f"ram://{tmp_path.name}/0.tfrecord"
    with tf.io.gfile.GFile(remote, "wb") as file:
        file.write(local.read_bytes())
    episodes = dl.DLataset.from_tfrecords(remote, shuffle=False, lazy=True)
    assert everything(episodes.fetch())[1]["image"].tolist() == IMAGES
    assert episodes.to_table()[4:]["image"].tolist() == IMAGES


def test_the_index_command(builder, tmp_path, scans, capsys):
    assert main(["index", str(builder.data_dir), "--index-dir", str(tmp_path)]) == 0
    assert "28 episodes in 8 shards" in capsys.readouterr().out
    dl.DLataset.from_rlds(builder, "val", lazy=True, index_dir=tmp_path)
    assert len(scans) == 8


@given(
    st.dictionaries(
        st.text(max_size=3), st.lists(st.sampled_from(IMAGES) | st.binary(), max_size=3)
    ),
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=2),
)
def test_slimming_agrees_with_protobuf(strings, changes):
    features = tf.train.Features(feature={key: raw(*values) for key, values in strings.items()})
    record = tf.train.Example(features=features).SerializeToString()
    stripped = tf.train.Example.FromString(ImageStripper("0" * 16, (), False).strip(record, 0))

    def restored(string):
        if not references.parse(string):
            assert string not in IMAGES
            return string
        return record[int(string[24:36], 16) :][: int(string[36:44], 16)]

    found = {
        k: list(map(restored, f.bytes_list.value)) for k, f in stripped.features.feature.items()
    }
    assert found == strings

    damaged = bytearray(record + b"\0")
    for place, byte in changes:
        damaged[place % len(damaged)] = byte
    with contextlib.suppress(MalformedRecordError):
        assert len(ImageStripper("0" * 16, (), True).strip(bytes(damaged), 0)) <= 20 * len(damaged)


def test_ctrl_c_ends_the_wait_for_an_index_lock(tmp_path):
    folder, cache = with_images(tmp_path / "data"), tmp_path / "index"
    dl.DLataset.from_tfrecords(folder, lazy=True, index_dir=cache)
    (note,) = cache.rglob("*.json")
    note.unlink()
    lock = filelock.FileLock(note.with_name("lock"), thread_local=False)
    # A shell starts background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt = threading.Timer(1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    # So that a wait which ignores the signal fails the test, and does not hang it.
    rescue = threading.Timer(30, lock.release)
    with lock:
        interrupt.start(), rescue.start()
        with pytest.raises(KeyboardInterrupt):
            dl.DLataset.from_tfrecords(folder, lazy=True, index_dir=cache)
        rescue.cancel()
        assert lock.is_locked
