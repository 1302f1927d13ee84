"""The output of a conversion: its sink, and the dataset that is there already."""

import contextlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dlimp._base import notices, storage
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import EpisodeSink, Frames
from dlimp._formats.records.manifest import DRAFT, Manifest
from dlimp._formats.registry import reader_of
from dlimp._formats.rlds.sink import VERSION, RldsSink
from dlimp._formats.tfrecords.sink import TfrecordSink
from dlimp._write import options as writing
from dlimp._write.edits import Edits
from dlimp._write.inputs import RATE_TOLERANCE
from dlimp._write.picks import Input, Pick

if TYPE_CHECKING:
    from dlimp._formats.lerobot.sink import LerobotSink

_CODEC, _CRF = "av1", 30


@dataclass(frozen=True)
class Output:
    """None stands for a flag that is not given."""

    path: str
    format: str
    appends: bool
    name: str | None
    version: str | None
    video_codec: str | None
    crf: int | None

    def sink(self, sources: Sequence[Input]) -> EpisodeSink:
        """LeRobot's only knows its files yet. `for_episodes` gives the one to write with."""
        output = writing.output_folder(self.path)
        for one in sources:
            is_inside = Path(os.path.realpath(one.root)).is_relative_to(os.path.realpath(output))
            if is_inside or Path(one.root).is_relative_to(output):
                raise ValueError(
                    f"The output {output} is or holds the input {one.root}. Write elsewhere."
                )
        if os.path.isfile(output):
            raise FileExistsError(f"{output} is a file. Name a folder to write to.")
        if self.appends:
            self._require_own_format(output)
        if self.format == "rlds":
            name = self.name or self._held_name(output) or _name_from(sources[0].root)
            return RldsSink(output, name, keeps_others=False)
        if self.format == "lerobot":
            return writing.lerobot_sink(output, Schema(fps=1), "3.0", "png", _CODEC, _CRF)
        return TfrecordSink(output, has_splits=True)

    def for_episodes(
        self,
        picks: Sequence[Pick],
        edits: Edits,
        about: Schema,
        image_format: str | None,
        held: Mapping[str, Manifest],
    ) -> "LerobotSink":
        from dlimp._formats.lerobot.sink import settings_in

        root = writing.output_folder(self.path)
        if held:
            version, codecs = settings_in(root)
            _require_same("--lerobot-version", self.version, {version}, root)
            _require_same("--video-codec", self.video_codec, set(codecs.values()), root)
        else:
            version, codecs = (
                self.version or "3.0",
                {} if self.video_codec else _codecs(picks, edits),
            )
        about = replace(about, fps=_whole_rate(about.fps))
        codec, crf = self.video_codec or _CODEC, self.crf or _CRF
        sink = writing.lerobot_sink(
            root, about, version, image_format or "video", codec, crf, codecs
        )
        return replace(sink, checks_names=False)

    def _require_own_format(self, output: str) -> None:
        """Or an append without `--format` would start a second dataset beside the first."""
        folders = (os.path.join(output, name) for name in ("train", "val"))
        found = {
            "lerobot": storage.exists(os.path.join(output, "meta/info.json")),
            "rlds": bool(_rlds_names(output)),
            "tfrecord": any(".tfrecord" in n for f in folders for n in storage.names_in(f)),
        }
        if not found[self.format] and (other := next(filter(found.get, found), None)):
            raise ValueError(f"{output} holds a dataset of another format. Pass --format {other}.")
        for folder in (output, os.path.join(output, VERSION)):
            if storage.exists(os.path.join(folder, storage.INFO_FILE)):
                above = os.path.dirname(os.path.dirname(folder))
                raise ValueError(f"{output} is an RLDS dataset. Pass {above} and --format rlds.")

    def _held_name(self, output: str) -> str | None:
        names = _rlds_names(output) if self.appends else []
        if names[1:]:
            raise ValueError(f"{output} holds the datasets {names}. Choose one with --name.")
        return names[0] if names else None


def require_empty(sink: EpisodeSink, splits: Sequence[str], appends: bool) -> None:
    """A run that was stopped while it published may go on."""
    last = "train" if "train" in splits else splits[0]
    is_resuming = storage.exists(sink.draft_folder(last)) and not sink.is_taken(last)
    if is_resuming or all(name.startswith(".") for name in storage.names_in(sink.root)):
        return
    if appends:
        raise FileExistsError(
            f"{sink.root} is not empty, and holds no dataset to append to. Name another folder."
        )
    raise FileExistsError(
        f"{sink.root} is not empty. Pass --overwrite to replace the dataset in it, or --append to "
        "add to it, or write elsewhere."
    )


def remove_earlier_drafts(sink: EpisodeSink) -> None:
    """Those of a stopped conversion with other splits, or of one that drafted them together."""
    folder = os.path.dirname(sink.draft_folder("train"))
    for name in storage.names_in(folder):
        if name.startswith(DRAFT):
            storage.remove(os.path.join(folder, name))


def _rlds_names(output: str) -> list[str]:
    def is_dataset(name: str) -> bool:
        return storage.exists(os.path.join(output, name, VERSION, storage.INFO_FILE))

    return list(filter(is_dataset, storage.names_in(output)))


def _name_from(root: str) -> str:
    """A name that TFDS takes, from the input's file or folder."""
    path = Path(root)
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name):
        path = path.parent
    text = path.stem if path.is_file() else path.name
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


def _require_same(flag: str, given: str | None, held: set[str], root: str) -> None:
    if given and held and given not in held:
        raise ValueError(f"{root} has {min(held)}, not {given}. Leave out {flag}.")


def _whole_rate(fps: float | None) -> int:
    if not fps:
        raise ValueError("LeRobot needs a frame rate, and none is known. Pass --fps.")
    if not math.isclose(fps, round(fps), rel_tol=RATE_TOLERANCE):
        raise ValueError(f"LeRobot needs a whole frame rate, not {fps:g}. Pass one with --fps.")
    if fps != round(fps):
        warn_once(f"LeRobot needs a whole frame rate, so {fps:g} is recorded as {round(fps)}.")
    return round(fps)


def _codecs(picks: Sequence[Pick], edits: Edits) -> dict[str, str]:
    """By feature, that of each camera in the first LeRobot input, so that it can be copied."""
    from dlimp._formats.lerobot.cameras import codec_of

    pick, codecs = next((pick for pick in picks if pick.input.kind == "lerobot"), None), {}
    # A bad episode is reported when it is converted.
    with contextlib.suppress(ValueError), contextlib.ExitStack() as opened, notices.collecting():
        for key, value in reader_of("lerobot").read(pick.handle, opened) if pick else ():
            if isinstance(value, Frames) and storage.exists(value.path):
                codecs[".".join(edits.renamed(key))] = codec_of(value.path)
    return codecs
