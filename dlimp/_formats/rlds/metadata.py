"""The features and shards of a TFDS dataset, from its builder or its folder."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dlimp._base import storage
from dlimp._base.buckets import BucketError
from dlimp._base.limits import MAX_SHARD_EPISODES
from dlimp._base.storage import FEATURES_FILE, INFO_FILE, as_path, is_path, names_in, read_json
from dlimp._formats.records import containers
from dlimp._formats.records.spans import Span
from dlimp._formats.rlds.features import Feature, list_fields
from dlimp._formats.rlds.folders import find_version_folder, read_info
from dlimp._formats.rlds.tfds import tfds


@dataclass(frozen=True)
class Metadata:
    folder: str
    features: Any
    splits: Any
    file_format: str
    # Whether the shard names in `splits` are relative to `folder`.
    is_relative: bool = False

    def spans(self, split: Any) -> list[Span]:
        available = f"The splits are {sorted(self.splits)}."
        try:
            instructions = self.splits[split].file_instructions
        except NotImplementedError:
            raise ValueError(
                f"TFDS cannot slice 'all', as {split!r} asks. Slice each split, as in "
                f"{'+'.join(f'{name}[:50%]' for name in sorted(self.splits))!r}."
            ) from None
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.folder} has no split {split!r}. {available} ({error})"
            ) from error
        spans = [
            Span(
                self._locate(part.filename),
                part.skip,
                part.skip + part.take,
                part.examples_in_shard,
            )
            for part in instructions
            if part.take
        ]
        if not spans:
            raise ValueError(f"Split {split!r} of {self.folder} has no episodes. {available}")
        return spans

    def fields(self) -> list[Feature]:
        fields = list_fields(self.features)
        if not any(field.is_step for field in fields):
            raise ValueError(f"{self.folder} is not an RLDS dataset: it has no `steps` feature.")
        return fields

    def bytes_per_episode(self) -> int:
        splits = self.splits.values()
        return sum(s.num_bytes for s in splits) // sum(s.num_examples for s in splits)

    def _locate(self, filename: str) -> str:
        return os.path.join(self.folder, filename) if self.is_relative else os.fspath(filename)


def read_metadata(builder_or_path: Any) -> Metadata:
    if is_path(builder_or_path):
        return _from_folder(find_version_folder(as_path(builder_or_path)))
    if not hasattr(builder_or_path, "info"):
        raise TypeError(f"from_rlds takes a TFDS builder or a path. Got {builder_or_path!r}.")
    info, folder = builder_or_path.info, os.fspath(builder_or_path.data_dir)
    if not info.splits:
        raise FileNotFoundError(f"{folder} holds no data. Call download_and_prepare() first.")
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in containers.FORMATS and getattr(info, "alternative_file_formats", None):
        file_format, splits = _read_splits(folder)
        return Metadata(folder, info.features, splits, file_format, is_relative=True)
    return Metadata(folder, info.features, info.splits, file_format)


def require_shards(spans: list[Span]) -> None:
    present = {
        os.path.join(folder, name)
        for folder in {os.path.dirname(span.path) for span in spans}
        if storage.is_folder(folder)
        for name in names_in(folder)
    }
    missing = sorted({span.path for span in spans} - present)
    if missing:
        raise FileNotFoundError(
            f"{len(missing)} shard(s) are missing: {', '.join(missing[:5])}. Finish the download, "
            "ask for a smaller slice of the split, or pass on_error='skip'."
        )


def _from_folder(folder: str) -> Metadata:
    """Not builder_from_directory, which takes few URL schemes and imports what a file names."""
    features = read_json(folder, FEATURES_FILE)
    file_format, by_name = _read_splits(folder)
    with _blaming(folder, FEATURES_FILE):
        class_names = list(_class_names(features))
    for class_name in class_names:
        module = class_name.rpartition(".")[0]
        if (
            not module.startswith("tensorflow_datasets.core.features.")
            and module not in sys.modules
        ):
            raise ValueError(
                f"features.json in {folder} names the class {class_name}. "
                f"If you trust it, import {module} before loading the dataset."
            )
    with _blaming(folder, FEATURES_FILE):
        connector = tfds.features.FeatureConnector.from_json(features)
        if not isinstance(connector, tfds.features.FeaturesDict):
            raise ValueError("it holds no dict of features.")
        for field in list_fields(connector):
            field.require_within_limits()
    return Metadata(folder, connector, by_name, file_format, is_relative=True)


def _read_splits(folder: str) -> tuple[str, Any]:
    """The format of the shards to read, and the splits in that format."""
    info = read_info(folder)
    with _blaming(folder, INFO_FILE):
        listed = [info.get("fileFormat", "tfrecord"), *info.get("alternativeFileFormats", [])]
        readable = [name for name in listed if name in containers.FORMATS] or listed
        # People download only one of the formats on offer.
        names = names_in(folder) if readable[1:] else []
        file_format = next((f for f in readable if any(f".{f}" in n for n in names)), readable[0])
        containers.require_format(file_format)
        splits = [_split_info(split, info["name"], file_format) for split in info.get("splits", [])]
        for split in splits:
            _require_counts(split, folder, file_format)
        return file_format, tfds.core.SplitDict(splits)


@contextlib.contextmanager
def _blaming(folder: str, name: str) -> Iterator[None]:
    """TFDS meets a bad file with errors of every type."""
    try:
        yield
    except (BucketError, ImportError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"The metadata in {folder} is not valid: {name}: {cause}") from error


def _require_counts(split: Any, folder: str, file_format: str) -> None:
    if not split.shard_lengths:
        return
    for name, count in zip(split.filenames, split.shard_lengths, strict=True):
        # A shard that is counted as empty would never be opened.
        is_hidden = not count and containers.count_records(os.path.join(folder, name), file_format)
        if is_hidden or not 0 <= count <= MAX_SHARD_EPISODES:
            raise ValueError(f"it counts {count} episodes in {name}, which cannot be right.")


def _split_info(split: dict[str, Any], dataset_name: str, file_format: str) -> Any:
    template = tfds.core.ShardedFileTemplate(
        data_dir=".",
        template=split.get("filepathTemplate") or "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        dataset_name=dataset_name,
        split=split["name"],
        filetype_suffix=file_format,
    )
    return tfds.core.SplitInfo(
        name=split["name"],
        shard_lengths=[int(length) for length in split.get("shardLengths", [])],
        num_bytes=int(split.get("numBytes", 0)),
        filename_template=template,
    )


def _class_names(node: Any) -> Iterator[str]:
    """Every class that TFDS would look up, in the current layout of the file and the older one."""
    if isinstance(node, str) and node.lstrip().startswith("{"):
        # Older files nest JSON inside strings.
        with contextlib.suppress(ValueError):
            node = json.loads(node)
    if isinstance(node, dict):
        for key, value in node.items():
            if key in ("pythonClassName", "python_class_name", "type") and isinstance(value, str):
                yield value
            else:
                yield from _class_names(value)
