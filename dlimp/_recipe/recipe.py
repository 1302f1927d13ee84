"""`Recipe`: the same steps in training and on the robot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dlimp._base import selection, storage, trees
from dlimp._base.autograph import never_converted
from dlimp._base.trees import Tree
from dlimp._media.resizing import FILTERS
from dlimp._numeric.boxes import read_fit
from dlimp._recipe import cameras, files
from dlimp._recipe.datasets import Which
from dlimp._recipe.layout import Label, Layout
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
    left out. `load`, `observation` and `action` need only NumPy and Pillow.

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

        `frames` are those that `train` will get, but finite. The copy also notes their windows,
        padding, names and images, for the robot. Tables of one name share their statistics. The
        keywords are those of `compute_statistics`.
        """
        from dlimp._recipe.learning import learn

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
        from dlimp._recipe.noting import note
        from dlimp._tf.windows import offsets_in
        from dlimp.transforms import process_images

        images, trains = self._steps["images"], "train" not in changes
        places = note(frame, self._numbers, images, dataset, trains, self._filed)
        frame = self._numbers.for_model(frame, offsets_in(frame), places)
        return frame if images is None else process_images(frame, **{**images, **changes})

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


def _read_step(name: str, step: Any) -> Any:
    if isinstance(step, list) and name != "images":
        return [_read_step(name, one) for one in step]
    if step is None:
        return None
    if not selection.is_mapping(step) or not step.keys() <= set(_ARGUMENTS[name]):
        raise ValueError(f"{name} must be a dict of some of {_ARGUMENTS[name]}. Got {step!r}.")
    if name == "relative" and "to" not in step:
        raise ValueError("relative needs `to`, such as {'action': 'observation/state'}.")
    read_fit(step.get("fit", "stretch"))
    if name == "images":
        cameras.check(step)
    for flag in ("clip", "keys_identical"):
        if step.get(flag, False) not in (True, False):
            raise ValueError(f"A recipe's {flag} is true or false. Got {step[flag]!r}.")
    for argument, choices in {"method": list(FILTERS), "mode": list(MODES)}.items():
        if step.get(argument, choices[0]) not in choices:
            raise ValueError(f"A recipe's {argument} is one of {choices}. Got {step[argument]!r}.")
    return step
