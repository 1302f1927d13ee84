"""dlimp against the real LeRobot, in an environment without TensorFlow. Run `make test-lerobot`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_ENDPOINT="http://127.0.0.1:9", OMP_NUM_THREADS="1")

import mock_hub
import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from safetensors.torch import load_file

import dlimp as dl
from dlimp._cli import main
from dlimp.lerobot import Dataset

DATA = Path(os.environ.get("DLIMP_TEST_DATA", Path(__file__).parents[2] / "shared/data")) / "raw"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="no real data")
SMALL = "--policy.device=cpu --policy.push_to_hub=false --policy.pretrained_backbone_weights=null"
ACT = f"""--policy.type=act {SMALL} --policy.dim_model=32 --policy.n_heads=2 --batch_size=2
--policy.dim_feedforward=64 --policy.chunk_size=8 --policy.n_action_steps=8""".split()
DIFFUSION = f"""--policy.type=diffusion {SMALL} --policy.down_dims=[16,32] --batch_size=2
--policy.num_inference_steps=2 --policy.diffusion_step_embed_dim=16""".split()
# It runs where dlimp cannot be imported, on the first frame of a video at its own size.
ON_THE_ROBOT = """
import sys
sys.modules["dlimp"] = None
import av, numpy as np, torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference

folder, out, *videos = sys.argv[1:]
config = PreTrainedConfig.from_pretrained(folder)
policy = get_policy_class(config.type).from_pretrained(folder)
before, after = make_pre_post_processors(config, folder)
raw = {"observation.state": np.zeros(config.robot_state_feature.shape, np.float32)}
for key, video in zip(config.image_features, videos, strict=True):
    raw[key] = next(av.open(video).decode(video=0)).to_ndarray(format="rgb24")
seen = before(prepare_observation_for_inference(raw, torch.device("cpu")))
assert after(policy.select_action(dict(seen))).isfinite().all()
mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
torch.save({key: (seen[key][0] * std + mean) * 255 for key in config.image_features}, out)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


def train(*flags, ranks=1):
    command = [sys.executable, "-m", "dlimp", "lerobot-train", *map(str, flags)]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
    runs = []
    for rank in range(ranks):
        own = shared | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        environment = os.environ | {name: str(value) for name, value in own.items()}
        with open(f"{rank}.log", "w") as log:
            runs.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    assert [run.wait(600) for run in runs] == [0] * ranks, Path("0.log").read_text()[-3000:]
    return Path("0.log").read_text()


def assert_resumes(*flags, ranks=1):
    train(*flags, "--steps=4", "--save_freq=2", "--output_dir=whole", ranks=ranks)
    config = "--config_path=whole/checkpoints/000002/pretrained_model/train_config.json"
    log = train(config, "--resume=true", "--output_dir=resumed", ranks=ranks)
    half, whole, resumed = (
        load_file(f"{run}/checkpoints/{step:06}/pretrained_model/model.safetensors")
        for run, step in [("whole", 2), ("whole", 4), ("resumed", 4)]
    )
    assert all(torch.equal(whole[key], resumed[key]) for key in whole)
    assert not all(torch.equal(whole[key], half[key]) for key in whole)
    return log


def assert_the_robot_sees_what_training_saw(run, root, size, pattern):
    videos = [min(camera.rglob("*.mp4")) for camera in sorted(root.glob(pattern))]
    folder = f"{run}/checkpoints/last/pretrained_model"
    subprocess.run([sys.executable, "-c", ON_THE_ROBOT, folder, "seen.pt", *videos], check=True)
    table = dl.FrameTable.from_path(root, resize=size, method="bilinear", image_format="raw")
    for key, pixels in torch.load("seen.pt").items():
        assert (pixels - Dataset(table)[0][key]).abs().max() <= 2


@pytest.mark.parametrize("episodes", [None, [2, 5]])
def test_items_and_meta_are_lerobots(episodes):
    times = {
        "action": np.arange(20) / 30,
        "observation.state": [0],
        "observation.images.top": [-0.1, 0],
    }
    times = {key: list(own) for key, own in times.items()} | {"observation.images.wrist": [0]}
    root = DATA / "lerobot_v3"
    theirs = LeRobotDataset("a/b", root, episodes, delta_timestamps=times, return_uint8=True)
    ours = Dataset(dl.FrameTable.from_path(root, episodes=episodes), delta_timestamps=times)
    assert len(ours) == len(theirs)
    for index in [0, 1, 118, 119, 120, 131, *range(5, len(ours), 41), len(ours) - 1]:
        item, expected = ours[index], theirs[index]
        assert item.pop("task") == expected.pop("task")
        torch.testing.assert_close(item, expected, rtol=0, atol=0)
    if episodes:
        return
    for name in ("fps", "camera_keys", "depth_keys", "total_episodes", "shapes", "names"):
        assert getattr(ours.meta, name) == getattr(theirs.meta, name), name
    for name in ours.meta.episodes.column_names:
        assert ours.meta.episodes[name] == list(theirs.meta.episodes[name])
    assert ours.meta.tasks.to_dict() == theirs.meta.tasks.to_dict()
    for key, figures in theirs.meta.stats.items():
        assert {n: v.shape for n, v in ours.meta.stats[key].items()} == {
            n: v.shape for n, v in figures.items()
        }
        np.testing.assert_allclose(ours.meta.stats[key]["mean"], figures["mean"], 1e-4, 0.01)


def test_act_from_the_hub_on_a_version_that_lerobot_cannot_open(monkeypatch):
    with mock_hub.served() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        hub.push("lab/pick", DATA / "lerobot_v2", "main", "v2.0")
        flags = [
            "--dataset.repo_id=lab/pick",
            "--dataset.episodes=[0,1,2,3]",
            "--dlimp.resize=48x64",
        ]
        jitter = ["--dataset.image_transforms.enable=true", "--num_workers=1"]
        assert_resumes(*ACT, *flags, *jitter)
        assert not any("000004" in name for name in hub.sent)
    assert_the_robot_sees_what_training_saw("resumed", DATA / "lerobot_v2", (48, 64), "videos/*/*")


def test_diffusion_on_two_ranks_and_a_mixture():
    dl.FrameTable.from_path(root := DATA / "lerobot_v3", "train[:6]").save("table")
    flags = [f"--dlimp.data={root},table", "--dlimp.weights=1,3", "--dlimp.resize=96"]
    held = ["--dataset.eval_split=0.2", "--eval_steps=2", "--max_eval_samples=4", "--num_workers=0"]
    assert "eval_loss" in assert_resumes(*DIFFUSION, *flags, *held, ranks=2)
    saved = json.loads(Path("resumed/checkpoints/last/training_state/dlimp.json").read_text())
    assert saved["state"]["position"] == 4 * 2 * 2
    assert_the_robot_sees_what_training_saw("resumed", root, 96, "videos/*")


def test_the_error_shows_how_to_rename(capsys):
    flags = ["lerobot-train", *ACT, f"--dataset.root={DATA / 'maniskill'}", "--steps=1"]
    assert main([*flags, "--output_dir=refused"]) == 1
    assert "--dlimp.rename=actions=action," in capsys.readouterr().err
    assert (
        main(
            [
                *flags,
                "--dlimp.rename=actions=action,env_states=observation.environment_state,obs=observation.state",
            ]
        )
        == 0
    )
