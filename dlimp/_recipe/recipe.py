"""`Recipe`: the same steps in training and on the robot."""

from __future__ import annotations

import functools
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dlimp._base import selection, storage, trees
from dlimp._base.autograph import never_converted
from dlimp._base.keys import DATASET_INDEX, MASK
from dlimp._base.trees import Tree
from dlimp._base.windows import offsets_in
from dlimp._media import augmentation
from dlimp._media.decoding import sniff
from dlimp._media.rendering import Rendering, renderings
from dlimp._media.resizing import FILTERS
from dlimp._numeric.boxes import read_fit
from dlimp._recipe import cameras, datasets, files, noting
from dlimp._recipe.datasets import Which
from dlimp._recipe.layout import Label, Layout
from dlimp._recipe.learning import learn
from dlimp._recipe.numbers import Numbers
from dlimp._recipe.robot import Robot
from dlimp._statistics.scaling import MODES
from dlimp._statistics.statistics import Statistics

_ARGUMENTS = {
    "images": ("match", "size", "augment", "keys_identical", "fit", "method"),
    "relative": ("to", "mask", "poses", "pairs"),
    "normalize": ("mode", "mask", "clip", "eps"),
}
Step = Mapping[str, Any] | None


class Recipe:
    """The steps from a recorded frame to a model's input, and from its output to commands.

    They are: making actions relative, normalising, and processing images. A step that is None is
    left out. It needs no TensorFlow, and `load`, `observation` and `action` only NumPy and Pillow.

    Args:
        images: The arguments of `transforms.process_images`, but for `train`.
        relative: Those of `transforms.relative`.
        normalize: Those of `Statistics.normalize`.
        statistics: Those that `normalize` applies, unless `with_statistics` is to compute them.

    For a mixture, each but `images` may be a list with one entry for each table, and `statistics`
    may be a dict by the tables' names.
    """

    def __init__(
        self,
        *,
        images: Step = None,
        relative: Step | Sequence[Step] = None,
        normalize: Step | Sequence[Step] = None,
        statistics: Statistics | Sequence[Statistics] | Mapping[str, Statistics] | None = None,
    ) -> None:
        steps = zip(files.STEPS, (images, relative, normalize), strict=True)
        self._steps = {name: _read_step(name, files.as_plain(step)) for name, step in steps}
        given: Any = list(statistics) if isinstance(statistics, list | tuple) else statistics
        labels = list(map(Label, given)) if isinstance(given, dict) else []
        given = list(given.values()) if labels else given
        sets = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(one, Statistics) for one in sets):
            raise TypeError("statistics must be from compute_statistics or Statistics.load.")
        self._hold(given, replace(Layout.implied_by(sets), labels=labels))
        self._numbers.check_statistics()
        # "saved" or "loaded", once it has a file, which learns nothing that it notes afterwards.
        self._filed = ""

    def _hold(self, statistics: Any, layout: Layout) -> Recipe:
        self._statistics = statistics
        self._numbers = Numbers(
            self._steps["relative"], self._steps["normalize"], statistics, layout
        )
        return self

    @property
    def statistics(self) -> tuple[Statistics, ...]:
        """One set for each dataset, or a single one for all, or none."""
        given = self._statistics
        return tuple(given if isinstance(given, list) else [] if given is None else [given])

    @property
    def rate(self) -> float | None:
        """How many steps of a chunk or a history make a second, if its training frames told."""
        return self._numbers.layout.rate

    def with_statistics(
        self,
        frames: Any,
        keys: str | Iterable[str],
        *,
        progress: bool = True,
        per_offset: bool = False,
        count_fill: bool = False,
    ) -> Recipe:
        """A copy with each dataset's statistics of `keys`, taken after the relative step.

        `frames` are those that `train` will get: a `Loader`, or a pipeline that ends. Each frame of
        a table counts once, or by `frame_weights` and `balance`. The copy also notes their windows,
        rate, padding, names and images, for the robot. Tables of one name share their statistics.
        The keywords are those of `compute_statistics`.
        """
        recipe = Recipe(**self._steps)
        return recipe._hold(
            *learn(
                frames,
                keys,
                recipe._numbers,
                self._steps["images"],
                progress,
                per_offset,
                count_fill,
            )
        )

    def train(
        self, frame: Mapping[str, Any], *, augment: bool = True, dataset: Which = None
    ) -> Tree:
        """Applies the steps to a frame or a batch, for `frame_map`.

        Args:
            frame: In a pipeline, it tells its datasets' names and how its images were prepared.
            augment: If false, images are only resized, and `Recipe.augment` does the rest.
            dataset: The name or position of the robot that all the frames are of, if they are of
                one and do not tell.
        """
        return self._for_model(frame, {} if augment else {"augment": None}, dataset)

    def eval(self, frame: Mapping[str, Any], *, dataset: Which = None) -> Tree:
        """As `train`, with the central crop and no other augmentation."""
        return self._for_model(frame, {"train": False}, dataset)

    @never_converted
    def _for_model(self, frame: Mapping[str, Any], changes: Tree, dataset: Which) -> Tree:
        images, tf = self._steps["images"], sys.modules.get("tensorflow")
        if tf and any(tf.is_symbolic_tensor(value) for _, value in trees.leaves(frame)):
            from dlimp._tf.subclass import traced

            places = self._note(*traced(frame), changes, dataset)
        else:
            places, index = [], frame.get(DATASET_INDEX)
            if dataset is not None:
                places = [datasets.chosen(self._numbers, dataset)]
            elif index is not None and not hasattr(index, "aval"):
                datasets.require_positions(self._numbers, set(np.ravel(index).tolist()))
        frame = self._numbers.for_model(frame, offsets_in(frame), places)
        if images is None:
            return frame
        if tf:
            from dlimp.transforms import process_images

            return process_images(frame, **{**images, **changes})
        values = {
            p: np.asarray(v, object if isinstance(v, bytes) else None)
            for p, v in trees.leaves(frame)
        }
        strings = {trees.join(path): v for path, v in values.items() if v.dtype == object}
        known = {key: sniff(value.flat, key) for key, value in strings.items()}
        seeds = np.asarray(frame.get("_seed", [secrets.randbits(31), 0]))
        for path, rendering in self._renderings(values, known, changes).items():
            values[path] = cameras.stacked(
                values[path], trees.join(path), rendering, seeds, np.asarray
            )
        return trees.nest(values.items())

    def _note(self, leaves: Any, known: Any, changes: Tree, dataset: Which) -> list[int]:
        images, trains = self._steps["images"], "train" not in changes
        return noting.note(leaves, known, self._numbers, images, dataset, trains, self._filed)

    def _fitted(self, spec: Any, dataset: Which = None) -> Any:
        """The `FrameSpec` of tables, which then interpolates the rotations of `poses` as such."""
        numbers = self._numbers
        if not (spec.interpolated and any(map(numbers.rotations, range(len(numbers.rules))))):
            return spec
        places = [] if dataset is None else [datasets.chosen(numbers, dataset)] * len(spec.tables)
        places = places or datasets.places_of(numbers, spec.mixture, self._filed == "loaded")
        return spec.with_poses(
            lambda number: numbers.rotations(places[number] if places else number)
        )

    def _for_core(
        self, leaves: Any, known: Mapping[str, Any], changes: Tree, dataset: Which = None
    ) -> tuple[Callable[[Tree], Tree], dict[trees.Path, Rendering]]:
        """For the frames of tables: the steps on their numbers, and those on each camera."""
        offsets = {path[1]: known.get(trees.join(path)) for path in leaves if path[0] == MASK}
        places = self._note(leaves, known, changes, dataset)
        numbers = functools.partial(self._numbers.for_model, offsets_of=offsets.get, places=places)
        has_images = self._steps["images"] is not None
        return numbers, self._renderings(leaves, known, changes) if has_images else {}

    def _renderings(self, leaves: Any, known: Any, changes: Tree) -> dict[trees.Path, Rendering]:
        settings = {**self._steps["images"], **changes}
        # `process_images` passes over float64.
        found = renderings(
            {p: v for p, v in leaves.items() if v.dtype != "float64"}, known, settings
        )
        if not found:
            raise ValueError(
                f"The recipe's match, {settings.get('match', '*image*')!r}, fits no image. "
                f"The keys are {list(map(trees.join, leaves))}."
            )
        augmentation.require_cameras(found, settings.get("size"), settings.get("augment"))
        for path, one in found.items():
            if (
                one.encoding.dtype != "uint8"
                and leaves[path].dtype != object
                and one.encoding.channels != 1
            ):
                raise ValueError(
                    f"Key {trees.join(path)!r} holds {one.encoding}, but only depth, with one "
                    "channel, may. Convert it to uint8, or narrow `match` to leave it out."
                )
        return found

    def augment(self, batch: Mapping[str, Any]) -> Tree:
        """Augments a batch from `train(augment=False)` with JAX, as inside a jitted training step.

        An image that is all black is taken for padding, and stays so.
        """
        from dlimp._jax.augment import augmented_keys

        images = self._steps["images"] or {}
        values = {trees.join(p): v for p, v in trees.leaves(batch) if hasattr(v, "dtype")}
        configs = {key: config for key, (_, config) in cameras.among(values, images).items()}
        if images.get("augment") and not (any(configs.values()) and "_seed" in batch):
            raise ValueError(f"augment needs the recipe's images and `_seed`. Got {list(values)}.")
        results = augmented_keys(values, configs, images)
        return trees.map_leaves(batch, lambda path, value: results.get(trees.join(path), value))

    def observation(self, raw: Mapping[str, Any], *, dataset: Which = None) -> Tree:
        """What `eval` gives for a frame with these values, as NumPy arrays.

        Args:
            raw: The robot's readings, under the keys of the frames, which may be joined by slashes
                or dots. Images are RGB arrays or bytes, at the camera's own size and angle.
            dataset: The robot's name or position. A recipe for several requires it.
        """
        return Robot(self._numbers, self._steps["images"], dataset).observation(raw)

    def action(self, predicted: Any, raw: Mapping[str, Any], *, dataset: Which = None) -> Any:
        """The robot's commands: `predicted` without padding, normalisation and the relative step.

        Args:
            predicted: A dict of the model's outputs. A bare array stands for the key `action`, or
                else for the only relative key, and gives an array.
            raw: The readings that `observation` was given for this prediction.
            dataset: The robot's name or position. A recipe for several requires it.
        """
        return Robot(self._numbers, self._steps["images"], dataset).action(predicted, raw)

    def save(self, path: Any) -> None:
        """Writes the steps and statistics as JSON, to keep beside a checkpoint."""
        files.write(path, self._steps, self._statistics, self._numbers.layout)
        self._filed = "saved"

    @staticmethod
    def load(path: Any) -> Recipe:
        """Reads the file that `save` wrote."""
        content = storage.read_json(path := storage.as_path(path))
        try:
            arguments, layout = files.parse(content, path)
            statistics = arguments.pop("statistics")
            recipe = Recipe(**arguments)._hold(statistics, layout)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged ({error!r}). Restore it, or save it again."
            ) from None
        recipe._filed = "loaded"
        return recipe

    def __repr__(self) -> str:
        steps = "".join(f"{name}={step!r}, " for name, step in self._steps.items())
        return f"Recipe({steps}statistics of {[one._keys for one in self.statistics]})"


def call_of(fn: Any) -> Any:
    """If `fn` is a recipe's `train` or `eval`, its `_for_core` with the other arguments bound."""
    is_partial = isinstance(fn, functools.partial) and not fn.args
    fn, keywords = (fn.func, fn.keywords) if is_partial else (fn, {})
    method = getattr(fn, "__func__", None)
    if method not in (Recipe.train, Recipe.eval):
        return None
    changes: Tree = {} if keywords.get("augment", True) else {"augment": None}
    changes = {"train": False} if method is Recipe.eval else changes
    return functools.partial(
        fn.__self__._for_core, changes=changes, dataset=keywords.get("dataset")
    )


def _read_step(name: str, step: Any) -> Any:
    if isinstance(step, list) and name != "images":
        return [_read_step(name, one) for one in step]
    if step is None:
        return None
    if not selection.is_mapping(step) or not step.keys() <= set(_ARGUMENTS[name]):
        raise ValueError(f"{name} must be a dict of some of {_ARGUMENTS[name]}. Got {step!r}.")
    if name == "relative" and "to" not in step:
        raise ValueError("relative needs `to`, such as {'action': 'observation/state'}.")
    if read_fit(step.get("fit", "stretch")) != "stretch" and step.get("size") is None:
        raise ValueError(f"fit {step['fit']!r} needs a size to fit images to. Give size too.")
    if name == "images":
        step = cameras.explicit(step)
    for flag in ("clip", "keys_identical"):
        if step.get(flag, False) not in (True, False):
            raise ValueError(f"A recipe's {flag} is true or false. Got {step[flag]!r}.")
    for argument, choices in {"method": list(FILTERS), "mode": list(MODES)}.items():
        if step.get(argument, choices[0]) not in choices:
            raise ValueError(f"A recipe's {argument} is one of {choices}. Got {step[argument]!r}.")
    return step
