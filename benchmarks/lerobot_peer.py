"""LeRobot's own loader on the workload of `video.py`. It runs in LeRobot's environment.

python benchmarks/lerobot_peer.py DATASET resize|jitter BATCH_SIZE CHUNK
"""

import json
import os
import sys
import time
from pathlib import Path

# Any missing file would otherwise make LeRobot call the Hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

SIZE = (224, 224)
TRANSFORMS = {
    "resize": v2.Resize(SIZE),
    # The colours come last, where the image is small.
    "jitter": v2.Compose(
        [
            v2.RandomResizedCrop(SIZE, (0.9, 0.9), (4 / 3, 4 / 3)),
            v2.ColorJitter(0.2, 0.2, 0.2, 0.05),
        ]
    ),
}


def frames_per_second(root: str, transform: str, batch_size: int, chunk: int) -> float:
    """Over one epoch's frames, once the workers have started."""
    fps = json.loads(Path(root, "meta/info.json").read_text())["fps"]
    dataset = LeRobotDataset(
        "local/benchmark",
        root,
        image_transforms=TRANSFORMS[transform],
        delta_timestamps={"action": [step / fps for step in range(chunk)]},
        video_backend="torchcodec",
        return_uint8=True,
    )
    workers = len(os.sched_getaffinity(0))
    # Workers deliver in turn, so only whole rounds of them are timed.
    rounds = -(-min(len(dataset), 1000 * workers) // (batch_size * workers))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    batches = iter(
        torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers)
    )
    for _ in range(workers):
        batch = next(batches)
    assert all(batch[key].shape == (batch_size, 3, *SIZE) for key in dataset.meta.camera_keys)
    start = time.perf_counter()
    for _ in range(rounds * workers):
        next(batches)
    return rounds * workers * batch_size / (time.perf_counter() - start)


if __name__ == "__main__":
    print(frames_per_second(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
