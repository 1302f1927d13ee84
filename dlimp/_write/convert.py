"""`dlimp convert`: the episodes of any format, edited, into a sink."""

import contextlib
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dlimp._base import schema, storage
from dlimp._base.keys import joined
from dlimp._base.notices import warn_once
from dlimp._base.schema import Fields, Schema
from dlimp._base.sources import ORIGIN, EpisodeSink, Options, OutputFlags
from dlimp._formats.records.manifest import Manifest
from dlimp._formats.registry import FORMATS, output_of
from dlimp._media.images import Size
from dlimp._write import agreement, inputs, outputs, repeats, splits, survey
from dlimp._write import options as writing
from dlimp._write.edits import Editor, Edits, Sample
from dlimp._write.history import History, Made
from dlimp._write.picks import Choice, Input, Pick
from dlimp._write.texts import Texts
from dlimp._write.write import write

_NONE_LEFT = "No episode is left to convert. Check --episodes and --exclude."


@dataclass(frozen=True)
class Conversion:
    """Everything that shapes the output. None stands for the default of the input's format."""

    sources: Sequence[Input]
    output: str
    format: str
    flags: OutputFlags
    options: Options
    choice: Choice
    edits: Edits
    allows_other_edits: bool
    fps: float | None
    names: inputs.Names
    train_proportion: float | None
    seed: int | None
    shard_size: int | None
    resize: Mapping[str, Size]
    fit: str
    jpeg_quality: int | None

    def run(self, *, overwrite: bool, on_error: str | None, **running: Any) -> None:
        """`running` goes to the writer."""
        folder, appends = writing.output_folder(self.output), self.flags.appends
        outputs.require_usable(folder, [one.root for one in self.sources])
        is_locked = appends or storage.is_bucket(folder)
        with outputs.taking_turns(folder, appends) if is_locked else contextlib.nullcontext():
            outputs.require_own_format(folder, self.format, appends=appends, overwrites=overwrite)
            sink = output_of(self.format).for_conversion(folder, self.flags, self.sources[0].root)
            # Only the formats that `auto` never finds have defaults of their own.
            on_error = on_error or FORMATS[self.sources[0].kind].on_error
            self._into(sink, overwrite, {**running, "on_error": on_error})
            outputs.remove_earlier_drafts(sink)
            if overwrite:
                outputs.remove_other_formats(folder, self.format)

    def _into(self, sink: EpisodeSink, overwrite: bool, running: dict[str, Any]) -> None:
        held = sink.held() if self.flags.appends else {}
        earlier = Schema.from_about(next(iter(held.values())).about) if held else Schema()
        history = History.from_json(earlier.history, sink.root)
        picks, taken_out, abouts = self._chosen(is_added=bool(held))
        if held:
            about = inputs.following(earlier, sink.root, abouts, self.fps, self.names)
        else:
            about = inputs.merged(abouts, self.fps, self.names)
        about = (texts := Texts.of(earlier, abouts, picks)).added_to(about)
        record_format = sink.record_format(about, lambda: survey.videos_in(picks, self.edits))
        beam = {name: running.pop(name) for name in ("runner", "pipeline_options")}
        options = self._writing(picks or taken_out, record_format.image_format, running)
        forces = (self.flags.image_format is not None, self.jpeg_quality is not None)
        editor = Editor(self.options, self.edits, options.images(), *forces)
        editor = self._following(editor, held) if held else editor

        workers, count = options.worker_count, len(picks)
        if self.edits.require_camera and picks:
            picks, lacking = survey.with_cameras(picks, editor, workers)
            taken_out += lacking
        histories = {one: History.from_json(own.history, one.root) for one, own in abouts.items()}
        history = history.joined(histories.values())
        there = {identity for contents in held.values() for identity in contents.identities}
        sifted = self._sifted(picks, sink, there, history, editor, workers)
        gone = {**repeats.to_keep_out(taken_out, there, editor, workers), **history.taken_out}
        gone = {name: sketch for name, sketch in gone.items() if name not in sifted.identities}
        picks, history = sifted.picks, replace(history, taken_out=gone)
        if not all(pick.identity for pick in (*picks, *taken_out)):
            history = replace(history, drops=history.drops | {tuple(sorted({*self.options.drop}))})
        if self.flags.appends:
            print(f"{len(picks):,} of {count:,} episode(s) are new.")
        if not picks and not held:
            raise ValueError(_NONE_LEFT)
        if not picks:
            if history != History.from_json(earlier.history, sink.root):
                sink.revise(replace(earlier, history=history.to_json()).about())
            return

        counts = {split: len(contents.identities) for split, contents in held.items()}
        default = FORMATS[self.sources[0].kind].train_proportion
        proportion = default if self.train_proportion is None else self.train_proportion
        parts = splits.assign(picks, sifted.follows, proportion, self.seed, counts)
        if not (overwrite or held):
            outputs.require_empty(sink, list(parts), self.flags.appends)
        samples = survey.samples_of(picks, editor)
        fields = {one: survey.fields_of(own, editor, record_format) for one, own in samples.items()}
        editor = self._checked(editor, {one: own for one, own in fields.items() if own}, held)
        made = self._made(picks, samples, histories, history.made, sink.root)
        about = replace(about, history=replace(history, made=made).to_json())
        editor = replace(editor, video=record_format.video, texts=texts)
        labels = [(pick.split, pick.number, pick.instruction) for pick in picks if pick.instruction]
        inputs_named = [(one.kind, one.name) for one in abouts]
        settings = storage.digest_of([editor.settings(), inputs_named, labels])
        options = replace(options, load=editor, **beam)
        written = write(parts, sink, record_format, options, about, settings, held)
        self._report(sink, written, counts)

    def _writing(
        self, picks: Sequence[Pick], image_format: str, running: Mapping[str, Any]
    ) -> writing.Options:
        keys = survey.require_matches(picks, self.options, self.edits)
        sizes = survey.renamed_sizes(self.resize, keys, self.edits)
        # The first glob that matches decides, so the one for all images goes last.
        if general := sizes.pop("*", FORMATS[self.sources[0].kind].resize):
            sizes["*"] = general
        given: dict[str, Any] = {
            "jpeg_quality": self.jpeg_quality,
            "shard_bytes": self.shard_size and sys.maxsize,
            "shard_episodes": self.shard_size,
        }
        return writing.Options(
            overwrite=True,
            image_format=self.flags.image_format or image_format,
            resize=sizes,
            fit=self.fit,
            progress=sys.stderr.isatty(),
            **{name: value for name, value in given.items() if value},
            **running,
        )

    def _sifted(
        self,
        picks: list[Pick],
        sink: EpisodeSink,
        held: Collection[str],
        history: History,
        editor: Editor,
        workers: int,
    ) -> repeats.Sifted:
        if not self.flags.appends and len(self.sources) == 1:
            return repeats.Sifted(picks, identities={pick.identity for pick in picks})

        def held_picks() -> list[Pick]:
            return inputs.contents(Input(self.format, sink.root), Options()).picks

        return repeats.sift(
            picks, held, held_picks, history, editor, workers, appends=self.flags.appends
        )

    def _checked(
        self, editor: Editor, fields: Mapping[Input, Fields], held: Mapping[str, Manifest]
    ) -> Editor:
        """Raises unless the inputs come out alike, and as the flags and the dataset say."""
        origins = [own.pop(joined(self.edits.renamed(ORIGIN)), None) for own in fields.values()]
        agreement.require_alike(fields)
        for own in fields.values():
            agreement.require_names(own, self.names)
            if held and not self.allows_other_edits:
                agreement.require_as_lossless(
                    own, schema.from_json(next(iter(held.values())).fields)
                )
        is_merge = len(self.sources) > 1 and not held
        return replace(editor, adds_origin=any(origins)) if is_merge else editor

    def _made(
        self,
        picks: Sequence[Pick],
        samples: Mapping[Input, Sample],
        histories: Mapping[Input, History],
        held: Made | None,
        root: str,
    ) -> Made | None:
        """How the latest episodes are made. Raises if the others were made otherwise."""
        made = agreement.made_from_recordings(picks, samples, histories)
        if not self.allows_other_edits:
            agreement.require_same_edits(made, histories, held, root)
            if held and held.instruction and not self.choice.instructions:
                agreement.require_labels(made, samples, held.instruction, root)
        return [held, *made.values()][-1]

    def _following(self, editor: Editor, held: Mapping[str, Manifest]) -> Editor:
        """New episodes say where they are from if the dataset's do, and only then."""
        if joined(self.edits.renamed(ORIGIN)) in next(iter(held.values())).fields:
            return replace(editor, adds_origin=True)
        return replace(
            editor, options=replace(self.options, drop=[*self.options.drop, joined(ORIGIN)])
        )

    def _chosen(self, is_added: bool) -> tuple[list[Pick], list[Pick], dict[Input, Schema]]:
        """The episodes to convert, those that are taken out, and what is known of each input."""
        sources = self.sources
        if is_added and len(sources) == 1:
            # As in a merge, since each day has its own episode_0.
            sources = [replace(sources[0], name=os.path.basename(sources[0].root))]
        chooses = bool(self.choice.episodes or self.choice.exclude or self.edits.require_camera)
        found = {one: inputs.contents(one, self.options, is_chosen_from=chooses) for one in sources}
        if self.flags.appends or len(sources) > 1:
            found = {one: inputs.in_named_split(one, own, sources) for one, own in found.items()}
        picks = [pick for contents in found.values() for pick in contents.picks]
        if len(sources) > 1:
            inputs.require_apart(picks)
        counts = {one: contents.counts for one, contents in found.items()}
        for split in {s for own in counts.values() for s in own} - {pick.split for pick in picks}:
            warn_once(f"The split {split} has no episodes, and is left out.")
        picks, taken_out = self.choice.apply(picks, counts)
        abouts = {one: found[one].about for one in dict.fromkeys(pick.input for pick in picks)}
        if not (picks or is_added):
            raise ValueError(_NONE_LEFT)
        return picks, taken_out, {one: own.with_keys(self._new_name) for one, own in abouts.items()}

    def _new_name(self, key: str) -> str | None:
        path = tuple(key.split("/"))
        return joined(self.edits.renamed(path)) if self.options.wants(path) else None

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
        if self.flags.image_format and not cameras:
            warn_once("--image-format did nothing, since no key holds images.")
        if self.jpeg_quality and formats <= {"png", "video"}:
            warn_once("--jpeg-quality did nothing, since no image is a JPEG.")
        if (self.flags.video_codec or self.flags.crf) and "video" not in formats:
            warn_once("--video-codec and --crf did nothing, since no camera is stored as video.")
