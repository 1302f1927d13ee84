"""Reading and writing `gs://` and `s3://`, against emulators on loopback."""

import gc
import gzip
import io
import itertools
import json
import os
import pickle
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import emulators
import filelock
import forks
import numpy as np
import pytest
import tensorflow as tf
from factories import encode, firsts, noise
from hypothesis import given
from hypothesis import strategies as st
from recordings import convert, write_npz_episodes, write_zarr
from test_sources import NUMBERS, arrays, write_sample

import dlimp as dl
from dlimp._base import buckets, clients, downloads, leases, storage
from dlimp._base.buckets import BucketError
from dlimp._cli import main
from dlimp._formats.records import containers, framing
from dlimp._media import packets
from dlimp._write.draft import Draft
from dlimp.transforms import flatten_dict

REFUSED = (BucketError, tf.errors.UnknownError)
only_gs = pytest.mark.parametrize("served", ["gs"], indirect=True, scope="module")
only_s3 = pytest.mark.parametrize("served", ["s3"], indirect=True, scope="module")
_numbers = itertools.count()


@pytest.fixture(scope="module", params=["gs", "s3"])
def served(request):
    # An iterator waits for its requests as it is freed, so no thread of the server may free one.
    gc.disable()
    try:
        with emulators.bucket(request.param) as front:
            yield front
    finally:
        gc.enable()


@pytest.fixture
def front(served, monkeypatch, tmp_path):
    # The clients would wait for half a minute between their tries.
    monkeypatch.setattr(clients, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(clients, "RETRIES", 3)
    monkeypatch.setattr(leases, "SECONDS", 1.5)
    served.reset()
    as_new_host(monkeypatch, tmp_path)
    yield served
    assert all(r.name.startswith(("/robots", "/absent", "/token")) for r in served.requests)
    gc.collect(0)
    buckets.caches.clear()


def as_new_host(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"host{next(_numbers)}"))
    buckets.forget()
    buckets.caches.clear()
    buckets._blocks.cache_clear()
    packets._index_at.cache_clear()


def put(front, local):
    return front.put(local, f"team/{next(_numbers)}/{local.name}")


def new_url(front):
    return f"{front.scheme}://{emulators.BUCKET}/team/{next(_numbers)}/out"


def contents(dataset):
    return [{k: v.tolist() for k, v in flatten_dict(e).items()} for e in dataset.iterator()]


def photo_episodes(count=6, steps=8):
    def episode(n):
        images = [encode(noise(96, 96, 3, seed=n * steps + step)) for step in range(steps)]
        return {"image": images, "action": np.full(steps, n, np.float32)}

    return [episode(n) for n in range(count)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Six records of 220 kB in three shards."""
    folder = tmp_path_factory.mktemp("photos") / "photos"
    dl.write_tfrecords(photo_episodes(), folder, workers=0, shard_episodes=2, progress=False)
    return folder


IMAGES = [image for episode in photo_episodes() for image in episode["image"]]
IMAGE_BYTES = sum(map(len, IMAGES))


def load(path, **options):
    return dl.DLataset.from_path(path, shuffle=False, seed=0, **options)


def images_of(table):
    frames = dl.DLataset.from_tables(table, seed=0, epochs=1).batch(4).iterator()
    found = {
        (int(b["_traj_index"][i]), int(b["_frame_index"][i])): b["image"][i]
        for b in frames
        for i in range(4)
    }
    return [found[key] for key in sorted(found)]


def assert_reads_like_the_disk(front, path, tmp_path):
    url = put(front, path)
    front.page_size = 2
    expected = contents(load(path))
    assert contents(load(url, cache_dir=tmp_path / "kept")) == expected
    table, local = (load(one, lazy=True).to_table() for one in (url, path))
    front.reset()
    np.testing.assert_equal(table[:], local[:])
    assert contents(load(url, cache_dir=tmp_path / "kept")) == expected
    assert front.sent() == 0
    return url


@pytest.mark.exhaustive_but("npz-gs", "zarr-gs")
@only_gs
@pytest.mark.parametrize("kind", ["tfrecord", "v2.0 images", "v2.1", "npz", "npy", "video", "zarr"])
def test_formats(front, kind, tmp_path):
    assert_reads_like_the_disk(front, write_sample(kind, tmp_path / "run[1] #2").path, tmp_path)


@pytest.mark.exhaustive_but("gs-hdf5", "s3-v3.0")
@pytest.mark.parametrize("kind", ["rlds", "v3.0", "hdf5"])
def test_formats_and_commands(front, kind, tmp_path):
    path = write_sample(kind, tmp_path / "data").path
    url = assert_reads_like_the_disk(front, path, tmp_path)
    assert dl.describe(url)["splits"] == dl.describe(path)["splits"]
    assert main(["verify", url]) == 0


@pytest.mark.exhaustive_but("zip-gs")
@only_gs
@pytest.mark.parametrize("layout", ["zip", "sharded"])
def test_other_zarr_layouts(front, layout, tmp_path):
    values, path = arrays(np.concatenate(NUMBERS)), tmp_path / "buffer.zarr"
    write_zarr(path, values, [3, 8, 14], 2 if layout == "zip" else 3)
    if layout == "zip":
        shutil.make_archive(path, "zip", path)
    else:
        zarr, image = pytest.importorskip("zarr", "3"), values["image"]
        sizes = {"chunks": (1, *image.shape[1:]), "shards": (7, *image.shape[1:])}
        zarr.create_array(path / "data/image", data=image, overwrite=True, **sizes)
    assert_reads_like_the_disk(
        front, path.with_suffix(".zarr.zip") if layout == "zip" else path, tmp_path
    )


@pytest.mark.exhaustive_but("rlds*")
@only_gs
@pytest.mark.parametrize("name", ["raw/lerobot_v3", "rlds/bridge_dataset"])
def test_real_data(front, real_data, name):
    url = put(front, real_data / name)
    remote, local = (load(one, lazy=True).to_table() for one in (url, real_data / name))
    rows = np.random.default_rng(0).integers(len(local), size=8)
    np.testing.assert_equal(remote[rows], local[rows])


@only_s3
def test_formats_that_need_a_disk(front, tmp_path):
    url = put(front, write_sample("mcap", tmp_path / "bags").path)
    with pytest.raises(ValueError, match=f"rosbag cannot be read from {url}. Copy or mount"):
        load(url)
    with pytest.raises(ValueError, match="0-of-1 is an ArrayRecord file"):
        containers.reader_for("array_record", [f"{url}/0-of-1"], salvage=False)


@pytest.mark.exhaustive_but("s3")
def test_a_table_fetches_little_but_its_images(front, photos):
    table = load(put(front, photos), lazy=True).to_table()
    # The index reads each shard once, and the fields are taken from first records.
    assert IMAGE_BYTES < front.sent() < 1.8 * IMAGE_BYTES
    front.reset()
    assert images_of(table) == IMAGES
    assert IMAGE_BYTES <= front.sent() < 1.01 * IMAGE_BYTES
    front.reset()
    assert table.episode(0)["image"].tolist() == IMAGES[:8] and len(front.requests) == 1


@only_gs
def test_counting_records_downloads_no_shard(front, photos, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/0.tfrecord").write_bytes((photos / "0.tfrecord").read_bytes() * 10)
    assert len(dl.DLataset.from_tfrecords(put(front, tmp_path / "bare"))) == 20
    assert front.sent() < 0.2 * (tmp_path / "bare/0.tfrecord").stat().st_size


@only_gs
def test_streams_shuffle_share_and_resume_as_on_a_disk(front, photos, monkeypatch):
    monkeypatch.setattr(framing, "LARGEST_READ", 300_000)
    url = put(front, photos)
    for options in [{"seed": 3}, {"seed": 3, "shard": (1, 2)}]:
        remote, local = (dl.DLataset.from_tfrecords(one, **options) for one in (url, photos))
        assert contents(remote) == contents(local)
    iterator, resumed = remote.iterator(), remote.iterator()
    next(iterator)
    resumed.load_state_dict(iterator.state_dict())
    assert [e["action"][0] for e in resumed] == firsts(local, "action")[1:]
    with pytest.raises(ValueError, match="give each host a shard="):
        remote.distribute(f"grpc://{emulators.LOOPBACK}:{front.server_port}")


@pytest.mark.exhaustive_but("cut-gs", "gzip-gs")
@only_gs
@pytest.mark.parametrize("damage", ["record", "header", "cut", "gzip"])
def test_damaged_and_compressed_shards(front, photos, tmp_path, damage):
    shard = shutil.copytree(photos, tmp_path / "data") / "1.tfrecord"
    stored = bytearray(shard.read_bytes())
    stored[{"record": 100, "header": 0}.get(damage, 0)] ^= damage in ("record", "header")
    shard.write_bytes({"cut": stored[:-9], "gzip": gzip.compress(stored, 1)}.get(damage, stored))
    url = put(front, shard.parent)
    lost = {"record": [2], "header": [2, 3], "cut": [3], "gzip": []}[damage]
    with pytest.warns(UserWarning, match="1.tfrecord"):
        found = firsts(load(url, on_error="skip"), "action")
    assert found == [n for n in range(6) if n not in lost]
    if lost:
        with pytest.raises(tf.errors.OpError, match=f"record {lost[0] - 2} of {url}/1.tfrecord"):
            contents(load(url))


@pytest.mark.exhaustive_but("gs-read-503", "s3-read-cut", "s3-list-503")
@pytest.mark.parametrize("fault", [503, "cut"])
@pytest.mark.parametrize("kind", ["read", "list"])
def test_a_passing_fault_is_tried_again(front, photos, kind, fault):
    url = put(front, photos)
    front.page_size = 2
    front.fail(kind, "1.tfrecord" if kind == "read" else "photos", fault, times=2)
    assert [image for e in load(url).iterator() for image in e["image"]] == IMAGES


@pytest.mark.exhaustive_but("s3-403")
@pytest.mark.parametrize("fault", [403, 503, "cut"])
def test_a_lasting_fault_names_the_object_and_skips_nothing(front, photos, fault):
    url = put(front, photos)
    stream, table = load(url, on_error="skip"), load(url, lazy=True).to_table()
    front.fail("read", "1.tfrecord", fault)
    for read in (lambda: contents(stream), lambda: images_of(table), lambda: table[16]):
        with pytest.raises(REFUSED, match=f"{url}/1.tfrecord cannot be read"):
            read()


@only_gs
@pytest.mark.parametrize("kind", ["v3.0", "hdf5", "npz", "video", "zarr"])
def test_no_library_takes_a_refusal_for_damage(front, kind, tmp_path, monkeypatch):
    sample = write_sample(kind, tmp_path / "data")
    url = put(front, sample.path)
    for last in [sample.last, "00.parquet"] if kind == "v3.0" else [sample.last]:
        front.fail("read", last.strip("*"), 403)
        as_new_host(monkeypatch, tmp_path)
        with pytest.raises(REFUSED, match=rf"{url}/\S+ cannot be read: .*Forbidden"):
            contents(load(url, on_error="skip"))


@pytest.mark.parametrize("fault", [403, 503, "cut"])
def test_a_failed_listing_is_not_a_missing_shard(front, builder, fault, capsys):
    url = front.put(builder.data_dir, f"team/{next(_numbers)}/robot/1.0.0")
    front.fail("list", "1.0.0", fault)
    with pytest.raises(BucketError, match=rf"{url}\S* cannot be (listed|found)"):
        dl.DLataset.from_rlds(url)
    assert main(["inspect", url]) == 1 and url in capsys.readouterr().err


FORMATS = ["tfrecord", "rlds", "lerobot"]


def format_flags(format):
    return ("--format", format, "--train-proportion", 1, "--fps", 10)


@pytest.mark.exhaustive_but("s3-rlds", "gs-*")
@pytest.mark.parametrize("format", FORMATS)
def test_rights_to_one_folder_are_enough(front, format, tmp_path):
    url, source = new_url(front), write_npz_episodes(tmp_path / "in", 2)
    front.fault = lambda request: None if request.name.startswith(f"{url[4:]}/") else 403
    assert convert("numpy", source, url, *format_flags(format)) == 0
    assert convert("numpy", source, url, *format_flags(format), "--overwrite") == 0
    assert len(contents(load(url))) == 2 and main(["verify", url]) == 0
    table = dl.FrameTable.from_path(url)
    table.save(f"{url}/table")
    assert len(dl.FrameTable.open(f"{url}/table")) == len(table)
    with pytest.raises(BucketError, match=f"{url}s cannot be listed"):
        load(f"{url}s")


def test_rights_to_a_version_folder_are_enough(front, builder):
    url = front.put(builder.data_dir, f"team/{next(_numbers)}/robot/1.0.0")
    front.fault = lambda request: None if request.name.startswith(f"{url[4:]}/") else 403
    assert len(contents(load(url))) == 23


def test_an_object_that_is_denied_is_not_missing(front):
    front.write(url := new_url(front), b"kept")
    front.fail("find", "", 403)
    assert storage.size(url) == 4


def test_stamps_and_odd_names(front):
    """Tables store the version as s3fs and gcsfs gave it: a quoted ETag, or a generation."""
    folder, name = new_url(front), "run[1] #2/50% a+b?é&.bin"
    reply = front.write(f"{folder}/{name}", b"12345")
    front.write(f"{folder}/", b"")
    front.write(f"{folder}/run[1] #2/", b"")
    expected = [5, reply.get("x-goog-generation") or '"827ccb0eea8a706c4c34a16891f84e7b"']
    assert storage.stamp(f"{folder}/{name}") == expected
    for learn in (lambda: storage.listing(f"{folder}/run[1] #2"), lambda: [*storage.walk(folder)]):
        buckets.forget()
        learn()
        front.reset()
        assert storage.stamp(f"{folder}/{name}") == expected and not front.requests
    assert storage.listing(folder) == (["run[1] #2"], [])
    storage.move(f"{folder}/{name}", moved := f"{folder}/{name}%41")
    assert storage.read(moved) == b"12345" and not storage.exists(f"{folder}/{name}")


def test_a_large_object_is_written_and_moved_in_parts(front, monkeypatch):
    url, large = new_url(front), STORED * 9
    monkeypatch.setattr(buckets, "_LARGEST_COPY", len(large) - 1)
    with storage.creating(f"{url}/old") as file:
        file.write(large)
    storage.move(f"{url}/old", f"{url}/new")
    assert front.files(url) == {"new": large} and front.count("copy") == 0


@pytest.fixture
def signature(front, monkeypatch):
    """Gives how a listing, a question and a read are signed by a new client."""

    def signatures():
        front.write(f"{(url := new_url(front))}/file", b"1")
        clients._connect.cache_clear()
        assert storage.exists(url)
        buckets.forget()
        front.requests.clear()
        assert storage.read(f"{url}/file") == b"1" and storage.names_in(url) == ["file"]
        return [r.headers.get("authorization", "") for r in front.requests if r.kind != "write"]

    yield signatures
    clients._connect.cache_clear()


@only_s3
def test_credentials_and_regions_of_aws(front, signature, monkeypatch, tmp_path):
    assert all("Credential=test/" in one for one in signature())
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SKIP_SIGNATURE", "true")
        assert not any(signature())
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    assert not any(signature())
    (tmp_path / "config").write_text(
        "[profile lab]\nregion = eu-west-2\naws_access_key_id = lab\naws_secret_access_key = x\n"
        f"endpoint_url = {os.environ['AWS_ENDPOINT_URL']}"
    )
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert all("Credential=lab/" in one and "/eu-west-2/" in one for one in signature())
    front.region = "ap-south-1"
    assert all("/ap-south-1/" in one for one in signature())
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(BucketError, match=r"s3://robots/.*profile \(absent\)"):
        signature()


@only_gs
def test_credentials_of_google(front, signature, monkeypatch, tmp_path):
    """These are federated, a kind that obstore cannot read by itself."""
    assert not any(signature())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path := tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    with pytest.raises(BucketError, match=r"key\.json was not found"):
        signature()
    (tmp_path / "identity").write_text("robot")
    key = {
        "type": "external_account",
        "audience": "lab",
        "subject_token_type": "jwt",
        "token_url": f"{os.environ['STORAGE_EMULATOR_HOST']}/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    path.write_text(json.dumps(key))
    assert set(signature()) == {"Bearer granted"}
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert not any(signature())


@only_gs
def test_a_folder_of_other_files_fails_in_few_requests(front, tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.txt").write_text("?")
    url = put(front, tmp_path)
    for loader in (dl.DLataset.from_rlds, dl.DLataset.from_path, dl.DLataset.from_tfrecords):
        front.reset()
        with pytest.raises(FileNotFoundError, match=url):
            loader(url)
        assert len(front.requests) < 25


def test_what_is_not_there(front):
    for url in (new_url(front), f"{front.scheme}://absent", f"{front.scheme}://absent/data"):
        for opener in (dl.DLataset.from_path, dl.DLataset.from_rlds, dl.FrameTable.open):
            with pytest.raises(FileNotFoundError, match=url):
                opener(url)


@pytest.mark.exhaustive_but("gs-32")
@pytest.mark.parametrize("resize", [None, 32])
def test_a_table_is_built_once_for_every_host(front, photos, resize, tmp_path, monkeypatch):
    source, url = photos if resize else put(front, photos), new_url(front)
    expected = images_of(load(photos, lazy=True, resize=resize).to_table())
    load(source, lazy=True, resize=resize).to_table(url)
    shutil.rmtree(storage.cache_folder())
    as_new_host(monkeypatch, tmp_path)
    front.reset()
    table = dl.FrameTable.open(url, cache_dir=tmp_path / "kept")
    assert front.sent() == front.sent("frames.table") > 0
    assert images_of(table) == expected
    pickled = pickle.dumps(table)
    as_new_host(monkeypatch, tmp_path)
    front.reset()
    assert pickle.loads(pickled)[:]["image"].tolist() == expected
    assert images_of(dl.FrameTable.open(url, cache_dir=tmp_path / "kept")) == expected
    assert front.sent() == 0 and main(["verify", url]) == 0


@only_gs
def test_no_other_host_scans_the_videos(front, tmp_path, monkeypatch):
    path, url = write_sample("v3.0", tmp_path / "data").path, new_url(front)
    expected = load(put(front, path), lazy=True).to_table(url)[:]
    as_new_host(monkeypatch, tmp_path)
    monkeypatch.setattr(packets, "_scan", None)
    front.reset()
    table = dl.FrameTable.open(url)
    assert front.sent(".mp4") == 0
    np.testing.assert_equal(table[:], expected)
    with pytest.warns(UserWarning, match="on this host"):
        monkeypatch.undo()
        load(path, lazy=True).to_table(url)


@pytest.mark.exhaustive_but("s3")
def test_a_rewritten_shard_is_noticed(front, photos, tmp_path):
    url, kept = put(front, photos), {"cache_dir": tmp_path / "kept"}
    load(url, lazy=True, **kept).to_table(tmp_path / "table")
    front.write(f"{url}/0.tfrecord", (photos / "0.tfrecord").read_bytes())
    assert len(dl.FrameTable.open(tmp_path / "table")) == 48
    episodes = photo_episodes()
    episodes[0]["action"] += 9
    dl.write_tfrecords(episodes, url, workers=0, shard_episodes=2, overwrite=True)
    with pytest.raises(ValueError, match=f"{url}/0.tfrecord has changed"):
        dl.FrameTable.open(tmp_path / "table")
    assert firsts(load(url, **kept), "action") == [9, 1, 2, 3, 4, 5]


@only_gs
def test_the_cache_keeps_to_its_size_and_survives_damage(front, photos, tmp_path, capsys):
    url, kept = put(front, photos), tmp_path / "kept"
    expected = contents(load(photos))
    assert contents(load(url, cache_dir=kept, cache_bytes=2**20)) == expected
    with buckets.caches.pop(url)._opened() as database:
        database.execute("PRAGMA wal_checkpoint")
    assert 2**19 < (kept / "downloads/v1.sqlite").stat().st_size <= 2**20
    assert main(["cache", "--cache-dir", str(kept), "--clear"]) == 0
    assert "fetched from buckets" in capsys.readouterr().out and not os.listdir(kept)
    (kept / "downloads").mkdir()
    (kept / "downloads/v1.sqlite").write_bytes(b"?" * 9999)
    with pytest.warns(UserWarning, match="cannot be used"):
        assert contents(load(url, cache_dir=kept)) == expected
    with pytest.raises(ValueError, match="cache_bytes must be"):
        load(url, cache_dir=kept, cache_bytes="1GB")


SPANS = st.lists(st.tuples(st.integers(0, 700_000), st.integers(1, 300_000)), max_size=8)
STORED = noise(1_000_000).tobytes()


@given(SPANS, SPANS)
def test_the_cache_gives_what_it_holds_and_nothing_else(tmp_path_factory, held, asked):
    cache, is_held = downloads.Cache(tmp_path_factory.mktemp("kept"), 1e9), np.zeros(10**6, bool)
    for start, size in held:
        cache.put("object", start, STORED[start : start + size])
        is_held[start : start + size] = True
    for start, size in held + asked:
        expected = STORED[start : start + size] if is_held[start : start + size].all() else None
        assert cache.get("object", start, start + size) == expected
        assert cache.get("other", start, start + size) is None


@given(st.lists(st.tuples(st.integers(-9999, 600_000), st.integers(-1, 70_000), st.booleans())))
def test_an_object_reads_like_a_file(moves):
    def read_ranges(wanted):
        assert all(0 <= part.start <= part.stop <= len(STORED) for part in wanted)
        return [STORED[part.start : part.stop] for part in wanted]

    ours, theirs = buckets.File("s3://a/b", buckets.Entry(len(STORED), "1")), io.BytesIO(STORED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "read_ranges", read_ranges)
        for offset, size, seeks in moves:
            whence = os.SEEK_END if offset < 0 else offset % 2
            assert not seeks or ours.seek(offset, whence) == theirs.seek(offset, whence)
            assert ours.read(size) == theirs.read(size) and ours.tell() == theirs.tell()


def local_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".dlimp-lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_writing_moves_each_shard_once(front, tmp_path):
    url = new_url(front)
    front.fail("write", "", 503, times=2)
    for output in (url, tmp_path / "out"):
        dl.write_rlds(photo_episodes(4, 2), output, name="arm", workers=0, shard_episodes=2)
    assert front.count("copy") == 2
    assert front.files(url) == local_files(tmp_path / "out")
    with pytest.raises(FileExistsError, match="already exists"):
        dl.write_rlds(photo_episodes(1, 2), url, name="arm", workers=0)
    front.fail("write", ".shard", 403)
    with pytest.raises(BucketError, match=rf"{url}/\S+ cannot be written"):
        dl.write_rlds(photo_episodes(1, 2), url, name="arm", workers=0, overwrite=True)
    assert front.files(url) == local_files(tmp_path / "out")


@only_gs
def test_lerobot_goes_from_bucket_to_bucket(front, tmp_path):
    source = write_sample("v3.0", tmp_path / "data").path
    url, output, flags = put(front, source), new_url(front), ("--format", "lerobot")
    assert convert("lerobot", url, output, *flags, "--lerobot-version", "2.1") == 0
    assert convert("lerobot", url, output, *flags, "--overwrite") == 0
    assert convert("lerobot", source, tmp_path / "out", *flags) == 0
    written, expected = front.files(output), local_files(tmp_path / "out")
    assert written.keys() == expected.keys()
    assert all(written[name] == expected[name] for name in expected if name.endswith(".mp4"))
    assert firsts(load(output), "action") == firsts(load(source), "action")
    assert convert("lerobot", url, output, *flags, "--append") == 1


def test_a_resumed_conversion_notices_changed_inputs(front, tmp_path):
    source = write_npz_episodes(tmp_path / "in", 4)
    url, output = put(front, source), new_url(front)
    flags = ("--shard-size", 1, "--train-proportion", 1)
    front.fail("copy", "", 403)
    assert convert("numpy", url, output, *flags) == 1
    changed = sorted(source.rglob("*.npz"))[2]
    np.savez(changed, **{key: value + 50 for key, value in np.load(changed).items()})
    front.write(f"{url}/{changed.relative_to(source)}", changed.read_bytes())
    front.reset()
    assert convert("numpy", url, output, *flags) == 0
    assert convert("numpy", source, tmp_path / "out", *flags) == 0
    assert front.files(output) == local_files(tmp_path / "out")


def during(monkeypatch, method, rival):
    """Calls `rival` once, after the first call of a draft's method. Its result joins the list."""
    results, original = [], getattr(Draft, method)

    def overtaken(*arguments, **options):
        monkeypatch.setattr(Draft, method, original)
        original(*arguments, **options)
        results.append(rival())

    monkeypatch.setattr(Draft, method, overtaken)
    return results


@pytest.mark.exhaustive_but("s3-tfrecord", "gs-*")
@pytest.mark.parametrize("format", FORMATS)
def test_of_two_conversions_one_is_refused(front, format, tmp_path, monkeypatch, capsys):
    url, flags = new_url(front), format_flags(format)
    ours, theirs = (write_npz_episodes(tmp_path / f"in{n}", n) for n in (2, 3))

    def rivals():
        return [convert("numpy", theirs, url, "--format", f, "--overwrite") for f in FORMATS]

    statuses = during(monkeypatch, "add", rivals)
    assert convert("numpy", ours, url, *flags) == 0 and statuses == [[1, 1, 1]]
    assert capsys.readouterr().err.count(f"Another process is writing {url}.") == 3
    assert convert("numpy", ours, tmp_path / "out", *flags) == 0
    assert front.files(url).keys() == local_files(tmp_path / "out").keys()
    assert contents(load(url)) == contents(load(tmp_path / "out"))


@pytest.mark.exhaustive_but("s3-rlds", "gs-*")
@pytest.mark.parametrize("format", FORMATS)
def test_of_two_writers_one_is_refused(front, format, monkeypatch):
    url = new_url(front)
    writer, options = {
        "tfrecord": (dl.write_tfrecords, {}),
        "rlds": (dl.write_rlds, {"name": "arm"}),
        "lerobot": (dl.write_lerobot, {"fps": 10}),
    }[format]

    def write(*numbers):
        episodes = [{"action": np.full(2, n, "f"), "task": ["go", "go"]} for n in numbers]
        writer(episodes, url, workers=0, overwrite=True, **options)

    def rival():
        with pytest.raises(FileExistsError, match=f"Another process is writing .*{url}"):
            write(7)

    tries = during(monkeypatch, "add", rival)
    write(0, 1)
    assert tries and firsts(load(url), "action") == [0, 1]


@pytest.mark.exhaustive_but("s3-tfrecord", "gs-rlds")
@pytest.mark.parametrize("format", FORMATS[:2])
def test_appends_take_turns(front, format, tmp_path, monkeypatch):
    url, flags = new_url(front), (*format_flags(format), "--append")
    days = [write_npz_episodes(tmp_path / f"in{n}", n) for n in (1, 2, 3)]
    assert convert("numpy", days[0], url, *flags) == 0
    is_waiting = threading.Event()
    monkeypatch.setattr("dlimp._write.outputs.warn_once", lambda _: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:

        def rival():
            return pool.submit(convert, "numpy", days[2], url, *flags), is_waiting.wait(60)

        started = during(monkeypatch, "add", rival)
        assert convert("numpy", days[1], url, *flags) == 0
    assert started[0][0].result() == 0 and started[0][1]
    for day in days:
        assert convert("numpy", day, tmp_path / "out", *flags) == 0
    assert contents(load(url)) == contents(load(tmp_path / "out"))


@pytest.mark.exhaustive_but("gs")
def test_a_killed_write_resumes(front, tmp_path):
    url, options = new_url(front), {"workers": 0, "shard_episodes": 1}
    script = f"""
import os, dlimp as dl
def episodes():
    yield from ({{"action": [float(n)]}} for n in range(3))
    os._exit(9)
dl.write_tfrecords(episodes(), {url!r}, **{options})
"""
    assert forks.run("-c", script).returncode == 9
    assert ".dlimp-unfinished/lock" in front.files(url)
    front.reset()
    with pytest.warns(UserWarning, match="which a stopped write left"):
        dl.write_tfrecords([{"action": [float(n)]} for n in range(4)], url, **options)
    assert front.count("write", "0.shard") == 0 and firsts(load(url), "action") == [0, 1, 2, 3]
    assert not any(name.startswith(".") for name in front.files(url))


def test_a_writer_that_lost_its_lock_changes_nothing_more(front, monkeypatch):
    url, lock = new_url(front), ".dlimp-unfinished/lock"

    def taken_over():
        front.write(f"{url}/{lock}", b"another")
        # As after a long sleep, the lock is now too old to trust.
        monkeypatch.setattr(leases, "SECONDS", 0)
        return front.files(url)

    left = during(monkeypatch, "add", taken_over)
    with pytest.raises(BucketError, match=f"Another process has taken over {url}/{lock}"):
        dl.write_tfrecords(photo_episodes(3, 1), url, workers=0, shard_episodes=1)
    assert front.files(url) == left[0]


@pytest.mark.filterwarnings("ignore:.*which a stopped write left")
@pytest.mark.parametrize("is_left", [False, True])
def test_one_of_many_gets_a_lock(front, is_left):
    path, tried = f"{new_url(front)}/lock", threading.Barrier(4)
    if is_left:
        front.write(path, b"gone")

    def attempt(_):
        try:
            with storage.lock(path, timeout=0):
                return tried.wait(60) >= 0
        except filelock.Timeout:
            return tried.wait(60) < 0

    assert sum(buckets.each(attempt, range(4))) == 1 and not storage.exists(path)


def test_a_lock_survives_a_lost_reply_and_needs_conditions(front):
    url = new_url(front)
    front.fail("write", "lock", "lost", times=1)
    with storage.lock(f"{url}/lock", timeout=0):
        assert list(front.files(url)) == ["lock"]
    conditions = ("if-none-match", "x-goog-if-generation-match")
    front.fault = lambda request: [request.headers.pop(c, None) for c in conditions] and None
    with pytest.raises(BucketError, match="its server ignores conditional writes"):
        dl.write_tfrecords(photo_episodes(1, 1), url, workers=0)
    assert not front.files(url)


@pytest.mark.exhaustive_but("s3-fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_workers_of_pytorch_read_a_bucket(front, photos, method):
    pytest.importorskip("torch")
    script = f"""
import dlimp as dl, dlimp.torch, torch
table = dl.FrameTable.from_path({put(front, photos)!r})
frames = dlimp.torch.IterableDataset(dl.Loader(table, 4, seed=0, epochs=1))
options = dict(num_workers=2, multiprocessing_context={method!r}, timeout=100)
for _ in range(2):
    batches = torch.utils.data.DataLoader(frames, None, **options)
    print(sum(len(batch["image"]) for batch in batches), len(table[0]["image"]))
batches = iter(dl.Loader(table, 4, seed=0))
next(batches)
"""
    ran = forks.run("-c", script, timeout=300)
    assert (ran.returncode, ran.stdout) == (0, f"48 {len(IMAGES[0])}\n" * 2), ran.stderr


@pytest.mark.exhaustive
@only_gs
def test_workers_read_a_bucket_and_a_script_ends_with_requests_under_way(front, tmp_path):
    url = put(front, write_sample("v2.1", tmp_path / "data").path)
    script = f"""
import dlimp as dl
table = dl.DLataset.from_path({url!r}, shuffle=False, lazy=True, resize=16).to_table({url!r} + "t")
batches = dl.DLataset.from_tables(table, seed=0).batch(2).iterator()
print(len(next(batches)["action"]))
"""
    front.fault = lambda request: time.sleep(0.5 * ("/images/" in request.name))
    ran = forks.run("-c", script, timeout=300)
    assert (ran.returncode, ran.stdout) == (0, "2\n"), ran.stderr


def test_who_reads_a_stream(monkeypatch):
    """This opens nothing."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setattr(buckets, "_has_gcs_extra", lambda: False)
    assert not buckets.serves("gs://a/b") and buckets.serves("s3://a/b")
    monkeypatch.setattr(buckets, "_has_gcs_extra", lambda: True)
    assert buckets.serves("gs://a/b") and not containers.is_fetched(["gs://a/b", "ram://a"])
    monkeypatch.setitem(buckets.caches, "gs://a", object())
    assert containers.is_fetched(["gs://a/b"]) and containers.is_fetched(["s3://c/b"])


def test_a_missing_package_is_named(front, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    clients._connect.cache_clear()
    with pytest.raises(ImportError, match=r"pip install obstore (boto3|google-auth requests)$"):
        load(new_url(front))


@pytest.mark.parametrize(("scheme", "size"), [("", 0), ("file://", buckets.LARGEST_READ)])
def test_tensorflow_buffers_only_remote_streams(photos, monkeypatch, scheme, size):
    sizes, open_shard = set(), containers._open
    monkeypatch.setattr(containers, "_open", lambda *a: sizes.add(a[2]) or open_shard(*a))
    assert firsts(load(f"{scheme}{photos}"), "action") == list(range(6)) and max(sizes) == size


@pytest.mark.exhaustive_but("s3-v3.0-None", "gs-rlds-16")
@pytest.mark.parametrize("resize", [None, 16])
@pytest.mark.parametrize("kind", ["v3.0", "rlds"])
def test_a_loader_reads_a_bucket_as_a_disk(front, kind, resize, tmp_path, monkeypatch):
    def batches(table):
        return list(dl.Loader(table, 4, seed=0, epochs=1))

    url = put(front, path := write_sample(kind, tmp_path / "data").path)
    expected = batches(dl.FrameTable.from_path(path, resize=resize))
    np.testing.assert_equal(batches(dl.FrameTable.from_path(url, resize=resize)), expected)
    front.reset()
    table = dl.FrameTable.from_path(url, resize=resize)
    assert front.sent(".mp4") == front.sent(".tfrecord") == 0
    table.save(saved := new_url(front))
    as_new_host(monkeypatch, tmp_path)
    np.testing.assert_equal(batches(dl.FrameTable.open(saved)), expected)
