"""`from_path` beyond the contract of test_sources.py: real files, mixing, resuming and refusals."""

import json
import os
import re
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from factories import assert_same, firsts
from numpy.testing import assert_array_equal
from recordings import (
    CAMERA,
    convert,
    decoded,
    frame_numbers,
    numbered_frame,
    write,
    write_lerobot,
    write_npz_episodes,
)

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli import main

from_path = dl.DLataset.from_path
TOP = CAMERA.replace(".", "/")


def flat(dataset):
    return [T.flatten_dict(episode) for episode in dataset.iterator()]


def frames_of(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.exhaustive_but("lerobot_v2")
@pytest.mark.filterwarnings("ignore:dlimp. Missing videos")
@pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v21", "lerobot_v3"])
def test_real_lerobot_against_pyarrow_and_pyav(real_data, name):
    root = real_data / "raw" / name
    rows = pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))
    lazy = from_path(root, shuffle=False, lazy=True)
    episodes = flat(lazy)
    for column in rows.column_names:
        ours = np.concatenate([episode[column.replace(".", "/")] for episode in episodes])
        assert_array_equal(ours.ravel(), np.array(rows[column].to_pylist(), ours.dtype).ravel())
    features = json.loads((root / "meta/info.json").read_text())["features"]
    cameras = {key: sorted(root.glob(f"videos/**/{key}/**/*.mp4")) for key in features}
    # The second episode, which in version 3 begins in the middle of a file.
    (whole,), start = flat(from_path(root, episodes=[1])), episodes[0]["_len"][0]
    some = flat(
        lazy.skip(1).take(1).flatten().filter(lambda f: f["_frame_index"] % 37 == 5).fetch()
    )
    assert any(cameras.values())
    for key, clips in cameras.items():
        if clips:
            expected = frames_of(clips[0])[start:] if "v3" in name else frames_of(clips[1])
            ours = whole[key.replace(".", "/")]
            assert_array_equal(decoded(ours), expected[: len(ours)])
            assert [frame[key.replace(".", "/")] for frame in some] == list(ours[5::37])


@pytest.mark.parametrize("name", ["lift_low_dim", "lift_image"])
def test_real_robomimic_against_h5py(real_data, name):
    path = real_data / f"raw/hdf5/{name}.hdf5"
    episodes = flat(from_path(path, "all", False))
    with h5py.File(path) as file:
        assert len(episodes) == len(file["data"])
        for episode in episodes:
            demo = file["data"][
                episode["traj_metadata/converted_from"][0].split()[-1].decode().split("/")[-1]
            ]
            for key in ["actions", "rewards", *(f"obs/{key}" for key in demo["obs"])]:
                ours = decoded(episode[key]) if "image" in key else episode[key]
                assert_array_equal(ours, demo[key][()], strict=True)


@pytest.mark.parametrize("name", ["hopper_medium-v2", "hopper_medium_replay-v1"])
def test_real_d4rl_against_h5py(real_data, name):
    path, keys = real_data / f"raw/hdf5/{name}.hdf5", ["observations", "actions", "rewards"]
    episodes = flat(from_path(path, shuffle=False, keys=keys))
    with h5py.File(path) as file:
        for key in keys:
            assert_array_equal(np.concatenate([e[key] for e in episodes]), file[key][()])


def test_a_real_clip_against_pyav(real_data):
    (episode,) = flat(from_path(real_data / "raw/video"))
    expected = frames_of(real_data / "raw/video/trajectory.mp4")
    assert_array_equal(decoded(episode["observation/image"]), expected)


def test_two_versions_of_lerobot_mix_with_rlds(tmp_path):
    write_lerobot(tmp_path / "a", "v2.1", [4, 5], "libsvtav1")
    write_lerobot(tmp_path / "b", "v3.0", [7, 3, 6])
    frames = np.stack([numbered_frame(n) for n in range(20, 25)])
    dl.write_rlds(
        [{TOP: frames, "index": np.arange(20, 25)}], tmp_path / "c", name="toy", workers=0
    )

    def standard(traj):
        return {"observation": {"image": T.flatten_dict(traj)[TOP], "index": traj["index"]}}

    tables = [from_path(tmp_path / name, lazy=True).traj_map(standard).to_table() for name in "abc"]
    mixed = dl.DLataset.from_tables(
        tables, seed=0, window={"observation": [-1, 0, 2]}, goal="observation"
    )
    (batch,) = mixed.batch(80).take(1).iterator()
    seen = batch["observation"]
    assert frame_numbers(seen["image"].ravel()) == seen["index"].ravel().tolist()
    goal = batch["goal"]["observation"]
    assert frame_numbers(goal["image"]) == goal["index"].tolist()
    assert {0, 15, 24} <= set(seen["index"].ravel())
    process = lambda frame: T.process_images(frame, size=(32, 32))  # noqa: E731
    images = next(mixed.frame_map(process).batch(80).iterator())["observation"]["image"]
    assert (images.shape, images.dtype) == ((80, 3, 32, 32, 3), np.uint8)


@pytest.mark.exhaustive_but("raise-True", "skip-False")
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_resuming(tmp_path, lazy, on_error):
    write_lerobot(tmp_path / "here", "v3.0", [2, 3, 4])

    def iterator(name):
        episodes = from_path(tmp_path / name, seed=3, lazy=lazy, on_error=on_error)
        return episodes.repeat().flatten().fetch().batch(2).iterator()

    batches = iterator("here")
    for _ in range(6):
        next(batches)
    state = json.loads(json.dumps(batches.state_dict()))
    shutil.copytree(tmp_path / "here", tmp_path / "moved")
    resumed = iterator("moved")
    resumed.load_state_dict(state)
    for _ in range(8):
        assert_same(next(resumed), next(batches))
    write_lerobot(tmp_path / "other", "v3.0", [3, 2, 4])
    with pytest.raises(ValueError, match="data"):
        iterator("other").load_state_dict(state)


def test_a_table_notices_changed_files(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1", [3, 3])
    from_path(root, lazy=True, keys=[TOP]).to_table(tmp_path / "table")
    first, second = sorted(root.rglob("*.mp4"))
    first.write_bytes(second.read_bytes())
    with pytest.raises(Exception, match="changed"):
        next(dl.DLataset.from_tables(dl.FrameTable.open(tmp_path / "table")).iterator())


def test_version_2_of_a_table_opens():
    folder = Path(__file__).parent / "fixtures/table-v2"
    frames = dl.DLataset.from_tables(dl.FrameTable.open(folder / "table", root=folder), epochs=1)
    (batch,) = frames.batch(9).iterator()
    assert frame_numbers(batch["image"]) == batch["number"].tolist()
    assert sorted(batch["number"]) == [0, 1, 2]


def test_version_3_of_a_table_opens():
    fixtures = Path(__file__).parent / "fixtures"
    table = dl.FrameTable.open(fixtures / "table-v3", root=fixtures / "table-v2")
    (batch,) = dl.Loader(table, 9, epochs=1, shuffle=False, recipe=dl.Recipe())
    assert frame_numbers(batch["image"]) == batch["number"].tolist() == [0, 1, 2]
    assert batch["wide"].tolist() == [[*range(16)]] * 3


def test_statistics_touch_no_video(tmp_path):
    root = write_lerobot(tmp_path, "v3.0", [2, 3])
    for clip in root.rglob("*.mp4"):
        clip.write_bytes(b"no video")
    statistics = dl.compute_statistics(from_path(root, keys="action"), ["action"], progress=False)
    assert statistics["action"]["mean"].tolist() == [2, -2]


def test_a_camera_without_files_is_an_error_only_if_asked_for(tmp_path):
    root = write_lerobot(tmp_path, "v2.1", [2, 3])
    shutil.rmtree(root / "films")
    assert len(firsts(from_path(root, keys="action"))) == 2
    with pytest.warns(UserWarning, match="leave out that camera"):
        assert TOP not in flat(from_path(root))[0]
    with pytest.raises(FileNotFoundError, match=f"Missing videos of {CAMERA}"):
        from_path(root, keys="observation/*")


@pytest.mark.parametrize(
    "names, message",
    [
        (["notes.txt"], r"no dataset in .* holds \['notes.txt'\]"),
        (["a.hdf5", "b.npz"], r"several formats: hdf5 .* numpy .* format="),
        (["a.hdf5", "b.hdf5.crdownload"], "Finish the download"),
        (["a.hdf5", ".cache/huggingface/download/x/b.incomplete"], "Finish the download"),
        (["a.bag", "b.bag.active"], "stopped recording"),
        (["data/chunk-000/file-000.parquet", "videos/a.mp4"], "no meta/info.json"),
        (["a/meta/info.json", "b/meta/info.json"], "Pass one of these"),
    ],
)
def test_a_folder_that_is_no_dataset(tmp_path, names, message):
    for name in names:
        write(tmp_path / name, "")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        from_path(tmp_path)


def test_the_format_can_be_named(tmp_path):
    write(write_npz_episodes(tmp_path, 2) / "x.hdf5", "")
    assert firsts(from_path(tmp_path, shuffle=False, format="numpy"), "id") == [0, 1]
    write(tmp_path / "episode_2.npz.part", "")
    with pytest.warns(UserWarning, match=r"episode_2\.npz\.part"):
        from_path(tmp_path, format="numpy")


def test_a_pickled_episode_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "episode.npy", [{"action": Payload()}])
    with pytest.raises(ValueError, match="mkdir"):
        from_path(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_data_service_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"the format numpy.*dlimp convert"):
        from_path(write_npz_episodes(tmp_path, 2)).distribute("localhost:1")


@pytest.mark.parametrize("output_format", ["tfrecord", "rlds"])
def test_conversion_keeps_what_is_known_of_the_robot(tmp_path, output_format):
    root = write_lerobot(tmp_path / "in", "v3.0", [2], None)
    info = json.loads((root / "meta/info.json").read_text()) | {"robot_type": "so101"}
    info["features"]["action"]["names"] = {"motors": ["pan", "lift"]}
    write(root / "meta/info.json", info)
    assert convert("auto", root, tmp_path / "out", "--format", output_format) == 0
    assert convert("auto", tmp_path / "out", tmp_path / "again") == 0
    for name in ("in", "out", "again"):
        found = dl.describe(tmp_path / name)
        assert (found["fps"], found["robot_type"]) == (10, "so101")
        assert found["names"] == {"action": ["pan", "lift"]}


def test_conversion_keeps_the_description_and_citation(real_data, tmp_path):
    root = real_data / "rlds/d4rl_mujoco_hopper"
    info = json.loads(next(root.rglob("dataset_info.json")).read_text())
    assert convert("auto", root, tmp_path / "a") == 0
    assert convert("auto", tmp_path / "a", tmp_path / "b", "--format", "rlds") == 0
    kept = json.loads(next((tmp_path / "b").rglob("dataset_info.json")).read_text())
    assert (kept["description"], kept["citation"]) == (info["description"], info["citation"])


@pytest.mark.exhaustive_but("bench")
@pytest.mark.parametrize("command", ["demo", "bench"])
def test_speed_is_measured_in_place(tmp_path, capsys, command):
    root = write_lerobot(tmp_path, "v3.0", [6, 7])
    assert main([command, str(root), "--seconds", "0.1"]) == 0
    assert re.search(r"frames/s", capsys.readouterr().out, re.IGNORECASE)


@pytest.mark.parametrize("lost", ["rows/0/01.parquet", f"films/0/{CAMERA}/1.mp4"])
@pytest.mark.filterwarnings("ignore:dlimp. Episode 1")
def test_a_missing_file_leaves_the_other_episodes_their_numbers(tmp_path, capsys, lost):
    root = write_lerobot(tmp_path, "v2.1", [2, 2, 2, 2])
    earlier = from_path(root)
    (root / lost).unlink()
    with pytest.raises(Exception, match=Path(lost).name):
        firsts(earlier)
    with pytest.raises(FileNotFoundError, match=Path(lost).name):
        from_path(root)
    kept = from_path(root, "train[:3]", False, on_error="skip")
    assert firsts(kept, "episode_index") == firsts(kept) == [0, 2]
    assert main(["verify", str(root)]) == 1
    assert re.search(r"episode 1.*\n1 fault. Checked 4 episodes", capsys.readouterr().out)


def test_the_folders_of_an_rlds_template_are_splits(tmp_path):
    root = tmp_path / "data"
    for name, number in {"train/0": 0, "train/1": 1, "val/0": 2}.items():
        write(root / f"{name}.npy", "")
        np.save(root / f"{name}.npy", [{"id": number, "language_instruction": "lift"}] * 2)
    np.savez(root / "statistics.npz", mean=np.zeros(7))
    with pytest.warns(UserWarning, match=r"statistics\.npz are not read"):
        for split, ids in {"train": [0, 1], "val": [2], "all": [0, 1, 2]}.items():
            assert firsts(from_path(root, split, False), "id") == ids
    assert convert("auto", root, tmp_path / "out") == 0
    assert firsts(from_path(tmp_path / "out", "val"), "id") == [2]
