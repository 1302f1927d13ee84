"""How an episode becomes a record of an unfinished LeRobot dataset."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import Key
from dlimp._base.schema import Field, Fields, Schema
from dlimp._base.sources import Frames
from dlimp._formats.lerobot import cameras, features, records
from dlimp._formats.lerobot.cameras import Style
from dlimp._media import images


@dataclass(frozen=True)
class LerobotFormat:
    about: Schema
    style: Style
    checks_names: bool
    # What is not video is depth or a mask, which must lose nothing.
    image_format = "png"

    @property
    def video(self) -> "LerobotFormat | None":
        return self if self.style.video else None

    def settings(self) -> Any:
        return [records.VERSION, self.about.fps, asdict(self.style)]

    def complete(self, episode: Episode) -> Episode:
        episode = features.complete(episode, self.about)
        if self.checks_names:
            features.require_names(episode.columns, self.about.names)
        return episode

    def encode_images(self, column: Column, options: images.ImageOptions) -> tuple[Column, Field]:
        if not features.is_feature(column):
            rows, field = images.encode(column, options)
            return replace(column, rows=rows), field
        if not column.camera:
            column = self.streamed(column.path, column.rows, options)
        return column, column.camera.describe(column.path)

    def streamed(
        self, path: Key, frames: Iterable[cameras.Frame], options: images.ImageOptions
    ) -> Column:
        return cameras.encode(path, frames, options, self.style)

    def copied(self, path: Key, frames: Frames, options: images.ImageOptions) -> Column | None:
        return cameras.copy(path, frames, options, self.style)

    def encode(self, episode: Episode) -> bytes:
        return records.encode(episode)

    def advice(self, fields: Fields, splits: Collection[str]) -> list[str]:
        stored = {key: field for key, field in fields.items() if features.is_feature(field)}
        numbers = [key for key, field in stored.items() if field.dtype != "string"]
        video = self.style.video if self.about.groups and self.style.is_version_2 else None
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
            "{} are AV1, which GR00T opens with torchcodec, and not decord. H.264 suits both.": [
                key
                for key, field in stored.items()
                if video and field.image_format == "video" and video.codec_for(key) == "av1"
            ],
            "LeRobot's own loader takes all of {} for training. Give it as `episodes` those that "
            "meta/info.json lists under train.": sorted(splits) if len(splits) > 1 else [],
        }
        return [text.format(keys) for text, keys in findings.items() if keys]
