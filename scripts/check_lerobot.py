"""Has LeRobot itself read what dlimp writes, delete episodes from it, and merge it.

python scripts/check_lerobot.py LEROBOT_PYTHON [DATASET ...]

LEROBOT_PYTHON is the interpreter of an environment with torchcodec and LeRobot: 0.6 to check
version 3.0, or the one that openpi pins to check 2.1. Each DATASET is a LeRobot dataset of any
version, which is converted and checked too.
"""

import importlib.util
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

AS_PEER = "--as-peer"
MESSAGE = {"role": "user", "content": "hi", "style": None, "camera": None, "tool_calls": None}


def episode(number):
    random, length = np.random.default_rng(number), 9 + 4 * number
    y, x = np.mgrid[:96, :128]
    waves = [
        [np.sin(y / 9 + t + k) * np.cos(x / 7 + number) for k in range(3)] for t in range(length)
    ]
    pictures = (127 + 100 * np.moveaxis(waves, 1, -1)).astype(np.uint8)
    return {
        "observation": {
            "images": {"top": pictures, "odd": pictures[:, :65, :67]},
            "depth": random.integers(0, 2**16, (length, 12, 16), np.uint16),
            "depth_in_metres": random.random((length, 12, 16), np.float32),
            "grey_image": random.integers(0, 256, (length, 12, 16, 1), np.uint8),
            "ids": random.integers(0, 2**16, (length, 12, 16, 1), np.uint16),
            "mask": random.integers(0, 5, (length, 12, 16, 1), np.uint8),
            "state": random.normal(size=(length, 3)).astype(np.float32),
        },
        "action": random.normal(size=(length, 2)),
        "gripper": random.integers(0, 9, (length, 1), np.int32),
        "done": np.arange(length) == length - 1,
        "note": f"größe {number}",
        "blob": [random.bytes(9) + b"\xff" for _ in range(length)],
        "language_events": [json.dumps([MESSAGE][: step % 2]) for step in range(length)],
        "language_instruction": ["reach"] * 4 + [f"lift {number % 2}"] * (length - 4),
        "traj_metadata": {"id": number},
    }


def expected_of(root):
    """By feature, some steps of each episode as dlimp reads them."""
    from dlimp._formats.lerobot.cameras import pixels_of
    from dlimp._formats.opening import open_dataset

    source, episodes = open_dataset(root).source("all"), []
    for number in range(len(source)):
        read = source.read(number, lazy=True)
        steps = sorted({*np.linspace(0, read.length - 1, 5).astype(int).tolist()})
        values = {}
        for column in (c for c in read.columns if c.path[0] != "traj_metadata"):
            rows = column.rows[steps]
            rows = list(map(pixels_of, source.fetch(rows))) if column.encoding else rows
            values[column.key.replace("/", ".")] = list(rows)
        episodes.append(values)
    return sorted(episodes, key=lambda values: values["episode_index"][0])


def main(python, sources):
    import dlimp as dl
    from dlimp._cli import main as command

    is_old = not subprocess.run(
        [python, "-c", "import lerobot.common.datasets"], capture_output=True
    ).returncode
    version = "2.1" if is_old else "3.0"
    with tempfile.TemporaryDirectory() as scratch:
        ways = {
            "av1": {"shard_episodes": 2, "names": {"action": ["x", "y"]}, "robot_type": "arm"},
            "h264": {"video_codec": "h264", "resize": {"*odd": 64}},
            "png": {"image_format": "png"},
        }
        roots = [
            dl.write_lerobot(
                map(episode, range(5)),
                f"{scratch}/{name}",
                fps=15,
                version=version,
                progress=False,
                **options,
            )
            for name, options in ways.items()
        ]
        matrices = [{"pose": np.random.default_rng(n).normal(size=(5, 4, 3))} for n in range(2)]
        roots.append(
            dl.write_lerobot(
                matrices, f"{scratch}/matrices", fps=5, version=version, progress=False
            )
        )
        # Its episodes start between keyframes.
        packed = dl.write_lerobot(
            map(episode, range(3)), f"{scratch}/packed", fps=15, progress=False
        )
        for number, source in enumerate([packed, *sources]):
            roots.append(root := f"{scratch}/{number}-{Path(source).name}")
            flags = ["convert", "lerobot", source, root, "--format", "lerobot", "--skip-missing"]
            flags += ["--lerobot-version", version]
            assert command([*flags, "--exclude", "1"]) == 0
            assert command([*flags, "--append", "--episodes", "1"]) == 0
        for root in roots:
            Path(f"{root}.pickle").write_bytes(pickle.dumps(expected_of(root)))
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        # Any missing file would otherwise make LeRobot call the Hub.
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{scratch}/cache", "SVT_LOG": "1"}
        arguments = [python, Path(__file__).resolve(), AS_PEER, *roots]
        return subprocess.run(arguments, cwd=scratch, env=environment).returncode


def compare(dataset, episodes, *, is_recoded=False):
    assert dataset.num_episodes == len(episodes)
    for number, expected in enumerate(episodes):
        start = dataset.meta.episodes[number].get("dataset_from_index", int(expected["index"][0]))
        for place, step in enumerate(expected["frame_index"]):
            item = dataset[start + int(step)]
            assert item["task"] == expected["language_instruction"][place].decode()
            assert item["episode_index"] == number and item["index"] == start + step
            for name, feature in dataset.meta.features.items():
                theirs, ours = item[name], expected[name][place]
                if feature["dtype"] in ("video", "image"):
                    theirs = theirs.permute(1, 2, 0).numpy()
                    is_scaled = ours.dtype == np.uint8 and theirs.dtype != np.uint8
                    # The older LeRobot gives depth as it is stored, and dlimp in millimetres.
                    unit = 1000.0 if "metres" in name and theirs.max() < 1 else 1.0
                    gap = np.abs(theirs * (255.0 if is_scaled else unit) - ours)
                    # Releases of FFmpeg differ in how they make RGB of odd sizes.
                    is_loose = feature["dtype"] == "video" and (is_recoded or "odd" in name)
                    is_near = gap.mean() < 6 if is_loose else gap.max() <= 0.501
                    assert is_near, (name, number, step, gap.mean(), gap.max())
                elif feature["dtype"] == "language":
                    assert theirs == json.loads(ours), name
                elif feature["dtype"] == "string":
                    assert "info" in feature or theirs == ours.decode(), name
                elif not name.endswith("index"):
                    # It gives all floats as float32.
                    np.testing.assert_allclose(theirs.numpy().ravel(), np.ravel(ours), 1e-6, 1e-30)


def as_older_peer(roots):
    """GR00T takes frames by their number, with torchcodec's defaults."""
    from lerobot.common.datasets.lerobot_dataset import LeRobotDataset
    from torchcodec.decoders import VideoDecoder

    for root in roots:
        episodes = pickle.loads(Path(f"{root}.pickle").read_bytes())
        dataset = LeRobotDataset("local/ours", root, video_backend="torchcodec")
        compare(dataset, episodes)
        for number, name in itertools.product(range(len(episodes)), dataset.meta.video_keys):
            decoder = VideoDecoder(Path(root, dataset.meta.get_video_file_path(number, name)))
            assert len(decoder) == dataset.meta.episodes[number]["length"]
            for step, ours in zip(
                episodes[number]["frame_index"], episodes[number][name], strict=True
            ):
                gap = np.abs(decoder[int(step)].permute(1, 2, 0).numpy() - np.float32(ours))
                assert gap.mean() < (6 if "odd" in name else 0.01), (name, number, step)
        print(f"{Path(root).name}: passed", flush=True)


def as_peer(roots):
    if importlib.util.find_spec("lerobot.datasets") is None:
        return as_older_peer(roots)
    from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    for root in roots:
        episodes = pickle.loads(Path(f"{root}.pickle").read_bytes())
        for backend in ("pyav", "torchcodec"):
            dataset = LeRobotDataset("local/ours", root, video_backend=backend, return_uint8=True)
            compare(dataset, episodes)
        # The tool fails on arrays of several axes, also where LeRobot wrote them.
        if "pose" not in dataset.features:
            fewer = delete_episodes(dataset, [1], f"{root}-fewer", "local/fewer")
            compare(fewer, [episodes[0], *episodes[2:]], is_recoded=True)
        twice = merge_datasets([dataset, dataset], "local/twice", f"{root}-twice")
        compare(twice, episodes * 2)
        print(f"{Path(root).name}: passed", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(as_peer(sys.argv[2:]) if sys.argv[1] == AS_PEER else main(sys.argv[1], sys.argv[2:]))
