"""An RLDS dataset as a source of episodes, with its splits."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from dlimp._base import storage, trees
from dlimp._base.keys import Key
from dlimp._base.schema import Encoding, Schema
from dlimp._base.sources import Options, Splits
from dlimp._formats.finding import report_missing
from dlimp._formats.records import containers, manifest
from dlimp._formats.records.source import Handles, Parser, read
from dlimp._formats.records.spans import numbered
from dlimp._formats.rlds.features import Feature, parse_fields
from dlimp._formats.rlds.folders import read_info
from dlimp._formats.rlds.metadata import read_metadata

__all__ = ["describe", "find", "handles_of", "identities", "read"]


def find(root: str, options: Options) -> Splits:
    splits: Splits = {}
    for split in [name for name, info in read_metadata(root).splits.items() if info.num_examples]:
        handles = handles_of(root, split)
        containers.require_credible(handles.spans, handles.parser.file_format)
        absent = [path for path in handles.paths if not storage.exists(path)]
        report_missing("shards", absent, "leave out their episodes", skip=options.skip_missing)
        splits[split] = Handles([s for s in handles.spans if s.path not in absent], handles.parser)
    return splits


def handles_of(root: str, split: str) -> Handles:
    parser = _Parser(root)
    splits = parser.metadata.splits
    is_empty = split in splits and not splits[split].num_examples
    return Handles([] if is_empty else numbered(parser.metadata.spans(split)), parser)


def describe(root: str, handles: Any) -> Schema:
    info = read_info(handles.parser.metadata.folder)
    texts = {key: text for key, text in info.items() if key in ("description", "citation")}
    about = manifest.read_about(_manifests(handles)) | texts
    return replace(Schema.from_about(about), fields=handles.parser.fields)


def identities(root: str, handles: Any) -> list[str]:
    return manifest.identities_of(handles, _manifests(handles))


def _manifests(handles: Any) -> list[str]:
    metadata = handles.parser.metadata
    return [os.path.join(metadata.folder, manifest.name_for_split(s)) for s in metadata.splits]


class _Parser(Parser):
    def __init__(self, root: str) -> None:
        self.metadata = read_metadata(root)
        super().__init__(self.metadata.file_format)
        self._stamp = str(storage.stamp(os.path.join(self.metadata.folder, storage.FEATURES_FILE)))
        self._features: dict[Key, Feature] = {}
        for feature in self.metadata.fields():
            try:
                feature.parse_specs()
                self._features[feature.path] = feature
            except ValueError as error:
                self.unreadable[feature.path] = f"{error} Leave it out with keys=."

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.metadata.folder, self._stamp)

    def parse(self, record: tf.Tensor, where: tf.Tensor) -> dict[Key, Any]:
        values, length = parse_fields(record, where, list(self._features.values()), True)
        with tf.control_dependencies([length]):
            return {
                (*path, *rest[1:]): tf.identity(
                    part if self._features[path].is_step else tf.expand_dims(part, 0)
                )
                for path, value in values.items()
                for rest, part in trees.leaves({"": value})
            }

    def stored_keys(self, path: Key) -> Sequence[str]:
        return list(self._feature(path).parse_specs())

    def encoding(self, path: Key) -> Encoding | None:
        return self._feature(path).encoding

    def _feature(self, path: Key) -> Feature:
        """One that is stored in parts gives a value for each."""
        return self._features.get(path) or self._features[path[:-1]]


@functools.lru_cache(maxsize=4)
def _reopened(folder: str, stamp: str) -> _Parser:
    """Once in each worker, though every handle brings it."""
    return _Parser(folder)
