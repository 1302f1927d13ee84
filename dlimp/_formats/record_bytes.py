"""Varints and the frame around a TFRecord, which writers make without TensorFlow."""

import functools
import struct
from collections.abc import Sequence

import google_crc32c

HEADER = struct.Struct("<QI")  # the contents' length, and a checksum of that length
FOOTER = struct.Struct("<I")  # a checksum of the contents
FRAME_BYTES = HEADER.size + FOOTER.size


def varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def framed(pieces: Sequence[bytes]) -> bytes:
    """The record that `pieces` make up, as it lies in a file."""
    length = sum(map(len, pieces))
    header = HEADER.pack(length, checksum([length.to_bytes(8, "little")]))
    return b"".join([header, *pieces, FOOTER.pack(checksum(pieces))])


def checksum(pieces: Sequence[bytes]) -> int:
    """CRC-32C, masked as TFRecord files have it."""
    crc = functools.reduce(google_crc32c.extend, pieces, 0)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
