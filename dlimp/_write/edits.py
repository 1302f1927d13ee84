"""A worker's job in a conversion: reads an episode, and applies the flags that change it."""

import bisect
import contextlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from dlimp._base import episodes, notices, storage
from dlimp._base.corrections import Corrections
from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import INSTRUCTION, METADATA, Key, is_selected, joined
from dlimp._base.notices import notice
from dlimp._base.sources import ORIGIN, Frames, Options, VideoMaker
from dlimp._formats.arrays import may_be_fitted
from dlimp._formats.registry import FORMATS, reader_of
from dlimp._formats.source import assemble, loaded, set_upright
from dlimp._media import decoding, images, resizing
from dlimp._media.frame_edits import FrameEditor, picture_axes, require_effects
from dlimp._write.history import KeyEdit, Made
from dlimp._write.identity import Identity
from dlimp._write.picks import Pick
from dlimp._write.scenes import sampled_steps
from dlimp._write.texts import Texts

# Other keys that hold the instruction, or its embedding.
_LANGUAGE_NAME = re.compile(r"(?<![a-z])lang(uage)?(?![a-z])|instruction", re.IGNORECASE)


@dataclass(frozen=True)
class Edits(Corrections):
    """The flags on keys. Their globs take a key by its name in the input, or by its new one."""

    float32: Sequence[str] = ()
    # The new name of each key or group.
    rename: Mapping[str, str] = field(default_factory=dict)
    require_camera: Sequence[str] = ()

    def globs(self) -> dict[str, Sequence[str]]:
        """By flag."""
        return {**super().globs(), "float32": self.float32, "require-camera": self.require_camera}

    def renamed(self, key: Key) -> Key:
        """All names change at once, so two can swap. The longest old name that fits decides."""
        for depth in range(len(key), 0, -1):
            if new := self.rename.get(joined(key[:depth])):
                return (*new.split("/"), *key[depth:])
        return key

    def selects(self, key: Key, globs: Sequence[str]) -> bool:
        """For a key of the input."""
        return any(is_selected(name, globs) for name in self._names(key))

    def _names(self, key: Key) -> list[Key]:
        new = self.renamed(key)
        # After a swap, its old name stands for another key.
        is_taken = any(f"{joined(key)}/".startswith(f"{n}/") for n in self.rename.values())
        return [new] if is_taken or new == key else [new, key]


@dataclass(frozen=True)
class Sample:
    """An episode that is quick to make, since its video is read only at `sampled_steps`."""

    episode: Episode
    made: Made

    @property
    def first_step(self) -> Episode:
        return Episode([replace(c, rows=c.rows[:1]) for c in self.episode.columns], 1)

    @property
    def instruction(self) -> str:
        texts = (t for c in self.episode.columns if c.path == (INSTRUCTION,) for t in c.rows.flat)
        return next((t.decode(errors="replace") for t in texts if isinstance(t, bytes)), "")


@dataclass(frozen=True)
class Editor:
    """`pick` says where an episode is from, `edits.renamed` where each of its keys goes."""

    options: Options
    edits: Edits
    image_options: images.ImageOptions
    # Whether the user gave `--image-format`, and `--jpeg-quality`.
    forces_format: bool
    forces_quality: bool
    # Whether every episode needs `converted_from`, since it is merged with some that have it.
    adds_origin: bool = False
    video: VideoMaker | None = None
    texts: Texts = field(default_factory=Texts)

    def __call__(self, pick: Pick) -> Episode:
        return self._edited(pick, is_sample=False)[0]

    def sample(self, pick: Pick) -> Sample | None:
        """None for a bad episode, which is reported when it is converted."""
        # Each format's library has errors of its own.
        with contextlib.suppress(Exception), notices.collecting(), warnings.catch_warnings():
            # Advice on reading single frames is for training.
            warnings.filterwarnings("ignore", "dlimp: The keyframes")
            episode, editors = self._edited(pick, is_sample=True)
            keys = {joined(one.key): self._edit_of(one) for one in editors.values()}
            has_choice = FORMATS[pick.input.kind].may_end_on_observation
            last_action = self.options.last_action or "drop" if has_choice else None
            return Sample(episode, Made(keys, last_action))
        return None

    def _edit_of(self, editor: FrameEditor) -> KeyEdit:
        if not editor.has_frames:
            return KeyEdit(joined(editor.old_key))
        swaps = (editor.has_colour or editor.is_bgr) and editor.swaps != editor.is_bgr
        fit = self.image_options.fit if self.image_options.size_for(joined(editor.key)) else None
        return KeyEdit(joined(editor.old_key), editor.turn, swaps, fit)

    def _edited(self, pick: Pick, is_sample: bool) -> tuple[Episode, dict[Key, FrameEditor]]:
        edits, kind = self.edits, pick.input.kind
        editors: dict[Key, FrameEditor] = {}
        has_floats, identity = {}, Identity()

        def edited(key: Key, value: Any) -> Any:
            value = identity.watched(key, _loaded(value))
            editors[key] = self._frame_editor(key, value, is_sample)
            if isinstance(value, Frames) and is_selected(key, self.options.metadata):
                value = list(value)
                value = value if isinstance(value[0], bytes) else np.stack(value)
            if is_sample and isinstance(value, Frames):
                steps = sampled_steps(len(positions := value.positions()))
                frames = editors[key](iter(value.read([positions[step] for step in steps])))
                return [frames[bisect.bisect(steps, n) - 1] for n in range(len(positions))]
            if video := self._as_video(key, value, editors[key]):
                has_floats[key] = False
                return video
            value = editors[key](value)
            has_floats[key] = _holds_floats(value)
            is_cast = has_floats[key] and edits.selects(key, edits.float32)
            return np.asarray(value, np.float32) if is_cast else value

        with notices.collecting() as said:
            episode = assemble(kind, pick.handle, self.options, edited)
        require_effects(edits, editors)
        for glob in edits.float32:
            floats = [has for key, has in has_floats.items() if edits.selects(key, [glob])]
            if floats and not any(floats):
                notice(f"--float32 {glob!r} does nothing, since it matches no floats.")
        turns = [editor.turn for editor in editors.values() if editor.has_frames]
        columns = set_upright(kind, episode.columns, turns, said)
        for message in said:
            notice(message)
        columns = [
            _moved(column, self._path_of(column.path, column.path in editors), episode.length)
            for column in self._with_origin(columns, pick)
        ]
        episodes.require_distinct(column.path for column in columns)
        columns = self.texts.renumbered(columns, pick)
        if pick.instruction is not None:
            columns = _with_instruction(columns, pick.instruction, episode.length)
        own = pick.identity or identity.of(episode.length)
        return replace(episode, columns=columns, identity=own), editors

    def identify(self, pick: Pick) -> str:
        """What converting it would give, in less time. "" for a bad one, which that reports."""
        identity = Identity()

        def noted(key: Key, value: Any) -> Any:
            value = identity.watched(key, _loaded(value))
            if isinstance(value, Frames):
                return [b""] * len(value.positions())
            return [b"" for _ in value] if isinstance(value, Iterator) else value

        with contextlib.suppress(Exception), notices.collecting():
            return identity.of(assemble(pick.input.kind, pick.handle, self.options, noted).length)
        return ""

    def cameras(self, pick: Pick) -> dict[Key, bool] | None:
        """For each camera that `--require-camera` names, whether the episode has all its frames.

        None for a bad episode, which is reported when it is converted.
        """
        edits = self.edits
        with contextlib.suppress(Exception), contextlib.ExitStack() as opened, notices.collecting():
            found = {
                key: _is_whole_camera(key, value)
                for key, value in reader_of(pick.input.kind).read(pick.handle, opened)
                if self.options.wants(key) and edits.selects(key, edits.require_camera)
            }
            return {key: is_whole for key, is_whole in found.items() if is_whole is not None}
        return None

    def settings(self) -> list[Any]:
        """What a run must share with an earlier one to use its shards."""
        reading, forces = (
            replace(self.options, skip_missing=False),
            (self.forces_format, self.forces_quality),
        )
        return [asdict(reading), asdict(self.edits), forces, self.adds_origin, self.texts.numbers]

    def _as_video(self, key: Key, value: Any, editor: FrameEditor) -> Column | None:
        """A camera as the sink holds it, if its frames can go there one by one or as they are."""
        sink, options = self.video, self.image_options
        if not (sink and editor.keeps_pixels and isinstance(value, Frames | Iterator)):
            return None
        if isinstance(value, Frames):
            if may_be_fitted(key, value):
                return None
            may_copy = not (editor.swaps or editor.turn)
            if may_copy and (copied := sink.copied(editor.key, value, options)):
                editor.has_frames = True
                return replace(copied, path=key)
            value = itertools.islice(value, value.kept)
        return replace(sink.streamed(editor.key, editor.each(value), options), path=key)

    def _frame_editor(self, key: Key, value: Any, is_sample: bool) -> FrameEditor:
        new = self.edits.renamed(key)
        is_metadata = key[0] == METADATA or is_selected(key, self.options.metadata)
        return FrameEditor(
            self.edits,
            key,
            new,
            is_metadata,
            isinstance(value, Frames) and value.is_bgr,
            self.image_options,
            self.forces_format,
            self.forces_quality,
            keeps_pixels=bool(self.video) and not (is_sample or is_metadata or new[0] == METADATA),
        )

    def _path_of(self, path: Key, is_in_place: bool) -> Key:
        """A key that was moved under `traj_metadata` goes by its name there, or that before."""
        new = self.edits.renamed(path)
        if new != path or is_in_place or path == ORIGIN:
            return new
        new = self.edits.renamed(path[1:])
        return new if new[0] in (METADATA, INSTRUCTION) else (METADATA, *new)

    def _with_origin(self, columns: list[Column], pick: Pick) -> list[Column]:
        """In a merge it names the input, since each day has its own episode_0."""
        handle, name = pick.handle, pick.input.name
        has_origin = any(column.path == ORIGIN for column in columns)
        # Records keep that of their first conversion.
        if not (name and handle.root if has_origin else self.adds_origin):
            return columns
        is_inside = handle.root not in ("", handle.path)
        origin = f"{name}/{handle.origin}" if is_inside else f"{name} {handle.part}".strip()
        if not handle.root and handle.number is None:
            origin = f"{name} {pick.split}:{pick.number}"
        return [*(c for c in columns if c.path != ORIGIN), episodes.as_column(ORIGIN, origin)]


def _moved(column: Column, path: Key, length: int) -> Column:
    was_metadata, moved = column.path[0] == METADATA, replace(column, path=path)
    if path[0] == METADATA and not was_metadata:
        return episodes.as_constant(moved)
    if was_metadata and path[0] != METADATA:
        return replace(moved, rows=np.repeat(column.rows, length, 0), is_constant=False)
    return moved


def _with_instruction(columns: list[Column], text: str, length: int) -> list[Column]:
    """An empty text is for an episode that a table leaves out. It keeps any that it has."""
    own = next((column for column in columns if column.path == (INSTRUCTION,)), None)
    others = [column for column in columns if column is not own]
    if not text and own:
        return columns
    if not text:
        notice("It has no instruction, and --instruction gives it none, so it gets an empty one.")
    elif stale := [c.key for c in others if c.path[0] != METADATA and _LANGUAGE_NAME.search(c.key)]:
        notice(
            f"--instruction sets {INSTRUCTION!r}, and leaves {stale} as they were. Leave them out "
            f"with --drop, or replace one with --rename OLD={INSTRUCTION}."
        )
    new = episodes.as_column((INSTRUCTION,), text if own and own.is_constant else [text] * length)
    episodes.require_distinct(column.path for column in (*others, new))
    return [*others, new]


def _is_whole_camera(key: Key, value: Any) -> bool | None:
    """None for what is no camera, and for one so blank that nothing shows it to be one."""
    if isinstance(value, Frames) and value.path:
        return storage.exists(value.path)
    if isinstance(value, Frames | Iterator):
        frames = iter(value)
        first = next(frames, b"")
        if isinstance(first, np.ndarray):
            return None if _is_padding(key, itertools.chain([first], frames)) else True
        return all(map(len, itertools.chain([first], frames)))
    column = value if isinstance(value, Column) else episodes.as_column(key, loaded(value))
    if images.holds_images(column):
        return None if _is_padding(key, column.rows) else all(map(len, column.rows))
    return True if picture_axes(column.rows, column.key) else None


def _loaded(value: Any) -> Any:
    return _unpacked(value) if isinstance(value, Column) else loaded(value)


def _is_padding(key: Key, frames: Iterable[Any]) -> bool:
    """Formats that cannot leave a camera out of one episode fill it with black frames."""
    pixels = (
        np.asarray(decoding.opened(f) if isinstance(f, bytes) else f) for f in frames if len(f)
    )
    return not resizing.EXACT_NAME.search(joined(key)) and not any(p.any() for p in pixels)


def _unpacked(column: Column) -> Any:
    """A column of a stored record, as the value that a recording would have."""
    if column.is_ragged:
        raise ValueError(
            f"Key {column.key!r} changes shape from step to step. Pass --drop '{column.key}'."
        )
    rows = episodes.as_constant(column).rows if column.path[0] == METADATA else column.rows
    if column.encoding and column.encoding.dtype == "float32" and all(rows.flat):
        # As PNGs these would pass for RGBA.
        pixels = np.stack([np.asarray(decoding.opened(png)) for png in rows.flat])
        rows = pixels.view("<f4").reshape(*rows.shape, *pixels.shape[1:3], 1)
    return rows[0] if column.path[0] == METADATA else rows


def _holds_floats(value: Any) -> bool:
    if isinstance(value, list) and value and getattr(value[0], "dtype", None) == np.uint8:
        return False
    is_frames = isinstance(value, list) and value and isinstance(value[0], bytes | str)
    return not is_frames and np.asarray(value).dtype.kind == "f"
