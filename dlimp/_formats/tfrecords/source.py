"""A folder of TFRecords as a source of episodes, with a subfolder for each split or without."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from dlimp._base.keys import Key
from dlimp._base.schema import Schema
from dlimp._base.sources import Options, Splits
from dlimp._formats.records import containers, manifest
from dlimp._formats.records.source import Handles, Parser, read
from dlimp._formats.records.spans import Span, numbered
from dlimp._formats.tfrecords import features
from dlimp._formats.tfrecords.files import list_spans, split_folders

__all__ = ["describe", "find", "handles_of", "identities", "read"]


def find(root: str, options: Options) -> Splits:
    folders = {name: os.path.join(root, name) for name in split_folders(root)} or {"train": root}
    return {name: handles_of(list_spans(folder)[0]) for name, folder in folders.items()}


def handles_of(spans: Sequence[Span]) -> Handles:
    return Handles(numbered(spans), _Parser(tuple(_first_features(spans).items())))


def describe(root: str, handles: Any) -> Schema:
    about = manifest.read_about(_manifests(handles))
    return replace(Schema.from_about(about), fields=handles.parser.fields)


def identities(root: str, handles: Any) -> list[str]:
    return manifest.identities_of(handles, _manifests(handles))


def _manifests(handles: Handles) -> list[str]:
    folders = dict.fromkeys(map(os.path.dirname, handles.paths))
    return [os.path.join(folder, manifest.NAME) for folder in folders]


def _first_features(spans: Sequence[Span]) -> dict[str, features.Feature]:
    """As in the loader, the first readable record sets them."""
    containers.require_credible(spans, "tfrecord")
    for span in spans:
        for record in map(
            containers.open_records(span.path, "tfrecord"), range(span.start, span.stop)
        ):
            with contextlib.suppress(ValueError):
                if found := features.describe(record, span.path):
                    return {key: replace(one, first_string=b"") for key, one in found.items()}
    return {}


class _Parser(Parser):
    def __init__(self, known: tuple[tuple[str, features.Feature], ...]) -> None:
        super().__init__("tfrecord")
        self._known = known
        if not known:
            self.unreadable["",] = "the record is not a tf.train.Example with fields."

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._known,)

    def parse(self, record: tf.Tensor, where: tf.Tensor) -> dict[Key, Any]:
        if not self._known:
            return {}
        values, _ = features.parse(record, where, dict(self._known), refuse_others=True)
        return {tuple(key.split("/")): value for key, value in sorted(values.items())}

    def stored_keys(self, path: Key) -> Sequence[str]:
        return ["/".join(path)]


@functools.lru_cache(maxsize=4)
def _reopened(known: Any) -> _Parser:
    """Once in each worker, though every handle brings it."""
    return _Parser(known)
