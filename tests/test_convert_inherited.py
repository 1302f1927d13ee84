"""BridgeData, Ego4D, Kinetics and Something-Something, and their commands under scripts/."""

import csv
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from factories import encode, record_starts
from numpy.testing import assert_array_equal
from recordings import (
    convert,
    converted,
    decoded,
    frame_numbers,
    numbered_frame,
    psnr,
    read_back,
    write,
    write_bridge_trajectory,
    write_clip,
    write_numbered_clip,
)

from dlimp._base import pickles

SCRIPTS = Path(__file__).parents[1] / "scripts"
BRIDGE = SCRIPTS / "bridgedata/raw_to_tfrecord.py"


@pytest.fixture
def script(monkeypatch):
    """Runs a command under scripts/ in this process, and returns its exit status."""

    def run(path, source, output, *arguments):
        paths = [f"--input_path={source}", "--output_path", str(output), "--num_workers=0"]
        monkeypatch.setattr(sys, "argv", [str(path), *paths, *arguments])
        known = set(flags.FLAGS)
        try:
            runpy.run_path(str(SCRIPTS / path), run_name="__main__")
        except SystemExit as exit:
            return exit.code
        finally:
            for name in set(flags.FLAGS) - known:
                if not name.startswith(("help", "?")):
                    delattr(flags.FLAGS, name)
            flags.FLAGS.unparse_flags()

    return run


def test_real_bridge_trajectory(real_data, tmp_path):
    folder = real_data / "raw/bridge_trajectory"
    (episode,) = converted("bridgedata", folder, tmp_path)
    state = pickle.loads((folder / "obs_dict.pkl").read_bytes())["full_state"]
    actions = [step["actions"] for step in pickle.loads((folder / "policy_out.pkl").read_bytes())]
    assert_array_equal(episode.pop("obs/state"), state[:-1], strict=True)
    assert_array_equal(episode.pop("actions"), np.array(actions), strict=True)
    assert set(episode.pop("lang")) == {b"it has opened the drawer"}
    assert set(episode) == {"obs/images0", "obs/images1", "obs/images2"}
    for key, images in episode.items():
        for step in (0, 2, 10, 33):
            source = decoded([(folder / key[4:] / f"im_{step}.jpg").read_bytes()])
            expected = tf.image.resize(source, (256, 256), "lanczos3", antialias=True)
            assert psnr(decoded(images[[step]]), expected.numpy()) > 33


@pytest.mark.parametrize(
    "choice, actions", [(None, [0.5, 1.5, 0]), ("repeat", [0.5, 1.5, 1.5]), ("drop", [0.5, 1.5])]
)
def test_bridge_text_and_last_action(tmp_path, script, choice, actions):
    folder = write_bridge_trajectory(tmp_path / "in", 3, lang="\r\n \nopen it\nconfidence: 1")
    assert (
        script(BRIDGE, folder, tmp_path / "out", *[f"--last_action={choice}"] * bool(choice)) == 0
    )
    (episode,) = read_back(tmp_path / "out")
    assert episode["actions"][:, 0].tolist() == actions
    assert frame_numbers(episode["obs/images0"]) == [0, 1, 2][: len(actions)]
    assert set(episode["lang"]) == {b"open it"}


def test_bridge_tree(tmp_path, capsys):
    scene = tmp_path / "in/berkeley/kitchen/pot/00"
    early, late = (scene / f"2021-07-{day}_12-00-00/raw/traj_group0" for day in (22, 23))
    write_bridge_trajectory(early / "traj0", 12, dicts=False)
    write_bridge_trajectory(late / "traj10", first=30, lang="\ufeffstir \r\nconfidence: 1")
    write_bridge_trajectory(late / "traj9", first=20, cameras=(0, 2))
    write_bridge_trajectory(scene / "lmdb/raw/traj_group0/traj0")

    arguments = ("bridgedata", tmp_path / "in", tmp_path / "out", "--train-proportion", 1)
    arguments += ("--last-action", "zero")
    lagging, two_cameras, labelled = converted(*arguments)
    assert frame_numbers(lagging["obs/images0"]) == list(range(1, 12))
    assert lagging["obs/state"][:, 0].tolist() == list(range(1, 12))
    assert lagging["actions"][:, 0].tolist() == [*np.arange(10) + 0.5, 0]
    assert frame_numbers(two_cameras["obs/images2"]) == [20, 21, 22, 23]
    assert two_cameras["actions"][:, 0].tolist() == [20.5, 21.5, 22.5, 0]
    assert two_cameras["obs/images1"].tolist() == two_cameras["lang"].tolist() == [b""] * 4
    assert labelled["lang"][0] == b"stir"

    assert convert("bridgedata", tmp_path / "in/berkeley", tmp_path / "other") == 1
    assert "Pass --depth 4" in capsys.readouterr().err
    (late / "traj9/images2/im_1.jpg").unlink()
    assert convert(*arguments, "--overwrite") == 1
    assert "images2 has 3 images for 4 states" in capsys.readouterr().err


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_hold_only_plain_values(tmp_path, protocol):
    plain = {"a": np.eye(2), "b": [np.float32(1), b"\xff", {1j}, None]}
    np.testing.assert_equal(
        pickles.load(write(tmp_path / "a", pickle.dumps(plain, protocol))), plain
    )
    with pytest.raises(ValueError, match=r"b cannot be read: it holds pathlib"):
        pickles.load(write(tmp_path / "b", pickle.dumps([tmp_path], protocol)))


def test_the_bridge_script_and_its_flags(tmp_path, script):
    source, output = tmp_path / "in", tmp_path / "out"
    for n in range(10):
        folder = source / f"2023-01-01_00-00-00/raw/traj_group0/traj{n}"
        write_bridge_trajectory(folder, 2, first=n)
    paths = ["--input_path", source, f"--output_path={output}"]
    command = [sys.executable, BRIDGE, *paths, "--depth=1", "--num_workers=2", "--shard_size", "4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")

    def shard_sizes():
        shards = output.glob("*/*.tfrecord")
        return {f"{p.parent.name}/{p.stem}": len(record_starts(p)) - 1 for p in shards}

    assert shard_sizes() == {"train/0": 4, "train/1": 4, "train/2": 1, "val/0": 1}
    episodes = read_back(output) + read_back(output, "val")
    assert sorted(episode["obs/state"][0, 0] for episode in episodes) == list(range(10))
    assert script(BRIDGE, source, output, "--depth=1", "--nooverwrite") == 1
    assert script(BRIDGE, source, output, "--depth=1", "--overwrite", "--train_proportion=.5") == 0
    assert shard_sizes() == {"train/0": 5, "val/0": 5}
    assert script(BRIDGE, source, output, "--depth=1", "--overwrite=true") == 0
    assert shard_sizes() == {"train/0": 9, "val/0": 1}


def test_ego4d(tmp_path, script, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    for number in range(4):
        write(source / f"video/clip0/{number:06d}.jpg", encode(numbered_frame(number), "JPEG"))
    rows = ['0,/old/disk/video/clip0/,3,"C cuts, then waits"', "1,/old/disk/video/clip1,2,C goes"]
    write(source / "manifest.csv", "\n".join(["index,directory,num_frames,text", *rows]))
    arguments = ("ego4d/preprocessed_to_tfrecord.py", source, output, "--train_proportion=1.0")
    assert script(*arguments) == 1
    assert "clip1/000000.jpg" in capsys.readouterr().err
    assert script(*arguments, "--skip_missing") == 0
    (episode,) = read_back(output)
    assert set(episode) == {"obs", "lang"}
    assert decoded(episode["obs"]).shape == (3, 224, 224, 3)
    assert frame_numbers(episode["obs"]) == [0, 1, 2]
    assert episode["lang"][0] == b"C cuts, then waits"


def with_margins(number):
    """A 2:1 frame whose centre, at 4:3, shows `number`."""
    return np.pad(numbered_frame(number, 48, 64), [(0, 0), (16, 16), (0, 0)], constant_values=255)


def test_kinetics_skips_and_counts_what_is_missing_or_corrupt(tmp_path, script, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    header = "label,youtube_id,time_start,time_end,split\n"
    write(source / "annotations/val.csv", f"{header}ski jumping,-a_b,5,15,val")
    write(source / "annotations/train.csv", header + "".join(f"x,{n},0,10,train\n" for n in "abcd"))
    write_clip(source / "val/-a_b_000005_000015.mp4", [with_margins(n) for n in (3, 4)])
    clip = write_numbered_clip(source / "train/a_000000_000010.mp4", range(9), movflags="faststart")
    write(source / "train/b_000000_000010.mp4", clip.read_bytes()[:-100])
    write(source / "train/c_000000_000010.mp4", "<html>")

    assert script("kinetics/raw_to_tfrecord.py", source, output, "--aspect_ratio") == 0
    said = capsys.readouterr().err
    assert "Missing train clips (1)" in said and f"Skipped 2 episode(s). {output}/train" in said
    assert [len(episode["obs"]) for episode in read_back(output)] == [9]
    (episode,) = read_back(output, "val")
    assert set(episode) == {"obs", "label"} and episode["label"][0] == b"ski jumping"
    assert psnr(decoded(episode["obs"])[1], numbered_frame(4, 240, 240)) > 25


def test_real_kinetics_labels_and_a_real_clip(real_data, tmp_path, capsys):
    table = write(
        tmp_path / "in/annotations/val.csv", (real_data / "raw/kinetics/val.csv").read_text()
    )
    row = list(csv.DictReader(table.read_text().splitlines()))[-1]
    name = f"{row['youtube_id']}_{row['time_start'].zfill(6)}_{row['time_end'].zfill(6)}.mp4"
    write(tmp_path / "in/val" / name, (real_data / "raw/video/trajectory.mp4").read_bytes())
    assert convert("kinetics", tmp_path / "in", tmp_path / "out") == 0
    assert "Missing val clips (39)" in capsys.readouterr().err
    (episode,) = read_back(tmp_path / "out", "val")
    assert episode["label"].tolist() == [row["label"].encode()] * 169


def test_something_something(tmp_path, script, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    lift = {"label": "lifting a cup", "template": "Lifting [something]"}
    drop = {"label": "dropping it", "template": "Dropping [something]"}
    write(source / "annotations/train.json", [{"id": "1", **lift}, {"id": "2", **drop}])
    write(source / "annotations/validation.json", [{"id": 3, **lift}])
    labels = write(tmp_path / "labels.json", {"Lifting something": "0", "Waving": "1"})
    for n in (1, 3):
        path = source / f"20bn-something-something-v2/{n}.webm"
        write_clip(path, [with_margins(n), with_margins(n + 1)], "libvpx-vp9")

    arguments = ("somethingsomething/raw_to_tfrecord.py", source, output)
    assert script(*arguments) == 1
    assert "2.webm" in capsys.readouterr().err
    assert script(*arguments, f"--label_path={labels}") == 0
    assert "'Waving'" in capsys.readouterr().err
    for split, numbers in {"train": [1, 2], "val": [3, 4]}.items():
        (episode,) = read_back(output, split)
        assert set(episode) == {"obs", "lang"} and episode["lang"][0] == b"lifting a cup"
        assert psnr(decoded(episode["obs"]), [numbered_frame(n, 240, 240) for n in numbers]) > 25
