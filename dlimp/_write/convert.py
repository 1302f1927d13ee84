"""`dlimp convert`: the episodes of any format, edited, into a sink."""

import hashlib
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dlimp._base import storage
from dlimp._base.keys import joined
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import EpisodeSink, Options
from dlimp._formats.records.manifest import DRAFT, Manifest
from dlimp._formats.registry import FORMATS
from dlimp._formats.rlds.sink import RldsSink
from dlimp._formats.tfrecords.sink import TfrecordSink
from dlimp._media.images import Size
from dlimp._write import inputs, survey
from dlimp._write import options as writing
from dlimp._write.edits import Editor, Edits
from dlimp._write.picks import Choice, Input, Pick
from dlimp._write.write import write
from dlimp._write.writers import SHARD_BYTES

_JPEG_QUALITY = 95

Splits = dict[str, list[Pick]]


@dataclass(frozen=True)
class Conversion:
    """Everything that shapes the output. None stands for the default of the input's format."""

    kind: str
    inputs: Sequence[str]
    output: str
    options: Options
    choice: Choice
    edits: Edits
    format: str
    name: str | None
    fps: float | None
    train_proportion: float | None
    seed: int | None
    shard_size: int | None
    resize: Mapping[str, Size]
    fit: str
    image_format: str | None
    jpeg_quality: int | None

    def run(
        self, *, overwrite: bool, on_error: str | None, workers: int | None, **beam: Any
    ) -> None:
        """`beam` goes to the writer."""
        sources = inputs.named(self.kind, self.inputs, self.options)
        # Only the formats that `auto` never finds have defaults of their own.
        known, sink = FORMATS[sources[0].kind], self._sink(sources)
        picks, abouts, chosen = self._chosen(sources)
        keys = survey.require_matches(picks, self.options, self.edits)
        sizes = survey.renamed_sizes(self.resize, keys, self.edits)
        # The first glob that matches decides, so the one for all images goes last.
        if general := sizes.pop("*", known.resize):
            sizes["*"] = general
        options = writing.Options(
            load=None,
            overwrite=True,
            on_error=on_error or known.on_error,
            image_format=self.image_format or "jpeg",
            jpeg_quality=self.jpeg_quality or _JPEG_QUALITY,
            resize=sizes,
            shard_bytes=sys.maxsize if self.shard_size else SHARD_BYTES,
            shard_episodes=self.shard_size,
            progress=sys.stderr.isatty(),
            workers=workers,
            runner=None,
            pipeline_options=None,
            fit=self.fit,
        )
        forces = (self.image_format is not None, self.jpeg_quality is not None)
        editor = Editor(self.options, self.edits, options.images(), *forces)
        if self.edits.require_camera:
            picks = survey.with_cameras(picks, editor, options.worker_count)
        splits = self._split(picks, known.train_proportion)
        if not overwrite:
            _require_empty(sink, splits)
        if len(sources) > 1:
            editor = survey.for_merging(editor, picks, sink)
            chosen["inputs"] = [(one.kind, one.name) for one in sources]
        about = inputs.merged({pick.input: abouts[pick.input] for pick in picks}, self.fps)

        settings = editor.settings(sources[0].kind)
        if chosen:
            settings["chosen"] = storage.digest_of(chosen)
        options = replace(options, load=editor, **beam)
        manifests = write(splits, sink, options, about.about(), {"conversion": settings})
        _remove_earlier_drafts(sink)
        self._report(sink, manifests)

    def _sink(self, sources: Sequence[Input]) -> EpisodeSink:
        output = writing.output_folder(self.output)
        for one in sources:
            is_inside = Path(os.path.realpath(one.root)).is_relative_to(os.path.realpath(output))
            if is_inside or Path(one.root).is_relative_to(output):
                raise ValueError(
                    f"The output {output} is or holds the input {one.root}. Write elsewhere."
                )
        if os.path.isfile(output):
            raise FileExistsError(f"{output} is a file. Name a folder to write to.")
        if self.format == "rlds":
            return RldsSink(output, self.name or _name_from(sources[0].root), keeps_others=False)
        return TfrecordSink(output, has_splits=True)

    def _chosen(
        self, sources: Sequence[Input]
    ) -> tuple[list[Pick], dict[Input, Schema], dict[str, Any]]:
        """The episodes to convert, what is known of each input, and what the choice came to."""
        chooses = bool(self.choice.episodes or self.choice.exclude or self.edits.require_camera)
        found = {one: inputs.contents(one, self.options, is_chosen_from=chooses) for one in sources}
        picks = [pick for contents in found.values() for pick in contents.picks]
        if len(sources) > 1:
            inputs.require_apart(picks)
        counts = {one: contents.counts for one, contents in found.items()}
        for split in {s for own in counts.values() for s in own} - {pick.split for pick in picks}:
            warn_once(f"The split {split} has no episodes, and is left out.")
        abouts = {one: self._renamed(contents.about) for one, contents in found.items()}
        picks, meaning = self.choice.apply(picks, counts)
        return picks, abouts, meaning

    def _renamed(self, about: Schema) -> Schema:
        paths = {key: self.edits.renamed(tuple(key.split("/"))) for key in about.names}
        return replace(about, names={joined(paths[key]): n for key, n in about.names.items()})

    def _split(self, picks: Sequence[Pick], default_proportion: float | None) -> Splits:
        splits: Splits = {}
        for pick in picks:
            splits.setdefault(pick.split, []).append(pick)
        proportion = default_proportion if self.train_proportion is None else self.train_proportion
        if proportion is not None:
            splits = hold_out(splits, proportion, self.seed or 0)
        elif self.seed is not None:
            warn_once("--seed does nothing without --train-proportion.")
        for split, own in splits.items():
            if not own and proportion not in (0, 1):
                warn_once(f"The split {split} has no episodes, and is left out.")
        return {split: own for split, own in splits.items() if own}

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


def hold_out(splits: Splits, train_proportion: float, seed: int) -> Splits:
    """Both parts keep their order. Only a proportion of 0 leaves nothing to train on."""
    if list(splits) != ["train"]:
        root = next(own[0].input.root for split, own in splits.items() if split != "train")
        raise ValueError(
            f"{root} has the splits {list(splits)} already. Leave out --train-proportion."
        )
    picks = splits["train"]

    # By name, not by place, so that adding recordings moves few of the others across.
    def lot(number: int) -> bytes:
        one, handle = picks[number].input, picks[number].handle
        # The first input's episodes draw as they do alone.
        prefix = () if one == picks[0].input else (one.name,)
        name = (seed, *prefix, os.path.relpath(handle.path, one.root), handle.part)
        return hashlib.sha256(ascii(name).encode()).digest()

    # Rounded first, since 100 * 0.29 is just under 29.
    count = max(math.floor(round(len(picks) * train_proportion, 6)), math.ceil(train_proportion))
    ranked = sorted(range(len(picks)), key=lot)
    return {
        "train": [picks[number] for number in sorted(ranked[:count])],
        "val": [picks[number] for number in sorted(ranked[count:])],
    }
