"""Turns a loader's source into one that reads its index."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from dlimp._formats.source import ReadOptions, Source, StandIns, own_spans
from dlimp._formats.span import Span
from dlimp._lazy.fetch import INDEXED
from dlimp._lazy.index import ORIGINAL_SIZE, Index, Indexed


def indexed(source: Source, options: ReadOptions, folder: Any) -> Source:
    if source.file_format != "tfrecord":
        raise ValueError(
            f"lazy=True needs TFRecord shards, but {source.spans[0].path} is in the format "
            f"{source.file_format}, which holds no plain byte ranges. Convert the dataset with "
            "`dlimp convert rlds INPUT OUTPUT --format rlds`."
        )
    spans = own_spans(source, options)
    paths: Collection[str] = dict.fromkeys(span.path for span in spans)
    if options.skips:
        paths = [path for path in paths if tf.io.gfile.exists(path)]
    found = Index(folder, source.opaque_keys, source.holds_tensors).ensure(list(paths))
    if not options.skips:
        for span in spans:
            _require_whole(span, found[span.path])
    INDEXED.update({os.fsencode(e.records_path): (e.shard_id, e.shard) for e in found.values()})
    stand_ins = StandIns(
        paths={path: entry.records_path for path, entry in found.items()},
        shards={entry.shard_id: entry.shard for entry in found.values()},
        unwrap=_unwrap,
    )
    return dataclasses.replace(source, stand_ins=stand_ins)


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
