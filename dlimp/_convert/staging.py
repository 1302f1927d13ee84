"""Writes all splits out of sight, publishes them together, and goes on after a stop anywhere."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from dlimp._convert.layouts import Layout, visible_names
from dlimp._convert.source import Splits, say
from dlimp._formats import manifest, storage
from dlimp._formats.manifest import Manifest
from dlimp._writing import fields, sources
from dlimp._writing.draft import Draft

_VERSION = 1
_PROGRESS = "progress.json"


@dataclass
class _Progress:
    # Whatever shapes the output. No work is taken over from a run with other settings.
    settings: str
    # A digest of the input of each split that is complete.
    written: dict[str, str] = field(default_factory=dict)
    # Then "withdrawing" the earlier dataset, and "publishing" the new one.
    stage: str = "writing"
    version: int = _VERSION


def require_free(layout: Layout, *, overwrite: bool) -> None:
    progress = _read_progress(Draft(layout.draft_folder))
    is_half_replaced = progress is not None and progress.stage != "writing"
    if visible_names(layout.folder) and not overwrite and not is_half_replaced:
        raise FileExistsError(
            f"{layout.folder} is not empty. Pass --overwrite to replace the dataset in it, or "
            "write elsewhere."
        )


def write_splits(
    layout: Layout,
    splits: Splits,
    settings: str,
    write: Callable[[str], None],
    *,
    overwrite: bool,
    skips: bool,
) -> dict[str, Manifest]:
    """`write(split)` writes one split in the layout's draft."""
    digests = {split: _digest(handles, layout.folder) for split, handles in splits.items()}
    draft = Draft(layout.draft_folder)
    with draft.claimed(layout.folder):
        progress = _read_progress(draft)
        if progress is None or not _is_current(progress, settings, digests):
            progress = _Progress(settings)
            draft.clear()

        def save(stage: str) -> None:
            progress.stage = stage
            storage.write_json(draft.path(_PROGRESS), asdict(progress))

        if progress.stage == "writing":
            require_free(layout, overwrite=overwrite)
            save("writing")
            for split in splits:
                if split in progress.written and (skips or not _drafted(layout, split).skipped):
                    say(f"The split {split} was finished by an earlier run.")
                    continue
                write(split)
                progress.written[split] = digests[split]
                save("writing")
            _require_alike({split: _drafted(layout, split) for split in splits})
            save("withdrawing")
        if progress.stage == "withdrawing":
            layout.withdraw(splits)
            save("publishing")
        layout.publish(splits)
        storage.remove(draft.path(_PROGRESS))
        draft.clear()
    return {split: manifest.read(layout.manifest_path(split, is_draft=False)) for split in splits}


def _digest(handles: list[Any], output: str) -> str:
    """It changes with the size and time of each file that a handle names."""
    fingerprints = [task.fingerprint for task in sources.read(handles, True, output).tasks]
    return hashlib.sha256(str(fingerprints).encode()).hexdigest()


def _is_current(progress: _Progress, settings: str, digests: dict[str, str]) -> bool:
    if progress.stage != "writing" and progress.written != digests:
        return False
    is_alike = (progress.version, progress.settings) == (_VERSION, settings)
    return is_alike and progress.written.items() <= digests.items()


def _read_progress(draft: Draft) -> _Progress | None:
    if storage.exists(draft.path(_PROGRESS)):
        with contextlib.suppress(TypeError, ValueError):
            return _Progress(**json.loads(storage.read(draft.path(_PROGRESS))))
    return None


def _drafted(layout: Layout, split: str) -> Manifest:
    return manifest.read(layout.manifest_path(split, is_draft=True))


def _require_alike(manifests: Mapping[str, Manifest]) -> None:
    known: fields.Fields = {}
    for split, contents in manifests.items():
        try:
            known = fields.merge(known, fields.from_json(contents.fields), "the other splits")
        except ValueError as error:
            raise ValueError(f"The split {split}: {error}") from None
