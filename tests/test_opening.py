"""Opening a dataset of either format from its path."""

from pathlib import Path

import pytest
from factories import copy_of, firsts, numbered_records, stored_ids, table_of, write_records

import dlimp as dl
from dlimp._formats.opening import open_dataset

from_path = dl.DLataset.from_path


@pytest.fixture
def converted(tmp_path):
    for name, ids in {"train/2": [0, 1], "train/10": [2], "val/0": [3], ".draft/0": [4]}.items():
        write_records(tmp_path / f"{name}.tfrecord", numbered_records(ids))
    (tmp_path / "notes").mkdir()
    return tmp_path


def test_rlds_opens_from_its_dataset_or_version_folder(builder):
    version = Path(builder.data_dir)
    stored = open_dataset(version.parent)
    assert stored == open_dataset(version)
    assert (stored.format, stored.path, stored.splits) == ("rlds", str(version), ("train", "val"))
    episodes = from_path(version.parent, "val", False, keys=["traj_metadata/id"])
    assert firsts(episodes, "traj_metadata/id") == stored_ids(builder, "val")


def test_subfolders_of_records_are_splits(converted):
    stored = open_dataset(converted)
    assert (stored.format, stored.splits) == ("tfrecord", ("train", "val"))
    for split, ids in {"train": [0, 1, 2], "val": [3], "all": [0, 1, 2, 3]}.items():
        assert firsts(from_path(converted, split, False), "id") == ids
    with pytest.raises(ValueError, match=r"no split 'test'.*'train', 'val'"):
        from_path(converted, "test")


@pytest.mark.parametrize(
    "path, ids", [("train", [0, 1, 2]), ("val/0.tfrecord", [3]), ("*/?.tfrecord", [0, 1, 3])]
)
def test_a_folder_file_or_glob_is_one_split(converted, path, ids):
    stored = open_dataset(converted / path)
    assert stored.splits == ("all",)
    assert firsts(from_path(converted / path, shuffle=False), "id") == ids


def test_subfolders_beside_records_are_not_left_out_in_silence(converted):
    write_records(converted / "0.tfrecord", numbered_records([9]))
    with pytest.warns(UserWarning, match=r"not those in \['train', 'val'\]"):
        assert open_dataset(converted).splits == ("all",)


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_rlds_that_lost_its_metadata_is_not_taken_for_records(builder, tmp_path, name):
    folder, _ = copy_of(builder, tmp_path / "1.0.0")
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        open_dataset(folder)


def test_a_wrong_path_is_explained(builder, converted):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        open_dataset(converted / "trian")
    with pytest.raises(FileNotFoundError, match="no dataset in"):
        open_dataset(converted / "notes")
    with pytest.raises(ValueError, match="part of an RLDS dataset"):
        open_dataset(next(Path(builder.data_dir).glob("*.tfrecord*")))


def test_a_frame_table_is_named_as_one(tmp_path):
    table_of(2, path=tmp_path)
    with pytest.raises(ValueError, match="is a frame table"):
        open_dataset(tmp_path)
