"""`dlimp inspect` and `dlimp stats`, and how any command reports a mistake."""

import json
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from factories import (
    copy_of,
    encode,
    flip_byte,
    noise,
    numbered_episodes,
    numbered_records,
    record_starts,
    write_records,
)
from hypothesis import given
from hypothesis import strategies as st

import dlimp as dl
from dlimp._cli import main
from dlimp._cli.commands import demo
from dlimp._formats.records.spans import Span, between, numbered


@pytest.fixture
def output(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def mistake(capsys):
    """Runs a command that must fail, and returns its one line."""

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        message = capsys.readouterr().err
        assert status in (1, 2) and re.fullmatch(r"dlimp: .+\n", message)
        return message

    return run


def test_inspect_rlds(builder, output):
    report = json.loads(output("inspect", builder.data_dir, "--json"))
    lengths = [len(episode["steps"]) for episode in numbered_episodes(23)]
    val_frames = sum(len(episode["steps"]) for episode in numbered_episodes(5, 100))
    assert (report["num_episodes"], report["num_frames"]) == (28, sum(lengths) + val_frames)
    train = report["splits"]["train"]
    assert train["lengths"] == {"min": 2, "median": 3, "mean": np.mean(lengths), "max": 4}
    assert train["num_bytes"] == sum(p.stat().length for p in builder.data_path.glob("*-train.*"))
    fields = {field["key"]: field for field in report["fields"]}
    assert [fields["observation/state"][name] for name in ("dtype", "shape")] == ["float64", [2]]
    assert fields["traj_metadata/camera/matrix"]["shape"] == [3, 3]
    assert fields["observation/depth"]["images"] == [
        {"format": "png", "dtype": "uint16", "shape": [12, 16, 1], "num_episodes": 28}
    ]


def test_inspect_records(tmp_path, output):
    def episode(length, image):
        return {"image": [image] * length, "state": np.zeros((length, 500), np.float32)}

    image = encode(noise(40, 50, 3))
    write_records(tmp_path / "train/0.tfrecord", [episode(4, b""), episode(10, image)])
    write_records(tmp_path / "val/0.tfrecord", [episode(6, image)])
    text = output("inspect", tmp_path)
    assert "3 episodes, 20 frames" in text
    assert re.search(r"train +2 +14 +4 +7 +10 +1 ", text)
    share = re.search(r"image +string +\[\] +(\S+)% +png 40x50x3 uint8 in 2 episodes", text)[1]
    assert float(share) == pytest.approx(100 / (1 + 20 * 2000 / (16 * len(image))), abs=0.2)
    sampled = output("inspect", tmp_path, "--split", "train", "--sample", 1)
    assert "2 episodes, about 8 frames" in sampled


def test_inspect_agrees_with_the_loader_on_real_data(real_data, output):
    path = real_data / "rlds/robomimic_mh"
    report = json.loads(output("inspect", path, "--json"))
    episodes = dl.DLataset.from_rlds(path, decode_tensors=True)
    specs = dl.transforms.flatten_dict(episodes.element_spec)
    assert {f["key"]: (f["dtype"], f["shape"]) for f in report["fields"]} == {
        key: (spec.dtype.name, spec.shape[1:]) for key, spec in specs.items() if key[0] != "_"
    }
    assert report["num_frames"] == len(list(episodes.flatten()))


def test_stats_equal_numpy(builder, tmp_path, output):
    steps = [step for episode in numbered_episodes(23) for step in episode["steps"]]
    states = np.array([step["observation"]["state"] for step in steps])
    path = tmp_path / "statistics.json"
    printed = output("stats", builder.data_dir, "--keys", "observation", "--json", "-o", path)
    for figures in json.loads(printed), dl.Statistics.load(path):
        np.testing.assert_allclose(figures["observation/state"]["std"], states.std(0))
        assert figures["num_transitions"] == len(steps)
    text = output("stats", builder.data_dir, "--split", "val", "-o", path)
    assert re.search(r"action\[0\] .* 100 .* 104\n", text)
    assert dl.Statistics.load(path)["num_trajectories"] == 5


def test_stats_replaces_only_statistics(builder, tmp_path, mistake):
    folder, _ = copy_of(builder, tmp_path / "copy")
    info = folder / "dataset_info.json"
    before = info.read_bytes()
    assert "Choose another --output" in mistake("stats", folder, "-o", info)
    assert info.read_bytes() == before


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("", "COMMAND"),
        ("inspect", "See `dlimp inspect --help`"),
        ("inspect {}/absent", "no file or folder"),
        ("verify {}/*.absent", "No file or folder matches"),
        ("verify {} --split val", "no split 'val'"),
        ("stats {}", "Pass --keys with some of ['id', 'obs/x']"),
        ("stats {} --keys id typo", "matches 'typo'"),
        ("preview {} -o out.gif", "not a local .html or .mp4"),
        ("preview {} --episodes 0", "at least 1"),
        ("preview {} --size 99999", "from 16 to 2048"),
        ("preview {} --episodes 1-3", "not among the episodes"),
        ("preview {} --episodes 1,2 --start 1", "goes with a count"),
        ("preview {} --episodes absent.txt", "neither a file nor numbers"),
        ("preview {} --start 3", "no episode 3"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, mistake, arguments, words):
    write_records(tmp_path / "0.tfrecord", numbered_records(range(3)))
    assert words in mistake(*(part.format(tmp_path) for part in arguments.split()))


@pytest.mark.parametrize("command", [["inspect"], ["stats", "--keys", "id"]])
def test_damage_is_one_line_without_the_graph(tmp_path, mistake, command):
    path = write_records(tmp_path / "0.tfrecord", numbered_records(range(3)))
    flip_byte(path, record_starts(path)[1] + 20)
    message = mistake(command[0], tmp_path, *command[1:])
    assert f"record 1 of {path}" in message and "dlimp verify" in message
    assert "node" not in message and "on_error" not in message


def test_warnings_and_missing_extras_are_one_line_each(monkeypatch, capsys):
    def run(arguments):
        warnings.warn("dlimp: two\n  lines", stacklevel=1)
        raise ImportError("Install h5py.")

    monkeypatch.setattr(demo, "run", run)
    assert main(["demo"]) == 1
    assert capsys.readouterr().err == "dlimp: warning: two lines\ndlimp: Install h5py.\n"


def test_a_new_process_prints_no_log_noise(tmp_path):
    # With oneDNN on, TensorFlow prints as it loads, whatever the log level.
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    path = write_records(tmp_path / "0.tfrecord", numbered_records(range(2)))
    flip_byte(path, 20)
    command = [sys.executable, "-m", "dlimp", "inspect", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"dlimp: Episode 0 .*\n", result.stderr)


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "dlimp", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("inspect", "verify", "preview", "stats"))
    assert not re.search(r"\b(tensorflow|numpy|tqdm|PIL|av|h5py)\b", result.stderr)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4))), st.integers(0, 9), st.integers(0, 20)
)
def test_a_range_of_episodes_is_a_slice_of_the_split(files, start, stop):
    def places(spans):
        return [
            (span.path, number, span.traj_index + number - span.start)
            for span in spans
            for number in range(span.start, span.stop)
        ]

    spans = numbered(Span(n, skip, skip + take, 9) for n, (skip, take) in enumerate(files))
    assert places(between(spans, start, stop)) == places(spans)[start:stop]


@pytest.mark.exhaustive_but("flags1")
@pytest.mark.parametrize("flags", [[], ["--table"]])
def test_bench_times_each_stage_and_names_one(builder, flags, capsys):
    arguments = ["bench", str(builder.data_dir), "--seconds", "0", "--size", "8", *flags]
    assert main([*arguments, "--keys", "observation/image", "action"]) == 0
    output = capsys.readouterr().out
    stages = re.findall(r"Up to (\w+): +[1-9][\d,]* frames/s", output)
    assert stages == ["reading", "decoding", "augmenting"]
    assert "Cameras:  observation/image\n" in output
    assert re.findall(r"Limit: +(\w+), which takes \d+%", output)[0] in stages


def test_bench_sweeps_over_workers(tmp_path, capsys):
    np.savez(tmp_path / "0.npz", image=np.zeros((4, 16, 16, 3), np.uint8))
    flags = ["--seconds=0", "--size=8", "--prepare=raw", "--workers", "3", "0"]
    assert main(["bench", str(tmp_path), *flags]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"(?m)^ +(\d) +[1-9][\d,]* ", output) == ["0", "3"] and "workers=" in output
