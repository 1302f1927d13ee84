import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from factories import (
    assert_same,
    copy_of,
    firsts,
    numbered_episode,
    numbered_episodes,
    stored_ids,
    tfds_episodes,
    write_with_tfds,
)

import dlimp as dl
from dlimp import transforms as T

F = tfds.features
from_rlds = dl.DLataset.from_rlds
ID = "traj_metadata/id"


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.exhaustive_but("all", "train?7*")
@pytest.mark.parametrize("split", ["train", "val", "all", "train[:95%]", "train[7:19]+val[3:]"])
def test_splits_match_tfds(builder, split):
    expected = stored_ids(builder, split)
    for source in (builder, builder.data_dir):
        dataset = from_rlds(source, split, shuffle=False)
        assert firsts(dataset, ID) == expected
        assert firsts(dataset) == list(range(len(expected)))
        assert dataset.cardinality() == len(expected)


def test_layout_of_a_trajectory(builder):
    trajectory = next(from_rlds(builder).iterator())
    episode = numbered_episode(trajectory["traj_metadata"]["id"][0])
    length = len(episode["steps"])
    matrices = trajectory["traj_metadata"]["camera"]["matrix"]
    np.testing.assert_array_equal(matrices, [episode["camera"]["matrix"]] * length)
    assert trajectory["_len"].tolist() == [length] * length
    assert trajectory["_frame_index"].tolist() == list(range(length))
    assert trajectory["_seed"].tolist() == [[trajectory["_seed"][0, 0], i] for i in range(length)]
    reserved = {key: value.dtype.name for key, value in trajectory.items() if key[0] == "_"}
    assert reserved == {
        "_len": "int32",
        "_traj_index": "int64",
        "_frame_index": "int32",
        "_seed": "int32",
    }
    assert {value.dtype for value in trajectory["observation"].values()} == {np.dtype(object)}


def test_decode_tensors(builder):
    trajectory = next(from_rlds(builder, decode_tensors=True).iterator())
    steps = numbered_episode(trajectory["traj_metadata"]["id"][0])["steps"]
    assert_same(
        trajectory["observation"]["state"], np.stack([s["observation"]["state"] for s in steps])
    )
    assert trajectory["observation"]["image"].dtype == object


def test_unusual_features(tmp_path):
    features = F.FeaturesDict(
        {
            "steps": F.Dataset(
                {
                    "points": F.Tensor(shape=(None, 2), dtype=np.float32, encoding="zlib"),
                    "grid": F.Tensor(shape=(None, None), dtype=np.int32, encoding="bytes"),
                    "count": F.Tensor(shape=(), dtype=np.uint64, encoding="bytes"),
                    "a/b": F.Sequence(F.Text()),
                }
            ),
            "tags": F.Sequence(F.Text()),
            "pose": F.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
        }
    )
    steps = [
        {
            "points": np.ones((n, 2), np.float32),
            "grid": np.full((n, n), n, np.int32),
            "count": np.array(2**63 + n, np.uint64),
            "a/b": ["x"] * n,
        }
        for n in (1, 3)
    ]
    episode = {"steps": steps, "tags": ["p", "q", "r"], "pose": np.array([0.1, 0.2])}
    builder = write_with_tfds(tmp_path, {"train": [episode, {**episode, "steps": []}]}, features)
    dataset = from_rlds(builder, decode_tensors=True)
    empty, full = sorted(dataset, key=lambda t: len(t["_len"]))
    assert len(empty["_len"]) == 0
    assert full["points"].to_list() == [step["points"].tolist() for step in steps]
    assert full["grid"].to_list() == [step["grid"].tolist() for step in steps]
    assert full["count"].numpy().tolist() == [2**63 + 1, 2**63 + 3]
    assert full["a/b"].to_list() == [[b"x"], [b"x"] * 3]
    assert full["traj_metadata"]["tags"].numpy().tolist() == [[b"p", b"q", b"r"]] * 2
    assert full["traj_metadata"]["pose"].numpy().tolist() == [[0.1, 0.2]] * 2
    assert len(list(dataset.frame_map(lambda frame: frame).flatten())) == 2


@pytest.mark.exhaustive_but("keys1-*")
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("action", {"action"}),
        (["observation/*e", "_len"], {f"observation/{k}" for k in ("image", "range", "state")}),
        (["traj_metadata"], {ID, "traj_metadata/camera/matrix"}),
    ],
)
def test_keys(builder, keys, expected):
    whole = T.flatten_dict(next(from_rlds(builder, seed=0).iterator()))
    part = T.flatten_dict(next(from_rlds(builder, seed=0, keys=keys).iterator()))
    assert_same(part, {key: whole[key] for key in whole if key in expected or key[0] == "_"})


def test_array_record_equals_tfrecord(builder, tmp_path):
    other = write_with_tfds(
        tmp_path, {"train": numbered_episodes(23)}, shards=4, file_format="array_record"
    )
    expected = list(from_rlds(builder, "train[2:]", seed=1, shard=(1, 2)).iterator())
    for source in (other, tmp_path):
        assert_same(list(from_rlds(source, "train[2:]", seed=1, shard=(1, 2)).iterator()), expected)
    shard = sorted(Path(other.data_dir).glob("*array_record*"))[1]
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(tf.errors.OpError, match=shard.name):
        firsts(from_rlds(other))
    with pytest.warns(UserWarning, match=shard.name):
        assert len(firsts(from_rlds(other, on_error="skip"))) == 23 - 6


def test_renamed_folders_and_newest_version(builder, tmp_path):
    root = tmp_path / "my data [1]"
    old, _ = copy_of(builder, root / "config" / "z")
    new, _ = copy_of(builder, root / "config" / "a")
    copy_of(builder, root / "config" / "2.0.0.incomplete123")
    edit_json(old / "dataset_info.json", lambda info: info.update(version="1.9.0"))
    edit_json(new / "dataset_info.json", lambda info: info.update(version="1.10.0"))
    for shard in old.glob("*tfrecord*"):
        shard.unlink()
    for path in (root, f"{root}/config/", new):
        assert firsts(from_rlds(path, shuffle=False), ID) == stored_ids(builder)


def test_several_configs_need_a_default(builder, tmp_path):
    for name in ("small", "large"):
        folder, _ = copy_of(builder, tmp_path / name / "1.0.0")
        edit_json(folder / "dataset_info.json", lambda info, n=name: info.update(configName=n))
    with pytest.raises(ValueError, match=r"(?s)large/1.0.0 \(splits: train, val\).*small"):
        from_rlds(tmp_path)
    (tmp_path / ".config").mkdir()
    (tmp_path / ".config/metadata.json").write_text('{"default_config_name": "small"}')
    assert len(from_rlds(tmp_path)) == 23


def test_other_file_systems(builder):
    tf.io.gfile.makedirs("ram://store/robot/1.0.0")
    for path in Path(builder.data_dir).iterdir():
        tf.io.gfile.copy(str(path), f"ram://store/robot/1.0.0/{path.name}")
    assert firsts(from_rlds("ram://store/robot", shuffle=False), ID) == stored_ids(builder)


def test_mistakes_are_named(builder, tmp_path):
    folder, shards = copy_of(builder, tmp_path / "robot" / "1.0.0")
    with pytest.raises(FileNotFoundError, match=r"(?s)robbot.*robot/1.0.0 \(splits: train, val\)"):
        from_rlds(tmp_path / "robbot")
    with pytest.raises(ValueError, match=r"'test'.*\['train', 'val'\]"):
        from_rlds(folder, "test")
    with pytest.raises(ValueError, match=r"train\[:0\]"):
        from_rlds(folder, "train[:0]")
    with pytest.raises(ValueError, match=r"'imag' matches nothing.*observation/image"):
        from_rlds(folder, keys=["action", "imag"])
    with pytest.raises(ValueError, match="on_error"):
        from_rlds(folder, on_error="ignore")
    with pytest.raises(ValueError, match="shard must"):
        from_rlds(folder, shard=(2, 2))
    shards[2].unlink()
    with pytest.raises(FileNotFoundError, match=shards[2].name):
        from_rlds(folder)
    (folder / "features.json").write_text("{")
    with pytest.raises(ValueError, match=r"features\.json is not valid"):
        from_rlds(folder)


def test_features_json_cannot_import_a_module(builder, tmp_path, monkeypatch):
    folder, _ = copy_of(builder, tmp_path / "data")
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    edit_json(folder / "features.json", lambda f: f.update(pythonClassName="planted.Feature"))
    with pytest.raises(ValueError, match=r"planted\.Feature"):
        from_rlds(folder)
    assert "planted" not in sys.modules


def test_records_that_do_not_fit_the_metadata(builder, tmp_path):
    folder, shards = copy_of(builder, tmp_path / "renamed")
    path = folder / "features.json"
    path.write_text(path.read_text().replace('"action"', '"command"'))
    with pytest.raises(tf.errors.OpError, match=f"record 0 of .*{shards[0].name}: key command"):
        firsts(from_rlds(folder, shuffle=False))

    folder, shards = copy_of(builder, tmp_path / "longer")
    with shards[3].open("ab") as longer, shards[0].open("rb") as more:
        shutil.copyfileobj(more, longer)
    with pytest.raises(tf.errors.OpError, match=f"{shards[3].name} holds more than"):
        firsts(from_rlds(folder))


def test_arguments_from_forks(builder):
    expected = firsts(from_rlds(builder, seed=3))
    assert firsts(from_rlds(builder, shuffle_seed=3)) == expected
    assert firsts(from_rlds(builder, read_config=tfds.ReadConfig(shuffle_seed=3))) == expected
    config = tfds.ReadConfig(
        input_context=tf.distribute.InputContext(2, 1), shuffle_reshuffle_each_iteration=False
    )
    twice = firsts(from_rlds(builder, read_config=config).repeat(2))
    assert twice[:12] == twice[12:]
    assert sorted(twice[:12]) == list(range(11, 23))
    with pytest.raises(ValueError, match="add_tfds_id"):
        from_rlds(builder, read_config=tfds.ReadConfig(add_tfds_id=True))


def test_private_shims_rebuild_the_loader(builder):
    plain = tfds_episodes(builder, decoders={"steps": tfds.decode.SkipDecoding()})
    rebuilt = dl.dataset._wrap(lambda: plain, False)()._apply_options()
    rebuilt = rebuilt.enumerate().traj_map(dl.dataset._broadcast_metadata_rlds)
    ours = from_rlds(builder, shuffle=False)
    for theirs, expected in zip(rebuilt.iterator(), ours.iterator(), strict=True):
        assert_same(theirs | {"_seed": 0}, expected | {"_seed": 0})


@pytest.mark.parametrize("main_format", ["parquet", "array_record"])
def test_an_alternative_format_that_is_there_is_read(builder, tmp_path, main_format):
    folder, _ = copy_of(builder, tmp_path / "robot/1.0.0")
    formats = {"fileFormat": main_format, "alternativeFileFormats": ["tfrecord"]}
    edit_json(folder / "dataset_info.json", lambda info: info.update(formats))
    sources = [folder]
    if main_format == "parquet" and hasattr(builder.info, "alternative_file_formats"):
        sources.append(tfds.builder_from_directory(folder))
    for source in sources:
        assert firsts(from_rlds(source, shuffle=False), ID) == stored_ids(builder)


def test_a_slice_of_all_names_what_to_write_instead(builder):
    with pytest.raises(ValueError, match=r"train\[:50%\]\+val\[:50%\]"):
        from_rlds(builder, "all[:50%]")
