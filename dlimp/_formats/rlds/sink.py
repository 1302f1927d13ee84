"""The TFDS version folder that `write_rlds` fills."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dlimp._base import schema, storage
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import METADATA
from dlimp._base.notices import notice
from dlimp._base.schema import Field, Fields
from dlimp._base.sources import Drafted, OutputFlags
from dlimp._base.storage import FEATURES_FILE, INFO_FILE
from dlimp._formats.records import manifest, wire
from dlimp._formats.records.framing import FRAME_BYTES
from dlimp._formats.records.manifest import Manifest, Shard
from dlimp._formats.records.writing import RecordSink

VERSION = "1.0.0"
_ANY_VERSION = re.compile(r"\d+\.\d+\.\d+")
_OTHERS = "the dataset's other splits"


def for_conversion(folder: str, flags: OutputFlags, first_input: str) -> "RldsSink":
    for version in (folder, os.path.join(folder, VERSION)):
        if storage.exists(os.path.join(version, INFO_FILE)):
            above = os.path.dirname(os.path.dirname(version))
            raise ValueError(f"{folder} is an RLDS dataset. Pass {above} and --format rlds.")
    names = _names_in(folder) if flags.appends and not flags.name else []
    if names[1:]:
        raise ValueError(f"{folder} holds the datasets {names}. Choose one with --name.")
    name = flags.name or next(iter(names), None) or _name_from(first_input)
    for version in filter(_ANY_VERSION.fullmatch, storage.names_in(os.path.join(folder, name))):
        if storage.natural_key(version) > storage.natural_key(VERSION):
            raise FileExistsError(
                f"{folder} holds version {version} of {name}, which readers would take in place "
                f"of {VERSION}. Choose another --name."
            )
    return RldsSink(folder, name, keeps_others=False)


def files_in(folder: str) -> list[str]:
    """Only those that list a dataset, since no other format replaces one of these."""
    places = [folder, os.path.join(folder, VERSION)]
    places += [os.path.join(folder, name, VERSION) for name in _names_in(folder)]
    return list(filter(storage.exists, (os.path.join(place, INFO_FILE) for place in places)))


def _names_in(folder: str) -> list[str]:
    def is_dataset(name: str) -> bool:
        return storage.exists(os.path.join(folder, name, VERSION, INFO_FILE))

    return list(filter(is_dataset, storage.names_in(folder)))


def _name_from(root: str) -> str:
    """A name that TFDS takes, from the input's file or folder."""
    path = Path(root).parent if _ANY_VERSION.fullmatch(Path(root).name) else Path(root)
    text = path.stem if path.is_file() else path.name
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


@dataclass(frozen=True)
class RldsSink(RecordSink):
    data_dir: str
    name: str
    # Whether the splits that are not written stay in the dataset.
    keeps_others: bool = True

    def __post_init__(self) -> None:
        # TFDS lowers the case of a name before it looks for the folder.
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise ValueError(
                f"TFDS cannot open a dataset named {self.name!r}. Use lower-case letters, digits "
                "and underscores, and start with a letter."
            )

    @property
    def root(self) -> str:
        return os.path.join(self.data_dir, self.name, VERSION)

    def complete(self, episode: Episode) -> Episode:
        return replace(episode, columns=_with_flags(super().complete(episode)))

    def encode(self, episode: Episode) -> bytes:
        return wire.record({_stored_name(c): _stored(c, episode.length) for c in episode.columns})

    def advice(self, fields: Fields, splits: Collection[str]) -> list[str]:
        wide = [key for key, field in fields.items() if field.dtype == "float64"]
        more = f" and {len(wide) - 3} more" if wide[3:] else ""
        return [
            f"RLDS holds float64 as bytes, so read {wide[:3]}{more} with decode_tensors=True. For "
            "Octo or OpenVLA, cast actions and states to float32, as "
            "`dlimp convert --float32` does."
        ][: len(wide)]

    def label(self, split: str) -> str:
        return f"Split {split!r} of {self.root}"

    def folder(self, split: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_]+", split) or split.lower() == "all":
            raise ValueError(
                f"TFDS cannot open a split named {split!r}. Use letters, digits and underscores, "
                "and not 'all'."
            )
        return self.root

    def draft_folder(self, split: str) -> str:
        return os.path.join(self.data_dir, self.name, f"{manifest.DRAFT}-{split}")

    def manifest_path(self, split: str) -> str:
        return self._path(manifest.name_for_split(split))

    def shard_name(self, split: str, number: int, count: int) -> str:
        digits = max(5, len(str(count)))
        return f"{self.name}-{split}.tfrecord-{number:0{digits}}-of-{count:0{digits}}"

    def is_taken(self, split: str) -> bool:
        return any(listed["name"] == split for listed in self._info()["splits"])

    def expected_fields(self, splits: Iterable[str]) -> Fields:
        """One features.json describes them all."""
        expected: Fields = {}
        for name in (other["name"] for other in self._others(splits)):
            if not storage.exists(path := self.manifest_path(name)):
                raise FileExistsError(
                    f"{self.root} has a split {name!r} that write_rlds did not write, so none can "
                    "be added. Choose another name or folder."
                )
            expected = schema.merge(expected, schema.from_json(manifest.read(path).fields), _OTHERS)
        return expected

    def publish(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """A split exists only while dataset_info.json lists it, so that goes first and last."""
        storage.system(self.root).makedirs(self.root)
        # Another process may be adding another split.
        with storage.lock(os.path.join(self.data_dir, self.name, ".dlimp-lock")):
            fields, about = self.expected_fields(manifests), dict[str, Any]()
            for contents in manifests.values():
                fields = schema.merge(fields, schema.from_json(contents.fields), _OTHERS)
                about |= {
                    k: v for k, v in contents.about.items() if k in ("description", "citation")
                }
            features, others = _features_json(fields), self._others(manifests)
            info = self._info() if self.keeps_others else {"splits": []}
            storage.remove_partials(self.root)
            if others:
                storage.write_json(self._path(INFO_FILE), {**info, "splits": others})
            else:
                storage.remove(self._path(INFO_FILE))
            gone = f"({'|'.join(manifests) if self.keeps_others else '.*'})"
            files = rf"{self.name}-{gone}\.\w+-\d+-of-\d+|{manifest.name_for_split(gone)}"
            storage.remove_matches(self.root, re.compile(files))
            for split, contents in manifests.items():
                drafts[split].move_out(self.root, contents.shards)
                storage.write_json(self.manifest_path(split), contents.to_json())
            storage.write_json(self._path(FEATURES_FILE), features)
            splits = [*others, *(_split_info(*pair) for pair in manifests.items())]
            info |= {"name": self.name, "version": VERSION, "fileFormat": "tfrecord", **about}
            info["splits"] = sorted(splits, key=lambda split: split["name"])
            storage.write_json(self._path(INFO_FILE), info)

    def held(self) -> dict[str, Manifest]:
        """A manifest may list more than dataset_info.json does, if an append was stopped."""
        held = {}
        for listed in self._info()["splits"]:
            path, lengths = self.manifest_path(listed["name"]), listed.get("shardLengths", [])
            contents = manifest.read(path) if storage.exists(path) else Manifest()
            shards, count = contents.shards[: len(lengths)], sum(map(int, lengths))
            is_same = [shard.episodes for shard in shards] == list(map(int, lengths))
            if not (shards and is_same) or len(contents.identities) < count:
                raise manifest.cannot_extend(self.root, "rlds")
            contents = replace(contents, shards=shards, identities=contents.identities[:count])
            held[listed["name"]] = contents
        return held

    def revise(self, about: Mapping[str, Any]) -> None:
        for split, contents in self.held().items():
            storage.write_json(
                self.manifest_path(split), replace(contents, about={**about}).to_json()
            )

    def extend(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """The new shards count once dataset_info.json lists them. The old ones keep their names."""
        with storage.lock(os.path.join(self.data_dir, self.name, ".dlimp-lock")):
            held, fields = self.held(), dict[str, Field]()
            storage.remove_partials(self.root)
            for split, more in manifests.items():
                earlier = held.get(split, Manifest())
                shards = self._following(split, earlier.shards, more.shards)
                held[split] = earlier.extended(replace(more, shards=shards))
                drafts[split].move_out(self.root, shards)
                storage.write_json(self.manifest_path(split), held[split].to_json())
            for contents in held.values():
                fields = schema.merge(fields, schema.from_json(contents.fields), _OTHERS)
            storage.write_json(self._path(FEATURES_FILE), _features_json(fields))
            splits = [_split_info(split, held[split]) for split in sorted(held)]
            storage.write_json(self._path(INFO_FILE), self._info() | {"splits": splits})

    def _following(self, split: str, earlier: list[Shard], new: list[Shard]) -> list[Shard]:
        """`new` as they are named. Whatever a stopped append left under such names is deleted."""
        kept, pattern = (
            {shard.name for shard in earlier},
            rf"{self.name}-{split}\.tfrecord-\d+-of-\d+",
        )
        for name in set(storage.names_in(self.root)) - kept:
            if re.fullmatch(pattern, name):
                storage.remove(self._path(name))
        if not earlier:
            return new
        count = _first_count(earlier)
        if len(str(len(earlier) + len(new))) > len(count):
            raise manifest.cannot_extend(self.root, "rlds", "its shards' names have too few digits")
        return [
            replace(shard, name=self.shard_name(split, number, int(count)))
            for number, shard in enumerate(new, len(earlier))
        ]

    def _info(self) -> dict[str, Any]:
        if not storage.exists(path := self._path(INFO_FILE)):
            return {"splits": []}
        try:
            return {"splits": [], **json.loads(storage.read(path))}
        except (TypeError, ValueError) as error:
            if not self.keeps_others:
                return {"splits": []}
            raise ValueError(f"{path} is damaged: {error}") from None

    def _others(self, splits: Iterable[str]) -> list[dict[str, Any]]:
        listed = self._info()["splits"] if self.keeps_others else []
        return [split for split in listed if split["name"] not in splits]

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)


def _first_count(shards: list[Shard]) -> str:
    """How their names end: with the number of shards before any append."""
    return shards[0].name.rpartition("-")[2]


def _split_info(split: str, contents: Manifest) -> dict[str, Any]:
    count = _first_count(contents.shards)
    place = (
        "{SHARD_X_OF_Y}" if int(count) == len(contents.shards) else f"{{SHARD_INDEX}}-of-{count}"
    )
    return {
        "name": split,
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-" + place,
        "numBytes": str(sum(s.bytes - s.episodes * FRAME_BYTES for s in contents.shards)),
        "shardLengths": [str(shard.episodes) for shard in contents.shards],
    }


def _with_flags(episode: Episode) -> list[Column]:
    """RLDS defines `is_first` and `is_last` by position, which trimming an episode changes."""
    steps = np.arange(episode.length)
    flags = {"is_first": steps == 0, "is_last": steps == steps[-1]}

    def corrected(column: Column) -> Column:
        rows, right = column.rows, flags.get(column.key)
        if right is None or rows.dtype == object or rows.size != len(rows):
            return column
        if np.array_equal(rows.ravel() != 0, right):
            return column
        if column.key == "is_last" and episode.is_copy and not rows.any():
            notice("It has no step with is_last, and is copied as it is.")
            return column
        notice("is_first and is_last are set anew, to mark the first and the last step.")
        return Column(column.path, right.astype(rows.dtype).reshape(-1, *rows.shape[1:]), False)

    given = {column.path[0] for column in episode.columns}
    added = {**flags, "is_terminal": flags["is_last"]}
    return [
        *map(corrected, episode.columns),
        *(Column((key,), rows, False) for key, rows in added.items() if key not in given),
    ]


def _stored_name(column: Column) -> str:
    if column.path[0] != METADATA:
        return "/".join(("steps", *column.path))
    if column.path[1].split("/")[0] == "steps":
        raise ValueError(f"RLDS has its own use for the key '{METADATA}/steps'. Rename it.")
    return "/".join(column.path[1:])


def _stored(column: Column, length: int) -> wire.Message:
    rows = column.rows
    if not rows.size:
        raise ValueError(f"Key {column.key!r} is empty, which TFDS cannot read. Leave it out.")
    # Octo and OpenVLA look for the instruction in the steps, and this keeps every key in its place.
    if column.is_constant and column.path[0] != METADATA:
        rows = np.repeat(rows, length, 0)
    if rows.dtype == object:
        return wire.bytes_feature(rows.flat)
    if rows.dtype.name == "float64":
        # A float list has 32 bits.
        return wire.bytes_feature(map(wire.raw, rows[:, None]))
    return wire.float_feature(rows) if rows.dtype.kind == "f" else wire.int_feature(rows)


def _features_json(fields: Fields) -> dict[str, Any]:
    """In the form that every supported TFDS reads."""
    steps = {f.path: f for f in fields.values() if f.path[0] != METADATA}
    metadata = {f.path[1:]: f for f in fields.values() if f.path[0] == METADATA}
    sequence = {"feature": _dict_of(_children(steps)), "length": "-1"}
    return _dict_of(
        {**_children(metadata), "steps": _feature("dataset_feature.Dataset", sequence=sequence)}
    )


def _children(fields: dict[tuple[str, ...], Field]) -> dict[str, Any]:
    children = {}
    for name in sorted({path[0] for path in fields}):
        below = {path[1:]: field for path, field in fields.items() if path[0] == name}
        children[name] = _leaf(below[()]) if () in below else _dict_of(_children(below))
    return children


def _dict_of(children: dict[str, Any]) -> dict[str, Any]:
    return _feature("features_dict.FeaturesDict", featuresDict={"features": children})


def _leaf(field: Field) -> dict[str, Any]:
    if field.encoding and not field.has_gaps:
        image = {
            **_typed(field.encoding.dtype, field.encoding.shape),
            "encodingFormat": field.image_format,
        }
        return _feature("image_feature.Image", image=image)
    if field.encoding:
        # TFDS fails to decode "" as an Image. The wording is fixed, so that readers can parse it.
        description = f'Encoded {field}, or "" where there is none.'
        return {**_tensor("string", ()), "description": description}
    if field.dtype == "string" and not field.shape:
        return _feature("text_feature.Text", text={})
    return _tensor(field.dtype, field.shape)


def _tensor(dtype: str, shape: tuple[int | None, ...]) -> dict[str, Any]:
    encoding = "bytes" if dtype == "float64" else "none"
    return _feature("tensor_feature.Tensor", tensor={**_typed(dtype, shape), "encoding": encoding})


def _typed(dtype: str, shape: tuple[int | None, ...]) -> dict[str, Any]:
    return {"shape": {"dimensions": [str(side) for side in shape]}, "dtype": dtype}


def _feature(class_name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{class_name}", **content}
