"""The folder that `write_lerobot` fills."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from dlimp._base import schema, storage
from dlimp._base.episodes import Column, Episode
from dlimp._base.schema import Field, Fields, Schema
from dlimp._base.sources import Drafted
from dlimp._formats.lerobot import assembly, cameras, depth, features, manifest, records
from dlimp._formats.lerobot.assembly import INFO, Assembly, Start
from dlimp._formats.lerobot.cameras import Camera, Video
from dlimp._formats.lerobot.features import Feature
from dlimp._formats.records.manifest import DRAFT, Manifest
from dlimp._media import images

# Holds the dataset's files until all are written. `_MOVING` in it marks the time after that.
_STAGE, _MOVING = ".dlimp-publishing", "moving"
# The files of either version, and so those that a writer replaces.
_OWN_FILES = (
    *(INFO, manifest.NAME, manifest.METADATA_NAME, "meta/stats.json"),
    *(f"meta/{name}.{kind}" for name in ("tasks", "subtasks") for kind in ("jsonl", "parquet")),
    *("meta/episodes.jsonl", "meta/episodes_stats.jsonl", "meta/episodes/chunk-*/*.parquet"),
    *("data/chunk-*/*.parquet", "videos/*/chunk-*/*.mp4", "videos/chunk-*/*/*.mp4"),
)


@dataclass(frozen=True)
class LerobotSink:
    root: str
    version: str
    about: Schema
    # None keeps colour images in the parquet files.
    video: Video | None
    # False for names that come from another dataset, which are kept as they are.
    checks_names: bool = True

    @property
    def fps(self) -> int:
        return int(self.about.fps or 0)

    def settings(self) -> dict[str, Any]:
        """What shapes its records."""
        return {"lerobot": [records.VERSION, self.fps, self.video and asdict(self.video)]}

    def complete(self, episode: Episode) -> Episode:
        episode = features.complete(episode, self.fps)
        if self.checks_names:
            features.require_names(episode.columns, self.about.names)
        return episode

    def encode_images(self, column: Column, options: images.ImageOptions) -> tuple[Column, Field]:
        if not features.is_feature(column):
            rows, field = images.encode(column, options)
            return replace(column, rows=rows), field
        if not column.camera:
            column = cameras.encode(column.path, column.rows, options, self.video)
        return column, column.camera.describe(column.path)

    def encode(self, episode: Episode) -> bytes:
        return records.encode(episode)

    def advice(self, fields: Fields) -> list[str]:
        stored = {key: field for key, field in fields.items() if features.is_feature(field)}
        numbers = [key for key, field in stored.items() if field.dtype != "string"]
        findings = {
            "LeRobot has no missing frames, so those of {} are black.": [
                key for key, field in stored.items() if field.has_gaps
            ],
            "{} have no statistics, since LeRobot's tools would take them for cameras.": [
                key for key in numbers if "image" in key
            ],
            "LeRobot's loader hides {} behind its own task. Rename it to see it there.": [
                key for key in numbers if key == "task"
            ],
        }
        return [text.format(keys) for text, keys in findings.items() if keys]

    def label(self, split: str) -> str:
        return self.root

    def folder(self, split: str) -> str:
        return self.root

    def draft_folder(self, split: str) -> str:
        return self._path(f"{DRAFT}-{split}")

    def manifest_path(self, split: str) -> str:
        return self._path(manifest.NAME)

    def shard_name(self, split: str, number: int, count: int) -> str:
        return f"{split}-{number}"

    def is_taken(self, split: str) -> bool:
        if storage.exists(self._path(INFO)):
            return True
        has_files = any(not name.startswith(".") for name in storage.names_in(self.root))
        return has_files and not storage.exists(self._path(_STAGE, _MOVING))

    def expected_fields(self, splits: Iterable[str]) -> Fields:
        return {}

    def publish(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """A dataset exists only while meta/info.json does, so that goes first and comes last."""
        shards = _Shards(manifests, drafts)
        fields, (likes, binary) = shards.fields(), shards.survey()
        declared = self._declared(fields, likes, binary)
        start = Start(assembly.empty_info(self.version, self.fps, self.about.robot_type, declared))
        about = {k: v for k, v in self.about.about().items() if k in ("description", "citation")}
        contents = manifest.Manifest(schema.to_json(fields), about, shards.skipped())
        with self._staged(shards, start, likes, contents) as (folder, names):
            storage.write_json(self._path(_STAGE, _MOVING), True)
            self._withdraw()
            for name in names:
                _bring(os.path.join(folder, name), self._path(name))
            storage.remove(self._path(_STAGE))

    def _declared(
        self, fields: Fields, likes: Mapping[str, Camera], binary: set[str]
    ) -> dict[str, Feature]:
        names = {features.name_of(key): given for key, given in self.about.names.items()}
        declared = {}
        for key, field in sorted(fields.items()):
            name = features.name_of(key)
            if key in likes:
                declared[name] = features.of_camera(likes[key], self.fps, self.version)
            elif features.is_feature(field):
                is_binary = key in binary
                declared[name] = features.of_values(field, names.get(name), is_binary, self.version)
        return declared

    @contextlib.contextmanager
    def _staged(
        self,
        shards: "_Shards",
        start: Start,
        likes: Mapping[str, Camera],
        contents: manifest.Manifest,
    ) -> Iterator[tuple[str, list[str]]]:
        """A local folder with the dataset's new files, and their names."""
        stage = self._path(_STAGE)
        storage.system(stage).makedirs(stage)
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_if_empty, stage)
            if storage.is_remote(stage):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
            else:
                storage.remove(folder := os.path.join(stage, "files"))
                stack.callback(storage.remove, folder)
            files = Assembly(folder, start, likes, self.video or Video(self.fps, "av1", 30))
            stack.callback(files.close)
            for split in shards.manifests:
                files.add_split(split, shards.of(split))
            files.finish(contents)
            yield folder, files.names

    def _withdraw(self) -> None:
        files = storage.system(self.root)
        for pattern in _OWN_FILES:
            if storage.is_remote(self.root):
                paths = files.glob(self._path(pattern))
            else:
                paths = glob.glob(os.path.join(glob.escape(self.root), pattern))
            for path in paths:
                files.remove(path)
            for folder in {os.path.dirname(path) for path in paths}:
                while folder != self.root and _remove_if_empty(folder):
                    folder = os.path.dirname(folder)

    def _path(self, *names: str) -> str:
        return os.path.join(self.root, *names)


@dataclass(frozen=True)
class _Shards:
    """The drafted episodes of all splits."""

    manifests: Mapping[str, Manifest]
    drafts: Mapping[str, Drafted]

    def of(self, split: str, **options: bool) -> Iterator[Iterator[records.Record]]:
        for number, shard in enumerate(self.manifests[split].shards):
            yield records.read(self.drafts[split].shard_path(number), shard.episodes, **options)

    def fields(self) -> Fields:
        fields: Fields = {}
        for contents in self.manifests.values():
            fields = schema.merge(fields, schema.from_json(contents.fields), "the other splits")
        return fields

    def skipped(self) -> list[dict[str, Any]]:
        return [{"split": s, **skip} for s, m in self.manifests.items() for skip in m.skipped]

    def survey(self) -> tuple[dict[str, Camera], set[str]]:
        """The first camera under each key, and the keys that hold bytes rather than text."""
        likes, binary = dict[str, Camera](), set[str]()
        for split in self.manifests:
            for record in (r for shard in self.of(split, headers_only=True) for r in shard):
                binary.update(record.binary)
                for key, camera in record.cameras.items():
                    like = likes.setdefault(key, camera)
                    _require_alike(key, camera, bool(like.clip), like.settings)
        return likes, binary


def _require_alike(key: str, camera: Camera, is_video: bool, settings: Mapping[str, Any]) -> None:
    """meta/info.json says once how each camera is stored."""
    if bool(camera.clip) != is_video or depth.scale_of(camera.settings) != depth.scale_of(settings):
        raise ValueError(
            f"Episodes store {key!r} differently: as video and as images, or as depth on different "
            "scales. Choose the image format png, which stores all alike."
        )


def _remove_if_empty(folder: str) -> bool:
    if is_empty := not storage.names_in(folder):
        storage.remove(folder)
    return is_empty


def _bring(local: str, path: str) -> None:
    storage.system(path).makedirs(os.path.dirname(path))
    if not storage.is_remote(path):
        return storage.move(local, path)
    with open(local, "rb") as source, storage.creating(path) as file:
        shutil.copyfileobj(source, file)
