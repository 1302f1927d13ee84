"""Shows tables as a LeRobot dataset, for trainers that take one. Needs PyTorch, and not LeRobot.

dataset = dlimp.lerobot.Dataset(table, delta_timestamps={"action": [t / 30 for t in range(50)]})
"""

import contextlib
import functools
import glob
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dlimp._base.keys import INSTRUCTION, MASK
from dlimp._base.notices import warn_once
from dlimp._base.trees import Tree
from dlimp._lerobot import views
from dlimp._lerobot.meta import LANGUAGE, Meta
from dlimp._media.augmentation import as_pair
from dlimp._recipe.recipe import Recipe
from dlimp._table.frame_table import FrameTable
from dlimp._table.loader import Loader
from dlimp._table.sampling import read_tables
from dlimp._table.sequence import EndToEnd

__all__ = ["Dataset"]

# In seconds, as in LeRobot.
_TOLERANCE = 1e-4
# A sampler lists all indices in each epoch, so weights add no more than these to a small dataset.
_MOST_ADDED = 2**24


class Dataset(torch.utils.data.Dataset):
    """Items as LeRobot's trainer gets them: flat, with uint8 `[3, H, W]` cameras and `KEY_is_pad`.

    It can be pickled, and a `DataLoader` gathers each batch at once. With any kind of weights, a
    frame has as many indices as its share asks for, and at least one, so shuffle them evenly.

    Args:
        tables: One table, or several. The keys that a policy uses must be alike in all.
        delta_timestamps: By dotted key, the times of its window in seconds, as in LeRobot.
        image_transforms: A function of each colour camera's tensor.
        weights: Each table's share of the items. By default in proportion to their sizes.
        rate: The steps a second of the windows, and so `meta.fps`. By default the first table's.
        resize: A size to give every camera as it is read, as torchvision's `resize` would.
        interpolate: As for `Loader`, with dotted keys.
        where: As for `Loader`, and so are `frame_weights` and `balance`.

    Attributes:
        meta: What LeRobot's has, such as `fps`, `features`, `camera_keys`, `episodes` and `stats`.
        tasks: The text of each `task_index`, as openpi wants it.
    """

    # The tables are the whole dataset, so choose episodes with `FrameTable.from_path`.
    episodes = absolute_to_relative_idx = None

    def __init__(
        self,
        tables: FrameTable | Sequence[FrameTable],
        *,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None = None,
        weights: Sequence[float] | None = None,
        rate: float | None = None,
        resize: Any = None,
        interpolate: Any = None,
        where: str | None = None,
        frame_weights: str | None = None,
        balance: str | None = None,
    ) -> None:
        tables, self.image_transforms = read_tables(tables), image_transforms
        by = {"where": where, "frame_weights": frame_weights, "balance": balance}
        self._views, self.tasks = views.shown(tables, [key for key in by.values() if key])
        self._drawing: dict[str, Any] = {"weights": weights, **by}
        self._size = resize and tuple(as_pair(resize))
        shapes = self._shapes()
        fps = rate or tables[0].fps or 1
        self.meta = Meta(
            self._views, self.tasks, fps, shapes, functools.partial(self._loader, seed=0)
        )
        self._timing: dict[str, Any] = {"rate": rate, "interpolate": interpolate}
        self._set_windows(delta_timestamps)
        self._number_frames()

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return self.meta.total_episodes

    def __len__(self) -> int:
        return int(self.meta.bounds[-1])

    def __getitem__(self, index: Any) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[dict[str, Any]]:
        positions = np.array(list(map(operator.index, indices)), np.int64)
        for index in positions[(positions < -len(self)) | (positions >= len(self))][:1]:
            raise IndexError(f"Item {index} is outside a dataset of {len(self)}.")
        if not len(positions):
            return []
        positions %= len(self)
        frames = positions if self._ends is None else self._ends.searchsorted(positions, "right")
        batch = self._flat(self._indexed._batching.at(self._sequence, frames))
        items = [{key: value[n] for key, value in batch.items()} for n in range(len(positions))]
        for item in items:
            for key in self._colours() if self.image_transforms else ():
                item[key] = self.image_transforms(item[key])  # type: ignore[misc]
            item |= {key: json.loads(item[key] or "[]") or [] for key in LANGUAGE if key in item}
        return items

    def _colours(self) -> list[str]:
        return [key for key in self.meta.camera_keys if key not in self.meta.depth_keys]

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each feature. Text under `observation` is none, since a policy would normalise it."""
        shapes = {}
        for name in self._keys:
            columns: Any = [own for view in self._views if (own := view._column(name))]
            column = columns[0]
            if views.is_camera(column):
                found = {_shape_of_images(one, self._size) for one in columns}
                if len(found) > 1:
                    raise ValueError(f"Camera {name!r} has the shapes {sorted(found)}. Resize it.")
                shapes[name] = found.pop()
            elif not (column.holds_strings and name.startswith(("observation", "action"))):
                shapes[name] = column.shape
        return shapes

    @functools.cached_property
    def _keys(self) -> list[str]:
        """Those of an item, but for its masks."""
        hidden = {INSTRUCTION, views.TASK}
        keys = (column.path[0] for column in self._views[0]._columns)
        return [key for key in keys if key not in hidden and key[0] != "_" and "/" not in key]

    def _set_windows(self, delta_timestamps: Mapping[str, Sequence[float]] | None) -> None:
        fps, rates = self.meta.fps, [view.fps for view in self._views]
        self._window = {}
        for key, times in (delta_timestamps or {}).items():
            steps = np.rint(np.multiply(list(times), fps)).astype(int)
            if key not in self._keys:
                raise ValueError(f"delta_timestamps has {key!r}, but the keys are {self._keys}.")
            if not (rates[0] or self._timing["rate"]) and not np.array_equal(steps, list(times)):
                raise ValueError("delta_timestamps needs a frame rate. Set it: `table.fps = 10`.")
            if not np.allclose(steps / fps, list(times), 0, _TOLERANCE):
                raise ValueError(
                    f"The delta_timestamps of {key!r} must be multiples of 1/{fps:g} s. Make them "
                    "from meta.fps, or give the dataset another rate."
                )
            self._window[glob.escape(key)] = steps
        if self._window and len({*rates}) > 1 and not self._timing["rate"]:
            warn_once(
                f"The datasets have {rates} steps a second, so their windows take the nearest "
                f"steps at {fps:g}. Say which rate you want. Delta actions change with it."
            )
            self._timing["rate"] = fps
        self._indexed = self._loader(2**30, seed=0, **self._windowed())

    def _number_frames(self) -> None:
        """The indices of a frame, and so those of an episode, lie together."""
        sequence, spec = self._indexed._sampling.sequence, self._indexed._sampling.spec
        self._sequence = EndToEnd(**vars(replace(sequence, sizes=spec.sizes, frame_weights=[])))
        bounds, counts = [np.zeros(1, int)], []
        for n, view in enumerate(self._views):
            ranks, ends = np.arange(spec.sizes[n]), view._starts[1:]
            bounds.append(
                bounds[-1][-1]
                + (spec.marks[n].rows(ranks).searchsorted(ends) if spec.marks else ends)
            )
            if sequence.frame_weights or (self._drawing["weights"] is not None and self._views[1:]):
                own = sequence.frame_weights[n].of_ranks(ranks) if sequence.frame_weights else 1.0
                share = float(sequence.weights[n]) / sequence.sizes[n]
                counts.append(np.broadcast_to(own * share, len(ranks)))
        self.meta.bounds, self._ends = np.concatenate(bounds), None
        if counts:
            shares = np.concatenate(counts, dtype=float)
            needed, most = shares.sum() / shares[shares > 0].min(), 4 * len(shares) + _MOST_ADDED
            if needed > most:
                warn_once(
                    "These weights differ so much that some rare frames get no index. Use a Loader."
                )
            self._ends = (shares.cumsum() * (min(needed, most) / shares.sum()) + 0.5).astype(int)
            self.meta.bounds = np.append(0, self._ends)[self.meta.bounds]

    def _windowed(self) -> dict[str, Any]:
        return {"window": self._window, **self._timing} if self._window else {}

    def _loader(self, batch_size: int, **options: Any) -> Loader:
        cameras = {views.name_of(c) for c in self._views[0]._columns if views.is_camera(c)}
        images = {"size": self._size, "method": "bilinear", "match": lambda key, _: key in cameras}
        recipe = Recipe(images=images) if self._size and cameras else None
        return Loader(self._views, batch_size, recipe=recipe, **self._drawing, **options)

    def _flat(self, batch: Tree) -> dict[str, Any]:
        """A batch of the core, as LeRobot's items are when they are collated."""
        flat: dict[str, Any] = {}
        for key in (*self._keys, views.TASK):
            value = batch[key]
            if key in self.meta.camera_keys:
                value = _channels_first(value[:, 0] if value.shape[1:-3] == (1,) else value)
            flat[key] = _texts(value.tolist()) if value.dtype == object else torch.from_numpy(value)
        masks = batch.get(MASK, {})
        return flat | {f"{key}_is_pad": torch.from_numpy(~masks[key]) for key in masks}


def _shape_of_images(column: Any, size: Any) -> tuple[int, ...]:
    known = column.encoding
    shape = known.shape if known else column.shape or (None, None, 3)
    sides = zip(shape, known.sample_shape if known else (0, 0, 3), strict=True)
    height, width, channels = (side or sampled for side, sampled in sides)
    return (*(size or (height, width)), channels)


def _channels_first(images: np.ndarray) -> np.ndarray:
    """Depth becomes float32. One channel at a time is quicker than a transposed copy."""
    shape = (*images.shape[:-3], images.shape[-1], *images.shape[-3:-1])
    result = np.empty(shape, np.uint8 if images.dtype == np.uint8 else np.float32)
    for channel in range(images.shape[-1]):
        result[..., channel, :, :] = images[..., channel]
    return result


def _texts(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_texts, value))
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode()
    return value
