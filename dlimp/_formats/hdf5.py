"""HDF5 files: robomimic's groups of demos, D4RL's flat arrays, or one episode each as in ALOHA."""

import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import faults, storage
from dlimp._base.extras import require
from dlimp._base.keys import INSTRUCTION, METADATA, Key, joined
from dlimp._base.names import TRAIN, split_called
from dlimp._base.notices import notice
from dlimp._base.schema import Schema
from dlimp._base.sources import ORIGIN, Deferred, Handle, Options, Splits, Values
from dlimp._formats import arrays
from dlimp._formats.finding import files_under, in_natural_order
from dlimp._formats.registry import FORMATS
from dlimp._media.headers import format_of

h5py = require("h5py", extra="hdf5")

_CHECKED_WIDTH = 1024
# robosuite's "opengl" frames have their rows from the bottom up, and its "opencv" ones do not.
CONVENTION = (METADATA, "macros_image_convention")
UPSIDE_DOWN = (
    "The frames of LIBERO and robosuite are upside down where macros_image_convention is 'opengl', "
    "as here. flip='vertical' sets them upright. rotate=180 also mirrors them, which is how "
    "OpenVLA and openpi train."
)
_EPISODE_NAME = re.compile(
    r"((demo|demonstration|episode|ep|traj|trajectory|rollout|trial)[_ -]?)?\d+", re.IGNORECASE
)
# The split of the demos that are in none of a file's lists, if it has one for training.
_UNLISTED = "unlisted"


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, FORMATS["hdf5"].suffixes)
    return {"train": [replace(h, root=root) for path in paths for h in _episodes_in(path)]}


def read(handle: Handle, opened: ExitStack) -> Values:
    file = opened.enter_context(_opened(handle.path))
    # These recorders give RGB to OpenCV's encoder, which takes it for BGR.
    is_robotwin = all(isinstance(file.get(n), h5py.Group) for n in ("joint_action", "observation"))
    swaps = is_robotwin or np.array_equal(file.attrs.get("compress"), True)
    if handle.details is not None:
        yield from _read_rows(file, handle.details)
    elif handle.part:
        yield from _read_demo(file[handle.part])
    else:
        # The lengths of ALOHA's padded JPEGs mean nothing once the padding is gone.
        datasets = (pair for pair in _datasets(file) if pair[0] != ("compress_len",))
        yield from ((key, _value(key, dataset, is_bgr=swaps)) for key, dataset in datasets)
        yield from _attributes(file)
    yield ORIGIN, handle.origin


def describe(root: str, handles: Sequence[Handle]) -> Schema:
    """robomimic notes the robot and its rate among the environment's arguments."""
    unknown = (AttributeError, LookupError, OSError, TypeError, ValueError)
    with contextlib.suppress(*unknown), _opened(handles[0].path) as file:
        settings = json.loads(file["data"].attrs["env_args"])["env_kwargs"]
        robots = np.atleast_1d(settings.get("robots", [])).tolist()
        return Schema(fps=settings.get("control_freq"), robot_type=", ".join(robots) or None)
    return Schema()


def checksum(path: str) -> int:
    """Of all but the wide arrays. HDF5 keeps none itself, and can be changed at the same size."""
    total = 0
    with contextlib.suppress(OSError, ValueError), _opened(path) as file:
        for _, dataset in _datasets(file):
            if dataset.dtype.kind in "biuf" and math.prod(dataset.shape[1:]) <= _CHECKED_WIDTH:
                total = zlib.crc32(np.asarray(dataset[()]).tobytes(), total)
    return total


def _episodes_in(path: str) -> list[Handle]:
    try:
        with _opened(path) as file:
            if demos := _demo_names(file):
                split_of = _split_reader(file)
                return [Handle(path, name, split=split_of(name)) for name in demos]
            if isinstance(file.get("terminals"), h5py.Dataset):
                return [Handle(path, f"rows {r.start}-{r.stop - 1}", r) for r in _cuts(file)]
    except OSError as error:
        # For damage, reading it fails in the same way, where on_error decides what follows.
        if not faults.is_damage(error):
            raise
    return [Handle(path)]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with storage.for_library(path) as opened, _open(opened) as file:
            yield file
    except OSError as error:
        raise OSError(f"{path} cannot be read as HDF5: {error}") from None


def _open(source: Any) -> Any:
    """HDF5 opens a file twice in one process only with the same choice of locking."""
    try:
        # Network and read-only file systems often have no locks.
        return h5py.File(source, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(source, "r")


def _demo_names(file: Any) -> list[str]:
    """The paths of the groups that each hold an episode, under `data` or at the root."""
    data = file.get("data")
    names = list(data) if isinstance(data, h5py.Group) else []
    names = [name for name in names if not isinstance(data.get(name), h5py.Dataset)]
    if any(map(_EPISODE_NAME.fullmatch, names)):
        return [f"data/{name}" for name in in_natural_order(names)]
    names = list(filter(_EPISODE_NAME.fullmatch, file))
    return in_natural_order(name for name in names if not isinstance(file.get(name), h5py.Dataset))


def _split_reader(file: Any) -> Callable[[str], str]:
    """robomimic lists the demos of each split under `mask`, beside lists for other uses."""
    masks = file.get("mask")
    lists = {
        split: set(np.ravel(masks[name][()]).astype(bytes).tolist())
        for name in (masks if isinstance(masks, h5py.Group) else ())
        if (split := split_called(name)) and isinstance(masks[name], h5py.Dataset)
    }
    held_out_first = sorted(lists, key=TRAIN.__eq__)

    def split_of(demo: str) -> str:
        name = demo.removeprefix("data/").encode()
        owners = (split for split in held_out_first if name in lists[split])
        return next(owners, _UNLISTED if TRAIN in lists else TRAIN)

    return split_of


def _cuts(file: Any) -> list[range]:
    is_end = file["terminals"][()].reshape(-1) != 0
    if "timeouts" in file:
        is_end |= file["timeouts"][()].reshape(-1) != 0
    # The rows after the last flag are an episode too.
    is_end[-1:] = True
    stops = (np.flatnonzero(is_end) + 1).tolist()
    return [range(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def _read_rows(file: Any, rows: range) -> Values:
    total = len(file["terminals"])
    for key, dataset in _datasets(file):
        if key[0] == "metadata":
            yield (METADATA, *key[1:]), arrays.deferred((METADATA,), dataset)
        elif dataset.shape[:1] == (total,):
            yield key, _value(key, dataset, rows)
        elif dataset.shape[:1] in ((), (0,), (1,)) or len(rows) == total:
            yield key, _value(key, dataset)
        else:
            yield key, Deferred.refusing(_uncut(joined(key), len(dataset), total), len(rows))
    if "is_terminal" not in file:
        # A timeout ends an episode, but its last state is not terminal.
        yield ("is_terminal",), file["terminals"][rows.start : rows.stop].reshape(-1) != 0
    yield from _attributes(file)


def _uncut(name: str, length: int, total: int) -> str:
    return (
        f"Key {name!r} has {length} rows and 'terminals' has {total}, so it cannot be cut into "
        "episodes. Leave it out with keys=."
    )


def _read_demo(demo: Any) -> Values:
    for key, dataset in _datasets(demo):
        # Isaac Lab's, which a demo of one step would otherwise take for steps.
        if key[0] == "initial_state" and dataset.shape[:1] == (1,):
            yield (METADATA, *key), Deferred(functools.partial(dataset.__getitem__, 0))
        else:
            yield key, _value(key, dataset)
    attributes = dict([*_attributes(demo.file), *_attributes(demo.parent), *_attributes(demo)])
    yield from attributes.items()
    convention = attributes.get(CONVENTION)
    is_opengl = isinstance(convention, str | bytes) and convention in ("opengl", b"opengl")
    if is_opengl and any(dataset.ndim == 4 for _, dataset in _datasets(demo)):
        notice(UPSIDE_DOWN)
    # LIBERO's
    with contextlib.suppress(KeyError, TypeError, ValueError):
        instruction = json.loads(attributes[METADATA, "problem_info"])[INSTRUCTION]
        if INSTRUCTION not in demo:
            yield (INSTRUCTION,), "".join(instruction).strip('"')


def _datasets(group: Any, path: Key = ()) -> Values:
    # Not `visititems`, which passes over links.
    for name, child in group.items():
        if child is None:
            raise ValueError(f"Key {'/'.join((*path, name))!r} links to something missing.")
        if isinstance(child, h5py.Group):
            yield from _datasets(child, (*path, name))
        elif isinstance(child, h5py.Dataset) and child.shape is not None:
            yield (*path, name), child


def _attributes(group: Any) -> Values:
    for name, value in group.attrs.items():
        if not isinstance(value, h5py.Empty):
            yield (METADATA, name), value


def _value(key: Key, dataset: Any, rows: range | None = None, *, is_bgr: bool = False) -> Any:
    """Encoded frames come as rows of bytes that are padded or ragged, or as padded strings."""
    is_padded = dataset.dtype == np.uint8 and dataset.ndim == 2
    is_ragged = h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and dataset.ndim == 1
    is_strings = dataset.dtype.kind in "SV" and not dataset.dtype.names and dataset.ndim == 1
    if (is_padded or is_ragged or is_strings) and dataset.size:
        rows = range(len(dataset)) if rows is None else rows
        first = next(filter(None, (_unpadded(dataset[number]) for number in rows)), b"")
        if format_of(first):
            return replace(arrays.frames_in(dataset, rows, _unpadded), is_bgr=is_bgr)
    return arrays.deferred(key, dataset, rows)


def _unpadded(row: Any) -> bytes:
    """Neither a JPEG nor a PNG ends in a zero."""
    return bytes(row.tobytes().rstrip(b"\0"))
