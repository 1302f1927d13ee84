"""What the sinks of RLDS and TFRecords share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from dlimp._base.episodes import Column, Episode
from dlimp._base.keys import RECORDED_INDEX, Key
from dlimp._base.schema import Field, Fields, Schema
from dlimp._media import images


class RecordSink:
    """Its records depend on nothing but their episode, so it is its own `RecordFormat`."""

    video, image_format = None, "jpeg"

    def record_format(self, about: Schema, videos: Callable[[], Mapping[Key, str]] = dict) -> Any:
        return self

    def settings(self) -> Any:
        return type(self).__name__

    def complete(self, episode: Episode) -> Episode:
        """The loaders find gaps in `frame_index`, so it takes those that only the times showed."""
        steps = episode.gapped_steps

        def with_gaps(column: Column) -> Column:
            rows = column.rows
            is_numbering = column.path == (RECORDED_INDEX,) and rows.dtype.kind in "iu"
            if steps is None or not is_numbering or rows.size != len(steps):
                return column
            return replace(
                column, rows=(rows.flat[0] + steps).astype(rows.dtype).reshape(rows.shape)
            )

        return replace(episode, columns=list(map(with_gaps, episode.columns)))

    def encode_images(self, column: Column, options: images.ImageOptions) -> tuple[Column, Field]:
        rows, field = images.encode(column, options)
        return replace(column, rows=rows), field

    def advice(self, fields: Fields, splits: Collection[str]) -> list[str]:
        return []
