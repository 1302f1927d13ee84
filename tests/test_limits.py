"""Input past the limits of docs/limits.md, and what damage campaigns and fuzzing have found."""

import json
import re
import struct
import zlib
from pathlib import Path
from random import Random

import damages
import forks
import fuzzing
import numpy as np
import pytest
import tensorflow as tf
from factories import (
    copy_of,
    encode,
    feature,
    flip_byte,
    noise,
    numbered_records,
    raw,
    record_starts,
    table_of,
    write_records,
)

import dlimp as dl
from dlimp._cli import main

QUIET = {"workers": 0, "progress": False}


@pytest.mark.exhaustive
def test_a_short_damage_campaign():
    script = Path(__file__).with_name("damage_campaign.py")
    flags = ["--rounds", "1", "--only", "flip|length|json_number"]
    run = forks.run(script, *flags)
    assert run.returncode == 0, run.stdout + run.stderr
    assert {"named", "right", "skipped"} <= set(run.stdout.split())


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_a_little_fuzzing(target, tmp_path):
    for case in range(40):
        target(Random(case), tmp_path)


@pytest.fixture
def rlds(builder, tmp_path):
    return copy_of(builder, tmp_path / "data")[0]


def set_count(folder, count):
    def edit(root):
        next(s for s in root[0]["splits"] if s["name"] == "train")["shardLengths"][1] = str(count)

    damages.edit_json(folder / "dataset_info.json", edit)


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
@pytest.mark.parametrize(
    "text",
    ["[]", "null", '{"splits": [1]}', '{"version": 1}', "[" * 100_000],
    ids=lambda text: text[:15],
)
def test_metadata_of_the_wrong_form(rlds, name, text):
    (rlds / name).write_text(text)
    with pytest.raises(ValueError, match=f"{rlds}.*{name}"):
        dl.DLataset.from_rlds(rlds)


@pytest.mark.parametrize("count", [0, -1, 2**63])
def test_an_impossible_count_hides_no_shard(rlds, tmp_path, count):
    set_count(rlds, count)
    with pytest.raises(ValueError, match=f"dataset_info.json: it counts {count} .*00001-of"):
        dl.DLataset.from_rlds(rlds)

    dl.write_tfrecords([{"x": np.arange(2)}] * 2, tmp_path / "out", shard_episodes=1, **QUIET)
    manifest = tmp_path / "out" / "dlimp-manifest.json"
    damages.edit_json(manifest, lambda root: root[0]["shards"][1].update(episodes=count))
    with pytest.raises(ValueError, match=f"{manifest} is damaged"):
        dl.DLataset.from_tfrecords(tmp_path / "out")


def test_skipping_ten_million_episodes_is_refused(rlds, tmp_path, capsys):
    set_count(rlds, 10**7)
    with pytest.raises(ValueError, match=r"00001-of-00004 lacks more than 65,536"):
        dl.DLataset.from_rlds(rlds, on_error="skip")
    assert main(["convert", "rlds", str(rlds), str(tmp_path / "out")]) == 1
    assert "too many to skip" in capsys.readouterr().err


def test_a_length_that_would_crash_tensorflow(tmp_path, capsys):
    path = write_records(tmp_path / "0.tfrecord", numbered_records(range(3)))
    damages.set_record_length(path, record_starts(path)[1], 2**40)
    with pytest.raises(ValueError, match=f"Record 1 of {path} claims more than the 2 GiB"):
        dl.DLataset.from_tfrecords(path)
    assert main(["verify", str(path)]) == 1
    assert "episode 1 (record 1): nothing can be read" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sides", "problem"), [(["3", "3"], "536,870,912 values"), (["12", "16"], "pixels")]
)
def test_a_declared_shape_past_the_limit(rlds, sides, problem):
    text = json.dumps(json.loads((rlds / "features.json").read_text()))
    (rlds / "features.json").write_text(
        text.replace('"{}", "{}"'.format(*sides), '"99999", "9999"')
    )
    with pytest.raises(ValueError, match=f"features.json: .*limit of .*{problem}"):
        dl.DLataset.from_rlds(rlds)


def test_nesting_up_to_the_limit(tmp_path):
    episode = np.arange(2)
    for _ in range(32):
        episode = {"a": episode}
    folder = dl.write_rlds([episode], tmp_path / "deep", name="deep", **QUIET)
    trajectory = next(dl.DLataset.from_rlds(folder).iterator())
    assert tf.nest.flatten(trajectory["a"])[0].tolist() == [0, 1]

    endless = {}
    endless["a"] = endless
    for deeper in ({"a": episode}, endless):
        with pytest.raises(ValueError, match="limit of 32 levels"):
            dl.write_tfrecords([deeper], tmp_path / "deeper", **QUIET)

    def nest(root):
        features = root[0]["featuresDict"]["features"]
        features["b"] = {**root[0], "featuresDict": {"features": {"c": features["steps"]}}}

    damages.edit_json(Path(folder, "features.json"), nest)
    with pytest.raises(ValueError, match=r"features\.json: .*limit of 32 levels"):
        dl.DLataset.from_rlds(folder)


def claiming(kind, side):
    """A tiny image whose header gives another size."""
    data = bytearray(encode(noise(8, 8, 3), kind))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_image_past_the_limit(tmp_path, capsys, kind, side):
    images = [claiming(kind, side)] * 2
    with pytest.raises(ValueError, match=r"'image' .* step 0: .*limit of 134,217,728 pixels"):
        dl.write_tfrecords([{"image": images}], tmp_path / "out", **QUIET)

    path = write_records(tmp_path / "0.tfrecord", [{"image": raw(*images)}])
    assert main(["verify", str(path)]) == 1
    assert "limit of 134,217,728 pixels at step 0, 1" in capsys.readouterr().out


def test_resizing_past_the_limit(tmp_path):
    with pytest.raises(ValueError, match="limit of 134,217,728 pixels"):
        episodes, resize = [{"image": noise(1, 8, 8, 3)}], {"image": (20_000, 20_000)}
        dl.write_tfrecords(episodes, tmp_path, resize=resize, **QUIET)


def test_a_list_of_serialized_tensors_keeps_its_images(tmp_path):
    packed = feature([encode(noise(4, 4, 3))]).bytes_list.value[0]
    path = write_records(tmp_path / "0.tfrecord", [{"packed": raw(packed, packed)}])
    [trajectory] = dl.DLataset.from_tfrecords(path, lazy=True).fetch().iterator()
    assert trajectory["packed"].tolist() == [packed, packed]


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.update(blocks=None),
        lambda table: table.update(shards=[]),
        lambda table: table["sections"].update({"0": [0, 2**40]}),
        lambda table: table["sections"]["0"].append(table["sections"]["0"].pop() - 4),
        lambda table: table["columns"][0].update(shape=[2**40]),
    ],
)
def test_a_table_description_with_the_right_checksum(tmp_path, edit):
    table_of(2, 3, path=tmp_path)
    damages.edit_json(tmp_path / "frames.table", lambda root: edit(root[0]))
    with pytest.raises(ValueError, match=r"frames\.table is damaged"):
        dl.FrameTable.open(tmp_path)


def test_verifying_a_table(tmp_path, capsys, kernels):
    def verify(*flags):
        status = main(["verify", str(tmp_path / "table"), *flags])
        return status, "".join(capsys.readouterr())

    images = [encode(noise(8, 8, 3, seed=seed)) for seed in range(4)]
    records = [{"image": raw(*images[i : i + 2]), "x": np.int64([77, 78])} for i in (0, 2)]
    shard = write_records(tmp_path / "old" / "0.tfrecord", records)
    dl.DLataset.from_tfrecords(shard, shuffle=False, lazy=True).to_table(tmp_path / "table")
    assert verify() == (0, "No faults. Checked 2 episodes, 4 frames, 4 images.\n")

    shard = shard.parent.rename(tmp_path / "new") / shard.name
    assert re.search("needs the shard .*old/0.tfrecord", verify()[1])
    file = tmp_path / "table" / "frames.table"
    flip_byte(file, file.read_bytes().index(np.int64([77, 78]).tobytes()))
    flip_byte(shard, shard.read_bytes().index(images[3]) + 50)
    status, output = verify("--root", str(shard.parent))
    first, second, summary = output.splitlines()
    assert status == 1 and summary.startswith("2 faults")
    assert first.startswith(f"{file}: key 'x' fails its checksum")
    assert second.startswith(f"{file}: episode 1, key 'image': {shard} is damaged at byte")
