"""The course of a write, whatever its format and its runner: draft each split, then publish all."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm.auto import tqdm

from dlimp._base import schema, storage
from dlimp._base.schema import Schema
from dlimp._base.sources import EpisodeSink, RecordFormat
from dlimp._base.storage import is_remote
from dlimp._formats.records.manifest import Manifest, Shard
from dlimp._write import tasks
from dlimp._write.beam import BeamRunner
from dlimp._write.draft import Draft
from dlimp._write.encoder import Encoder
from dlimp._write.local import LocalRunner
from dlimp._write.options import Options
from dlimp._write.planner import Rules, ShardPlanner

_LISTED_SKIPS = 20


def write(
    splits: Mapping[str, Iterable[Any]],
    sink: EpisodeSink,
    record_format: RecordFormat,
    options: Options,
    about: Schema,
    settings: Any = None,
    held: Mapping[str, Manifest] | None = None,
) -> dict[str, Manifest]:
    """`about` goes into each manifest. `settings` are whatever else shapes the records.

    With `held`, which is what `sink.held` gave, the episodes are added to those.
    """
    encoder = Encoder(options.load, options.images(), record_format)
    local = LocalRunner(encoder, options.worker_count)
    runner = local if options.runner is None else BeamRunner(encoder, options, local.is_current)
    inputs = {
        s: tasks.read(given, options.load is not None, sink.folder(s))
        for s, given in splits.items()
    }
    drafts = {split: Draft(sink.draft_folder(split)) for split in splits}
    _require_free(sink, splits, options.overwrite)
    fields, manifests = sink.expected_fields(splits), {}
    others = "the dataset" if held else "the dataset's other splits"
    for contents in (held or {}).values():
        fields = schema.merge(fields, schema.from_json(contents.fields), others)

    def drafted(split: str) -> Manifest:
        draft, count = drafts[split], inputs[split].count
        all_settings = {**options.settings(), "format": record_format.settings(), "load": settings}
        if held:
            # So that no draft is used again, or takes its shards back, once it has been added.
            all_settings["follows"] = storage.digest_of(_identities(held).get(split))
        draft.open(all_settings, sink.folder(split), is_published=not held and sink.is_taken(split))
        skips = options.on_error == "skip"
        if not skips:
            draft.drop_from_first_skip()
        remaining = draft.remaining(inputs[split], local.is_current)
        infos = draft.shard_infos
        planner = ShardPlanner(
            Rules(options.shard_bytes, options.shard_episodes, skips, fields, others), infos
        )
        done = sum(len(info.fingerprints) for info in infos)
        with tqdm(
            None, "Writing", count, initial=done, unit=" episodes", disable=not options.progress
        ) as bar:
            runner.run(remaining, planner, draft, bar)
            bar.update((count or bar.n) - bar.n)
        if not infos and not held:
            skipped = f" All {len(planner.skipped)} were skipped:" if planner.skipped else ""
            raise ValueError(
                f"There are no episodes to write to {sink.folder(split)}."
                f"{skipped}{_listing(planner.skipped)}"
            )
        shards = [
            Shard(
                sink.shard_name(split, number, len(infos)), info.episodes, info.frames, info.bytes
            )
            for number, info in enumerate(infos)
        ]
        identities = [identity for info in infos for identity in info.identities]
        return Manifest(
            shards,
            schema.to_json(planner.fields),
            planner.skipped,
            about=about.about(),
            identities=identities if len(identities) == sum(s.episodes for s in shards) else [],
        )

    with contextlib.ExitStack() as claims:
        for split, draft in drafts.items():
            claims.enter_context(draft.claimed(sink.label(split)))
        # Another writer may have finished since the first look.
        _require_free(sink, splits, options.overwrite)
        for split in splits:
            manifests[split] = drafted(split)
            own = schema.from_json(manifests[split].fields)
            fields = schema.merge(fields, own, others) if own else fields
        if not held:
            sink.publish(manifests, drafts)
        elif _identities(sink.held()) != _identities(held):
            raise FileExistsError(f"Another process has changed {sink.root}. Run this again.")
        else:
            sink.revise(about.about())
            if added := {split: m for split, m in manifests.items() if m.shards}:
                sink.extend(added, drafts)
        for draft in drafts.values():
            draft.clear()

    skips = [
        f"Skipped {len(m.skipped)} episode(s)."
        + (f" {sink.manifest_path(split)} lists them." if m.shards else "")
        + _listing(m.skipped)
        for split, m in manifests.items()
        if m.skipped
    ]
    for message in [*skips, *record_format.advice(fields, {*manifests, *(held or ())})]:
        warnings.warn(f"dlimp: {message}", stacklevel=4)
    return manifests


def _identities(manifests: Mapping[str, Manifest]) -> dict[str, list[str]]:
    return {split: contents.identities for split, contents in manifests.items()}


def _require_free(sink: EpisodeSink, splits: Iterable[str], overwrite: bool) -> None:
    if not is_remote(sink.root) and os.path.isfile(sink.root):
        raise FileExistsError(f"{sink.root} is a file. Name a folder to write to.")
    for split in () if overwrite else filter(sink.is_taken, splits):
        raise FileExistsError(
            f"{sink.label(split)} already exists. Ask to overwrite it, or write elsewhere."
        )


def _listing(skipped: list[dict[str, Any]]) -> str:
    lines = [
        f"{tasks.label(skip['episode'], skip['source'])}: {skip['reason']}"
        for skip in skipped[:_LISTED_SKIPS]
    ]
    if len(skipped) > _LISTED_SKIPS:
        lines.append(f"and {len(skipped) - _LISTED_SKIPS} more.")
    return "".join(f"\n  {line}" for line in lines)
