"""What a dataset holds: its splits, the lengths of its episodes, and its fields."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from dlimp._core.image_headers import format_of
from dlimp._viewing import stored_images
from dlimp._viewing.opening import RLDS, StoredDataset
from dlimp._viewing.splits import Column, Episode, Split, open_split, split_names
from dlimp._viewing.wording import counted, printable, table

_FORMAT_VERSION = 1
_SIZES_SHOWN = 3


def inspect(stored: StoredDataset, split: str | None, sample: int | None) -> dict[str, Any]:
    """The report that `--json` prints. With `sample`, from that many episodes of each split."""
    fields = _Fields()
    splits = {
        name: _inspect_split(open_split(stored, name), sample, fields)
        for name in split_names(stored, split)
    }
    totals = {
        name: sum(report[name] for report in splits.values())
        for name in ("num_episodes", "num_frames", "num_bytes")
    }
    return {
        "format_version": _FORMAT_VERSION,
        "path": stored.path,
        "format": stored.format,
        **totals,
        "is_estimate": any(report["is_estimate"] for report in splits.values()),
        "splits": splits,
        "fields": fields.report(),
    }


def _inspect_split(split: Split, sample: int | None, fields: "_Fields") -> dict[str, Any]:
    lengths = []
    for episode in split.episodes(0, sample or split.episode_count):
        lengths.append(episode.length)
        fields.add(episode, split.columns)
    paths = {span.path for span in split.spans}
    figures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return {
        "num_episodes": split.episode_count,
        "num_frames": round(sum(lengths) * split.episode_count / max(1, len(lengths))),
        "num_files": len(paths),
        "num_bytes": sum(tf.io.gfile.stat(path).length for path in paths),
        "is_estimate": len(lengths) < split.episode_count,
        "lengths": {name: figure(lengths or [0]).item() for name, figure in figures.items()},
    }


class _Fields:
    """Tallies each column over the episodes of all splits."""

    def __init__(self) -> None:
        self._bytes: collections.Counter[Column] = collections.Counter()
        # How many episodes begin with each (format, dtype, shape) of image.
        self._images: dict[Column, collections.Counter] = collections.defaultdict(
            collections.Counter
        )

    def add(self, episode: Episode, columns: Iterable[Column]) -> None:
        stored = tf.train.Example.FromString(episode.record.data).features.feature
        for column in columns:
            self._bytes[column] += sum(stored[key].ByteSize() for key in column.stored_keys)
            if kind := _first_image(episode.values[column.key], column):
                self._images[column][kind] += 1

    def report(self) -> list[dict[str, Any]]:
        total = max(1, self._bytes.total())
        return [
            {
                "key": column.key,
                "dtype": column.dtype.name,
                "shape": list(column.shape),
                "share_of_bytes": self._bytes[column] / total,
                "images": [
                    {"format": name, "dtype": dtype, "shape": list(shape), "num_episodes": count}
                    for (name, dtype, shape), count in self._images[column].most_common()
                ],
            }
            for column in sorted(self._bytes, key=lambda column: column.key)
        ]


def _first_image(values: np.ndarray, column: Column) -> tuple[str, str, tuple[int, ...]] | None:
    first = next(filter(None, values.flat), None) if values.dtype == object else None
    if first is None:
        return None
    encoding = column.encoding or stored_images.find_encoding(np.array([first], object), column.key)
    image = stored_images.pixels(first, column.key, encoding) if encoding else None
    if image is None:
        return None
    return format_of(first) or "other", image.dtype.name, image.shape


def as_text(report: dict[str, Any]) -> str:
    kind = "RLDS" if report["format"] == RLDS else "TFRecords"
    about = "about " if report["is_estimate"] else ""
    heading = (
        f"{printable(report['path'])}\n{kind}, {counted(report['num_episodes'], 'episode')}, "
        f"{about}{counted(report['num_frames'], 'frame')}, {_size(report['num_bytes'])}"
    )
    splits = [["Split", "Episodes", "Frames", "Shortest", "Median", "Longest", "Files", "Size"]]
    for name, split in report["splits"].items():
        frames = f"{'~' if split['is_estimate'] else ''}{split['num_frames']:,}"
        lengths = [f"{split['lengths'][figure]:,.10g}" for figure in ("min", "median", "max")]
        files = [f"{split['num_files']:,}", _size(split["num_bytes"])]
        splits.append([name, f"{split['num_episodes']:,}", frames, *lengths, *files])
    fields = [["Field", "Dtype", "Shape", "Bytes", "Images"]]
    for field in report["fields"]:
        share = f"{field['share_of_bytes']:.1%}"
        images = _images(field["images"], report)
        fields.append([field["key"], field["dtype"], str(field["shape"]), share, images])
    return "\n\n".join([heading, table(splits, "<>>>>>>>"), table(fields, "<<<><")])


def _images(kinds: Sequence[dict[str, Any]], report: dict[str, Any]) -> str:
    def described(kind: dict[str, Any]) -> str:
        words = f"{kind['format']} {'x'.join(map(str, kind['shape']))} {kind['dtype']}"
        count = kind["num_episodes"]
        is_everywhere = count == report["num_episodes"]
        return words if is_everywhere else f"{words} in {counted(count, 'episode')}"

    more = [f"{len(kinds) - _SIZES_SHOWN} more"] if len(kinds) > _SIZES_SHOWN else []
    return ", ".join([*map(described, kinds[:_SIZES_SHOWN]), *more])


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
