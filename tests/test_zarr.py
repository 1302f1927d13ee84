"""Zarr replay buffers, against what the zarr package reads."""

import itertools
import json
import shutil
import warnings

import numpy as np
import pytest
from factories import encode, noise
from numpy.testing import assert_array_equal
from recordings import converted, decoded, write_zarr

import dlimp as dl

zarr = pytest.importorskip("zarr", minversion="3")
numcodecs = pytest.importorskip("numcodecs")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*Zarr (version|format|V) ?3", "ignore:The data type"
)
ACTIONS = np.arange(10, dtype=np.float32).reshape(5, 2)


def joined(path, key, **options):
    episodes = dl.DLataset.from_path(path, shuffle=False, **options).iterator()
    return np.concatenate([episode[key] for episode in episodes])


def whole(path, **options):
    """All keys from one pipeline, with the episodes end to end."""
    episodes = list(dl.DLataset.from_path(path, shuffle=False, **options).iterator())
    keys = [key for key in episodes[0] if key != "traj_metadata"]
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in keys}


@pytest.mark.parametrize("name", ["egg", "jar"])
def test_real_buffers(real_data, tmp_path, name):
    path = real_data / f"raw/zarr/{name}.zarr"
    root = zarr.open_group(path, mode="r")
    if name == "egg":
        episodes = list(dl.DLataset.from_path(path, shuffle=False).iterator())
    else:
        episodes = converted("zarr", path, tmp_path / "out")
    ends = np.cumsum([len(episode["action"]) for episode in episodes])
    assert_array_equal(ends, root["meta/episode_ends"][:])
    for key, array in root["data"].arrays():
        assert_array_equal(np.concatenate([e[key] for e in episodes]), array[:], strict=True)


def test_folders_and_zips(tmp_path):
    for number, (version, packing) in enumerate(itertools.product([2, 3], [None, ".", "x.zarr"])):
        path = write_zarr(tmp_path / f"{number}/x.zarr", {"a": ACTIONS + number}, [2, 5], version)
        if packing:
            shutil.make_archive(path, "zip", path if packing == "." else path.parent, packing)
            shutil.rmtree(path)
    found = whole(tmp_path)
    assert_array_equal(found["a"], np.concatenate([ACTIONS + number for number in range(6)]))
    assert_array_equal(found["_traj_index"], np.arange(12).repeat([2, 3] * 6))
    assert dl.describe(tmp_path / "5/x.zarr.zip")["num_frames"] == 5


def test_image_codecs_and_whole_levels_in_floats(tmp_path):
    codecs, frames = pytest.importorskip("imagecodecs.numcodecs"), noise(5, 32, 32, 3)
    codecs.register_codecs(verbose=False)
    options = {
        name: {"chunks": (1, 32, 32, 3), "compressors": getattr(codecs, name)(level=50)}
        for name in ("Jpegxl", "Jpeg2k")
    }
    values = {"img": np.float32(frames), **dict.fromkeys(options, frames)}
    path = write_zarr(tmp_path / "x.zarr", values, [2, 5], **options)
    found = whole(path)
    for name in values:
        assert_array_equal(decoded(found[name]), zarr.open_array(path / "data" / name)[:], name)


def edit(file, **changes):
    description = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in description.items() if v != ...}))


def test_pickles_are_refused_unless_left_out(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS, "info": ACTIONS}, [5])
    edit(path / "data/info/.zarray", dtype="|O", filters=[{"id": "pickle", "protocol": 5}])
    with pytest.raises(ValueError, match="codec 'pickle', which could run code"):
        joined(path, "action")
    assert "action" in dl.DLataset.from_path(path, keys="action").element_spec


def test_half_a_download(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS}, [2, 4, 5])
    (path / "data/action/1.0").unlink()
    with pytest.raises(FileNotFoundError, match="lacks 1 of its 3 chunks"):
        joined(path, "action")
    edit(path / "data/action/.zarray", dimension_separator=...)
    with pytest.raises(FileNotFoundError, match="lacks 1 of its 3 chunks"):
        joined(path, "action")
    with pytest.warns(UserWarning, match="A chunk of data/action is missing"):
        assert_array_equal(joined(path, "action", on_error="skip"), ACTIONS[[0, 1, 4]])
    (path / "data/action/.zarray").unlink()
    with pytest.raises(FileNotFoundError, match=r"no \.zarray"):
        joined(path, "action")


@pytest.mark.parametrize("ends, message", [([3, 2], "must go up"), ([2, 9], "end at row 9")])
def test_ends_that_do_not_fit(tmp_path, ends, message):
    with pytest.raises(ValueError, match=message):
        joined(write_zarr(tmp_path / "x.zarr", {"action": ACTIONS}, ends), "action")


ENDS = [30, 70, 120]
DENSE = np.random.default_rng(0).uniform(1, 2, (120, 4)).astype(np.float32)
FRAMES = noise(120, 8, 8, 3)


def blanked(values, *places, fill=0):
    values = values.copy()
    for place in places:
        values[place] = fill
    return values


def write_sparsely(path, cases, zarr_format=3, ends=ENDS):
    """Each case is an array and its options. Chunks of only the fill value are left out."""
    write_zarr(path, {}, ends, zarr_format)
    data = zarr.open_group(path / "data")
    for name, (values, options) in cases.items():
        data.create_array(name, data=values, config={"write_empty_chunks": False}, **options)
    return path


def rows_of(side, *others, **options):
    return {"chunks": (side, *others), **options}


def test_sparse_arrays_read_without_a_warning(tmp_path):
    done, square = np.isin(np.arange(24), [5, 13, 23]), np.zeros((24, 8, 8, 1), np.uint8)
    square[12:20, 2:5, 2:5] = 1
    dense, jogged = DENSE[:24], np.eye(4)[np.arange(24) % 4] * DENSE[:24]
    cases = {
        "reward": (np.float32(done) * dense[:, 0], rows_of(4)),
        "stepwise_reward": (np.float32(done) * dense[:, 0], rows_of(1)),
        "done": (done, rows_of(4)),
        "switch": (blanked(np.ones((24, 1)), np.s_[8:16]), rows_of(8, 1)),
        "pausing": (blanked(dense, np.s_[7:17]), rows_of(8, 4)),
        "stopping": (blanked(dense, np.s_[21:]), rows_of(11, 4)),
        "jogged": (blanked(jogged, 10), rows_of(1, 4)),
        "idle_at_first": (blanked(dense, [0, 6, 14]), rows_of(1, 4)),
        "episode": (np.repeat([0, 1, 2], [6, 8, 10]), rows_of(5)),
        "unused_joint": (blanked(dense, np.s_[:, 2]), rows_of(12, 1)),
        "unseen": (blanked(dense, np.s_[5:18], fill=np.nan), rows_of(8, 4, fill_value=np.nan)),
        "label": (blanked(np.full(24, -1), np.s_[3:7], fill=2), rows_of(8, fill_value=-1)),
        "sharded": (blanked(dense, np.s_[5:18]), rows_of(2, 4, shards=(8, 4))),
        "object": (square, rows_of(4, 8, 8, 1)),
        "letterboxed": (blanked(FRAMES[:24], np.s_[:, :4]), rows_of(12, 4, 8, 3)),
    }
    path = write_sparsely(tmp_path / "x.zarr", cases, ends=[6, 14, 24])
    for name in cases:
        array = zarr.open_array(path / "data" / name)
        assert array.nchunks_initialized < array.nchunks, name
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "dlimp")
        read = whole(path)
    for name, (values, _) in cases.items():
        found = read[name]
        found = decoded(found).reshape(values.shape) if found.dtype == object else found
        assert_array_equal(found, values, name)


def test_an_array_without_chunks_may_be_blank(tmp_path):
    cases = {"gripper_pos": (np.zeros((120, 1)), rows_of(120, 1))}
    with pytest.warns(UserWarning, match="data/gripper_pos .* holds 0.0 throughout"):
        assert dl.describe(write_sparsely(tmp_path / "x.zarr", cases))["num_frames"] == 120


def test_lost_chunks_are_refused(tmp_path):
    on_black = blanked(FRAMES, np.s_[:, :6])
    # Each has its options, and the chunk that it loses.
    cases = {
        "middle": (DENSE, rows_of(40, 4), "1/0"),
        "first": (DENSE[:, 0], rows_of(40), "0"),
        "whole_episode": (DENSE, rows_of(30, 4), "0/0"),
        "last_and_partial": (DENSE, rows_of(50, 4), "2/0"),
        "action": (DENSE, rows_of(120, 4), "0/0"),
        "one_column": (DENSE, rows_of(60, 2), "1/1"),
        "one_whole_column": (DENSE, rows_of(120, 1), "0/2"),
        "gripper_command": (np.sign(DENSE[:, 0] - 1.5), rows_of(40), "1"),
        "padded": (np.pad(DENSE, [(0, 0), (0, 28)]), rows_of(40, 32), "1/0"),
        "idle_at_first": (blanked(DENSE, [0, 30, 70]), rows_of(15, 4), "1/0"),
        "nan_filled": (DENSE, rows_of(40, 4, fill_value=np.nan), "1/0"),
        "filled_with_7": (blanked(DENSE, np.s_[:50]), rows_of(40, 4, fill_value=7), "1/0"),
        "sharded": (DENSE, rows_of(20, 4, shards=(40, 4)), "1/0"),
        "on_black": (on_black, rows_of(40, 8, 8, 3), "0/0/0/0"),
        "tile": (FRAMES, rows_of(60, 4, 4, 3), "1/0/1/0"),
        "camera": (noise(120, 16, 16, 3), rows_of(120, 16, 16, 3), "0/0/0/0"),
        "text": (np.array(["lift"] * 120, np.dtypes.StringDType()), rows_of(40), "1"),
    }
    path = write_sparsely(tmp_path / "x.zarr", {name: case[:2] for name, case in cases.items()})
    for name, (_, _, chunk) in cases.items():
        (path / "data" / name / "c" / chunk).unlink()
    # This zip has entries for folders too, whose names look like those of chunks.
    zipped = shutil.make_archive(path, "zip", path)
    for place, name in [*((path, name) for name in cases), (zipped, "middle")]:
        with pytest.raises(FileNotFoundError, match=f"data/{name} in .*x.zarr.* lacks 1 of its"):
            dl.DLataset.from_path(place, keys=name)


@pytest.mark.parametrize(
    "values, side, stores_all",
    [
        # The pause is elsewhere, and the gap cuts into motion at both ends.
        (blanked(np.tile(DENSE, (5, 1)), np.s_[10:90]), 100, False),
        (FRAMES[:6], 1, False),
        (np.float32([0, 0, 0, 0, 0, 1, 0, 1, 0, 1]), 2, True),
    ],
    ids=["pausing", "frame", "sparse, with blank chunks stored"],
)
def test_other_losses(tmp_path, values, side, stores_all):
    path = write_zarr(tmp_path / "x.zarr", {}, [len(values)], 3)
    options = rows_of(side, *values.shape[1:], config={"write_empty_chunks": stores_all})
    zarr.create_array(path / "data/x", data=values, **options)
    path.joinpath("data/x/c/3", *"0" * (values.ndim - 1)).unlink()
    with pytest.raises(FileNotFoundError, match=f"row {3 * side}.* leave it out with keys="):
        dl.DLataset.from_path(path)


def test_what_only_looks_like_a_chunk_hides_no_loss(tmp_path):
    cases = {"stale": (DENSE, rows_of(20, 4)), "shard": (DENSE, rows_of(5, 4, shards=(20, 4)))}
    path = write_sparsely(tmp_path / "x.zarr", cases)
    (path / "data/stale/c/2").rename(path / "data/stale/c/6")
    (path / "data/shard/c/2/0").write_bytes(b"")
    for name in cases:
        with pytest.raises(FileNotFoundError, match="lacks 1 of its 6 chunks, as at row 40"):
            dl.DLataset.from_path(path, keys=name)


def test_judging_reads_few_chunks_and_hides_no_fault(tmp_path, monkeypatch):
    path = write_sparsely(tmp_path / "x.zarr", {"action": (DENSE, rows_of(2, 4))})
    (path / "data/action/c/30/0").unlink()
    reads, read = [], zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *a: reads.append(a) or read(*a))
    with pytest.raises(FileNotFoundError):
        dl.DLataset.from_path(path)
    assert 1 < len(reads) < 20

    def faulty(array, index):
        if array.ndim > 1:
            raise SystemError("ours")
        return read(array, index)

    monkeypatch.setattr(zarr.Array, "__getitem__", faulty)
    with pytest.raises(SystemError):
        dl.DLataset.from_path(path, on_error="skip")


def test_arrays_and_buffers_without_rows(tmp_path):
    empty = {"force": np.zeros((0, 6)), "camera": np.zeros((0, 8, 8, 3), np.uint8)}
    path = write_zarr(tmp_path / "a.zarr", {"action": ACTIONS, **empty}, [2, 5], 3)
    zarr.create_array(path / "meta/notes", shape=(0,), chunks=(1,), dtype="f4")
    write_zarr(tmp_path / "b.zarr", {"action": ACTIONS[:0]}, [])
    found = whole(tmp_path)
    assert_array_equal(found["action"], ACTIONS)
    assert not set(empty) & set(found)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_harmless_codecs(tmp_path, zarr_format):
    jpegs = [encode(frame, "JPEG") for frame in noise(5, 16, 16, 3)]
    stages = {
        "FixedScaleOffset": {"offset": 0, "scale": 10, "dtype": "<f4", "astype": "<i2"},
        "Quantize": {"digits": 2, "dtype": "<f4"},
        "BitRound": {"keepbits": 10},
        "AsType": {"encode_dtype": "<f8", "decode_dtype": "<f4"},
    }
    maker = numcodecs if zarr_format == 2 else pytest.importorskip("zarr.codecs.numcodecs")
    options = {name: {"filters": [getattr(maker, name)(**given)]} for name, given in stages.items()}
    for name in ("Adler32", "Fletcher32", "JenkinsLookup3"):
        options[name] = {"compressors": [getattr(maker, name)()]}
    values = dict.fromkeys(options, ACTIONS)
    path = write_zarr(tmp_path / "x.zarr", values, [3, 5], zarr_format, **options)
    stored = {"shape": (5,), "chunks": (2,), "zarr_format": zarr_format}
    images = zarr.create_array(
        path / "data/image", dtype=zarr.dtype.VariableLengthBytes(), **stored
    )
    images[:] = np.array(jpegs, object)
    values["image"] = np.array(jpegs, object)
    found = whole(path)
    for name, expected in values.items():
        assert found[name].tolist() == expected.tolist(), name


@pytest.mark.parametrize(
    "codecs",
    [
        [{"name": "numcodecs.pickle"}],
        [{"id": "zlib", "name": "numcodecs.pickle"}],
        ["pickle"],
        [{"name": "sharding_indexed", "configuration": {"codecs": [{"name": "numcodecs.pickle"}]}}],
        [{"name": "imagecodecs_numpy"}],
    ],
)
def test_other_codecs_stay_refused(tmp_path, codecs):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS, "info": ACTIONS}, [5], 3)
    edit(path / "data/info/zarr.json", codecs=codecs)
    with pytest.raises(ValueError, match=r"data/info .* could run code"):
        dl.describe(path)


def test_an_array_that_zarr_cannot_open_matters_only_if_wanted(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", {"action": ACTIONS, "odd": ACTIONS}, [5], 3)
    edit(path / "data/odd/zarr.json", data_type="float7")
    with pytest.raises(ValueError, match=r"data/odd .* cannot be opened.* leave it out with keys="):
        dl.describe(path)
    assert "action" in dl.DLataset.from_path(path, keys="action").element_spec


@pytest.mark.parametrize(
    "file",
    ["x.zarr.zip", "x.zarr/data/a/.zarray", "x.zarr/data/a/0.0", "x.zarr/meta/episode_ends/0"],
)
def test_a_git_lfs_pointer_is_named(tmp_path, file):
    write_zarr(tmp_path / "x.zarr", {"a": ACTIONS}, [5])
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=f"{file} is a Git LFS pointer"):
        dl.DLataset.from_path(tmp_path)
