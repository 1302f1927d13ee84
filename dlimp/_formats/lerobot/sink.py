"""The folder that `write_lerobot` fills."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dlimp._base import schema, storage
from dlimp._base.arguments import require_choice, require_whole
from dlimp._base.keys import Key
from dlimp._base.limits import RATE_TOLERANCE
from dlimp._base.notices import warn_once
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import Drafted, OutputFlags
from dlimp._formats.lerobot import (
    assembly,
    cameras,
    depth,
    features,
    manifest,
    meta,
    records,
    source,
)
from dlimp._formats.lerobot.assembly import Assembly, Start
from dlimp._formats.lerobot.cameras import Camera, Style, Video
from dlimp._formats.lerobot.encoding import LerobotFormat
from dlimp._formats.lerobot.features import Feature
from dlimp._formats.lerobot.output import INFO, own_files
from dlimp._formats.records.manifest import DRAFT, Manifest, cannot_extend

# `_MOVING` marks the time after a new dataset's files are all written.
_FILES, _MOVING = f"{manifest.STAGE}/files", f"{manifest.STAGE}/moving"
_VERSIONS = ("3.0", "2.1")
_CRF, _CRF_RANGES = 30, {"av1": (1, 63), "h264": (1, 51)}
# LeRobot finds a frame to within 1e-4 seconds.
_HIGHEST_FPS = 5_000
# What of a `Schema` has no place in LeRobot's own files.
_KEPT = ("description", "citation", "pointers", "history")


@dataclass(frozen=True)
class LerobotSink:
    root: str
    flags: OutputFlags
    checks_names: bool = True

    def __post_init__(self) -> None:
        require_choice("version", self.flags.lerobot_version or _VERSIONS[0], _VERSIONS)
        require_choice("image_format", self.flags.image_format or "video", ("video", "jpeg", "png"))
        require_choice("video_codec", self._codec, tuple(_CRF_RANGES))
        require_whole("crf", self._crf, *_CRF_RANGES[self._codec])

    @property
    def _codec(self) -> str:
        return self.flags.video_codec or "av1"

    @property
    def _crf(self) -> int:
        return _CRF if self.flags.crf is None else self.flags.crf

    def record_format(
        self, about: Schema, videos: Callable[[], Mapping[Key, str]] = dict
    ) -> LerobotFormat:
        """A camera keeps the codec that it has in the dataset, or else in the input."""
        flags, version = self.flags, self.flags.lerobot_version or _VERSIONS[0]
        if flags.appends and storage.exists(self._path(INFO)):
            info = meta.read_info(self.root).values
            version, codecs = info["codebase_version"][1:], _codecs_in(info)
            _require_same("--lerobot-version", flags.lerobot_version, {version}, self.root)
            _require_same("--video-codec", flags.video_codec, set(codecs.values()), self.root)
        else:
            files = {} if flags.video_codec else videos()
            codecs = {".".join(key): cameras.codec_of(path) for key, path in files.items()}
            codecs = {name: codec for name, codec in codecs.items() if codec}
        about = replace(about, fps=_whole_rate(about.fps))
        style = self._style(version, int(about.fps or 0), codecs)
        is_video = flags.image_format in (None, "video")
        return LerobotFormat(
            about, style if is_video else replace(style, video=None), self.checks_names
        )

    def _style(self, version: str, fps: int, codecs: Mapping[str, str]) -> Style:
        video = Video(fps, self._codec, int(self._crf), codecs, copies=self.flags.crf is None)
        return Style(video, is_version_2=version != _VERSIONS[0])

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
        shards, version = _Shards(manifests, drafts), self.flags.lerobot_version or _VERSIONS[0]
        fields, about = shards.fields({}), shards.about
        declared = _declared(fields, *shards.survey(), about, version)
        info = assembly.empty_info(version, _whole_rate(about.fps), about.robot_type, declared)
        with self._staged(shards, Start(info), fields) as (folder, names):
            storage.write_json(self._path(_MOVING), True)
            storage.remove_under(self.root, own_files(self.root))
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
        source.forget()
        about, ranges = (
            source.describe(self.root, ()).about(),
            manifest.split_ranges(self.root, info.values),
        )
        held: dict[str, Manifest] = {}
        for number, identity in enumerate(kept.identities):
            split = manifest.split_of(number, ranges)
            held.setdefault(split, Manifest(fields=kept.fields, about=about)).identities.append(
                identity
            )
        return held

    def revise(self, about: Mapping[str, Any]) -> None:
        kept = replace(manifest.read(self.root) or manifest.Manifest(), about=_kept(about))
        storage.remove_partials(self._path("meta"))
        with storage.creating(self._path(manifest.NAME)) as file:
            file.write(kept.to_text().encode())

    def extend(self, manifests: Mapping[str, Manifest], drafts: Mapping[str, Drafted]) -> None:
        """The new episodes count once meta/info.json does, which comes last."""
        start, shards = Start.read(self.root), _Shards(manifests, drafts)
        fields = shards.fields(schema.from_json(start.manifest.fields))
        likes, binary = shards.survey()
        declared = _declared(fields, likes, binary, shards.about, start.version)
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
            about=_kept(shards.about.about()),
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
            style = self._style(start.version, start.info["fps"], _codecs_in(start.info))
            files = Assembly(folder, start, shards.about, encodings, style)
            try:
                with contextlib.closing(files):
                    for split in shards.manifests:
                        files.add_split(split, shards.of(split))
                    files.finish(contents)
            except BaseException:
                storage.remove(folder)
                raise
            yield folder, files.names

    def _path(self, *names: str) -> str:
        return os.path.join(self.root, *names)


def _whole_rate(fps: float | None) -> int:
    if not fps:
        raise ValueError("LeRobot needs a frame rate, and none is known. Pass --fps.")
    if not math.isclose(fps, round(fps), rel_tol=RATE_TOLERANCE):
        raise ValueError(f"LeRobot needs a whole frame rate, not {fps:g}. Pass one with --fps.")
    if fps != round(fps):
        warn_once(f"LeRobot needs a whole frame rate, so {fps:g} is recorded as {round(fps)}.")
    require_whole("fps", round(fps), 1, _HIGHEST_FPS)
    return round(fps)


def _codecs_in(info: Mapping[str, Any]) -> dict[str, str]:
    codecs = {name: depth.settings_of(f).get("codec") for name, f in info["features"].items()}
    return {name: codec for name, codec in codecs.items() if codec}


def _require_same(flag: str, given: str | None, held: set[str], root: str) -> None:
    if given and held and given not in held:
        raise ValueError(f"{root} has {min(held)}, not {given}. Leave out {flag}.")


def _kept(about: Mapping[str, Any]) -> dict[str, Any]:
    return {name: about[name] for name in _KEPT if name in about}


def _declared(
    fields: Fields, likes: Mapping[str, Camera], binary: set[str], about: Schema, version: str
) -> dict[str, Feature]:
    names = {features.name_of(key): given for key, given in about.names.items()}
    declared = {}
    for key, field in sorted(fields.items()):
        name = features.name_of(key)
        if key in likes:
            declared[name] = features.of_camera(likes[key], _whole_rate(about.fps), version)
        elif features.is_feature(field):
            declared[name] = features.of_values(field, names.get(name), key in binary, version)
    return declared


@dataclass(frozen=True)
class _Shards:
    """The drafted episodes of all splits."""

    manifests: Mapping[str, Manifest]
    drafts: Mapping[str, Drafted]

    @property
    def about(self) -> Schema:
        return Schema.from_about(next(iter(self.manifests.values())).about)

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


def _remove_if_empty(folder: str) -> None:
    if not storage.names_in(folder):
        storage.remove(folder)


def _bring(local: str, path: str) -> None:
    storage.system(path).makedirs(os.path.dirname(path))
    (storage.copy if storage.is_remote(path) else storage.move)(local, path)
