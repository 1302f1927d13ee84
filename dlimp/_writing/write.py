"""The course of a write, whatever its format and its runner."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from tqdm.auto import tqdm

from dlimp._formats.manifest import Manifest, Shard
from dlimp._writing import fields, sources, storage
from dlimp._writing.draft import Draft
from dlimp._writing.ledger import Ledger, Rules
from dlimp._writing.local import LocalRunner
from dlimp._writing.options import Options
from dlimp._writing.records import Encoder, Record
from dlimp._writing.rlds_output import RldsOutput
from dlimp._writing.tfrecord_output import TfrecordOutput

_LISTED_SKIPS = 20


def write(episodes: Iterable[Any], output: TfrecordOutput | RldsOutput, options: Options) -> str:
    encoder = Encoder(options.load, options.images(), output.is_rlds)
    local = LocalRunner(encoder, options.worker_count)
    runner = local if options.runner is None else _beam_runner(encoder, options)
    source = sources.read(episodes, options.load is not None, output.folder)
    _require_free(output, options.overwrite)
    rules = Rules(
        int(options.shard_bytes),
        options.shard_episodes and int(options.shard_episodes),
        options.on_error == "skip",
        output.expected_fields(),
    )

    def is_current(task: sources.Task, checksum: str) -> bool:
        outcome = local.encode_one(task)
        return isinstance(outcome, Record) and outcome.checksum == checksum

    draft = Draft(output.draft_folder)
    with draft.claimed(str(output)):
        # Another writer may have finished since the first look.
        _require_free(output, options.overwrite)
        image_options = encoder.image_options
        settings = {
            "images": {**asdict(image_options), "sizes": list(image_options.sizes.items())},
            "shards": [rules.shard_bytes, rules.shard_episodes],
        }
        draft.open(settings, is_published=output.is_taken())
        if not rules.skips:
            # What an earlier run skipped is an error for this one.
            draft.keep(
                next((n for n, r in enumerate(draft.receipts) if r.skipped), len(draft.receipts))
            )
        tasks = draft.remaining(source, is_current)
        ledger = Ledger(rules, draft.receipts)
        done = sum(len(receipt.fingerprints) for receipt in draft.receipts)
        with tqdm(
            desc="Writing",
            total=source.count,
            initial=done,
            unit=" episodes",
            disable=not options.progress,
        ) as bar:
            runner.run(tasks, ledger, draft, bar)
            bar.update((source.count or bar.n) - bar.n)
        _require_episodes(draft, ledger, output.folder)
        shards = [
            Shard(output.shard_name(number, len(draft.receipts)), r.episodes, r.frames, r.bytes)
            for number, r in enumerate(draft.receipts)
        ]
        output.publish(draft, Manifest(shards, fields.to_json(ledger.fields), ledger.skipped))
        draft.clear()
    if ledger.skipped:
        warnings.warn(
            f"dlimp: Skipped {len(ledger.skipped)} episode(s). {output.manifest_path} lists them."
            + _listing(ledger.skipped),
            stacklevel=3,
        )
    return output.folder


def _beam_runner(encoder: Encoder, options: Options) -> Any:
    from dlimp._writing.beam import BeamRunner

    return BeamRunner(encoder, options.worker_count, options.runner, options.pipeline_options)


def _require_free(output: TfrecordOutput | RldsOutput, overwrite: bool) -> None:
    if not storage.is_url(output.folder) and os.path.isfile(output.folder):
        raise FileExistsError(f"{output.folder} is a file. Name a folder to write to.")
    if not overwrite and output.is_taken():
        raise FileExistsError(f"{output} already exists. Ask to overwrite it, or write elsewhere.")


def _require_episodes(draft: Draft, ledger: Ledger, folder: str) -> None:
    if not draft.receipts:
        skipped = f" All {len(ledger.skipped)} were skipped:" if ledger.skipped else ""
        raise ValueError(
            f"There are no episodes to write to {folder}.{skipped}{_listing(ledger.skipped)}"
        )


def _listing(skipped: list[dict[str, Any]]) -> str:
    lines = [
        f"{sources.label(skip['episode'], skip['source'])}: {skip['reason']}"
        for skip in skipped[:_LISTED_SKIPS]
    ]
    if len(skipped) > _LISTED_SKIPS:
        lines.append(f"and {len(skipped) - _LISTED_SKIPS} more.")
    return "".join(f"\n  {line}" for line in lines)
