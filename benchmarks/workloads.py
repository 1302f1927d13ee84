"""The workloads under comparison. Each side is a function that starts an iterator of batches."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import stock
import tensorflow as tf
from photo_dataset import Datasets

import dlimp as dl
from dlimp import transforms as T
from dlimp._cli.measuring import OPENVLA_AUGMENTATION as OPENVLA

OCTO = {
    **OPENVLA,
    "random_resized_crop": {"scale": [0.8, 1.0], "ratio": [0.9, 1.1]},
    "random_brightness": [0.1],
    "random_contrast": [0.9, 1.1],
    "random_saturation": [0.9, 1.1],
}
STOCK, FLOOR = "Stock tf.data and TFDS", "Floor: JPEG decoding alone"
CHUNK = {"action": list(range(16))}
Side = Callable[[], Iterator[Any]]


class Workload(NamedTuple):
    title: str
    batch_size: int
    sides: dict[str, Side]
    # The files that its sides read, to evict for a cold run.
    folders: list[Path]


def openvla(data: Datasets) -> Workload:
    import peers

    def client_calls(encoded: tf.Tensor) -> tf.Tensor:
        image = T.resize_image(stock.decode(encoded), size=(224, 224))
        return T.augment_image(image, seed=stock.fresh_seed(), **OPENVLA)

    folder, table = data["bridge"], _table(data, "bridge")
    raw = {side: _prepared(data, "bridge", side, "raw") for side in (256, 224)}
    recipe, rows = dl.Recipe(images={"size": 224, "augment": OPENVLA}), table[:]
    columns = (rows["observation"]["image"], rows["observation"]["state"], rows["action"])
    frames = [
        {"image": image, "state": state, "action": action}
        for image, state, action in zip(*columns, strict=True)
    ]
    tars = peers.write_tars(frames, data.folder / "tars")
    pipelines = {
        STOCK: stock.on_cameras(stock.frames(folder), {"image": stock.augmenter(224, OPENVLA)}),
        "dlimp, client code unchanged": stock.on_cameras(streamed(folder), {"image": client_calls}),
        "dlimp, streamed, `process_images`": streamed(folder).frame_map(process_openvla),
        "dlimp, `from_tables`, a recipe": _shuffled(table).frame_map(recipe.train),
        "dlimp, prepared raw at 256": _shuffled(raw[256]).frame_map(recipe.train),
        "dlimp, prepared raw at 224": _shuffled(raw[224]).frame_map(recipe.train),
        "dlimp, prepared raw at 224, host only": _shuffled(raw[224]).frame_map(
            functools.partial(recipe.train, augment=False)
        ),
        FLOOR: stock.on_cameras(stock.frames(folder), {"image": stock.decode}),
    }
    sides: dict[str, Side] = {
        **_sides(pipelines, 64),
        "Grain, OpenCV, 2 threads": functools.partial(peers.with_grain, frames, 64, False),
        "Grain, OpenCV, 2 processes": functools.partial(peers.with_grain, frames, 64, True),
        "WebDataset, OpenCV, 2 processes": functools.partial(peers.with_webdataset, tars, 64),
    }
    title = "256x256 to 224x224 with OpenVLA's augmentation"
    return Workload(title, 64, sides, [folder.parent, data.folder / "tars", _cache(data, "bridge")])


def octo(data: Datasets) -> Workload:
    folder, window = data["octo"], {"observation": [-1, 0]}
    # Octo does not crop the wrist camera.
    wrist = {name: arguments for name, arguments in OCTO.items() if "crop" not in name}
    sizes = {"image": (256, 256), "wrist_image": (128, 128)}
    process = dl.Recipe(
        images={"size": sizes, "augment": {"image": OCTO, "wrist_image": wrist}}
    ).train

    def decode_window(encoded: tf.Tensor) -> list[tf.Tensor]:
        return tf.stack([stock.decode(string) for string in tf.unstack(encoded)])

    resize = {"*wrist*": 128, "*": 256}
    augmenters = {"image": stock.augmenter(256, OCTO), "wrist_image": stock.augmenter(128, wrist)}
    pipelines = {
        STOCK: stock.on_cameras(stock.frames(folder, window), augmenters),
        "dlimp, `from_tables`, a recipe": _shuffled(_table(data, "octo"), window).map(process),
        **{
            f"dlimp, prepared {name}": _shuffled(_prepared(data, "octo", resize, form), window).map(
                process
            )
            for name, form in {"as JPEG": "jpeg", "raw": "raw"}.items()
        },
        FLOOR: stock.on_cameras(stock.frames(folder, window), dict.fromkeys(sizes, decode_window)),
    }
    title = "Octo-style: two 640x480 cameras to 256 and 128, in a window of 2"
    return Workload(title, 16, _sides(pipelines, 16), [folder.parent, _cache(data, "octo")])


def droid(data: Datasets) -> Workload:
    folder, cameras = data["droid"], ["image", "wrist_image"]
    table = _table(data, "droid", ["observation/image", "*wrist*", "*state", "action", "language*"])
    pipelines = {
        "dlimp, `from_tables`, `decode_images`": _shuffled(table, CHUNK).map(T.decode_images),
        FLOOR: stock.on_cameras(stock.frames(folder), dict.fromkeys(cameras, stock.decode)),
    }
    title = "DROID-style: two of three 320x180 cameras, and 16-step action chunks"
    return Workload(title, 64, _sides(pipelines, 64), [folder.parent])


def state_only(data: Datasets) -> Workload:
    frames = _shuffled(_table(data, "state"), CHUNK)
    pipelines = {
        STOCK: stock.frames(data["state"], CHUNK).shuffle(10_000),
        "dlimp, `from_tables`": frames,
        "dlimp, with a map before `batch`": frames.map(lambda f: {**f, "action": 2 * f["action"]}),
    }
    title = "State only, with 16-step action chunks"
    return Workload(title, 1024, _sides(pipelines, 1024), [data["state"].parent])


def reading(data: Datasets) -> Workload:
    folder = data["bridge"]
    pipelines = {STOCK: stock.frames(folder), "dlimp, streamed": streamed(folder)}
    return Workload("Streaming with no image work", 64, _sides(pipelines, 64), [folder.parent])


WORKLOADS = [openvla, octo, droid, state_only, reading]


def streamed(folder: Path) -> dl.DLataset:
    return dl.DLataset.from_rlds(folder).repeat().flatten()


def process_openvla(frame: dict[str, Any]) -> dict[str, Any]:
    return T.process_images(frame, size=(224, 224), augment=OPENVLA)


def _table(data: Datasets, name: str, keys: list[str] | None = None) -> dl.FrameTable:
    index = data.folder / "index"
    episodes = dl.DLataset.from_rlds(
        data[name], shuffle=False, keys=keys, lazy=True, index_dir=index
    )
    return episodes.to_table(data[name].parent / ".table")


def _prepared(data: Datasets, name: str, resize: Any, image_format: str) -> dl.FrameTable:
    options = {"resize": resize, "image_format": image_format, "cache_dir": _cache(data, name)}
    return dl.DLataset.from_path(data[name], shuffle=False, lazy=True, **options).to_table()


def _cache(data: Datasets, name: str) -> Path:
    return data.folder / f"{name}-prepared"


def _shuffled(table: dl.FrameTable, window: Any = None) -> dl.DLataset:
    return dl.DLataset.from_tables(table, window=window)


def _sides(pipelines: dict[str, Any], batch_size: int) -> dict[str, Side]:
    """Each with its own library's iterator over NumPy batches, and two of them ahead."""

    def side(batches: Any) -> Side:
        if isinstance(batches, dl.DLataset):
            return functools.partial(batches.iterator, prefetch=2)
        return batches.prefetch(2).as_numpy_iterator

    return {name: side(frames.batch(batch_size)) for name, frames in pipelines.items()}
