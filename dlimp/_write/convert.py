"""`dlimp convert`: the episodes of any format, edited, into a sink."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dlimp._base import storage
from dlimp._base.keys import joined
from dlimp._base.notices import warn_once
from dlimp._base.schema import Schema
from dlimp._base.sources import ORIGIN, EpisodeSink, Options
from dlimp._formats.records.manifest import Manifest
from dlimp._formats.registry import FORMATS
from dlimp._media.images import Size
from dlimp._write import inputs, outputs, splits, survey
from dlimp._write import options as writing
from dlimp._write.edits import Editor, Edits
from dlimp._write.picks import Choice, Input, Pick
from dlimp._write.write import write
from dlimp._write.writers import SHARD_BYTES

_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Conversion:
    """Everything that shapes the output. None stands for the default of the input's format."""

    kind: str
    inputs: Sequence[str]
    output: outputs.Output
    options: Options
    choice: Choice
    edits: Edits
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
        known, sink = FORMATS[sources[0].kind], self.output.sink(sources)
        held = sink.held() if self.output.appends else {}
        if held and len(sources) == 1:
            # As in a merge, since each day has its own episode_0.
            sources = [replace(sources[0], name=os.path.basename(sources[0].root))]
        picks, abouts, chosen = self._chosen(sources)
        keys = survey.require_matches(picks, self.options, self.edits)
        sizes = survey.renamed_sizes(self.resize, keys, self.edits)
        # The first glob that matches decides, so the one for all images goes last.
        if general := sizes.pop("*", known.resize):
            sizes["*"] = general
        is_lerobot = self.output.format == "lerobot"
        options = writing.Options(
            load=None,
            overwrite=True,
            on_error=on_error or known.on_error,
            image_format=self.image_format or ("png" if is_lerobot else "jpeg"),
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
        if held:
            editor = self._following(editor, held)
        if self.output.appends:
            count, identities = len(picks), (i for m in held.values() for i in m.identities)
            picks = survey.not_held(picks, identities, editor, options.worker_count)
            print(f"{len(picks):,} of {count:,} episode(s) are new.")
        if not picks:
            return outputs.remove_earlier_drafts(sink)
        proportion = (
            known.train_proportion if self.train_proportion is None else self.train_proportion
        )
        counts = {split: len(contents.identities) for split, contents in held.items()}
        parts = splits.assign(picks, proportion, self.seed, counts)
        if not (overwrite or held):
            outputs.require_empty(sink, list(parts), self.output.appends)

        abouts = {pick.input: abouts[pick.input] for pick in picks}
        if len(sources) > 1:
            merging = survey.for_merging(editor, picks, sink)
            editor = editor if held else merging
            chosen["inputs"] = [(one.kind, one.name) for one in sources]
        if held:
            earlier = Schema.from_about(next(iter(held.values())).about)
            about = inputs.following(earlier, sink.root, abouts, self.fps)
        else:
            about = inputs.merged(abouts, self.fps)
        settings: dict[str, Any] = {}
        if is_lerobot:
            sink = own = self.output.for_episodes(picks, self.edits, about, self.image_format, held)
            video_sink, settings = own if own.video else None, own.settings()
            editor = replace(editor, video_sink=video_sink, copies_video=self.output.crf is None)
        settings["conversion"] = editor.settings(sources[0].kind)
        if chosen:
            settings["conversion"]["chosen"] = storage.digest_of(chosen)
        options = replace(options, load=editor, **beam)
        manifests = write(parts, sink, options, about.about(), settings, held)
        outputs.remove_earlier_drafts(sink)
        self._report(sink, manifests, counts)

    def _following(self, editor: Editor, held: Mapping[str, Manifest]) -> Editor:
        """New episodes say where they are from if the dataset's do, and only then."""
        if joined(self.edits.renamed(ORIGIN)) in next(iter(held.values())).fields:
            return replace(editor, adds_origin=True)
        return replace(
            editor, options=replace(self.options, drop=[*self.options.drop, joined(ORIGIN)])
        )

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

    def _report(
        self, sink: EpisodeSink, manifests: Mapping[str, Manifest], held: Mapping[str, int]
    ) -> None:
        for split, contents in manifests.items():
            print(
                f"{split}: {sum(shard.episodes for shard in contents.shards):,} episode(s), "
                f"{sum(shard.frames for shard in contents.shards):,} frames, "
                f"{sum(shard.bytes for shard in contents.shards) / 1e6:,.1f} MB "
                + (f"added to the {held[split]:,} " if split in held else "")
                + f"in {sink.folder(split)}"
            )
        cameras = [f for m in manifests.values() for f in m.fields.values() if f["kind"] == "image"]
        formats = {camera["image_format"] for camera in cameras}
        if self.image_format and not cameras:
            warn_once("--image-format did nothing, since no key holds images.")
        if self.jpeg_quality and formats <= {"png", "video"}:
            warn_once("--jpeg-quality did nothing, since no image is a JPEG.")
        if (self.output.video_codec or self.output.crf) and "video" not in formats:
            warn_once("--video-codec and --crf did nothing, since no camera is stored as video.")
        if self.output.format == "lerobot" and len({*manifests, *held}) > 1:
            warn_once(
                "LeRobot's own loader takes all splits for training. Give it as `episodes` those "
                "that meta/info.json lists under train."
            )
