"""Rewrites a serialized `tf.train.Example` with references in place of its images.

It walks the wire format, since a parser would copy every image and not say where it lay.
"""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from dlimp._base import references
from dlimp._formats.records.framing import varint

_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
_STRING_TENSOR = b"\x08\x07\x12"
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# In Example, Features, Feature and BytesList alike, field 1 leads towards the strings.
_INNER, _ENTRY_KEY, _ENTRY_VALUE, _STRING_VAL = 1, 1, 2, 8

# From the start and stop of a field's contents to new contents.
_Rewrite = Callable[[int, int], bytes]


class MalformedRecordError(ValueError):
    pass


class ImageStripper:
    """`opaque_keys` hold numbers as bytes, which can begin like an image by chance."""

    def __init__(self, shard_id: str, opaque_keys: Collection[str], holds_tensors: bool) -> None:
        self._shard_id = shard_id
        self._opaque_keys = {key.encode() for key in opaque_keys}
        self._holds_tensors = holds_tensors
        self._record, self._offset, self._is_opaque = b"", 0, False

    def strip(self, record: bytes, offset: int) -> bytes:
        """`offset` is where `record` lies in its shard."""
        self._record, self._offset = record, offset
        try:
            return self._within(_INNER, self._features, 0, len(record))
        except IndexError:
            raise MalformedRecordError from None

    def _features(self, start: int, stop: int) -> bytes:
        return self._within(_INNER, self._entry, start, stop)

    def _entry(self, start: int, stop: int) -> bytes:
        fields = self._fields(start, stop)
        keys = [self._record[low:high] for number, _, low, high in fields if number == _ENTRY_KEY]
        self._is_opaque = not self._opaque_keys.isdisjoint(keys)
        return self._within(_ENTRY_VALUE, self._feature, start, stop)

    def _feature(self, start: int, stop: int) -> bytes:
        return self._within(_INNER, self._bytes_list, start, stop)

    def _bytes_list(self, start: int, stop: int) -> bytes:
        # The loader unpacks a tensor only if it is alone, and fetching sees into no other.
        is_alone = self._holds_tensors and len(list(islice(self._fields(start, stop), 2))) == 1
        return self._within(_INNER, self._value if is_alone else self._string, start, stop)

    def _value(self, start: int, stop: int) -> bytes:
        if self._record.startswith(_STRING_TENSOR, start, stop):
            return self._within(_STRING_VAL, self._string, start, stop)
        return self._string(start, stop)

    def _string(self, start: int, stop: int) -> bytes:
        string = self._record[start:stop]
        # Text that reads like a reference gets one to itself, so that fetching gives the text back.
        if (not self._is_opaque and _IMAGE.match(string)) or references.parse(string):
            return references.to_range(self._shard_id, self._offset + start, string)
        return string

    def _within(self, wanted: int, rewrite: _Rewrite, start: int, stop: int) -> bytes:
        """The message from `start` to `stop`, with each field numbered `wanted` rewritten."""
        parts, copied = list[bytes](), start
        tag = bytes([wanted << 3 | _DELIMITED])
        for number, head, low, high in self._fields(start, stop):
            if number == wanted:
                contents = rewrite(low, high)
                parts += (self._record[copied:head], tag, varint(len(contents)), contents)
                copied = high
        parts.append(self._record[copied:stop])
        return b"".join(parts)

    def _fields(self, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """For each length-delimited field: its number, its start, and the ends of its contents."""
        while position < stop:
            head = position
            tag, position = _read_varint(self._record, position)
            wire_type, length = tag & 7, 0
            if wire_type in (_DELIMITED, _VARINT):
                length, position = _read_varint(self._record, position)
            elif wire_type in (_FIXED64, _FIXED32):
                position += 8 if wire_type == _FIXED64 else 4
            else:
                raise MalformedRecordError
            end = position + length if wire_type == _DELIMITED else position
            if end > stop:
                raise MalformedRecordError
            if wire_type == _DELIMITED:
                yield tag >> 3, head, position, end
            position = end


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) >= 0x80:
        value |= (byte & 0x7F) << shift
        shift, position = shift + 7, position + 1
        if shift > 63:
            raise MalformedRecordError
    return value | byte << shift, position + 1
