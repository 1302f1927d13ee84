"""The folder that `write_lerobot` fills."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from dlimp._base import schema, storage
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import Key
from dlimp._base.schema import Field, Fields, Schema
from dlimp._base.sources import Drafted, Frames
from dlimp._formats.finding import matching
from dlimp._formats.lerobot import assembly, cameras, depth, features, manifest, meta, records
from dlimp._formats.lerobot.assembly import INFO, Assembly, Start
from dlimp._formats.lerobot.cameras import Camera, Video
from dlimp._formats.lerobot.features import Feature
from dlimp._formats.records.manifest import DRAFT, Manifest, cannot_extend
from dlimp._media import images

# `_MOVING` marks the time after a new dataset's files are all written.
_FILES, _MOVING = f"{manifest.STAGE}/files", f"{manifest.STAGE}/moving"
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

    def streamed(
        self, path: Key, frames: Iterable[cameras.Frame], options: images.ImageOptions
    ) -> Column:
        """Encodes a camera while it is read, since all its pixels may not fit in memory."""
        return cameras.encode(path, frames, options, self.video)

    def copied(self, path: Key, frames: Frames, options: images.ImageOptions) -> Column | None:
        return cameras.copy(path, frames, options, self.video) if self.video else None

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
        return has_files and not storage.exists(self._path(_MOVING))

    def expected_fields(self, splits: Iterable[str]) -> Fields:
        return {}

    def publish(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """A dataset exists only while meta/info.json does, so that goes first and comes last."""
        self._finish_append()
        shards = _Shards(manifests, drafts)
        fields = shards.fields({})
        declared = self._declared(fields, *shards.survey())
        about = {k: v for k, v in self.about.about().items() if k in ("description", "citation")}
        info = assembly.empty_info(self.version, self.fps, self.about.robot_type, declared)
        start = Start(info, manifest.Manifest(about=about))
        with self._staged(shards, start, fields) as (folder, names):
            storage.write_json(self._path(_MOVING), True)
            self._withdraw()
            for name in names:
                _bring(os.path.join(folder, name), self._path(name))
        storage.remove(self._path(manifest.STAGE))

    def held(self) -> dict[str, Manifest]:
        if not storage.exists(self._path(INFO)):
            return {}
        if storage.is_remote(self.root):
            raise ValueError(f"{self.root} is a URL. Append to a local copy, and upload that.")
        self._finish_append()
        info, kept = meta.read_info(self.root), manifest.read(self.root)
        if not kept or len(kept.identities) != info.integer("total_episodes"):
            raise cannot_extend(self.root, "lerobot")
        own = Schema(fps=info.get("fps"), robot_type=info.values.get("robot_type"))
        names = {
            k: info.get("features").get(features.name_of(k), {}).get("names") for k in kept.fields
        }
        names = {k: n for k, n in names.items() if n and kept.fields[k]["kind"] != "image"}
        about = kept.about | replace(own, names=names).about()
        return {
            split: Manifest(
                fields=kept.fields,
                about=about,
                identities=[kept.identities[number] for one in ranges for number in one],
            )
            for split, ranges in manifest.split_ranges(self.root, info.values).items()
        }

    def extend(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """The new episodes count once meta/info.json does, which comes last."""
        start, shards = Start.read(self.root), _Shards(manifests, drafts)
        fields = shards.fields(schema.from_json(start.manifest.fields))
        likes, binary = shards.survey()
        declared = self._declared(fields, likes, binary)
        for name in {*map(features.name_of, {*likes, *binary})} & declared.keys():
            _require_alike(name, declared[name], start.info["features"][name])
        with self._staged(shards, start, fields) as (_, names):
            journal = {"episodes": start.info["total_episodes"], "files": names}
            storage.write_json(self._path(manifest.ARRIVING), journal)
        self._finish_append()

    def _finish_append(self) -> None:
        """Brings in the files that an append has staged, also if it was stopped at that."""
        if not storage.exists(path := self._path(manifest.ARRIVING)):
            return
        journal = storage.read_json(path)
        # Otherwise they are all in, or another program has changed the dataset since.
        if storage.read_json(self.root, INFO)["total_episodes"] == journal["episodes"]:
            for name in journal["files"]:
                if ".." not in name.split("/") and storage.exists(self._path(f"{_FILES}/{name}")):
                    _bring(self._path(f"{_FILES}/{name}"), f"{self.root}/{name}")
        storage.remove(path)
        storage.remove(self._path(manifest.STAGE))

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
        self, shards: "_Shards", start: Start, fields: Fields
    ) -> Iterator[tuple[str, list[str]]]:
        """A local folder with the dataset's new files, and their names."""
        stage = self._path(manifest.STAGE)
        storage.system(stage).makedirs(stage)
        earlier = start.manifest
        contents = replace(
            earlier,
            fields=schema.to_json(fields),
            skipped=[*(s for s in earlier.skipped if s not in shards.skipped()), *shards.skipped()],
            identities=[*earlier.identities, *shards.identities()],
        )
        encodings = {
            key: field.encoding
            for key, field in sorted(fields.items())
            if field.encoding and features.is_feature(field)
        }
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_if_empty, stage)
            if storage.is_remote(stage):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
            else:
                storage.remove(folder := self._path(_FILES))
            files = Assembly(folder, start, encodings, self.video or Video(self.fps, "av1", 30))
            try:
                with contextlib.closing(files):
                    for split in shards.manifests:
                        files.add_split(split, shards.of(split))
                    files.finish(contents)
            except BaseException:
                storage.remove(folder)
                raise
            yield folder, files.names

    def _withdraw(self) -> None:
        for pattern in _OWN_FILES:
            storage.remove_all(paths := matching(self._path(pattern)))
            for folder in {os.path.dirname(path) for path in paths}:
                while folder != self.root and _remove_if_empty(folder):
                    folder = os.path.dirname(folder)

    def _path(self, *names: str) -> str:
        return os.path.join(self.root, *names)


def settings_in(root: str) -> tuple[str, dict[str, str]]:
    """The version of a dataset, and the codec of each camera that is video."""
    info = meta.read_info(root)
    codecs = {name: depth.settings_of(f).get("codec") for name, f in info.get("features").items()}
    return info.text("codebase_version")[1:], {name: c for name, c in codecs.items() if c}


@dataclass(frozen=True)
class _Shards:
    """The drafted episodes of all splits."""

    manifests: Mapping[str, Manifest]
    drafts: Mapping[str, Drafted]

    def of(self, split: str, **options: bool) -> Iterator[Iterator[records.Record]]:
        for number, shard in enumerate(self.manifests[split].shards):
            yield records.read(self.drafts[split].shard_path(number), shard.episodes, **options)

    def fields(self, fields: Fields) -> Fields:
        for contents in self.manifests.values():
            fields = schema.merge(fields, schema.from_json(contents.fields), "the other splits")
        return fields

    def skipped(self) -> list[dict[str, Any]]:
        return [{"split": s, **skip} for s, m in self.manifests.items() for skip in m.skipped]

    def identities(self) -> list[str]:
        return [identity for m in self.manifests.values() for identity in m.identities]

    def survey(self) -> tuple[dict[str, Camera], set[str]]:
        """The first camera under each key, and the keys that hold bytes rather than text."""
        likes, binary = dict[str, Camera](), set[str]()
        for split in self.manifests:
            for record in (r for shard in self.of(split, headers_only=True) for r in shard):
                binary.update(record.binary)
                for key, camera in record.cameras.items():
                    pair = (camera, likes.setdefault(key, camera))
                    _require_alike(key, *(features.of_camera(one, 1, "3.0") for one in pair))
        return likes, binary


def _require_alike(name: str, ours: Feature, theirs: Feature) -> None:
    """meta/info.json says once how each feature is stored."""

    def way(feature: Feature) -> str:
        settings = depth.settings_of(feature)
        scale = depth.scale_of(settings)
        parts = [settings.get("codec"), settings.get("encoding"), feature["dtype"]]
        return " ".join(filter(None, [*parts, f"of depth with {scale}" if scale else ""]))

    if way(ours) != way(theirs):
        raise ValueError(
            f"Some episodes store {name!r} as {way(ours)} and others as {way(theirs)}, but LeRobot "
            "needs one way. Give all the same image format and video codec, or leave the key out."
        )


def _remove_if_empty(folder: str) -> bool:
    if is_empty := not storage.names_in(folder):
        storage.remove(folder)
    return is_empty


def _bring(local: str, path: str) -> None:
    storage.system(path).makedirs(os.path.dirname(path))
    (storage.copy if storage.is_remote(path) else storage.move)(local, path)
