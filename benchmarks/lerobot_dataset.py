"""Makes LeRobot datasets of many episodes with tiny frames, quickly and without dlimp."""

import io
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, WIDTH, SIDE, TASKS = 15, 8, 16, 500
CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
# Version 3.0 has so many episodes in a file.
PER_FILE = 500


def _clip(frames: int) -> bytes:
    """As LeRobot encodes it, with a keyframe every 2 frames."""
    file, random = io.BytesIO(), np.random.default_rng(0)
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(
            "libx264", FPS, {"g": "2", "bf": "0", "preset": "ultrafast"}
        )
        stream.width = stream.height = SIDE
        for _ in range(frames):
            pixels = (
                random.integers(0, 256, (2, 2, 3), np.uint8)
                .repeat(SIDE // 2, 0)
                .repeat(SIDE // 2, 1)
            )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _rows(episodes: range, length: int) -> pa.Table:
    owners, steps = np.repeat(episodes, length), np.tile(np.arange(length), len(episodes))
    moves = np.random.default_rng(episodes[0]).normal(0, 0.1, (2, len(episodes), length, WIDTH))
    state, action = (
        pa.FixedSizeListArray.from_arrays(one.ravel(), WIDTH) for one in moves.cumsum(2, np.float32)
    )
    numbers = {"frame_index": steps, "episode_index": owners, "index": owners * length + steps}
    others = {"timestamp": (steps / FPS).astype(np.float32), "task_index": owners % TASKS}
    return pa.table({"observation.state": state, "action": action, **numbers, **others})


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write(root: Path, version: str, episodes: range, length: int) -> None:
    """Appends these episodes, which follow those that are there."""
    info = (_write_packed if version == "v3.0" else _write_single)(root, episodes, length)
    kinds = dict.fromkeys(["observation.state", "action"], ("float32", [WIDTH]))
    kinds |= dict.fromkeys(CAMERAS, ("video", [SIDE, SIDE, 3])) | {"timestamp": ("float32", [1])}
    kinds |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", [1]))
    info |= {"codebase_version": version, "fps": FPS, "chunks_size": 1000}
    info |= {"total_episodes": episodes.stop, "total_frames": episodes.stop * length}
    info["features"] = {
        key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in kinds.items()
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def _write_packed(root: Path, episodes: range, length: int) -> dict[str, Any]:
    data, video = (
        "data/chunk-000/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-000/file-{file_index:03d}.mp4",
    )
    clip = _clip(min(len(episodes), PER_FILE) * length)
    for first in range(episodes.start, episodes.stop, PER_FILE):
        own, file = range(first, min(first + PER_FILE, episodes.stop)), -(-first // PER_FILE)
        # LeRobot writes a group of rows for each episode.
        pq.write_table(_rows(own, length), _made(root / data.format(file_index=file)), length)
        times = np.arange(len(own) + 1) * length / FPS
        listed: dict[str, Any] = {"episode_index": own, "length": [length] * len(own)}
        listed["tasks"] = [[f"task {number % TASKS}"] for number in own]
        for name in ("data", *(f"videos/{camera}" for camera in CAMERAS)):
            listed |= {
                f"{name}/chunk_index": [0] * len(own),
                f"{name}/file_index": [file] * len(own),
            }
        for camera in CAMERAS:
            _made(root / video.format(video_key=camera, file_index=file)).write_bytes(clip)
            listed |= {
                f"videos/{camera}/from_timestamp": times[:-1],
                f"videos/{camera}/to_timestamp": times[1:],
            }
        pq.write_table(
            pa.table(listed), _made(root / f"meta/episodes/chunk-000/file-{file:03d}.parquet")
        )
    texts = {"task_index": range(TASKS), "task": [f"task {number}" for number in range(TASKS)]}
    pq.write_table(pa.table(texts), root / "meta/tasks.parquet")
    return {"data_path": data, "video_path": video}


def _write_single(root: Path, episodes: range, length: int) -> dict[str, Any]:
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    clip, rows = _clip(length), _rows(episodes, length)
    with _made(root / "meta/episodes.jsonl").open("a") as listed:
        for place, number in enumerate(episodes):
            names = {"episode_chunk": number // 1000, "episode_index": number}
            pq.write_table(rows.slice(place * length, length), _made(root / data.format(**names)))
            for camera in CAMERAS:
                _made(root / video.format(video_key=camera, **names)).write_bytes(clip)
            entry = {"episode_index": number, "tasks": [f"task {number % TASKS}"], "length": length}
            print(json.dumps(entry), file=listed)
    tasks = (json.dumps({"task_index": n, "task": f"task {n}"}) + "\n" for n in range(TASKS))
    (root / "meta/tasks.jsonl").write_text("".join(tasks))
    return {"data_path": data, "video_path": video}
