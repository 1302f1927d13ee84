"""The native kernels on NumPy arrays, without TensorFlow. Each caller has a fallback."""

import ctypes
import functools
import importlib.util
import itertools
import os
import struct
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

# The structs of csrc/render.h and csrc/exports.c.
_IMAGE, _SHARD, _CAMERA = map(struct.Struct, ("P3q?7x", "16s2q", "Pq4PqP3q?7x"))
_ARGUMENTS: dict[str, list[Any]] = {
    "augment_pixels": [c_char_p, c_int64, c_char_p, c_int64, c_char_p, c_char_p],
    "augment_strings": [c_char_p, c_int64, c_char_p, c_int64],
    "pack_pixels": [c_void_p, c_int64, c_int64, c_void_p],
    "render_pixels": [c_char_p, c_char_p, c_int32, c_char_p, c_int64, c_char_p, c_char_p],
    "take_turns": [*[c_void_p] * 5, c_int64, c_int64, c_uint64, c_bool],
    "use_libjpeg": [c_char_p],
}


class Packed(NamedTuple):
    """Some structs as C reads them."""

    contents: bytes
    length: int


def packed_shards(shards: Mapping[str, tuple[str, int]]) -> Packed:
    """`shards` has the path and the size of each local one, by its id."""
    heads, paths, at = [], [], _SHARD.size * len(shards)
    for key, (path, size) in sorted(shards.items()):
        heads.append(_SHARD.pack(key.encode(), size, at))
        paths.append(os.fsencode(path) + b"\0")
        at += len(paths[-1])
    return Packed(b"".join([*heads, *paths]), len(shards))


def render(
    pixels: np.ndarray, out: np.ndarray, sampler: int, box: Any, adjustments: Sequence[Any] = ()
) -> bool:
    """One pass from `[H, W, C]` to `out`, each uint8 or float32. False if the kernel cannot."""
    library, pixels = _library(), np.ascontiguousarray(pixels)
    kinds, amounts = (np.array([one[n] for one in adjustments], t) for n, t in enumerate("if"))
    plan = (sampler, np.array(box, "f").tobytes(), len(kinds), kinds.tobytes(), amounts.tobytes())
    return bool(library and library.render_pixels(_image(pixels), _image(out), *plan))


def augment_pixels(how: Packed, seeds: Any, out: np.ndarray, pixels: np.ndarray) -> bool:
    """From uint8 `[N, H, W, C]` to `out`, with int64 seeds `[N, 2]` or None."""
    library, pixels = _library(), np.ascontiguousarray(pixels)
    seeds = None if seeds is None else seeds.tobytes()
    return bool(
        library and library.augment_pixels(*how, seeds, len(out), _image(out), _image(pixels))
    )


class Strings:
    """Encoded images or references as C reads them. `is_left` marks those that are yet to do."""

    def __init__(self, how: Packed, strings: list[bytes], seeds: Any, is_left: np.ndarray) -> None:
        bounds = np.fromiter(itertools.chain([0], map(len, strings)), np.int64).cumsum()
        contents = [np.frombuffer(one, np.uint8) for one in (how.contents, b"".join(strings))]
        # Their addresses hold for as long as these are kept.
        self._arrays = [*contents, bounds, seeds, is_left]
        self._addresses = [0 if one is None else one.ctypes.data for one in self._arrays]
        self._steps = how.length

    def job(self, first: int, out: np.ndarray) -> bytes:
        """For `augment_strings`, to render those from `first` on into uint8 `[N, H, W, 3]`."""
        how, text, bounds, seeds, is_left = self._addresses
        own = (text, bounds + 8 * first, seeds and seeds + 16 * first, is_left + first)
        return _CAMERA.pack(
            how, self._steps, *own, len(out), out.ctypes.data, *out.shape[1:], False
        )


def augment_strings(jobs: list[bytes], shards: Packed) -> bool:
    """Returns whether it has left none of their strings."""
    library = _loaded()
    return bool(library and library.augment_strings(b"".join(jobs), len(jobs), *shards))


def take_turns(
    turns: np.ndarray, nodes: np.ndarray, salts: np.ndarray, classes: np.ndarray, *how: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """What `ClassTree.draws` gives, with its key and whether to shuffle as `how`."""
    library, found = _library(), (np.array(turns, np.int64), np.empty(len(turns), np.uint64))
    addresses = (array.ctypes.data for array in (*found, nodes, salts, classes))
    root = 0 if len(nodes) else -1
    return found if library and library.take_turns(*addresses, len(turns), root, *how) else None


def _image(pixels: np.ndarray) -> bytes:
    return _IMAGE.pack(pixels.ctypes.data, *pixels.shape[-3:], pixels.dtype == np.float32)


def bmp_rows(pixels: np.ndarray) -> np.ndarray:
    """RGB as a BMP holds it: from the bottom up, in BGR, each row padded to four bytes."""
    height, width = pixels.shape[:2]
    rows = np.empty((height, (3 * width + 3) // 4 * 4), np.uint8)
    rows[:, 3 * width :] = 0
    if library := _library():
        pixels = np.ascontiguousarray(pixels)
        library.pack_pixels(pixels.ctypes.data, height, width, rows.ctypes.data)
    else:
        for channel in range(3):
            rows[:, channel : 3 * width : 3] = pixels[::-1, :, 2 - channel]
    return rows


def is_switched_off() -> bool:
    return os.environ.get("DLIMP_NATIVE") == "0"


def reason_unused() -> str | None:
    """Why the fallbacks run. None if they do not."""
    if is_switched_off():
        return "DLIMP_NATIVE=0"
    return None if _loaded() else "the kernels were not built; install a C compiler and reinstall"


def _library() -> ctypes.CDLL | None:
    return None if is_switched_off() else _loaded()


@functools.cache
def _loaded() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("dlimp._media._pixels")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_bool
    library.use_libjpeg(os.fsencode(Image.core.__file__))
    return library
