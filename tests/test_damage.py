import pytest
import tensorflow as tf
from factories import copy_of, firsts, flip_byte, numbered_records, record_starts, write_records

import dlimp as dl


@pytest.fixture(params=["rlds", "tfrecords"])
def damageable(request, builder, tmp_path):
    """A loader of 23 episodes, and its last shard."""
    if request.param == "rlds":
        folder, shards = copy_of(builder, tmp_path / "data")
        return lambda **kwargs: dl.DLataset.from_rlds(folder, **kwargs), shards[-1]
    write_records(tmp_path / "0.tfrecord", numbered_records(range(17)))
    shard = write_records(tmp_path / "1.tfrecord", numbered_records(range(17, 23)))
    return lambda **kwargs: dl.DLataset.from_tfrecords(tmp_path, **kwargs), shard


def cut(path, position):
    path.write_bytes(path.read_bytes()[:position])


@pytest.mark.exhaustive_but("rlds-cut-5-*", "rlds-flip_byte-40-*", "tfrecords-flip_byte-2-*")
@pytest.mark.parametrize(
    ("damage", "offset", "loses_the_rest"),
    [(cut, 5, True), (cut, 40, True), (flip_byte, 2, True), (flip_byte, 40, False)],
)
def test_damage_is_named_or_skipped_with_a_count(damageable, damage, offset, loses_the_rest):
    load, shard = damageable
    starts = record_starts(shard)
    index = 23 - (len(starts) - 1) + 2
    damage(shard, starts[2] + offset)
    with pytest.raises(tf.errors.OpError, match=f"record 2 of .*{shard.name} cannot be read"):
        firsts(load())

    with pytest.warns(UserWarning, match="Skipped") as caught:
        read = firsts(load(on_error="skip").repeat(2))
    expected = [i for i in range(23) if i < index or (i > index and not loses_the_rest)]
    assert sorted(read) == sorted(expected * 2)
    reports = [str(w.message) for w in caught if "Skipped" in str(w.message)]
    assert any(f"record 2 of {shard}" in report for report in reports)
    assert f"Skipped {len(reports)} of" in reports[-1]
    assert len(set(reports)) == len(reports)


def test_ignore_errors_after_the_loader_ends(damageable):
    load, shard = damageable
    cut(shard, record_starts(shard)[-2] + 20)
    assert sorted(firsts(load().ignore_errors(log_warning=True))) == list(range(22))


@pytest.mark.exhaustive_but("rlds")
def test_a_file_that_vanishes_is_an_error_and_no_hang(damageable):
    load, shard = damageable
    strict, lenient = load(), load(on_error="skip")
    lost = len(record_starts(shard)) - 1
    shard.unlink()
    with pytest.raises(tf.errors.OpError, match=shard.name):
        firsts(strict)
    with pytest.warns(UserWarning, match=shard.name) as caught:
        assert len(firsts(lenient)) == 23 - lost
    assert any(f"Skipped {lost} of 23" in str(warning.message) for warning in caught)


@pytest.mark.exhaustive_but("rlds-keep0")
@pytest.mark.parametrize("keep", [slice(1, None), slice(-9)])
def test_a_record_that_is_no_example(damageable, keep):
    load, shard = damageable
    records = list(tf.data.TFRecordDataset(str(shard)).as_numpy_iterator())
    records[1] = records[1][keep]
    write_records(shard, records)
    with pytest.raises(tf.errors.OpError, match=f"record 1 of .*{shard.name} is not a tf.train"):
        firsts(load())
    with pytest.warns(UserWarning, match="does not parse.*Skipped 1 of 23"):
        assert len(firsts(load(on_error="skip"))) == 22


def test_a_cut_gzip_file(tmp_path):
    path = write_records(tmp_path / "0.tfrecord", numbered_records(range(500)), "GZIP")
    cut(path, path.stat().st_size // 2)
    with pytest.raises(tf.errors.OpError, match=r"record \d+ of .*0\.tfrecord"):
        firsts(dl.DLataset.from_tfrecords(path))
