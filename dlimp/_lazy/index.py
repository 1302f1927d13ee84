"""The index behind `lazy=True`: for each shard, its records with references in place of images.

`ID.records` is a TFRecord file whose records are the original's length, as 8 bytes, and then the
slimmed record. One that was damaged is empty. `STAMP.json` is written last, and ties it
to one state of the shard.
"""

import dataclasses
import hashlib
import json
import os
import socket
import struct
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf
from tqdm.auto import tqdm

from dlimp._formats import digests, framing
from dlimp._formats.paths import as_path, cache_folder, is_remote
from dlimp._formats.record_bytes import framed
from dlimp._formats.storage import open_binary
from dlimp._lazy.references import Shard
from dlimp._lazy.slim import MalformedRecordError, Slimmer

VERSION = 1
ORIGINAL_SIZE = struct.Struct("<q")
_SHARDS_AT_ONCE = 4
_RETRY_SECONDS = 0.1
# The coarsest tick of a file system's clock. A second change within one leaves the same stamp.
_TICK_SECONDS = 2
_NOT_A_NOTE = (ValueError, KeyError, TypeError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Indexed:
    shard_id: str
    shard: Shard
    records_path: str
    # The number of records that could be told apart, and those among them that are damaged.
    count: int
    damaged: list[int]


def index_folder(given: Any) -> Path:
    folder = os.path.join(cache_folder(), "index") if given is None else as_path(given)
    if is_remote(folder):
        raise ValueError(f"index_dir must be a local or mounted folder. Got {folder}.")
    return Path(folder)


class Index:
    """`opaque_keys` and `holds_tensors` are those of `Slimmer`."""

    def __init__(self, folder: Any, opaque_keys: Collection[str], holds_tensors: bool) -> None:
        self._folder = index_folder(folder)
        self._rules = (sorted(opaque_keys), holds_tensors)

    def ensure(self, paths: Sequence[str]) -> dict[str, Indexed]:
        """Scans those of `paths` whose index is missing or out of date."""
        pool = ThreadPoolExecutor(_SHARDS_AT_ONCE)
        try:
            found = dict(zip(paths, pool.map(self._find, paths), strict=True))
            missing = [path for path, indexed in found.items() if indexed is None]
            with tqdm(total=len(missing), desc="Indexing", unit="shard", delay=1) as bar:
                while missing:
                    built = pool.map(self._build_unless_locked, missing)
                    for path, indexed in zip(missing, built, strict=True):
                        found[path] = indexed
                        bar.update(indexed is not None)
                    # Other processes have the rest. Only this thread can be woken by Ctrl-C.
                    if missing := [path for path in missing if found[path] is None]:
                        time.sleep(_RETRY_SECONDS)
        finally:
            pool.shutdown(cancel_futures=True)
        return {path: indexed for path, indexed in found.items() if indexed}

    def _stem(self, path: str) -> Path:
        """A folder for each shard, and in it a name for each state of the shard."""
        real = path if is_remote(path) else os.path.realpath(path)
        return self._folder / f"v{VERSION}" / _digest([real, self._rules]) / _digest(_stamp(path))

    def _find(self, path: str) -> Indexed | None:
        stem = self._stem(path)
        try:
            note = json.loads(stem.with_suffix(".json").read_bytes())
            facts = note["facts"]
            records = stem.with_name(f"{facts['id']}.records")
            if note["digest"] != _digest(facts) or records.stat().st_size != facts["index_size"]:
                return None
            if framing.scan(str(records)).is_damaged:
                return None
            is_settled = note.get("is_settled")
            if not is_settled and digests.of_shards([path])[0] not in (None, facts["id"]):
                return None
        except (FileNotFoundError, NotADirectoryError, *_NOT_A_NOTE):
            return None
        shard = Shard(path, facts["size"])
        return Indexed(facts["id"], shard, str(records), facts["count"], facts["damaged"])

    def _build_unless_locked(self, path: str) -> Indexed | None:
        stem = self._stem(path)
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(stem.parent / "lock", timeout=0):
                if self._find(path) is None:
                    self._build(path, stem)
        except filelock.Timeout:
            return None
        except OSError as error:
            raise OSError(
                f"{path} could not be indexed in {self._folder}: {error}. If the fault is with "
                "that folder, name another with index_dir=."
            ) from error
        indexed = self._find(path)
        if indexed is None:
            raise OSError(f"{path} changed while it was indexed. Wait until it is written.")
        return indexed

    def _build(self, path: str, stem: Path) -> None:
        is_settled = max(_stamp(path)[1:]) / 1e9 + _TICK_SECONDS < time.time()
        found = framing.scan(path)
        if found.compression:
            raise ValueError(
                f"lazy=True needs plain shards, but {path} is compressed. Unpack it with gunzip, "
                "or write the dataset again with dlimp.write_tfrecords."
            )
        shard_id = found.digest
        # Named by host, since some cluster file systems lock only within one.
        draft, damaged = stem.with_name(f"draft-{socket.gethostname()}"), []
        with draft.open("wb") as file:
            for number, record in enumerate(_slimmed(path, found, Slimmer(shard_id, *self._rules))):
                file.write(framed([record]))
                damaged += [] if record else [number]
            _flush(file)
        facts = {
            "id": shard_id,
            "size": tf.io.gfile.stat(path).length,
            "count": found.record_count,
            "damaged": damaged,
            "index_size": draft.stat().st_size,
        }
        # Named by contents, so that a shard that was only touched takes no file from a running job.
        draft.replace(stem.with_name(f"{shard_id}.records"))
        note = {"format_version": VERSION, "path": path, "facts": facts, "digest": _digest(facts)}
        draft.write_text(json.dumps({**note, "is_settled": is_settled}))
        draft.replace(stem.with_suffix(".json"))
        for other in stem.parent.iterdir():
            if other.suffix in (".records", ".json") and other.stem not in (stem.name, shard_id):
                other.unlink(missing_ok=True)


def _slimmed(path: str, found: framing.Framing, slimmer: Slimmer) -> Iterator[bytes]:
    with open_binary(path) as file:
        for offset, record in framing.contents(file, found):
            try:
                slim = record and ORIGINAL_SIZE.pack(len(record)) + slimmer.slim(record, offset)
            except MalformedRecordError:
                slim = b""
            yield slim
    if found.is_damaged:
        yield b""


def _stamp(path: str) -> list[int]:
    if is_remote(path):
        remote = tf.io.gfile.stat(path)
        return [remote.length, remote.mtime_nsec]
    local = os.stat(path)
    # Copying tools set the time of modification back, but cannot set that of the last change.
    return [local.st_size, local.st_mtime_ns, local.st_ctime_ns]


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _flush(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())
