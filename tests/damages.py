"""Seeded ways to damage a file. Each changes `path` in place, and returns what it did."""

import json
import struct

import google_crc32c
from factories import record_starts

ABSURD = [-1, 0, 10**7, 2**31 - 1, 2**31, 2**40, 2**62, 2**63, 2**64 - 5, 10**30]
MISFITS = [None, [], {}, "", "x", True, 1.5, [[]], float("inf")]
TABLE_ENDING = struct.Struct("<II11s")


def cut(path, random):
    size = random.randrange(path.stat().st_size)
    path.write_bytes(path.read_bytes()[:size])
    return f"to {size} bytes"


def flip(path, random):
    data = bytearray(path.read_bytes())
    # Tables and ArrayRecord files are mostly padding.
    position = random.choice([i for i, byte in enumerate(data) if byte])
    data[position] ^= 1 << random.randrange(8)
    path.write_bytes(data)
    return f"at byte {position}"


def remove(path, random):
    path.unlink()
    return ""


def record_length(path, random):
    """With the checksum to match, and within what TensorFlow's reader can allocate."""
    return _any_record_length(path, random, [0, 10**7, 2**31 - 1, 2**31])


def huge_record_length(path, random):
    return _any_record_length(path, random, [2**36, 2**40, 2**62, 2**63, 2**64 - 5, 2**64 - 1])


def _any_record_length(path, random, lengths):
    start, length = random.choice(record_starts(path)[:-1]), random.choice(lengths)
    set_record_length(path, start, length)
    return f"{length} at byte {start}"


def set_record_length(path, start, length):
    crc = google_crc32c.value(struct.pack("<Q", length))
    with path.open("r+b") as file:
        file.seek(start)
        file.write(struct.pack("<QI", length, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32))


def json_number(path, random):
    def is_number(value):
        return isinstance(value, int | str) and str(value).lstrip("-").isdecimal()

    def absurd(old):
        return type(old)(random.choice(ABSURD))

    return edit_json(path, lambda root: _replace(root, is_number, absurd, random))


def json_type(path, random):
    misfit = random.choice(MISFITS)
    return edit_json(path, lambda root: _replace(root, lambda _: True, lambda _: misfit, random))


def json_depth(path, random):
    depth = random.choice([400, 100_000])
    _write_json(path, b'{"a":' * depth + b"0" + b"}" * depth)
    return f"{depth} levels"


def edit_json(path, edit):
    """`edit` changes a list that holds the document. A table gets the checksum to match."""
    root = [json.loads(_split(path)[1])]
    result = edit(root)
    _write_json(path, json.dumps(root[0]).encode())
    return result


def _replace(root, is_wanted, make, random):
    def places(node, trail):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if is_wanted(value):
                yield node, key, f"{trail}/{key}"
            if isinstance(value, dict | list):
                yield from places(value, f"{trail}/{key}")

    node, key, trail = random.choice(list(places(root, "")))
    node[key] = make(node[key])
    return f"{trail} = {node[key]!r}"


def _split(path):
    """What precedes the JSON, and the JSON."""
    data = path.read_bytes()
    if path.suffix != ".table":
        return b"", data
    length, _, _ = TABLE_ENDING.unpack(data[-TABLE_ENDING.size :])
    start = len(data) - TABLE_ENDING.size - length
    return data[:start], data[start : start + length]


def _write_json(path, text):
    ending = TABLE_ENDING.pack(len(text), google_crc32c.value(text), b"dlimp-table")
    path.write_bytes(_split(path)[0] + text + (ending if path.suffix == ".table" else b""))
