"""`dlimp convert rlds`, against what TFDS reads from the input and the output."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from factories import (
    assert_same,
    copy_of,
    flip_byte,
    numbered_episodes,
    record_starts,
    tfds_episodes,
    write_with_tfds,
)
from numpy.testing import assert_array_equal
from recordings import convert, converted, decoded, psnr, read_back

from dlimp.transforms import flatten_dict


def through_tfds(builder, split):
    episodes = tfds.as_numpy(tfds_episodes(builder, split))
    return [{**episode, "steps": list(episode["steps"])} for episode in episodes]


def test_tfds_reads_the_same_from_the_output(builder, tmp_path):
    assert convert("rlds", builder.data_dir, tmp_path, "--format", "rlds", "--shard-size", 10) == 0
    copy = tfds.builder_from_directory(tmp_path / "robot/1.0.0")
    assert copy.info.splits["train"].shard_lengths == [10, 10, 3]
    episodes = through_tfds(copy, "val")
    for step in (step for episode in episodes for step in episode["steps"]):
        del step["is_last"], step["is_terminal"]
    assert_same(episodes, through_tfds(builder, "val"))


@pytest.mark.exhaustive_but("bridge_dataset")
@pytest.mark.parametrize("name", ["bridge_dataset", "mt_opt_rlds"])
def test_real_datasets_lose_nothing(real_data, tmp_path, name):
    source = real_data / "rlds" / name
    assert_same(converted("rlds", source, tmp_path), read_back(source))


def test_editing_images_and_keys(builder, tmp_path):
    flags = ["--bgr", "*", "--drop", "traj_metadata/camera", "--float32", "*/state"]
    episode = converted("rlds", builder.data_dir, tmp_path / "a", *flags)[0]
    source = read_back(Path(builder.data_dir))[0]
    image, depth, state = (f"observation/{name}" for name in ("image", "depth", "state"))
    assert_array_equal(decoded(episode[image]), decoded(source[image])[..., ::-1])
    assert_array_equal(episode[state], np.float32(source[state]), strict=True)
    assert set(source) - set(episode) == {"traj_metadata/camera/matrix"}

    flags = ["--image-format", "jpeg", "--jpeg-quality", 100]
    episode = converted("rlds", builder.data_dir, tmp_path / "b", *flags)[0]
    assert episode[image][0].startswith(b"\xff\xd8")
    brightness = [decoded(e[image]) @ [0.299, 0.587, 0.114] for e in (episode, source)]
    assert psnr(*brightness) > 35
    assert_array_equal(episode[depth], source[depth])

    flags = ["--resize", 8, "--resize", "*depth=6x4"]
    episode = converted("rlds", builder.data_dir, tmp_path / "c", *flags)[0]
    assert decoded(episode[image]).shape[1:] == (8, 8, 3)
    assert decoded(episode[depth]).shape[1:] == (6, 4)


def test_damage_costs_only_the_damaged_records(builder, tmp_path, capsys):
    folder, shards = copy_of(builder, tmp_path / "in")
    lost = len(record_starts(shards[1])) - 1
    flip_byte(shards[0], record_starts(shards[0])[1] + 100)
    shards[1].unlink()
    assert convert("rlds", folder, tmp_path / "out") == 1
    assert shards[1].name in capsys.readouterr().err
    assert convert("rlds", folder, tmp_path / "out", "--skip-missing") == 1
    assert f"{shards[0].name} (record 1)" in capsys.readouterr().err
    episodes = converted("rlds", folder, tmp_path / "out", "--skip-missing", "--on-error", "skip")
    assert len(episodes) == 23 - lost - 1


def test_array_record_shards(tmp_path):
    pytest.importorskip("array_record")
    splits = {"train": numbered_episodes(3)}
    builder = write_with_tfds(tmp_path / "in", splits, file_format="array_record")
    episodes = map(flatten_dict, converted("rlds", builder.data_dir, tmp_path / "out"))
    assert sorted(episode["traj_metadata/id"][0] for episode in episodes) == [0, 1, 2]
