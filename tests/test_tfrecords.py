import gzip

import numpy as np
import pytest
import tensorflow as tf
from factories import assert_same, encode, firsts, noise, numbered_records, raw, write_records

import dlimp as dl

from_tfrecords = dl.DLataset.from_tfrecords


def ids(source, **kwargs):
    return firsts(from_tfrecords(source, shuffle=False, **kwargs), "id")


def test_ways_to_name_files(tmp_path):
    for n in (10, 2, 1):
        write_records(tmp_path / "run[1]" / f"{n}.tfrecord", numbered_records([n]))
    write_records(tmp_path / "run1" / "0.tfrecord", numbered_records([99]))
    (tmp_path / "run[1]" / "notes.txt").write_text("not a shard")
    folder = tmp_path / "run[1]"
    assert ids(folder) == ids(str(folder)) == ids(folder / "*.tfrecord") == [1, 2, 10]
    assert ids(folder / "2.tfrecord") == [2]
    assert ids([folder / "2.tfrecord", folder / "1.tfrecord"]) == [2, 1]
    assert ids(f"{tmp_path}/run1/*.tfrecord") == [99]


def test_sharded_compressed_and_empty_files(tmp_path):
    write_records(tmp_path / "a.tfrecord-00000-of-00003", [])
    write_records(tmp_path / "a.tfrecord-00001-of-00003", numbered_records([0, 1]), "GZIP")
    last = write_records(tmp_path / "a.tfrecord-00002-of-00003", numbered_records([2]))
    (tmp_path / "b.TFRecords.gz").write_bytes(gzip.compress(last.read_bytes()))
    assert ids(tmp_path) == [0, 1, 2, 2]
    assert ids(tmp_path, shard=(1, 4)) == [1]
    last.unlink()
    with pytest.raises(FileNotFoundError, match="only 2 of the shards"):
        from_tfrecords(tmp_path)


def test_a_record_length_that_looks_like_gzip(tmp_path):
    def record(size):
        return tf.train.Example(features={"feature": {"id": raw(b"x" * size)}}).SerializeToString()

    size = 0x088B1F - (len(record(0x088B1F)) - 0x088B1F)
    path = write_records(tmp_path / "0.tfrecord", [record(size)])
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert next(from_tfrecords(path).iterator())["id"].tolist() == [b"x" * size]


def test_other_file_systems():
    tf.io.gfile.makedirs("ram://records")
    with tf.io.TFRecordWriter("ram://records/0.tfrecord") as writer:
        features = {"id": dl.utils.tensor_feature([4, 4])}
        writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    assert ids("ram://records") == [4]


def test_every_kind_of_feature(tmp_path):
    jpeg = encode(noise(8, 8, 3), "JPEG")
    record = {
        "obs/state": np.arange(6.0).reshape(3, 2),
        "first": np.float32([[1, 2]]),
        "scalar": np.uint8(7),
        "text": raw("größe".encode()),
        "jpeg": raw(jpeg),
        "nothing": raw(b""),
        "strings": raw(b"a", b"b", b"c"),
        "ints": tf.train.Feature(int64_list={"value": [1, 2, 3]}),
        "float": tf.train.Feature(float_list={"value": [0.5]}),
        "_len": np.int32([9, 9, 9]),
    }
    read = next(from_tfrecords(write_records(tmp_path / "f", [record])).iterator())
    expected = {
        "obs/state": [[0, 1], [2, 3], [4, 5]],
        "first": [[1, 2]] * 3,
        "scalar": [7] * 3,
        "text": ["größe".encode()] * 3,
        "jpeg": [jpeg] * 3,
        "nothing": [b""] * 3,
        "strings": [b"a", b"b", b"c"],
        "ints": [1, 2, 3],
        "float": [0.5] * 3,
        "_len": [3] * 3,
    }
    assert {key: read[key].tolist() for key in record} == expected
    assert (read["obs/state"].dtype, read["scalar"].dtype) == (np.float64, np.uint8)


def test_lengths_0_and_1_and_a_missing_camera(tmp_path):
    records = [
        {"x": np.zeros(length), "camera": camera}
        for length, camera in [(1, raw(b"")), (0, raw(b"")), (2, [b"a", b"b"]), (2, raw(b""))]
    ]
    path = write_records(tmp_path / "f", records)
    for keys in (None, "camera"):
        cameras = [t["camera"].tolist() for t in from_tfrecords(path, False, keys=keys).iterator()]
        assert cameras == [[b""], [], [b"a", b"b"], [b"", b""]]
    scalars = write_records(tmp_path / "g", [{"a": 1, "b": raw(b"x")}])
    assert firsts(from_tfrecords(scalars), "_len") == [1]


def test_keys_keep_the_length(tmp_path):
    path = write_records(tmp_path / "f", numbered_records([5]))
    read = next(from_tfrecords(path, keys="id").iterator())
    assert_same(read["id"], np.array([5, 5, 5]))
    assert "obs/x" not in read
    with pytest.raises(ValueError, match=r"'x' matches nothing.*obs/x"):
        from_tfrecords(path, keys="x")


DRIFTS = {
    "missing": ({"id": np.int64(1)}, "obs/x"),
    "extra": ({**numbered_records([1])[0], "more": 1}, "more"),
    "dtype": ({"id": np.int64(1), "obs/x": np.zeros((3, 2))}, "obs/x"),
    "shape": ({"id": np.int64(1), "obs/x": np.zeros((2, 3), np.float32)}, "obs/x"),
    "rank": ({"id": np.int64(1), "obs/x": np.zeros(6, np.float32)}, "obs/x"),
    "kind": ({**numbered_records([1])[0], "id": tf.train.Feature(int64_list={"value": [1]})}, "id"),
}


@pytest.mark.exhaustive_but("shape")
@pytest.mark.parametrize("drift", DRIFTS)
def test_a_differing_file_or_record_is_named_with_its_key(tmp_path, drift):
    record, key = DRIFTS[drift]
    write_records(tmp_path / "0.tfrecord", numbered_records([0]))
    write_records(tmp_path / "1.tfrecord", [record])
    with pytest.raises(ValueError, match=rf"'{key}'.*1\.tfrecord.*0\.tfrecord"):
        from_tfrecords(tmp_path)
    with pytest.warns(UserWarning, match=r"record 0 of .*1\.tfrecord"):
        assert ids(tmp_path, on_error="skip") == [0]
    write_records(tmp_path / "1.tfrecord", [*numbered_records([1]), record])
    with pytest.raises(tf.errors.OpError, match=rf"record 1 of .*1\.tfrecord.*\b{key}"):
        ids(tmp_path)


def test_unequal_lengths_are_named(tmp_path):
    path = write_records(tmp_path / "f", [{"a": np.zeros(3), "b": np.zeros(2)}])
    with pytest.raises(tf.errors.OpError, match=r"record 0 .* key b has 2 steps but key a has 3"):
        list(from_tfrecords(path))


def test_nothing_to_read(tmp_path, builder):
    (tmp_path / "train").mkdir()
    with pytest.raises(FileNotFoundError, match=r"no \.tfrecord files.*train"):
        from_tfrecords(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        from_tfrecords(tmp_path / "absent")
    with pytest.raises(ValueError, match="No record"):
        from_tfrecords(write_records(tmp_path / "empty", []))
    with pytest.raises(ValueError, match="from_rlds"):
        from_tfrecords(builder.data_dir)


def test_keys_take_the_length_from_numbers(tmp_path):
    records = [
        {"act": np.zeros((3, 9)), "lang": ["a"] * 3, "odd": ["a", "b"], "task": "x"},
        {"act": np.zeros((4, 9)), "lang": ["b"], "odd": ["a", "b"], "task": "y"},
    ]
    path = write_records(tmp_path / "f", records)
    for keys in ("task", "act"):
        assert firsts(from_tfrecords(path, False, keys=keys), "_len") == [3, 4]


def test_numbers_in_place_of_text_are_named(tmp_path):
    path = write_records(tmp_path / "f", [{"text": "x"}, {"text": [1.0, 2.0]}])
    with pytest.raises(tf.errors.OpError, match=r"record 1 .*key text is not a string"):
        list(from_tfrecords(path))


def test_oddly_named_files_and_relative_paths(tmp_path, monkeypatch):
    write_records(tmp_path / "data/a.tfrecord", numbered_records([0]))
    write_records(tmp_path / "data/b.tfrecord.00001", numbered_records([1]))
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=r"b\.tfrecord\.00001"):
        dataset = from_tfrecords("data//")
    assert ids("d*/*") == [0, 1]
    monkeypatch.chdir("/")
    assert firsts(dataset, "id") == [0]
