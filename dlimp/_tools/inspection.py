"""What a dataset holds: its splits, the lengths of its episodes, and its fields."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from dlimp._base import hub, storage
from dlimp._base.episodes import Column
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import EpisodeSource, Options
from dlimp._base.wording import counted, printable, table
from dlimp._formats.finding import files_of, report_missing
from dlimp._formats.locating import located
from dlimp._formats.opening import ALL, StoredDataset, open_dataset
from dlimp._formats.registry import LEROBOT, RLDS, TFRECORD
from dlimp._formats.source import Source
from dlimp._media.headers import format_of, is_raw
from dlimp._tools import stored_images
from dlimp._tools.reading import episodes_of, first_string, split_names

_FORMAT_VERSION = 1
_SIZES_SHOWN = 3


def describe(
    path: Any,
    *,
    format: str | None = None,
    topics: Mapping[str, str] | None = None,
    reference: str | None = None,
    rate: float | None = None,
    max_age: float | None = None,
) -> dict[str, Any]:
    """What `dlimp inspect --json` prints, with `fps`, `robot_type` and dimensions' `names`.

    Of a LeRobot dataset it reads the metadata and one episode, and of others every episode, but
    no more than the first frame of each camera. The arguments are those of `DLataset.from_path`.
    """
    bags = Options(topics=dict(topics or {}), reference=reference, rate=rate, max_age=max_age)
    path = located(path, format=format, options=bags, is_described=True)
    return inspect(open_dataset(path, format, bags), None, None)


def inspect(stored: StoredDataset, split: str | None, sample: int | None) -> dict[str, Any]:
    """The report that `--json` prints. With `sample`, from that many episodes of each split."""
    fields, about, splits, sizes = _Fields(), Schema(), {}, dict[str, int]()
    for name in split_names(stored, split):
        source = stored.source(name)
        if stored.format != LEROBOT:
            splits[name] = _inspect_split(source, name, sample, fields, sizes)
            about = about if about.about() else source.schema
            continue
        if not splits:
            about = fields.add_sample(stored.source(ALL))
        splits[name] = _from_metadata(source, sizes)
    totals = {
        name: sum(report[name] for report in splits.values())
        for name in ("num_episodes", "num_frames")
    }
    return {
        "format_version": _FORMAT_VERSION,
        "path": stored.path,
        "format": stored.format,
        **totals,
        "num_bytes": sum(sizes.values()),
        "is_estimate": any(report["is_estimate"] for report in splits.values()),
        "splits": splits,
        "fields": fields.report(totals["num_episodes"] if stored.format == LEROBOT else 1),
        "fps": about.fps,
        "robot_type": about.robot_type,
        "names": dict(about.names),
        "texts": {key: dict(about.texts[table]) for key, table in about.pointers.items()},
        "description": about.description,
        "citation": about.citation,
    }


def _inspect_split(
    source: Source, name: str, sample: int | None, fields: "_Fields", sizes: dict[str, int]
) -> dict[str, Any]:
    """Adds its keys to `fields`, and its files, which splits may share, to `sizes`."""
    lengths, count = [], len(source)
    for _, episode in episodes_of(source, range(min(count, sample or count)), name):
        lengths.append(episode.length)
        fields.add(source, episode.columns)
    paths = source.files if source.holds_records else files_of(source.paths_of(range(count)))
    sizes.update({path: storage.size(path) or 0 for path in paths})
    return _report(count, lengths, [sizes[path] for path in paths])


def _from_metadata(source: Source, sizes: dict[str, int]) -> dict[str, Any]:
    paths = source.paths_of(range(len(source)))
    if place := hub.Location.behind(source.root):
        listing, start = place.listing(), len(source.root) - len(place.folder) + 1
        own = {path: listing[path[start:]][0] for path in paths if path[start:] in listing}
    else:
        own = source.watch.sizes(paths) if source.watch else {}
    absent = [path for path in paths if path not in own]
    report_missing("files of episodes", absent, "describe the rest", skip=True)
    sizes |= own
    return _report(len(source), list(map(source.stated_length, range(len(source)))), own.values())


def _report(count: int, lengths: Sequence[Any], sizes: Collection[int]) -> dict[str, Any]:
    figures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return {
        "num_episodes": count,
        "num_frames": round(sum(lengths) * count / max(1, len(lengths))),
        "num_files": len(sizes),
        "num_bytes": sum(sizes),
        "is_estimate": len(lengths) < count,
        "lengths": {name: figure(lengths or [0]).item() for name, figure in figures.items()},
    }


class _Fields:
    """Tallies each column over the episodes of all splits."""

    def __init__(self) -> None:
        self._fields: Fields = {}
        self._bytes: collections.Counter[str] = collections.Counter()
        # How many episodes begin with each (format, dtype, shape) of image.
        self._images: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)

    def add(self, source: EpisodeSource, columns: Sequence[Column]) -> None:
        self._fields |= source.schema.fields
        for column in columns:
            self._bytes[column.key] += column.stored_bytes or 0
            if kind := _first_image(source, column):
                self._images[column.key][kind] += 1

    def add_sample(self, source: Source) -> Schema:
        """The episode that gave the schema stands for all."""
        self.add(source, source.sample)
        return source.schema

    def report(self, each: int) -> list[dict[str, Any]]:
        """An episode stands for `each` of them. Only records say how many bytes a key takes."""
        total = self._bytes.total()
        return [
            {
                "key": key,
                "dtype": field.dtype,
                "shape": list(field.shape),
                "share_of_bytes": self._bytes[key] / total if total else None,
                "images": [
                    {"format": name, "dtype": dtype, "shape": list(shape), "num_episodes": n * each}
                    for (name, dtype, shape), n in self._images[key].most_common()
                ],
            }
            for key, field in sorted(self._fields.items())
        ]


def _first_image(source: EpisodeSource, column: Column) -> tuple[str, str, tuple[int, ...]] | None:
    (first,) = strings = first_string(source, column.rows)
    encoding = first and (column.encoding or stored_images.find_encoding(strings, column.key))
    image = stored_images.pixels(first, column.key, encoding) if encoding else None
    if image is None:
        return None
    return format_of(first) or ("raw" if is_raw(first) else "other"), image.dtype.name, image.shape


def as_text(report: dict[str, Any]) -> str:
    kind = {RLDS: "RLDS", TFRECORD: "TFRecords"}.get(report["format"], report["format"])
    about = "about " if report["is_estimate"] else ""
    heading = (
        f"{printable(report['path'])}\n{kind}, {counted(report['num_episodes'], 'episode')}, "
        f"{about}{counted(report['num_frames'], 'frame')}, {_size(report['num_bytes'])}"
    )
    heading += f", {report['fps']:.4g} fps" if report["fps"] else ""
    heading += f", robot {printable(str(report['robot_type']))}" if report["robot_type"] else ""
    splits = [["Split", "Episodes", "Frames", "Shortest", "Median", "Longest", "Files", "Size"]]
    for name, split in report["splits"].items():
        frames = f"{'~' if split['is_estimate'] else ''}{split['num_frames']:,}"
        lengths = [f"{split['lengths'][figure]:,.10g}" for figure in ("min", "median", "max")]
        files = [f"{split['num_files']:,}", _size(split["num_bytes"])]
        splits.append([name, f"{split['num_episodes']:,}", frames, *lengths, *files])
    fields = [["Field", "Dtype", "Shape", "Bytes", "Images"]]
    for field in report["fields"]:
        share = "" if field["share_of_bytes"] is None else f"{field['share_of_bytes']:.1%}"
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
