"""`dlimp convert`: the episodes of any format, edited, into a sink."""

import hashlib
import math
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dlimp._base import storage
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import EpisodeSink, Options, Splits
from dlimp._base.storage import as_path
from dlimp._formats.detection import warn_if_unfinished
from dlimp._formats.opening import open_dataset, require_local, require_own_options
from dlimp._formats.records.manifest import DRAFT, Manifest
from dlimp._formats.registry import FORMATS, reader_of
from dlimp._formats.rlds.sink import RldsSink
from dlimp._formats.source import find
from dlimp._formats.tfrecords.sink import TfrecordSink
from dlimp._media.images import ImageOptions, Size
from dlimp._write import options as writing
from dlimp._write.edits import Editor
from dlimp._write.write import write
from dlimp._write.writers import SHARD_BYTES

_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Conversion:
    """Everything that shapes the output. None stands for the default of the input's format."""

    kind: str
    input: str
    output: str
    options: Options
    bgr: list[str]
    float32: list[str]
    format: str
    name: str | None
    train_proportion: float | None
    seed: int | None
    shard_size: int | None
    resize: Mapping[str, Size]
    image_format: str | None
    jpeg_quality: int | None

    def run(self, *, overwrite: bool, on_error: str | None, **running: Any) -> None:
        """`running` goes to the writer."""
        if not self.input:
            raise ValueError("The input path is empty.")
        if self.kind == "auto":
            found = replace(self, kind=open_dataset(self.input).format)
            return found.run(overwrite=overwrite, on_error=on_error, **running)
        known = FORMATS[self.kind]
        require_own_options(self.kind, self.options)
        if self.options.last_action and not known.may_end_on_observation:
            kinds = [name for name, other in FORMATS.items() if other.may_end_on_observation]
            raise ValueError(f"--last-action is only for {', '.join(kinds)}.")
        root, output = self._checked_paths()
        sink: EpisodeSink = TfrecordSink(output, has_splits=True)
        if self.format == "rlds":
            sink = RldsSink(output, self.name or _name_from(root), keeps_others=False)
        splits, about = self._found(root)
        if not overwrite:
            _require_empty(sink, splits)

        images = self._image_options()
        forces = (self.image_format is not None, self.jpeg_quality is not None)
        editor = Editor(self.kind, self.options, self.bgr, self.float32, images, *forces)
        editor.require_matches(splits)
        options = writing.Options(
            load=editor,
            overwrite=True,
            on_error=on_error or known.on_error,
            image_format=images.format,
            jpeg_quality=images.jpeg_quality,
            resize=images.sizes,
            shard_bytes=sys.maxsize if self.shard_size else SHARD_BYTES,
            shard_episodes=self.shard_size,
            progress=sys.stderr.isatty(),
            **running,
        )
        shaping = replace(editor, options=replace(self.options, skip_missing=False))
        manifests = write(splits, sink, options, about.about(), {"conversion": asdict(shaping)})
        _remove_earlier_drafts(sink)
        return self._report(sink, manifests)

    def _checked_paths(self) -> tuple[str, str]:
        root, output = as_path(self.input), writing.output_folder(self.output)
        require_local(self.kind, root)
        warn_if_unfinished(self.kind, root)
        for resolve in (os.path.abspath, os.path.realpath):
            if Path(resolve(root)).is_relative_to(resolve(output)):
                raise ValueError(
                    f"The output {output} is or holds the input {root}. Write elsewhere."
                )
        if os.path.isfile(output):
            raise FileExistsError(f"{output} is a file. Name a folder to write to.")
        return root, output

    def _found(self, root: str) -> tuple[Splits, Schema]:
        """The episodes of each split, and what is known of them all."""
        reader = reader_of(self.kind)
        # A conversion asks for every key, so a declared camera without files is an error.
        splits = find(self.kind, root, replace(self.options, keys=["*"]))
        if not any(splits.values()):
            raise ValueError(f"{root} has no episodes to convert.")
        about = getattr(reader, "describe", lambda *_: Schema())(
            root, next(filter(None, splits.values()))
        )
        names = {key: names for key, names in about.names.items() if self.options.wants((key,))}
        proportion = self.train_proportion
        proportion = FORMATS[self.kind].train_proportion if proportion is None else proportion
        if proportion is not None:
            splits = hold_out(splits, root, proportion, self.seed or 0)
        elif self.seed is not None:
            warn_once("--seed does nothing without --train-proportion.")
        for split, handles in splits.items():
            if not handles and proportion not in (0, 1):
                warn_once(f"The split {split} has no episodes, and is left out.")
        return {s: handles for s, handles in splits.items() if handles}, replace(about, names=names)

    def _image_options(self) -> ImageOptions:
        # The first glob that matches decides, so the one for all images goes last.
        sizes = dict(self.resize)
        if general := sizes.pop("*", FORMATS[self.kind].resize):
            sizes["*"] = general
        return ImageOptions(self.image_format or "jpeg", self.jpeg_quality or _JPEG_QUALITY, sizes)

    def _report(self, sink: EpisodeSink, manifests: Mapping[str, Manifest]) -> None:
        for split, contents in manifests.items():
            print(
                f"{split}: {sum(shard.episodes for shard in contents.shards):,} episode(s), "
                f"{sum(shard.frames for shard in contents.shards):,} frames, "
                f"{sum(shard.bytes for shard in contents.shards) / 1e6:,.1f} MB "
                f"in {sink.folder(split)}"
            )
        cameras = [f for m in manifests.values() for f in m.fields.values() if f["kind"] == "image"]
        if self.image_format and not cameras:
            warn_once("--image-format did nothing, since no key holds images.")
        if self.jpeg_quality and all(camera["image_format"] == "png" for camera in cameras):
            warn_once("--jpeg-quality did nothing, since no image is a JPEG.")


def _require_empty(sink: EpisodeSink, splits: Splits) -> None:
    """A run that was stopped while it published may go on."""
    last = "train" if "train" in splits else next(iter(splits))
    is_resuming = storage.exists(sink.draft_folder(last)) and not sink.is_taken(last)
    if not is_resuming and any(not name.startswith(".") for name in storage.names_in(sink.root)):
        raise FileExistsError(
            f"{sink.root} is not empty. Pass --overwrite to replace the dataset in it, or write "
            "elsewhere."
        )


def _remove_earlier_drafts(sink: EpisodeSink) -> None:
    """Those of a stopped conversion with other splits, or of one that drafted them together."""
    folder = os.path.dirname(sink.draft_folder("train"))
    for name in storage.names_in(folder):
        if name.startswith(DRAFT):
            storage.remove(os.path.join(folder, name))


def _name_from(root: str) -> str:
    """A name that TFDS takes, from the input's file or folder."""
    path = Path(root)
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name):
        path = path.parent
    text = path.stem if path.is_file() else path.name
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


def hold_out(splits: Splits, root: str, train_proportion: float, seed: int) -> Splits:
    """Both parts keep their order. Only a proportion of 0 leaves nothing to train on."""
    if list(splits) != ["train"]:
        raise ValueError(
            f"{root} has the splits {list(splits)} already. Leave out --train-proportion."
        )
    handles = splits["train"]

    # By name, not by place, so that adding recordings moves few of the others across.
    def lot(number: int) -> bytes:
        handle = handles[number]
        name = (seed, os.path.relpath(handle.path, root), handle.part)
        return hashlib.sha256(ascii(name).encode()).digest()

    # Rounded first, since 100 * 0.29 is just under 29.
    count = max(math.floor(round(len(handles) * train_proportion, 6)), math.ceil(train_proportion))
    ranked = sorted(range(len(handles)), key=lot)
    return {
        "train": [handles[number] for number in sorted(ranked[:count])],
        "val": [handles[number] for number in sorted(ranked[count:])],
    }
