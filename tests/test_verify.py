"""`dlimp verify` finds each fault, names its file and episode, and goes on."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from factories import (
    F,
    copy_of,
    encode,
    flip_byte,
    noise,
    numbered_episodes,
    numbered_records,
    record_starts,
    write_records,
    write_with_tfds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import dlimp as dl
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._tools.verification import Verification


@pytest.fixture
def verify(capsys):
    """Runs the command, and returns its lines with folders left out of the paths."""

    def run(path, *flags):
        capsys.readouterr()
        status = main(["verify", str(path), *flags])
        *faults, summary = capsys.readouterr().out.replace(f"{path}/", "").splitlines()
        assert status == bool(faults)
        return faults, summary

    return run


def assert_start_with(lines, *beginnings):
    assert len(lines) == len(beginnings), lines
    for line, beginning in zip(lines, beginnings, strict=True):
        assert line.startswith(beginning)


def test_sound_data_passes(builder, verify):
    frames = sum(len(e["steps"]) for e in numbered_episodes(23) + numbered_episodes(5, 100))
    summary = f"No faults. Checked 28 episodes, {frames} frames, {3 * frames} images."
    assert verify(builder.data_dir) == ([], summary)


@pytest.mark.parametrize("name", ["rlds/bridge_dataset", "rlds/d4rl_mujoco_hopper", "tfrecords"])
def test_real_data_passes(real_data, verify, name):
    assert verify(real_data / name)[0] == []


def test_each_damaged_rlds_shard_is_named(builder, tmp_path, verify):
    folder, shards = copy_of(builder, tmp_path / "copy")
    first = np.cumsum([0, *builder.info.splits["train"].shard_lengths])
    flip_byte(shards[0], record_starts(shards[0])[1] + 50)
    flip_byte(shards[0], record_starts(shards[0])[3] + 50)
    shards[1].unlink()
    shards[2].write_bytes(shards[2].read_bytes()[: record_starts(shards[2])[2]])
    shards[3].write_bytes(shards[3].read_bytes() * 2)
    assert_start_with(
        verify(folder)[0],
        f"{shards[1].name}: train episodes {first[1]}-{first[2] - 1} (record 0): the file is miss",
        f"{shards[2].name}: train episodes {first[2] + 2}-{first[3] - 1} (record 2): the file hol",
        f"{shards[3].name}: the file holds {2 * (first[4] - first[3])} records, but its metadata",
        f"{shards[0].name}: train episode 1 (record 1): the record fails its checksum",
        f"{shards[0].name}: train episode 3 (record 3): the record fails its checksum",
    )
    assert verify(folder, "--split", "val")[0] == []


def test_rlds_values_are_checked_inside_zlib_and_png(tmp_path, verify):
    episode = numbered_episodes(1, first=1)[0]
    episode["steps"][1]["observation"]["state"][0] = np.nan
    episode["steps"][2]["observation"]["range"][3, 3] = np.inf
    episode["camera"]["matrix"][2, 2] = np.nan
    folder = Path(write_with_tfds(tmp_path, {"train": [episode]}).data_dir)

    def problems(*flags):
        return {line.partition("(record 0): ")[2] for line in verify(folder, *flags)[0]}

    assert problems() == {
        "key 'observation/state' has NaN or infinity at step 1.",
        "key 'observation/range' has NaN or infinity at step 2.",
        "key 'traj_metadata/camera/matrix' has NaN or infinity.",
    }
    features = folder / "features.json"
    features.write_text(features.read_text().replace('"12"', '"24"'))
    assert problems("--allow-nan", "*state", "--allow-nan", "traj_metadata") == {
        f"key 'observation/{key}' is declared as 24x16 but has an image of 12x16 at step 0, 1, 2."
        for key in ("image", "depth", "range")
    }


def test_array_record_shards(tmp_path, verify):
    pytest.importorskip("array_record")
    splits = {"train": numbered_episodes(4)}
    folder = Path(write_with_tfds(tmp_path, splits, shards=2, file_format="array_record").data_dir)
    assert verify(folder)[0] == []
    shard = sorted(folder.glob("*.array_record*"))[1]
    shard.write_bytes(shard.read_bytes()[:200])
    assert_start_with(verify(folder)[0], f"{shard.name}: train episodes 2-3 (record 0)")


def test_faults_in_the_contents_of_records(tmp_path, verify):
    jpeg = encode(noise(32, 32, 3), "JPEG")
    sound = {"image": [jpeg, b"", jpeg], "x": np.zeros(3), "lang": "BMW"}
    records = [
        {**sound, "image": [b"junk", jpeg, jpeg[:700]]},
        b"not an example",
        {**sound, "x": np.zeros(5)},
        {"image": sound["image"], "lang": ""},
        sound,
        {**sound, "image": [b"junk"] * 7, "x": np.full(7, -np.inf)},
    ]
    write_records(tmp_path / "train/0.tfrecord", records[:3])
    write_records(tmp_path / "train/1.tfrecord.gz", records[3:], "GZIP")
    (tmp_path / "val").mkdir()
    (tmp_path / "val/0.tfrecord").write_text("<html>Not found</html>")
    undecodable = "key 'image' has an image that does not decode at step"
    assert_start_with(
        verify(tmp_path)[0],
        f"train/0.tfrecord: train episode 0 (record 0): {undecodable} 0, 2.",
        "train/0.tfrecord: train episode 1 (record 1): the record is not a tf.train.Example.",
        "train/0.tfrecord: train episode 2 (record 2): key image has 3 steps but key x has 5.",
        "train/1.tfrecord.gz: train episode 3 (record 0): the record lacks key x.",
        f"train/1.tfrecord.gz: train episode 5 (record 2): {undecodable} 0, 1, 2, 3, 4 and 2 more",
        "train/1.tfrecord.gz: train episode 5 (record 2): key 'x' has NaN or infinity",
        "val/0.tfrecord: val episode 0 (record 0): nothing can be read from byte 0 on",
    )


def test_the_rest_of_an_incomplete_set_is_read(tmp_path, verify):
    write_records(tmp_path / "a.tfrecord-00001-of-00002", numbered_records([0, 1]))
    faults, summary = verify(tmp_path)
    assert "only 1 of the shards" in faults[0]
    assert summary.startswith("1 fault. Checked 2 episodes")


def test_an_empty_dataset_does_not_pass(tmp_path, verify):
    write_records(tmp_path / "0.tfrecord", [])
    assert verify(tmp_path)[0] == [f"{tmp_path}: the split 'all' has no episodes."]


@settings(max_examples=10)
@given(place=st.floats(0, 1, exclude_max=True))
def test_any_changed_byte_is_blamed_on_its_record(tmp_path_factory, place):
    path = write_records(tmp_path_factory.mktemp("flip") / "0.tfrecord", numbered_records(range(3)))
    starts = record_starts(path)
    position = int(place * starts[-1])
    flip_byte(path, position)
    (fault,) = Verification(open_dataset(path)).faults(None)
    assert fault.episodes[0] == np.searchsorted(starts, position, "right") - 1


@pytest.fixture
def written(tmp_path):
    episodes = [{"x": np.zeros(2 + number)} for number in range(8)]
    dl.write_tfrecords(episodes, tmp_path / "train", workers=0, shard_episodes=2, progress=False)
    return tmp_path / "train"


def test_files_are_checked_against_the_manifest(written, verify):
    shards = [written / f"{number}.tfrecord" for number in range(5)]
    (written / "0.tfrecord.gz").write_bytes(gzip.compress(shards[0].read_bytes()))
    shards[0].unlink()
    assert verify(written)[0] == []
    shutil.copy(shards[1], shards[3])
    shards[1].rename(shards[4])
    shards[2].write_bytes(shards[2].read_bytes()[: record_starts(shards[2])[1]])
    assert_start_with(
        verify(written.parent)[0],
        "train/4.tfrecord: the file is not in the folder's manifest.",
        "train/1.tfrecord: train episodes 2-3 (record 0): the file is missing.",
        "train/2.tfrecord: train episode 5 (record 1): the file holds 1 record, but its metadata",
        "train/3.tfrecord: the file has ",
    )
    assert "counts 2" in verify(shards[2])[0][0]


def test_a_wrong_or_damaged_manifest_is_a_fault(written, verify):
    path = written / "dlimp-manifest.json"
    contents = json.loads(path.read_text())
    contents["shards"][1]["frames"] = 99
    path.write_text(json.dumps(contents))
    assert verify(written)[0] == [
        "1.tfrecord: the file holds 9 frames, but its manifest counts 99."
    ]
    path.write_text("{")
    faults, summary = verify(written)
    assert_start_with(faults, "dlimp-manifest.json: the manifest is damaged")
    assert "8 episodes" in summary


def test_an_unfinished_split_is_not_overlooked(written, verify):
    (written.parent / "val/.dlimp-unfinished").mkdir(parents=True)
    faults, summary = verify(written.parent)
    assert "val has not finished" in faults[0]
    assert summary.startswith("1 fault. Checked 8 episodes")


def test_flags_that_do_not_mark_the_ends(tmp_path, capsys):
    features = F.FeaturesDict({"steps": F.Dataset({"is_first": np.bool_, "is_last": np.bool_})})
    ends = [([0], [2]), ([], []), ([0, 1], [2]), ([0], [1]), ([0], [])]
    episodes = [
        {"steps": [{"is_first": n in first, "is_last": n in last} for n in range(3)]}
        for first, last in ends
    ]
    builder = write_with_tfds(tmp_path, {"train": episodes}, features)
    assert main(["verify", str(builder.data_dir)]) == 1
    said = capsys.readouterr()
    assert sorted(re.findall(r"key '(\w+)' is (.*?),", said.out)) == [
        ("is_first", "never true"),
        ("is_first", "true at step 0"),
        ("is_last", "true at step 1"),
    ]
    assert "'is_last' is never true, as if cut short, in 2 episodes" in said.err


def test_a_blank_camera_is_a_notice(tmp_path, capsys):
    picture, black = encode(noise(8, 8, 3)), encode(np.zeros((8, 8, 3), np.uint8), "JPEG")
    cameras = [[b"", b""], [picture, b""], [black, black], [black, picture]]
    write_records(tmp_path / "0.tfrecord", [{"wrist": c, "note": [b""] * 2} for c in cameras])
    assert main(["verify", str(tmp_path)]) == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert line.endswith("Key 'wrist' is blank throughout in 2 episodes of all: 0, 2.")
