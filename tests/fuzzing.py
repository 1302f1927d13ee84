"""Feeds mutated input to dlimp's own scanners and to its C, and checks each answer.

    python tests/fuzzing.py --seconds 30 --seed 1

Each target takes a `Random` and a scratch folder, and raises on a finding. scripts/fuzz.sh runs
them with the kernels under sanitizers, and the test suite runs a few cases of each.
"""

import argparse
import gzip
import itertools
import tempfile
import time
from pathlib import Path
from random import Random

import numpy as np
import tensorflow as tf
from damages import ABSURD, set_record_length
from factories import feature, noise, raw, record_starts, write_records
from google.protobuf.message import DecodeError

from dlimp import _native
from dlimp._base import references
from dlimp._base.schema import Encoding
from dlimp._formats import fetching
from dlimp._formats.records import framing
from dlimp._formats.records.strip import ImageStripper, MalformedRecordError
from dlimp._media import kernels
from dlimp._media.rendering import Rendering
from dlimp._tf.pipeline import fetch

ID = "0123456789abcdef"
JPEG = b"\xff\xd8\xff"


def mutated(data, random):
    for _ in range(random.randrange(4)):
        start = random.randint(0, len(data))
        stop = start + random.choice([0, 1, 1, 1, 4, len(data)])
        pieces = [b"", random.randbytes(1), b"\xff" * 9 + b"\x01", b"\x80\x00", data[:start][-9:]]
        data = data[:start] + random.choice(pieces) + data[stop:]
    return data


def scanner(random, folder):
    """Finds the records that TensorFlow reads, and calls a file sound only if that does."""
    # The length 0x8B1F begins as a gzip file does.
    sizes = random.choices([0, 1, 12, 300, 0x8B1F], [4, 4, 4, 4, 1], k=random.randrange(5))
    records = [random.randbytes(size) for size in sizes]
    path = write_records(folder / "shard", records)
    if records and random.random() < 0.3:
        start = random.choice(record_starts(path)[:-1])
        set_record_length(path, start, random.choice(ABSURD) % 2**64)
    data = path.read_bytes()
    path.write_bytes(
        mutated(gzip.compress(data, 1, mtime=0) if random.random() < 0.3 else data, random)
    )

    found = framing.scan(str(path))
    assert found.boundaries == sorted(set(found.boundaries))
    if found.compression:
        if not found.is_damaged:
            assert found.boundaries[-1] == len(gzip.decompress(path.read_bytes()))
        return
    assert found.is_damaged == (found.boundaries[-1] != path.stat().st_size)
    with path.open("rb") as file:
        ours = [record for _, record in framing.contents(file, found)]
    assert all(record in [b"", *records] for record in ours)
    stock, theirs = tf.compat.v1.io.tf_record_iterator(str(path)), []
    try:
        theirs.extend(itertools.islice(stock, len(ours) + (not found.is_oversized)))
    except tf.errors.DataLossError:
        assert found.is_damaged or not ours[len(theirs)]
    assert theirs == ours[: len(theirs)]


def stripper(random, folder):
    """Whatever protobuf parses is refused, or comes back whole once its references are resolved."""

    def strings():
        choices = [b"", b"text", JPEG + random.randbytes(random.choice([2, 200])), own_reference]
        return random.choices(choices, k=random.randrange(4))

    def tensor():
        return feature(tf.constant(strings(), tf.string)).bytes_list.value[0]

    own_reference = references.to_range(ID, 0, b"\n")
    kinds = [
        lambda: raw(*strings()),
        lambda: raw(*(tensor() for _ in range(random.randint(1, 2)))),
        lambda: tf.train.Feature(int64_list={"value": [1, -1]}),
        lambda: tf.train.Feature(float_list={"value": [0.5]}),
    ]
    features = {key: random.choice(kinds)() for key in "abc"}
    sound = tf.train.Example(features={"feature": features}).SerializeToString(deterministic=True)
    record, holds_tensors = mutated(sound, random), random.random() < 0.5
    try:
        stripped = ImageStripper(ID, ["c"], holds_tensors).strip(record, 0)
    except MalformedRecordError:
        assert record != sound
        return

    def fetched(string):
        if not references.parse(string):
            return string
        offset, length = int(string[24:36], 16), int(string[36:44], 16)
        assert string == references.to_range(ID, offset, record[offset : offset + length])
        return record[offset : offset + length]

    try:
        expected = _as_loaded(record, holds_tensors, bytes)
    except DecodeError:
        return
    assert _as_loaded(stripped, holds_tensors, fetched) == expected


def _as_loaded(record, holds_tensors, convert):
    loaded = {}
    for key, stored in tf.train.Example.FromString(record).features.feature.items():
        strings = list(stored.bytes_list.value)
        if holds_tensors and len(strings) == 1 and strings[0].startswith(b"\x08\x07\x12"):
            strings = tf.make_tensor_proto(0).FromString(strings[0]).string_val
        numbers = stored.int64_list.SerializeToString(), stored.float_list.SerializeToString()
        loaded[key] = [*map(convert, strings), *numbers]
    return loaded


def fetch_op(random, folder):
    """The native op and its fallback give the same strings, or both name a file."""
    contents, shards = random.randbytes(200), {}
    for number in range(random.randint(1, 3)):
        path = folder / f"shard é %s {number}"
        path.write_bytes(contents[: 150 if random.random() < 0.1 else None])
        is_missing = random.random() < 0.05
        shards[f"{number:016x}"] = fetching.Shard(f"{path}{'x' * is_missing}", len(contents))

    def string():
        start, shard_id = random.randint(0, 201), f"{random.randrange(4):016x}"
        reference = references.to_range(shard_id, start, contents[start:][: random.randrange(60)])
        odd = [b"", b"\0", reference + b"\0", reference.upper(), reference[:24] + b"f" * 28]
        return random.choices([reference, mutated(reference, random), *odd], [60, 2, *[2] * 5])[0]

    shapes = random.choices([(), (0,), (1,), (16,), (17,), (2, 0, 3), (3, 2), (1,) * 9], k=3)
    arrays = [np.array([string() for _ in np.ndindex(s)], object).reshape(s) for s in shapes]
    tensors = [tf.constant(array, tf.string) for array in arrays[: random.randint(1, 3)]]
    outcomes = []
    for resolve in (fetch.resolver(shards), fetch._tf_fallback(shards)):
        try:
            outcomes.append(
                [(r.shape, tf.reshape(r, [-1]).numpy().tolist()) for r in resolve(tensors)]
            )
        except (OSError, tf.errors.OpError) as error:
            assert str(folder) in str(error)
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]


def image_strings(random, folder):
    """The kernels leave a damaged JPEG to Python, or decode it as TensorFlow does."""
    pixels = noise(random.randint(1, 40), random.randint(1, 40), 3, seed=random.randrange(99))
    sound = tf.io.encode_jpeg(pixels, progressive=random.random() < 0.3).numpy()
    strings = [mutated(sound, random) for _ in range(20)]
    out, is_left = np.zeros((20, *pixels.shape), np.uint8), np.ones(20, bool)
    given = kernels.Strings(Rendering(Encoding("uint8")).native, strings, None, is_left)
    kernels.augment_strings([given.job(0, out)], kernels.packed_shards({}))
    for string, image in zip(np.array(strings, object)[~is_left], out[~is_left], strict=True):
        assert (image == (tf.io.decode_jpeg(string, 3).numpy() if string else 0)).all()
    assert kernels.reason_unused() or sound not in np.array(strings, object)[is_left].tolist()


TARGETS = [scanner, stripper, fetch_op, image_strings]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if reason := _native.reason_unused():
        raise SystemExit(f"The fetch op cannot be fuzzed: {reason}.")
    with tempfile.TemporaryDirectory() as scratch:
        for target in TARGETS:
            deadline, case = time.monotonic() + arguments.seconds, 0
            try:
                while time.monotonic() < deadline:
                    target(Random(f"{arguments.seed} {case}"), Path(scratch))
                    case += 1
            finally:
                print(f"{target.__name__}: {case:,} cases passed", flush=True)
