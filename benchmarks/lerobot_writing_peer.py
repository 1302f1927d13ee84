"""LeRobot's own writer on the episodes of `lerobot_writing.py`. It runs in LeRobot's environment.

python benchmarks/lerobot_writing_peer.py EPISODES.pickle default|streaming FPS
"""

import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

from lerobot.datasets.lerobot_dataset import LeRobotDataset


def seconds(episodes: list[dict], way: str, fps: int) -> float:
    features = {
        name: {"dtype": "video", "names": ["height", "width", "channels"], "shape": rows.shape[1:]}
        if rows.ndim == 4
        else {"dtype": rows.dtype.name, "names": None, "shape": rows.shape[1:]}
        for name, rows in episodes[0].items()
    }
    # The threads are those of its recording script. A full queue would drop frames.
    options = {
        "default": {"image_writer_threads": 8},
        "streaming": {"streaming_encoding": True, "encoder_queue_maxsize": 10**6},
    }[way]
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        dataset = LeRobotDataset.create("local/benchmark", fps, features, f"{out}/new", **options)
        for episode in episodes:
            for step in zip(*episode.values(), strict=True):
                dataset.add_frame({**dict(zip(episode, step, strict=True)), "task": "work"})
            dataset.save_episode()
        dataset.finalize()
        return time.perf_counter() - start


if __name__ == "__main__":
    print(seconds(pickle.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2], int(sys.argv[3])))
