"""HDF5 files: robomimic's groups of demos, D4RL's flat arrays, or one episode each as in ALOHA."""

import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import storage
from dlimp._base.extras import require
from dlimp._base.keys import INSTRUCTION, METADATA, Key, joined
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
    "as here. `dlimp convert --flip vertical` sets them upright. `--rotate 180` also mirrors them, "
    "which is how OpenVLA and openpi train."
)


def find(root: str, options: Options) -> Splits:
    paths = files_under(root, FORMATS["hdf5"].suffixes)
    return {"train": [replace(h, root=root) for path in paths for h in _episodes_in(path)]}


def read(handle: Handle, opened: ExitStack) -> Values:
    file = opened.enter_context(_opened(handle.path))
    if handle.details is not None:
        yield from _read_rows(file, handle.details)
    elif handle.part:
        yield from _read_demo(file[handle.part])
    else:
        # The lengths of ALOHA's padded JPEGs mean nothing once the padding is gone.
        yield from ((k, _value(k, d)) for k, d in _datasets(file) if k != ("compress_len",))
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
                return [Handle(path, f"data/{name}") for name in demos]
            if isinstance(file.get("terminals"), h5py.Dataset):
                return [Handle(path, f"rows {r.start}-{r.stop - 1}", r) for r in _cuts(file)]
    except OSError:
        # Reading it fails in the same way, where --on-error decides what follows.
        pass
    return [Handle(path)]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        # Network and read-only file systems often have no locks.
        with storage.for_library(path) as opened, h5py.File(opened, "r", locking=False) as file:
            yield file
    except OSError as error:
        raise OSError(f"{path} cannot be read as HDF5: {error}") from None


def _demo_names(file: Any) -> list[str]:
    data = file.get("data")
    names = list(data) if isinstance(data, h5py.Group) else []
    if not any(re.fullmatch(r"(demo|episode|traj)_?\d+", name) for name in names):
        return []
    return in_natural_order(name for name in names if not isinstance(data.get(name), h5py.Dataset))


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
        elif dataset.shape[:1] in ((), (1,)) or len(rows) == total:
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
        f"episodes. Pass --drop '{name}', or leave it out with keys=."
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


def _value(key: Key, dataset: Any, rows: range | None = None) -> Any:
    is_padded = dataset.dtype == np.uint8 and dataset.ndim == 2
    is_ragged = h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and dataset.ndim == 1
    if (is_padded or is_ragged) and dataset.size:
        rows = range(len(dataset)) if rows is None else rows
        first = next((row for number in rows if (row := dataset[number]).any()), np.zeros(0))
        if format_of(first.tobytes()):
            # Neither a JPEG nor a PNG ends in a zero.
            return arrays.frames_in(dataset, rows, lambda row: row.tobytes().rstrip(b"\0"))
    return arrays.deferred(key, dataset, rows)
