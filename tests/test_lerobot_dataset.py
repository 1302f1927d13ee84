"""The LeRobot adapter, without LeRobot. tests/with_lerobot.py holds it against the real one."""

import argparse
import collections
import itertools
import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from factories import noise
from recordings import CAMERA, TASKS, write_lerobot
from test_torch import torch

import dlimp as dl
from dlimp._cli import _parser, main
from dlimp._lerobot import patches
from dlimp._lerobot.training import Run
from dlimp.lerobot import Dataset

WRIST = "observation.images.wrist"


def record(folder, lengths, fps=None, side=16, **others):
    """An action is `[episode, step]`. Episodes take turns at two tasks."""
    folder.mkdir()
    for number, length in enumerate(lengths):
        action = np.float64([[number, step] for step in range(length)])
        arrays = {"observation/images/wrist": noise(length, side, side, 3, seed=number)}
        arrays |= {"action": action, "observation/state": action * 2, **others}
        arrays["language_instruction"] = TASKS[number % 2]
        np.savez(folder / f"{number}.npz", **{k: v for k, v in arrays.items() if v is not None})
    table = dl.FrameTable.from_path(folder)
    if fps:
        table.fps = fps
    return table


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return record(tmp_path_factory.mktemp("lerobot") / "arm", [6, 4, 5, 5], 10)


def test_items(arm):
    times = {"action": [0, 0.1, 0.2], WRIST: [-0.1, 0], "observation.state": [0]}
    dataset = pickle.loads(pickle.dumps(Dataset(arm, delta_timestamps=times)))
    item, pixels = dataset[8], noise(4, 16, 16, 3, seed=1)
    assert item.pop("task") == TASKS[1] and len(dataset) == 20
    expected = {
        "action": [[1.0, 2], [1, 3], [1, 3]],
        "action_is_pad": [False, False, True],
        "observation.state": [[2.0, 4]],
        "observation.state_is_pad": [False],
        WRIST: pixels[1:3].transpose(0, 3, 1, 2),
        f"{WRIST}_is_pad": [False, False],
        **{"index": 8, "episode_index": 1, "frame_index": 2, "task_index": 1, "timestamp": 0.2},
    }
    torch.testing.assert_close(item, {key: torch.tensor(one) for key, one in expected.items()})
    assert all(one.is_contiguous() and one.numpy().flags.writeable for one in item.values())
    assert dataset[-1]["index"] == 19 and dataset.tasks == dict(enumerate(TASKS))
    assert Dataset(arm, delta_timestamps={WRIST: [0]})[0][WRIST].shape == (3, 16, 16)
    with pytest.raises(IndexError):
        dataset[20]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_gathers_whole_batches(arm, monkeypatch):
    monkeypatch.delattr(Dataset, "__getitem__")
    dataset = Dataset(arm, image_transforms=lambda image: image[..., :4])
    first, second = torch.utils.data.DataLoader(dataset, 12, num_workers=1)
    assert first[WRIST].shape == (12, 3, 16, 4) and second["index"].tolist() == [*range(12, 20)]


def test_a_lerobot_dataset_keeps_its_numbers(tmp_path):
    folder = write_lerobot(tmp_path / "data", "v2.1", [3, 5, 2])
    whole = dl.FrameTable.from_path(folder, episodes=[2, 1])
    dataset = Dataset(whole.map(lambda e: {**e, "index": e["action"][:, 0].astype(int)}))
    assert [int(dataset[n]["index"]) for n in (0, 2)] == [8, 3]
    assert dataset.meta.episodes["episode_index"] == [2, 1] and dataset.meta.camera_keys == [CAMERA]
    assert all(dataset.tasks[int(item["task_index"])] == item["task"] for item in dataset)


def test_meta_is_of_the_frames_as_they_are_drawn(arm, tmp_path):
    other = record(tmp_path / "other", [10], 10, reward=np.zeros(10))
    dataset = Dataset([arm, other], weights=[1, 3])
    items, meta = list(dataset), dataset.meta
    counts = collections.Counter(int(item["index"]) for item in items)
    assert [counts[index] for index in range(30)] == [1] * 20 + [6] * 10
    assert meta.episodes[4] == {
        **{"episode_index": 4, "tasks": TASKS[:1], "length": 10},
        **{"dataset_from_index": 20, "dataset_to_index": 80},
    }
    assert "reward" not in meta.features and meta.features[WRIST]["shape"] == (16, 16, 3)
    actions = np.array([item["action"] for item in items], float)
    for name, figure in {"mean": np.mean, "std": np.std, "max": np.max, "q50": np.median}.items():
        np.testing.assert_allclose(
            meta.stats["action"][name], figure(actions, 0), 1e-6, 0.5 * (name == "q50")
        )
    pixels = np.array([item[WRIST] for item in items]) / 255
    np.testing.assert_allclose(meta.stats[WRIST]["std"].ravel(), pixels.std((0, 2, 3)), 0.01)


@pytest.mark.parametrize("by", ["where", "frame_weights", "balance"])
def test_an_episode_has_the_indices_that_meta_gives_it(arm, by):
    marked = arm.map(lambda e: {**e, "w": e["action"].sum(1) % 3 > 0})
    episodes = (dataset := Dataset([marked, marked], **{by: "w"})).meta.episodes
    counts = np.subtract(episodes["dataset_to_index"], episodes["dataset_from_index"])
    assert [int(item["episode_index"]) for item in dataset] == [*np.repeat(range(8), counts)]


def test_thinned_and_padded_tables(arm):
    half = arm.map(lambda e: {k: e[k][::2] for k in ("action", "_frame_index")})
    assert Dataset([half, half])[2]["timestamp"] == pytest.approx(0.4)
    with pytest.raises(ValueError, match="no mask"):
        Dataset(dl.align_datasets([arm, arm.map(lambda e: {**e, "action": e["action"][:, :1]})]))


def test_mixtures_share_one_rate_and_one_size(arm, tmp_path):
    fast = record(tmp_path / "fast", [9], 20, side=8)
    with pytest.raises(ValueError, match=r"has the shapes .* Resize"):
        Dataset([arm, fast])
    with pytest.warns(UserWarning, match="steps at 10"):
        item = Dataset([arm, fast], delta_timestamps={"action": [0, 0.1, 0.2]}, resize=4)[20]
    assert item["action"][:, 1].tolist() == [0, 2, 4]
    pixels = torch.tensor(noise(9, 8, 8, 3, seed=0)[:1]).permute(0, 3, 1, 2).float()
    stock = torch.nn.functional.interpolate(pixels, (4, 4), mode="bilinear", antialias=True)
    assert (item[WRIST] - stock).abs().max() <= 1
    balanced = Dataset(arm, balance="language_instruction")
    counts = collections.Counter(item["task"] for item in balanced)
    assert abs(counts[TASKS[0]] - counts[TASKS[1]]) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"actions": [0]}}, "the keys are .*'action'"),
        ({"delta_timestamps": {"action": [0.05]}}, "multiples of 1/10"),
        ({"balance": "scene"}, "balance must name a key"),
    ],
)
def test_mistakes(arm, options, message):
    with pytest.raises(ValueError, match=message):
        Dataset(arm, **options)


def run_of(*flags, root=None, checkpoint=None, transforms=None, config_path="", **options):
    """With what the trainer's config would hold."""
    parsed = _parser().parse_args(["lerobot-train", *map(str, flags)])
    names = (flag.removeprefix("--dlimp.") for flag in parsed.flags if "." in flag)
    dataset = {
        "root": root and str(root),
        "repo_id": "",
        "revision": None,
        "episodes": None,
        "eval_split": 0,
    }
    config = SimpleNamespace(
        dataset=SimpleNamespace(**dataset | options),
        **{"resume": bool(checkpoint), "checkpoint_path": checkpoint, "rename_map": {}},
        **{"seed": 0, "batch_size": 2, "max_eval_samples": 2, "sample_weighting": None},
    )
    run = Run(
        argparse.Namespace(**{name: getattr(parsed, name) for name in names}),
        config,
        "",
        config_path,
    )
    return run, *run.datasets(lambda meta: {"action": [0, 1 / meta.fps]}, transforms)


def taken(run, count, step=0, shard=(0, 1), dropped=0):
    return list(itertools.islice(run.batches(step, shard, dropped, None, {}), count))


def test_training_holds_out_drops_and_resumes(tmp_path):
    record(root := tmp_path / "arm", [6, 4, 5, 5, 3])
    options = {"root": root, "episodes": [0, 1, 2, 3], "eval_split": 0.3}
    options["transforms"] = lambda image: image + torch.randint(9, (), dtype=torch.uint8)
    run, train, held = run_of("--dlimp.resize=8", **options)
    assert [item["action"][0].tolist() for item in held] == [[2, 0], [3, 0]]
    assert train.meta.stats["action"]["max"].tolist() == [1, 5] and run.size == (8, 8)
    before, batches = torch.get_rng_state(), taken(run, 3, dropped=2)
    seen = sorted(row for batch in batches for row in batch["action"][:, 0].tolist())
    assert seen == [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0], [1, 1]]
    torch.set_rng_state(before)
    (tmp_path / "training_state").mkdir()
    run.save(tmp_path, 2)
    (resumed,) = taken(run_of(checkpoint=tmp_path, **options)[0], 1, step=2, dropped=2)
    assert resumed.pop("task") == batches[2].pop("task")
    torch.testing.assert_close(resumed, batches[2])
    with pytest.raises(ValueError, match="began with another"):
        run_of("--dlimp.rate=5", checkpoint=tmp_path, **options)
    assert run_of(config_path=f"{tmp_path}/pretrained_model/c.json", **options)[0].size == (8, 8)
    with pytest.raises(ValueError, match="other data"):
        taken(run_of("--dlimp.resize=4", checkpoint=tmp_path, **options)[0], 1, dropped=2)


def test_the_error_shows_a_renaming_that_works(tmp_path):
    odd = {"rgb": noise(4, 8, 8, 3), "qpos": np.ones((4, 2)), "gripper": np.ones(4)}
    odd |= dict.fromkeys(["action", "observation/state"]) | {"actions": np.ones((4, 3))}
    odd |= {"next_obs/qpos": odd["qpos"], "next_obs/rgb": odd["rgb"], "action_log_p": np.ones(4)}
    record(root := tmp_path / "odd", [4], **odd)
    with pytest.raises(ValueError, match="do not fit") as caught:
        run_of(root=root)
    flag = next(word for word in str(caught.value).split() if word.startswith("--dlimp"))
    shapes = run_of(flag, root=root)[1].meta.shapes
    assert (shapes["observation.images.rgb"], shapes["observation.state"]) == ((8, 8, 3), (3,))
    assert shapes["action"] == (3,) and "next_obs.rgb" not in shapes


def test_only_a_resize_that_lerobot_can_repeat_is_taken(tmp_path):
    record(root := tmp_path / "arm", [4])
    for method in ("bilinear", "lanczos3"):
        dl.FrameTable.from_path(root, resize=8, method=method).save(tmp_path / method)
    assert run_of(root=tmp_path / "bilinear")[0].size == (8, 8)
    with pytest.raises(ValueError, match="method='bilinear'"):
        run_of(root=tmp_path / "lanczos3")
    record(deep := tmp_path / "deep", [4], **{"observation/depth_image": np.ones((4, 8, 8), "u2")})
    assert run_of(root=deep)[1][0]["observation.depth_image"].dtype == torch.float32
    with pytest.raises(ValueError, match="spoil the depth"):
        run_of("--dlimp.resize=4", root=deep)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset.streaming=true", "Leave out --dataset.streaming"),
        ("--dataset.video_backend torchcodec", "PyAV"),
        ("--reward_model.type=sarm", "trains policies"),
        ("--dlimp.size=3", "no flag --dlimp.size"),
        ("--dlimp.data=a --dataset.root=b", "only one"),
        ("--dataset.streaming=False", "not installed"),
    ],
)
def test_flags_that_cannot_be_honoured(flags, message, capsys):
    assert main(["lerobot-train", *flags.split()]) == 1 and message in capsys.readouterr().err


def test_a_trainer_that_calls_other_functions_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(patches, "_USED", {})
    monkeypatch.setattr(patches.metadata, "version", lambda _: "9.0")
    monkeypatch.setitem(sys.modules, patches._TRAINER, SimpleNamespace(train=lambda: 0, cycle=0))
    assert main(["lerobot-train"]) == 1
    assert "LeRobot 9.0 lacks what dlimp relies on" in capsys.readouterr().err


def test_openpis_statistics(tmp_path, monkeypatch):
    first, second = (tmp_path / name for name in "ab")
    tables = [record(first, [6, 4], 10), record(second, [10], 20)]
    tables[0].save(first := tmp_path / "first"), tables[1].save(second := tmp_path / "second")
    flags = ["--horizon=3", "--delta=-1,1", "--weights=1,2", f"-o{tmp_path}/norm.json"]
    assert main(["norm-stats", str(first), str(second), *flags]) == 0
    stored = json.loads((tmp_path / "norm.json").read_text())["norm_stats"]
    items = list(
        Dataset(tables, delta_timestamps={"action": [0, 0.1, 0.2]}, weights=[1, 2], rate=10)
    )
    states, chunks = (np.array([i[key] for i in items]) for key in ("observation.state", "action"))
    chunks[..., 1] -= states[:, None, 1]
    np.testing.assert_allclose(stored["state"]["std"], states.std(0), 1e-6)
    np.testing.assert_allclose(stored["actions"]["mean"], chunks.mean((0, 1)), 1e-6)
    folder = write_lerobot(tmp_path / "video", "v3.0", [3, 4])
    monkeypatch.setattr("av.open", None)
    assert main(["norm-stats", str(folder), "--state=action", "--horizon=2", flags[-1]]) == 0


def test_version_1_of_a_checkpoint_resumes(tmp_path):
    record(root := tmp_path / "arm", [6, 4])
    run = run_of(root=root, checkpoint=Path(__file__).parent / "fixtures/checkpoint-v1")[0]
    assert taken(run, 1, step=2)[0]["action"][:, 0].tolist() == [[1, 0], [0, 3]]
