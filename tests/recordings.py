"""Small recordings in each format that dlimp reads, and ways to see what a conversion wrote."""

import io
import json
import pickle

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from factories import encode
from forms import IS_LONG
from PIL import Image

import dlimp as dl
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._media.encoders import start_encoder
from dlimp.transforms import flatten_dict

FPS = 10
CAMERA = "observation.images.top"
_CODEC_OPTIONS = {
    "libx264": {"g": "5", "bf": "2", "crf": "12"},
    "libsvtav1": {"g": "2", "crf": "10", "preset": "12"},
    "libvpx-vp9": {"crf": "10"},
}


def convert(kind, *arguments):
    """Runs the command in this process, and returns its exit status."""
    return main(["convert", "--workers", "0", kind, *map(str, arguments)])


def converted(kind, source, output, *flags):
    assert convert(kind, source, output, *flags) == 0
    return read_back(output)


def read_back(output, split="train"):
    """Each episode of either format as a flat dict, without the keys that loaders add."""
    return (read_by_loader if IS_LONG else read_by_parser)(output, split)


def read_by_parser(output, split="train"):
    """The loaders' own parser, without the pipeline around it, which takes a second to build."""
    source = open_dataset(output, "tfrecord" if (output / split).exists() else "rlds").source(split)

    def rows(column, length):
        assert not column.is_ragged, "Use read_by_loader for ragged values."
        return column.rows.repeat(length, 0) if column.is_constant else column.rows

    episodes = map(source.read, range(len(source)))
    return [{c.key: rows(c, e.length) for c in e.columns if c.key[0] != "_"} for e in episodes]


def read_by_loader(output, split="train"):
    if (output / split).exists():
        dataset = dl.DLataset.from_tfrecords(output / split, shuffle=False)
    else:
        dataset = dl.DLataset.from_rlds(output, split, shuffle=False, decode_tensors=True)
    episodes = map(flatten_dict, dataset.as_numpy_iterator())
    return [{key: value for key, value in e.items() if key[0] != "_"} for e in episodes]


def decoded(images):
    return np.stack([np.asarray(Image.open(io.BytesIO(image))) for image in images])


def psnr(a, b):
    assert np.shape(a) == np.shape(b)
    return 10 * np.log10(255**2 / max(1e-9, np.mean((np.float32(a) - b) ** 2)))


def numbered_frame(number, height=64, width=64):
    """Eight stripes that spell `number` in binary, which no lossy codec or resize can hide."""
    bits = np.unpackbits(np.uint8([number]))[np.arange(width) * 8 // width]
    return np.broadcast_to(np.uint8(40 + 170 * bits)[None, :, None], (height, width, 3)).copy()


def frame_numbers(images):
    frames = decoded(images)
    centres = (2 * np.arange(8) + 1) * frames.shape[2] // 16
    return np.packbits(frames[:, frames.shape[1] // 2, centres, 1] > 125, axis=1)[:, 0].tolist()


def write_clip(path, frames, codec="libx264", rotation=0, **container_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, FPS, options=_CODEC_OPTIONS[codec])
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        start_encoder(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_deep_clip(path, frames, pix_fmt="gray12le"):
    """Lossless, as LeRobot writes depth."""
    is_hevc = pix_fmt == "gray12le"
    options = {"x265-params": "lossless=1:log-level=none"} if is_hevc else {}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265" if is_hevc else "ffv1", FPS, options=options)
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape, pix_fmt
        for values in frames:
            frame = av.VideoFrame(stream.width, stream.height, pix_fmt)
            rows = np.frombuffer(frame.planes[0], "<u2").reshape(stream.height, -1)
            rows[:, : stream.width] = values
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_numbered_clip(path, numbers, codec="libx264", **options):
    return write_clip(path, [numbered_frame(number) for number in numbers], codec, **options)


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, pa.Table):
        pq.write_table(contents, path, row_group_size=4)
    elif isinstance(contents, bytes):
        path.write_bytes(contents)
    else:
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    return path


def write_npz_episodes(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for n in range(count):
        np.savez(folder / f"episode_{n}.npz", id=np.full(3, n), action=np.float32([n, n, n]))
    return folder


def write_bridge_trajectory(folder, steps=4, first=0, cameras=(0,), dicts=True, lang=None):
    """States, actions and images all count from `first`."""
    numbers = np.arange(first, first + steps)
    actions = [np.full(7, number + 0.5) for number in numbers[:-1]]
    policy = [{"actions": action} for action in actions] if dicts else actions
    write(folder / "obs_dict.pkl", pickle.dumps({"full_state": np.outer(numbers, np.ones(7))}, 2))
    write(folder / "policy_out.pkl", pickle.dumps(policy))
    for camera in cameras:
        for step, number in enumerate(numbers):
            write(folder / f"images{camera}/im_{step}.jpg", encode(numbered_frame(number), "JPEG"))
    if lang is not None:
        write(folder / "lang.txt", lang)
    return folder


def lerobot_rows(episode, numbers, camera_dtype):
    steps = np.arange(len(numbers))
    columns = {
        "action": pa.array([[n, -n] for n in numbers], pa.list_(pa.float32(), 2)),
        "action.matrix": [[[n, 0.1], [0.2, 0.3]] for n in numbers],
        "timestamp": np.float32(steps / FPS),
        "frame_index": steps,
        "episode_index": np.full(len(steps), episode),
        "index": np.array(numbers),
        "task_index": np.array(numbers) % 2,
    }
    if camera_dtype == "image":
        columns[CAMERA] = [{"bytes": encode(numbered_frame(n)), "path": "x.png"} for n in numbers]
    return pa.table(columns)


def write_lerobot(root, version, lengths, codec="libx264"):
    """Actions and frames both hold the row's number. With no codec, images lie in the rows."""
    stops = np.cumsum(lengths).tolist()
    episodes = [list(range(b - n, b)) for n, b in zip(lengths, stops, strict=True)]
    camera_dtype = "video" if codec else "image"
    tables = [lerobot_rows(n, numbers, camera_dtype) for n, numbers in enumerate(episodes)]
    info = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": len(lengths),
        "chunks_size": 2,
        "features": {
            CAMERA: {"dtype": camera_dtype, "shape": [64, 64, 3]},
            "action": {"dtype": "float32", "shape": [2]},
            "action.matrix": {"dtype": "float64", "shape": [2, 2]},
        },
    }
    layout = _write_lerobot_v3 if version == "v3.0" else _write_lerobot_v2
    write(root / "meta/info.json", info | layout(root, episodes, tables, codec))
    return root


TASKS = ["lift the cup", "öffne die Tür"]


def _write_lerobot_v2(root, episodes, tables, codec):
    def lines(entries):
        return "".join(json.dumps(entry) + "\n" for entry in entries)

    for n, numbers in enumerate(episodes):
        write(root / f"rows/{n // 2}/{n:02d}.parquet", tables[n])
        if codec:
            write_numbered_clip(root / f"films/{n // 2}/{CAMERA}/{n}.mp4", numbers, codec)
    entries = [{"episode_index": n, "length": len(e)} for n, e in enumerate(episodes)]
    write(root / "meta/episodes.jsonl", lines(entries))
    write(root / "meta/tasks.jsonl", lines({"task_index": n, "task": TASKS[n]} for n in (1, 0)))
    return {
        "data_path": "rows/{episode_chunk}/{episode_index:02d}.parquet",
        "video_path": "films/{episode_chunk}/{video_key}/{episode_index}.mp4" if codec else None,
    }


def _write_lerobot_v3(root, episodes, tables, codec):
    """Two episodes to a table and three to a video, since their files fill up separately."""
    for file, first in enumerate(range(0, len(episodes), 2)):
        write(root / f"rows/0/{file}.parquet", pa.concat_tables(tables[first : first + 2]))
    for file, first in enumerate(range(0, len(episodes), 3) if codec else ()):
        numbers = np.concatenate(episodes[first : first + 3])
        write_numbered_clip(root / f"films/{CAMERA}/0/{file}.mp4", numbers, codec)
    for n, numbers in enumerate(episodes):
        start = (numbers[0] - episodes[n // 3 * 3][0]) / FPS
        entry = {
            "episode_index": n,
            "length": len(numbers),
            "data/chunk_index": 0,
            "data/file_index": n // 2,
            "dataset_from_index": numbers[0],
            "dataset_to_index": numbers[-1] + 1,
            f"videos/{CAMERA}/chunk_index": 0,
            f"videos/{CAMERA}/file_index": n // 3,
            f"videos/{CAMERA}/from_timestamp": start,
            f"videos/{CAMERA}/to_timestamp": start + len(numbers) / FPS,
            "stats/action/mean": [0.0, 0.0],
        }
        write(root / f"meta/episodes/chunk-000/file-{n:03d}.parquet", pa.Table.from_pylist([entry]))
    write(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}))
    return {
        "data_path": "rows/{chunk_index}/{file_index}.parquet",
        "video_path": "films/{video_key}/{chunk_index}/{file_index}.mp4" if codec else None,
    }


def write_zarr(path, arrays, ends, zarr_format=2, **options):
    """`options` are for the arrays that they are named after."""
    root = pytest.importorskip("zarr", minversion="3").open_group(
        path, mode="w", zarr_format=zarr_format
    )
    root.create_group("meta").create_array("episode_ends", data=np.array(ends))
    data = root.create_group("data")
    for name, rows in arrays.items():
        chosen = {"chunks": (2, *rows.shape[1:])} | options.get(name, {})
        data.create_array(name, data=rows, config={"write_empty_chunks": True}, **chosen)
    return path


class Bag:
    """Collects messages at times in seconds, and writes them as "ros1", "sqlite3" or "mcap"."""

    def __init__(self, kind):
        typesys = pytest.importorskip("rosbags.typesys")
        self.kind, self.messages = kind, []
        stores = typesys.Stores
        self.store = typesys.get_typestore(stores.ROS1_NOETIC if kind == "ros1" else stores.LATEST)

    def make(self, kind, /, **fields):
        return self.store.types[kind.replace("/", "/msg/")](**fields)

    def add(self, seconds, topic, kind, /, **fields):
        if kind.startswith("sensor_msgs"):
            stamp = self.make("builtin_interfaces/Time", sec=0, nanosec=0)
            count = {"seq": 0} if self.kind == "ros1" else {}
            fields["header"] = self.make("std_msgs/Header", stamp=stamp, frame_id="", **count)
        self.messages.append((10**18 + round(seconds * 1e9), topic, self.make(kind, **fields)))

    def joints(self, seconds, **positions):
        values = np.float64([*positions.values()])
        fields = {"position": values, "velocity": values * 10, "effort": np.float64([])}
        self.add(seconds, "/joints", "sensor_msgs/JointState", name=[*positions], **fields)

    def image(self, seconds, pixels, encoding="rgb8", topic="/camera", padding=0):
        rows = np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1)
        rows = np.pad(rows, [(0, 0), (0, padding)])
        size = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
        order = {"encoding": encoding, "is_bigendian": int(pixels.dtype.byteorder == ">")}
        self.add(seconds, topic, "sensor_msgs/Image", data=rows.ravel(), **size, **order)

    def write(self, path):
        from rosbags import rosbag1, rosbag2

        path.parent.mkdir(parents=True, exist_ok=True)
        if self.kind == "ros1":
            path = path.with_suffix(".bag")
            writer, serialize = rosbag1.Writer(path), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin[self.kind.upper()]
            writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
            serialize = self.store.serialize_cdr
        with writer:
            kinds = {topic: message.__msgtype__ for _, topic, message in self.messages}
            links = {t: writer.add_connection(t, k, typestore=self.store) for t, k in kinds.items()}
            for time, topic, message in sorted(self.messages, key=lambda entry: entry[0]):
                writer.write(links[topic], time, serialize(message, kinds[topic]))
        return path
