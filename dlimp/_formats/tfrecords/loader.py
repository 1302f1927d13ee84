"""The loader behind `from_tfrecords`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from dlimp._base import trees
from dlimp._base.keys import FRAME_INDEX, RECORDED_INDEX, RESERVED, is_selected, read_globs, select
from dlimp._base.schema import Encoding
from dlimp._base.storage import is_bucket
from dlimp._base.trees import Tree
from dlimp._formats.records import containers, stream
from dlimp._formats.records.spans import ReadOptions, RecordFiles, Span, as_columns, episode_count
from dlimp._formats.tfrecords import features as schema
from dlimp._formats.tfrecords.files import list_spans
from dlimp._tf.graph import without_autograph

_SAMPLED_IN_A_BUCKET = 8


def load(
    dir_or_paths: Any,
    keys: str | Iterable[str] | None,
    options: ReadOptions,
    *,
    nests: bool = False,
) -> tuple[tf.data.Dataset, dict[str, Encoding | None]]:
    """The trajectories, and what the images under each key decode to."""
    spans, total_bytes = list_spans(dir_or_paths)
    if options.skips:
        containers.require_credible(spans, "tfrecord")
    samples = _sample_fields(spans, options.skips)
    first_path, fields = next(samples, ("", {}))
    if not fields:
        paths = ", ".join(span.path for span in spans[:5])
        raise ValueError(f"No record with fields can be read from {paths}.")
    globs = read_globs(keys)
    selected = select([*fields, *RESERVED], globs) - set(RESERVED)
    # Windows need its gaps, whichever keys are chosen.
    numbering = fields.keys() & {RECORDED_INDEX}
    wanted = {*selected, *numbering, *schema.timing_keys(fields, selected)}
    parsed = {key: fields[key] for key in sorted(wanted)}

    encodings = {key: fields[key].encoding(key) for key in selected}
    for path, others in samples:
        others = {key: others[key] for key in others if key in parsed or is_selected(key, globs)}
        if not options.skips:
            schema.require_same(others, path, parsed, first_path)
        # A camera can be missing from the first episodes.
        for key in selected & set(others):
            encodings[key] = encodings[key] or others[key].encoding(key)

    def parse(record: tf.Tensor, where: tf.Tensor) -> tuple[Tree, tf.Tensor]:
        values, length = schema.parse(record, where, parsed, refuse_others=keys is None)
        paths = {key: tuple(key.split("/")) if nests else (key,) for key in sorted(selected)}
        paths |= dict.fromkeys(numbering - selected, (FRAME_INDEX,))
        return trees.nest((path, values[key]) for key, path in paths.items()), length

    size = total_bytes // episode_count(spans)
    source = RecordFiles(spans, "tfrecord", size, parse, holds_tensors=True)
    return stream.trajectories(source, options), encodings


def _sample_fields(
    spans: Sequence[Span], skip_faults: bool
) -> Iterator[tuple[str, dict[str, schema.Feature]]]:
    """The path and fields of each file's first readable record."""
    if any(is_bucket(span.path) for span in spans):
        # Every record is checked as it is read, so this only loses an early warning.
        spans = [span for span in spans if span.stop]
        spans = spans[:: len(spans) // _SAMPLED_IN_A_BUCKET + 1]
    read = containers.reader_for("tfrecord", [span.path for span in spans], salvage=True)

    @without_autograph
    def first_record(span: Span) -> tf.data.Dataset:
        records = read(span, span.stop).filter(without_autograph(lambda _, record: record != ""))
        return tf.data.Dataset.zip((tf.data.Dataset.from_tensors(span.path), records.take(1)))

    files = tf.data.Dataset.from_tensor_slices(as_columns(spans))
    for path, (_, record) in files.flat_map(first_record).as_numpy_iterator():
        try:
            yield path.decode(), schema.describe(record, path.decode())
        except ValueError:
            if not skip_faults:
                raise
