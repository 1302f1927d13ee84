"""Damages each kind of file in each way, and reads it under a cap on memory and time.

    python tests/damage_campaign.py --rounds 20 --seed 1

A read must give the right data, or an error that says where. A crash or a hang ends the
process, and the last line printed is its cause. The test suite runs part of one round.
"""

import argparse
import contextlib
import faulthandler
import gzip
import io
import itertools
import os
import re
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from random import Random

import numpy as np
import psutil
import tensorflow as tf
from damages import (
    cut,
    flip,
    huge_record_length,
    json_depth,
    json_number,
    json_type,
    record_length,
    remove,
)
from factories import noise

import dlimp as dl
from dlimp._base import notices, trees
from dlimp._cli import main as command

SECONDS = 60
ADDED_ALLOCATION = 6 * 2**30
ADDED_RESIDENT_KB = 2**20

BYTES = [cut, flip, remove]
RECORDS = [*BYTES, record_length]
JSON = [*BYTES, json_number, json_type, json_depth]
STREAMED = ["strict", "skip", "verify"]
LAZY = ["lazy", "lazy skip"]
# The dataset, its files to damage, the ways to damage them, and the ways to read.
TARGETS = [
    ("rlds", "*.tfrecord-*", RECORDS, STREAMED + LAZY),
    ("rlds", "dataset_info.json", JSON, STREAMED + LAZY),
    ("rlds", "features.json", JSON, STREAMED + LAZY),
    ("array_record", "*.array_record-*", BYTES, STREAMED),
    ("records", "*.tfrecord", RECORDS, STREAMED + LAZY),
    ("records", "dlimp-manifest.json", JSON, STREAMED + LAZY),
    ("gzip", "*.gz", BYTES, STREAMED),
    ("index", "*.records", [*RECORDS, huge_record_length], LAZY),
    ("index", "????????????????.json", JSON, LAZY),
    ("table", "frames.table", JSON, ["table", "from_tables", "verify"]),
    ("table", "*.tfrecord", RECORDS, ["table", "from_tables", "verify"]),
    # Only where dlimp scans a file before TensorFlow reads it. See docs/limits.md.
    ("rlds", "*.tfrecord-*", [huge_record_length], ["verify", *LAZY]),
    ("records", "*.tfrecord", [huge_record_length], ["verify"]),
]


def write(kind, folder):
    episodes = [
        {
            "image": noise(3, 8, 8, 3, seed=number),
            "action": np.full((3, 2), number + 1, np.float32),
            "traj_metadata": {"pose": np.full(2, number, np.int64)},
        }
        for number in range(6)
    ]
    options = {"shard_episodes": 3, "workers": 0, "progress": False}
    if kind in ("rlds", "array_record"):
        version = Path(dl.write_rlds(episodes, folder / "data", name="robot", **options))
    else:
        dl.write_tfrecords(episodes, folder / "data", **options)
    if kind == "array_record":
        to_array_record(version)
    for shard in folder.glob("data/*.tfrecord") if kind == "gzip" else ():
        shard.with_suffix(".tfrecord.gz").write_bytes(gzip.compress(shard.read_bytes(), mtime=0))
        shard.unlink()
    if kind == "table":
        load(kind, folder, lazy=True).to_table(folder / "table")


def to_array_record(version):
    from array_record.python.array_record_module import ArrayRecordWriter

    for shard in list(version.glob("*.tfrecord-*")):
        writer = ArrayRecordWriter(str(shard).replace(".tfrecord-", ".array_record-"), "")
        for record in tf.data.TFRecordDataset(str(shard)).as_numpy_iterator():
            writer.write(record)
        writer.close()
        shard.unlink()
    info = version / "dataset_info.json"
    info.write_text(info.read_text().replace('"tfrecord"', '"array_record"'))
    (version / "dlimp-manifest-train.json").unlink()


def load(kind, folder, **options):
    is_rlds = kind in ("rlds", "array_record")
    loader = dl.DLataset.from_rlds if is_rlds else dl.DLataset.from_tfrecords
    return loader(folder / "data", shuffle=False, **options)


def read(kind, folder, way):
    """The frames, each as its keys and values."""
    if way == "table":
        batches = [dl.FrameTable.open(folder / "table")[:]]
    elif way == "from_tables":
        table = dl.FrameTable.open(folder / "table")
        batches = dl.DLataset.from_tables(table, shuffle=False, epochs=1).batch(9)
    else:
        on_error = "skip" if "skip" in way else "raise"
        batches = load(kind, folder, on_error=on_error, lazy="lazy" in way).fetch()
    frames = []
    for batch in batches:
        columns = {trees.join(path): np.asarray(v).tolist() for path, v in trees.leaves(batch)}
        columns = {key: value for key, value in columns.items() if not key.startswith("_")}
        frames += [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
    return frames


def judge(kind, folder, way, expected, file):
    """The outcome, in capitals if it is not allowed."""
    notices.forget()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if way == "verify":
                said, path = io.StringIO(), folder / ("table" if kind == "table" else "data")
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    status = command(["verify", str(path)])
                if status:
                    raise ValueError(said.getvalue())
            frames = read(kind, folder, "table" if kind == "table" and way == "verify" else way)
        except (OSError, ValueError, tf.errors.OpError) as error:
            if way == "verify" and not status:
                return f"MISSED BY VERIFY: {error}"
            is_named = str(folder) in str(error) or file.name in str(error)
            return "named" if is_named else f"UNNAMED: {error!r}"
        except Exception as error:
            return f"UNEXPECTED: {error!r}"
    if file.name == "features.json" and frames:
        # One that lists fewer features is as valid as any other.
        expected = [{key: frame.get(key) for key in frames[0]} for frame in expected]
    if frames == expected:
        return "right"
    is_reported = "skip" in way and any(str(folder) in str(w.message) for w in caught)
    return "skipped" if is_reported and all(f in expected for f in frames) else "WRONG DATA"


def run(root, rounds, seed, only):
    folder, failures = root / "case", 0
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    expected = {}
    for kind in dict.fromkeys(target[0] for target in TARGETS):
        write(kind, folder)
        expected[kind] = read(kind, folder, "strict")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        folder.rename(root / kind)
    cap = psutil.Process().memory_info().data + ADDED_ALLOCATION
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    most_resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + ADDED_RESIDENT_KB

    for number, (kind, glob, damages, ways) in itertools.product(range(rounds), TARGETS):
        for damage in [
            each for each in damages if re.search(only, f"{kind} {glob} {each.__name__}")
        ]:
            random = Random(f"{seed} {number} {kind} {glob} {damage.__name__}")
            shutil.copytree(root / kind, folder)
            if kind == "index":
                load(kind, folder, lazy=True)
            file, way = random.choice(sorted(folder.rglob(glob))), random.choice(ways)
            done = damage(file, random)
            print(f"{kind} {file.name}, {damage.__name__} {done}, {way}: ", end="", flush=True)
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            outcome = judge(kind, folder, way, expected[kind], file)
            if (resident := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > most_resident:
                outcome, most_resident = "TOO MUCH MEMORY", resident
            print(outcome[:600], flush=True)
            failures += outcome[0].isupper()
            shutil.rmtree(folder)
    faulthandler.cancel_dump_traceback_later()
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern, such as 'features.*json_number'")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        count = run(Path(scratch).resolve(), arguments.rounds, arguments.seed, arguments.only)
    print(f"{count} failures")
    sys.exit(bool(count))
