"""Reads pickles of NumPy arrays and plain values, and refuses any that would run other code."""

import codecs
import collections
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

# NumPy's rebuilding functions are private and have moved, so they are asked of NumPy itself.
_ALLOWED: dict[tuple[str, str], Any] = {
    # Only ever an argument of `_reconstruct`. Called, the class would take bytes for pointers.
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.zeros(0),
    ("numpy.core.multiarray", "scalar"): np.float64(0).__reduce__()[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("collections", "OrderedDict"): collections.OrderedDict,
    # How protocol 2 stores bytes.
    ("_codecs", "encode"): codecs.encode,
    **{("builtins", kind.__name__): kind for kind in (bytearray, bytes, complex, frozenset, set)},
}
_OTHER_NAMES = {
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
    "__builtin__": "builtins",
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (_OTHER_NAMES.get(module, module), name)
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it holds {module}.{name}, and only NumPy arrays and plain values are loaded"
            )
        return _ALLOWED[key]


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return read(file)


def read(file: BinaryIO) -> Any:
    try:
        # Python 2 wrote the bytes of arrays as text.
        return _PlainUnpickler(file, encoding="latin1").load()
    except Exception as error:
        raise ValueError(f"{file.name} cannot be read: {error}.") from None
