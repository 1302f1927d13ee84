"""The index behind `lazy=True`: for each shard, its records with references in place of images.

`ID.records` is a TFRecord file whose records are the original's length, as 8 bytes, and then the
stripped record. One that was damaged is empty. `STAMP.json` is written last, and ties it
to one state of the shard.
"""

import dataclasses
import json
import os
import struct
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf
from tqdm.auto import tqdm

from dlimp._base import storage
from dlimp._base.storage import as_path, cache_folder, is_remote, open_binary
from dlimp._formats.fetching import KNOWN, Shard
from dlimp._formats.records import digests, framing
from dlimp._formats.records.framing import framed
from dlimp._formats.records.spans import IndexFiles, ReadOptions, RecordFiles, Span, own_spans
from dlimp._formats.records.strip import ImageStripper, MalformedRecordError

VERSION = 1
ORIGINAL_SIZE = struct.Struct("<q")
_SHARDS_AT_ONCE = 4
_RETRY_SECONDS = 0.1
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
    """`opaque_keys` and `holds_tensors` are those of `ImageStripper`."""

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
        return (
            self._folder
            / f"v{VERSION}"
            / storage.digest_of([storage.resolved(path), self._rules])
            / storage.digest_of(storage.stamp(path))
        )

    def _find(self, path: str) -> Indexed | None:
        stem = self._stem(path)
        try:
            note = json.loads(stem.with_suffix(".json").read_bytes())
            facts = note["facts"]
            records = stem.with_name(f"{facts['id']}.records")
            if (
                note["digest"] != storage.digest_of(facts)
                or records.stat().st_size != facts["index_size"]
            ):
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
                    with storage.local_copy(path) as copy:
                        self._build(path, copy, stem)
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

    def _build(self, path: str, copy: str, stem: Path) -> None:
        is_settled = storage.is_settled(storage.stamp(path))
        found = framing.scan(copy)
        if found.compression:
            raise ValueError(
                f"lazy=True needs plain shards, but {path} is compressed. Unpack it with gunzip, "
                "or write the dataset again with dlimp.write_tfrecords."
            )
        storage.remove_partials(str(stem.parent))
        # Named by contents, so that a shard that was only touched takes no file from a running job.
        shard_id, damaged = found.digest, []
        records = stem.with_name(f"{shard_id}.records")
        with storage.creating(str(records)) as file:
            stripper = ImageStripper(shard_id, *self._rules)
            for number, record in enumerate(_stripped(copy, found, stripper)):
                file.write(framed([record]))
                damaged += [] if record else [number]
            storage.sync(file)
        facts = {
            "id": shard_id,
            "size": storage.stamp(path)[0],
            "count": found.record_count,
            "damaged": damaged,
            "index_size": records.stat().st_size,
        }
        note = {
            "format_version": VERSION,
            "path": path,
            "facts": facts,
            "digest": storage.digest_of(facts),
        }
        storage.write_json(str(stem.with_suffix(".json")), {**note, "is_settled": is_settled})
        for other in stem.parent.iterdir():
            if other.suffix in (".records", ".json") and other.stem not in (stem.name, shard_id):
                other.unlink(missing_ok=True)


def _stripped(path: str, found: framing.Framing, stripper: ImageStripper) -> Iterator[bytes]:
    with open_binary(path) as file:
        for offset, record in framing.contents(file, found):
            try:
                stripped = record and ORIGINAL_SIZE.pack(len(record)) + stripper.strip(
                    record, offset
                )
            except MalformedRecordError:
                stripped = b""
            yield stripped
    if found.is_damaged:
        yield b""


def indexed(source: RecordFiles, options: ReadOptions, folder: Any) -> RecordFiles:
    if source.file_format != "tfrecord":
        raise ValueError(
            f"lazy=True needs TFRecord shards, but {source.spans[0].path} is in the format "
            f"{source.file_format}, which holds no plain byte ranges. Convert the dataset with "
            "`dlimp convert rlds INPUT OUTPUT --format rlds`."
        )
    spans = own_spans(source, options)
    paths: Collection[str] = dict.fromkeys(span.path for span in spans)
    if options.skips:
        paths = [path for path in paths if storage.exists(path)]
    found = Index(folder, source.opaque_keys, source.holds_tensors).ensure(list(paths))
    if not options.skips:
        for span in spans:
            _require_whole(span, found[span.path])
    KNOWN.update({os.fsencode(e.records_path): {e.shard_id: e.shard} for e in found.values()})
    index_files = IndexFiles(
        paths={path: entry.records_path for path, entry in found.items()},
        shards={entry.shard_id: entry.shard for entry in found.values()},
        unwrap=_unwrap,
    )
    return dataclasses.replace(source, index_files=index_files)


def _require_whole(span: Span, entry: Indexed) -> None:
    lost = [number for number in entry.damaged if span.start <= number < span.stop]
    if entry.count < span.stop:
        lost.append(entry.count)
    if lost:
        raise ValueError(
            f"Record {lost[0]} of {span.path} cannot be read: the file is damaged or cut short. "
            "Restore the file, or pass on_error='skip'."
        )


def _unwrap(stored: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.io.decode_raw(tf.strings.substr(stored, 0, ORIGINAL_SIZE.size), tf.int64)
    return tf.strings.substr(stored, ORIGINAL_SIZE.size, -1), tf.reshape(size, [])
