"""Recognises and decodes the encoded images of one key."""

import contextlib

import numpy as np

from dlimp._base.limits import TooManyPixelsError
from dlimp._base.schema import Encoding
from dlimp._media import decoding
from dlimp._media.headers import format_of


def is_too_large(string: bytes) -> bool:
    """Goes by the header alone."""
    try:
        if format_of(string):
            decoding.opened(string)
    except (OSError, SyntaxError, ValueError) as error:
        return isinstance(error, TooManyPixelsError)
    return False


def find_encoding(values: np.ndarray, key: str) -> Encoding | None:
    """What the images among `values` decode to, even if the first of them are damaged."""
    if values.dtype != object:
        return None
    for string in dict.fromkeys(values.flat):
        if encoding := decoding.sniff([string], key):
            return encoding
    return Encoding() if any(map(format_of, values.flat)) else None


def pixels(string: bytes, key: str, encoding: Encoding) -> np.ndarray | None:
    """`[height, width, channels]`, or None if `string` does not decode."""
    with contextlib.suppress(*decoding.FAULTS):
        return decoding.decoded(string, key, encoding)
    return None
