"""Trains a small policy in PyTorch on a LeRobot dataset, on one process or on several.

python examples/train_torch.py DATASET --checkpoint FILE
torchrun --nproc-per-node 2 examples/train_torch.py DATASET --checkpoint FILE

The policy sees every camera and the joints, and predicts a chunk of actions. With `--checkpoint`,
a run that was stopped goes on with the very batches that it would have had.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import nn

import dlimp as dl
import dlimp.torch
from dlimp import transforms as T

SIDE, HORIZON = 64, 16
# For each key, its names in the datasets. The first that a dataset has is used.
KEYS = {"images": ["observation/images", "video"], "state": ["observation/state", "state/joints"]}
KEYS["action"] = ["action/joints", "action"]
JITTER = {"random_resized_crop": [[0.8, 1], [1, 1]], "random_brightness": [0.2]}


def load(path: str, batch_size: int, shard: tuple[int, int]) -> tuple[dl.Recipe, dl.Loader]:
    table = dl.FrameTable.from_path(path, resize=SIDE)
    table = table.map(lambda episode: T.rename_keys(episode, KEYS, keep=False))
    read: dict[str, Any] = {"seed": 0, "window": {"action": range(HORIZON)}, "shard": shard}
    recipe = dl.Recipe(images={"size": SIDE, "augment": JITTER}, normalize={"mode": "quantile"})
    recipe = recipe.with_statistics(
        dl.Loader(table, 1, **read), ["action", "state"], progress=False
    )
    return recipe, dl.Loader(table, batch_size, recipe=recipe, **read)


class Policy(nn.Module):
    def __init__(self, example: dict[str, Any]) -> None:
        super().__init__()
        self.eye = nn.Sequential(
            nn.Conv2d(3, 16, 8, 4), nn.GELU(), nn.Conv2d(16, 16, 3, 3), nn.GELU(), nn.Flatten()
        )
        width = 16 * 5 * 5 * len(example["images"]) + example["state"].shape[1]
        self.shape = example["action"].shape[1:]
        self.head = nn.Sequential(
            nn.Linear(width, 256), nn.GELU(), nn.Linear(256, self.shape.numel())
        )

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """The loss. Images come as uint8 with their channels last."""
        seen = [self.eye(one.permute(0, 3, 1, 2) / 255 - 0.5) for one in batch["images"].values()]
        predicted = self.head(torch.cat([*seen, batch["state"].float()], 1)).view(-1, *self.shape)
        # The mask is false where a chunk reaches past the end of its episode.
        return (predicted - batch["action"].float()).square()[batch["_mask"]["action"]].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    args = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
    if ranks > 1:
        distributed.init_process_group("nccl" if has_gpu else "gloo")
    recipe, loader = load(args.dataset, args.batch_size // ranks, (rank, ranks))
    data, start = dlimp.torch.IterableDataset(loader), loader.state_dict()

    torch.manual_seed(0)
    policy = Policy(next(iter(data))).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    saved: dict[str, Any] = {"data": start, "step": 0}
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        policy.load_state_dict(saved["policy"])
        optimizer.load_state_dict(saved["optimizer"])
    # One rank's state serves all ranks, and any other number of them.
    data.load_state_dict(saved["data"])
    model = nn.parallel.DistributedDataParallel(policy) if ranks > 1 else policy

    batches = torch.utils.data.DataLoader(data, batch_size=None, pin_memory=has_gpu)
    for step, batch in zip(range(saved["step"] + 1, args.steps + 1), batches, strict=False):
        loss = model(T.map_keys(batch, dict.fromkeys([*KEYS, "_mask"], lambda v: v.to(device))))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step:5}  loss {loss.item():.6f}", flush=True)
        if rank == 0 and args.checkpoint and (step % 100 == 0 or step == args.steps):
            recipe.save(args.checkpoint.with_suffix(".recipe.json"))
            saved = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
            partial = args.checkpoint.with_suffix(".partial")
            torch.save({**saved, "data": data.state_dict(), "step": step}, partial)
            partial.replace(args.checkpoint)
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
