"""Maps files into memory without keeping them open, which Python's mmap does before 3.13.

A mixture can have more tables than a process may have open files.
"""

import ctypes
import functools
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any, BinaryIO

from dlimp._base.extras import require_unix

_FAILED = c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    """Loaded on first use, so that only tables need a POSIX system."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
    libc.mmap.restype = c_void_p
    libc.munmap.argtypes = [c_void_p, c_size_t]
    libc.madvise.argtypes = [c_void_p, c_size_t, c_int]
    return libc


def mapped(file: BinaryIO) -> Any:
    """A buffer of the whole file, whose slices are bytes. It must not be written to."""
    require_unix("A frame table")
    size = os.fstat(file.fileno()).st_size
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    buffer = (ctypes.c_char * size).from_address(address)
    # Not at exit, when a pipeline's threads may still be reading.
    weakref.finalize(buffer, _libc().munmap, address, size).atexit = False
    return buffer


def announce(buffer: Any, start: int, size: int) -> None:
    """Asks the system to start reading these bytes from the disk."""
    address = ctypes.addressof(buffer) + start - start % mmap.PAGESIZE
    _libc().madvise(address, size, mmap.MADV_WILLNEED)
