"""The course of a write, whatever its format and its runner."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

from dlimp._formats.manifest import Manifest, Shard
from dlimp._formats.paths import is_remote
from dlimp._writing import fields, sources
from dlimp._writing.beam import BeamRunner
from dlimp._writing.draft import Draft
from dlimp._writing.ledger import Ledger, Rules
from dlimp._writing.local import LocalRunner
from dlimp._writing.options import Options
from dlimp._writing.records import Encoder
from dlimp._writing.rlds_output import RldsOutput
from dlimp._writing.tfrecord_output import TfrecordOutput

Output = TfrecordOutput | RldsOutput

_LISTED_SKIPS = 20


def write(episodes: Iterable[Any], output: Output, options: Options) -> str:
    encoder = Encoder(options.load, options.images(), output.is_rlds)
    local = LocalRunner(encoder, options.worker_count)
    runner = local if options.runner is None else BeamRunner(encoder, options, local.is_current)
    source = sources.read(episodes, options.load is not None, output.folder)
    _require_free(output, options.overwrite)
    rules = Rules(
        options.shard_bytes,
        options.shard_episodes,
        options.on_error == "skip",
        output.expected_fields(),
    )
    draft = Draft(output.draft_folder)
    with draft.claimed(str(output)):
        # Another writer may have finished since the first look.
        _require_free(output, options.overwrite)
        draft.open(options.settings(), output.folder, is_published=output.is_taken())
        if not rules.skips:
            draft.drop_from_first_skip()
        tasks = draft.remaining(source, local.is_current)
        ledger = Ledger(rules, draft.receipts)
        with tqdm(
            desc="Writing",
            total=source.count,
            initial=sum(len(receipt.fingerprints) for receipt in draft.receipts),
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
    _warn_of_surprises(output, ledger)
    return output.folder


def _warn_of_surprises(output: Output, ledger: Ledger) -> None:
    messages = []
    if ledger.skipped:
        messages.append(
            f"Skipped {len(ledger.skipped)} episode(s). {output.manifest_path} lists them."
            + _listing(ledger.skipped)
        )
    wide = [key for key, field in ledger.fields.items() if field.dtype == "float64"]
    if wide and output.is_rlds:
        messages.append(
            f"RLDS holds float64 as bytes, so read {wide} with decode_tensors=True. "
            "For Octo or OpenVLA, cast actions and states to float32 before writing."
        )
    for message in messages:
        warnings.warn(f"dlimp: {message}", stacklevel=4)


def _require_free(output: Output, overwrite: bool) -> None:
    if not is_remote(output.folder) and os.path.isfile(output.folder):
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
