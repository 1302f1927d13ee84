"""Recognises and decodes the encoded images of one key."""

import numpy as np
import tensorflow as tf

from dlimp._base.limits import TooManyPixelsError
from dlimp._base.schema import Encoding
from dlimp._media import images
from dlimp._media.headers import format_of
from dlimp._tf.images import decode


def is_too_large(string: bytes) -> bool:
    """Goes by the header alone."""
    try:
        if format_of(string):
            images.opened(string)
    except (OSError, SyntaxError, ValueError) as error:
        return isinstance(error, TooManyPixelsError)
    return False


def find_encoding(values: np.ndarray, key: str) -> Encoding | None:
    """What the images among `values` decode to, even if the first of them are damaged."""
    if values.dtype != object:
        return None
    for string in dict.fromkeys(values.flat):
        if not is_too_large(string) and (encoding := decode.sniff([string], key)):
            return encoding
    return Encoding() if any(map(format_of, values.flat)) else None


def pixels(string: bytes, key: str, encoding: Encoding) -> np.ndarray | None:
    """`[height, width, channels]`, or None if `string` does not decode."""
    if is_too_large(string):
        return None
    try:
        return decode.decode(tf.constant(string), key, encoding, encoding).numpy()
    except (tf.errors.InvalidArgumentError, ValueError):
        return None
