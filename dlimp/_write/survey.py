"""What a conversion finds out by looking into its episodes, before it writes any."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dlimp._base import notices, storage
from dlimp._base.episodes import Column
from dlimp._base.keys import METADATA, Key, is_selected, joined
from dlimp._base.notices import warn_once
from dlimp._base.schema import Field, Fields
from dlimp._base.sources import Frames, Options, RecordFormat
from dlimp._formats.arrays import TimeAxis
from dlimp._formats.registry import FORMATS, reader_of
from dlimp._media import images
from dlimp._media.images import Size
from dlimp._write import local
from dlimp._write.edits import Editor, Edits, Sample
from dlimp._write.picks import Input, Pick
from dlimp._write.tasks import Task

# How many episodes of each input are searched for the keys that globs name.
_SEARCHED = 200
# How many are tried for its fields, if the first are damaged.
_TRIED = 5
_LISTED = 10


def require_matches(picks: Sequence[Pick], options: Options, edits: Edits) -> set[Key]:
    """A misspelled glob would otherwise do nothing, in silence. Returns the keys that it met."""
    flags = {"drop": options.drop, "metadata": options.metadata, "rename": list(edits.rename)}
    unmatched = [(flag, glob) for flag, globs in (flags | edits.globs()).items() for glob in globs]

    def matches(flag: str, glob: str, key: Key) -> bool:
        if flag == "rename":
            return any(joined(key[:depth]) == glob for depth in range(1, len(key) + 1))
        return is_selected(key, [glob]) if flag in flags else edits.selects(key, [glob])

    # The first episode of each input comes before the second of any.
    counts, ranked = collections.Counter[Input](), []
    for pick in picks if unmatched else ():
        counts[pick.input] += 1
        ranked.append((counts[pick.input], pick))
    keys: set[Key] = set()
    moved: set[Key] = set()
    for rank, pick in sorted(ranked, key=lambda pair: pair[0]):
        if rank > _SEARCHED or not unmatched:
            break
        # A bad episode is reported when it is converted.
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
            opened.enter_context(notices.collecting())
            values = dict(reader_of(pick.input.kind).read(pick.handle, opened))
            keys.update(values)
            moved.update(_moved_keys(values, pick.input.kind, options) if edits.rename else ())
        unmatched = [
            (flag, glob)
            for flag, glob in unmatched
            if not any(matches(flag, glob, k) for k in (keys | moved if flag == "rename" else keys))
        ]
    for flag, glob in unmatched if keys else ():
        problem = f"--{flag} {glob!r} matches no key"
        if any(matches(flag, slashed := glob.replace(".", "/"), key) for key in keys):
            raise ValueError(f"{problem}. Keys are nested with slashes, so write {slashed!r}.")
        if max(counts.values()) <= _SEARCHED:
            raise ValueError(f"{problem}. The keys are {sorted(map(joined, keys))}.")
        warn_once(f"{problem} in the first {_SEARCHED} episodes.")
    return keys


def renamed_sizes(sizes: Mapping[str, Size], keys: Iterable[Key], edits: Edits) -> dict[str, Size]:
    """The writer resizes, and knows keys only by their new names."""
    found: dict[str, Size] = {}
    for glob, size in sizes.items():
        names = sorted(joined(edits.renamed(key)) for key in keys if edits.selects(key, [glob]))
        others = [name for name in names if not is_selected(name, [glob])]
        for name in others if others and others == names else [glob, *others]:
            found.setdefault(name, size)
    return found


def with_cameras(
    picks: Sequence[Pick], editor: Editor, workers: int
) -> tuple[list[Pick], list[Pick]]:
    """Those that have every frame of each camera that `--require-camera` finds, and the rest."""
    found = for_each(editor.cameras, picks, workers)
    edits, keys = editor.edits, {key for cameras in found for key in cameras or ()}
    for glob in edits.require_camera:
        if not any(edits.selects(key, [glob]) for key in keys):
            raise ValueError(
                f"--require-camera {glob!r} matches no camera that has frames in any episode. "
                "Name another, or leave the flag out."
            )
    required = sorted({joined(edits.renamed(key)) for key in keys})
    kept, lacking = [], collections.defaultdict(list)
    for pick, cameras in zip(picks, found, strict=True):
        whole = {joined(edits.renamed(key)) for key, has_all in (cameras or {}).items() if has_all}
        absent = [name for name in required if name not in whole]
        if absent and cameras is not None:
            lacking[absent[0]].append(pick)
        else:
            kept.append(pick)
    if not kept:
        raise ValueError(f"No episode has all of {required}. Give --require-camera fewer.")
    for name, left_out in lacking.items():
        warn_once(f"Left out {len(left_out):,} episode(s) that lack {name!r}: {named(left_out)}.")
    return kept, [pick for left_out in lacking.values() for pick in left_out]


def samples_of(picks: Sequence[Pick], editor: Editor) -> dict[Input, Sample]:
    """One of each input, unless its first episodes are all bad."""
    found = {}
    for one, own in itertools.groupby(picks, lambda pick: pick.input):
        tried = map(editor.sample, itertools.islice(own, _TRIED))
        if sample := next(filter(None, tried), None):
            found[one] = sample
    return found


def fields_of(sample: Sample, editor: Editor, record_format: RecordFormat) -> Fields:
    """Empty if the format refuses it, which is reported when it is converted."""

    def field(column: Column) -> Field:
        is_camera = images.holds_images(column)
        return images.encode(column, editor.image_options)[1] if is_camera else column.describe()

    with contextlib.suppress(OSError, ValueError), notices.collecting():
        return {c.key: field(c) for c in record_format.complete(sample.first_step).columns}
    return {}


def videos_in(picks: Sequence[Pick], edits: Edits) -> dict[Key, str]:
    """By its new key, a file of each camera that could be copied. The first input decides."""
    videos: dict[Key, str] = {}
    for one, (pick, *_) in itertools.groupby(picks, lambda pick: pick.input):
        # A bad episode is reported when it is converted.
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
            opened.enter_context(notices.collecting())
            for key, value in reader_of(one.kind).read(pick.handle, opened):
                is_video = isinstance(value, Frames) and value.video_settings is not None
                if is_video and storage.exists(value.path):
                    videos.setdefault(edits.renamed(key), value.path)
    return videos


def for_each(job: Callable[[Pick], Any], picks: Sequence[Pick], workers: int) -> list[Any]:
    tasks = [Task(number, pick, 0, str(pick)) for number, pick in enumerate(picks)]
    outcomes = local.outcomes(job, tasks, min(workers, len(tasks)), in_processes=True)
    return [outcome for _, outcome in outcomes]


def named(picks: Sequence[Pick]) -> str:
    listed = [f"{p.input.name} {p.split}:{p.number}".strip() for p in picks[:_LISTED]]
    return ", ".join(listed) + (" and more" if picks[_LISTED:] else "")


def _moved_keys(values: Mapping[Key, object], kind: str, options: Options) -> list[Key]:
    """The places under `traj_metadata` of the keys that have no time axis."""
    wanted = {key: value for key, value in values.items() if options.wants(key)}
    moved = [(METADATA, *key) for key in wanted if is_selected(key, options.metadata)]
    if FORMATS[kind].is_loose:
        axis = TimeAxis(
            {k: v for k, v in wanted.items() if (METADATA, *k) not in moved}, True, None
        )
        moved += map(axis.place, wanted)
    return moved
