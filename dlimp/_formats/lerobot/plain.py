"""Reads many episodes of one file at once, if their rows and frames are just as declared.

Any other episode is left to `source.read`, which knows what each oddity means.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dlimp._base import episodes, faults
from dlimp._base.keys import INSTRUCTION, RECORDED_INDEX
from dlimp._base.schema import Fields
from dlimp._formats.lerobot import parquet
from dlimp._formats.lerobot.meta import EPISODE_INDEX, Episode, Video
from dlimp._media import clips, packets

# In steps: how far a row or a frame may lie from its time.
_TOLERANCE = 0.1


class PlainReader:
    def __init__(
        self,
        fields: Fields,
        features: Mapping[str, Any],
        fps: float,
        tasks: Mapping[int, str],
        metadata: Mapping[str, np.ndarray],
    ) -> None:
        self._fields, self._features, self._fps, self._tasks = fields, features, fps, tasks
        self._metadata = {key: rows for key, rows in metadata.items() if key in fields}
        self._names = {key: ".".join(one.path) for key, one in fields.items()}
        kinds = {key: features.get(name, {}).get("dtype") for key, name in self._names.items()}
        self._cameras = [key for key in fields if kinds[key] == "video"]
        self._numbers = [k for k in fields.keys() - metadata.keys() if fields[k].dtype != "string"]
        others = fields.keys() - {*self._metadata, *self._cameras, *self._numbers, INSTRUCTION}
        self._is_usable = not others and INSTRUCTION not in features
        self._columns = {self._names[key] for key in self._numbers} | {INSTRUCTION}
        self._columns |= {EPISODE_INDEX, RECORDED_INDEX, "timestamp", "task_index"}

    def read(self, listed: Sequence[Episode]) -> list[Any]:
        """For episodes of one file: the length and the values of each by key, or None."""
        spans = [episode.rows for episode in listed if episode.rows]
        rows = range(min(s.start for s in spans), max(s.stop for s in spans)) if spans else None
        is_near = not rows or len(rows) <= 4 * sum(map(len, spans))
        if not is_near:
            return [found for episode in listed for found in self.read([episode])]
        try:
            if self._is_usable and (len(spans) == len(listed) or len(listed) == 1):
                table = parquet.read_rows(listed[0].table, self._columns, rows)
                columns = {name: parquet.to_numpy(table[name], name) for name in table.column_names}
                return [self._episode(one, columns, rows.start if rows else 0) for one in listed]
        except Exception as error:
            if not faults.is_damage(error):
                raise
        return [None] * len(listed)

    def _episode(self, episode: Episode, columns: Mapping[str, np.ndarray], first: int) -> Any:
        rows = (
            slice(episode.rows.start - first, episode.rows.stop - first)
            if episode.rows
            else slice(None)
        )
        own, length = {name: column[rows] for name, column in columns.items()}, episode.length
        steps = np.arange(length)
        if INSTRUCTION in own or not (
            length and own.keys() >= {EPISODE_INDEX, "timestamp", "task_index"}
        ):
            return None
        if own[EPISODE_INDEX].ravel().tolist() != [episode.number] * length:
            return None
        if own.get(RECORDED_INDEX, steps).ravel().tolist() != steps.tolist():
            return None
        if not self._is_timely(own["timestamp"].ravel(), steps):
            return None
        values: dict[str, Any] = {}
        for key in self._numbers:
            field, column = self._fields[key], own.get(self._names[key])
            if column is None or (column.dtype, column.shape[1:] or field.shape) != (
                field.dtype,
                field.shape,
            ):
                return None
            values[key] = column.reshape(length, *field.shape)
        for key, column in self._metadata.items():
            values[key] = episodes.as_column(self._fields[key].path, column[episode.number]).rows
        if INSTRUCTION in self._fields:
            numbers = own["task_index"].ravel().tolist()
            texts = {number: self._tasks.get(number) for number in {*numbers}}
            if None in texts.values() or (
                episode.tasks and not {*texts.values()} <= {*episode.tasks}
            ):
                return None
            encoded = {n: str(text).encode(errors="surrogateescape") for n, text in texts.items()}
            values[INSTRUCTION] = np.array(list(map(encoded.get, numbers)), object)
        for key in self._cameras:
            values[key] = self._frames(episode.videos[self._names[key]], self._names[key], length)
        return (length, values) if all(values[key] for key in self._cameras) else None

    def _frames(self, video: Video, name: str, length: int) -> Any:
        if not video.path or video.shared_with is not None:
            return None
        index, step, shape = (
            packets.index_of(video.path),
            1 / self._fps,
            self._features[name].get("shape"),
        )
        if isinstance(shape, list) and not (
            index.header.height in shape and index.header.width in shape
        ):
            return None
        stop = min(video.stop + step, video.limit)
        low, high = clips.frames_between(index, video.start - step / 2, stop - step / 2)
        times = index.stamps[low:high] * index.header.tick - video.start
        if high - low not in (length, length + 1) or not self._is_timely(
            times, np.arange(high - low)
        ):
            return None
        return index.stamps[low : low + length], index.checksums_at(slice(low, low + length))

    def _is_timely(self, times: np.ndarray, steps: np.ndarray) -> bool:
        return len(times) == len(steps) and bool(abs(times * self._fps - steps).max() <= _TOLERANCE)
