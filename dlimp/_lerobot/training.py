"""The data of `dlimp lerobot-train`: from its flags to datasets, batches and their position."""

import argparse
import collections
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from dlimp._base import hub, storage
from dlimp._base.notices import warn_once
from dlimp._base.trees import Tree
from dlimp._formats.detection import detect
from dlimp._formats.locating import holds_table, located
from dlimp._formats.opening import ALL, open_dataset
from dlimp._formats.registry import LEROBOT
from dlimp._lerobot import names, views
from dlimp._lerobot.meta import LANGUAGE
from dlimp._media.resizing import is_exact
from dlimp._table import order
from dlimp._table.deriving import rebuilt
from dlimp._table.frame_table import FrameTable
from dlimp._table.loader import Loader
from dlimp._table.sampling import Place
from dlimp.lerobot import Dataset
from dlimp.torch import IterableDataset

_FILE, _VERSION = "training_state/dlimp.json", 1


class Run:
    """`config` is LeRobot's. Only its plain values are read here."""

    def __init__(
        self, flags: argparse.Namespace, config: Any, lerobot_home: str, config_path: str = ""
    ) -> None:
        # A new run from a checkpoint's config takes its flags too, but not its position.
        checkpoint = config_path.rpartition("pretrained_model")[0]
        path = os.path.join(config.checkpoint_path if config.resume else checkpoint, _FILE)
        saved = (
            storage.read_json(path)
            if (config.resume or config_path) and os.path.exists(path)
            else {}
        )
        if saved and saved.get("format_version") != _VERSION:
            raise ValueError(f"{path} is of another version. Upgrade dlimp.")
        self._config, self._saved = config, saved if config.resume else {}
        given = {name: value for name, value in vars(flags).items() if value is not None}
        for name in ("rate", "fps") if self._saved else ():
            if given.get(name, before := saved["flags"].get(name)) != before:
                raise ValueError(f"This run began with another --dlimp.{name}. Leave it out.")
        self._flags = flags = argparse.Namespace(**vars(flags) | saved.get("flags", {}) | given)
        flags.data = flags.data and [p if storage.is_remote(p) else located(p) for p in flags.data]
        paths = flags.data or [_path_of(config.dataset, lerobot_home)]
        if paths[1:] and (config.dataset.episodes is not None or config.sample_weighting):
            raise ValueError(
                "--dataset.episodes and --sample_weighting are for one dataset. For a mixture, "
                "save tables of the episodes that you want, and use --dlimp.frame_weights."
            )
        # A tag on the Hub may have moved since the run began.
        self._commits = {
            path: self._saved.get("commits", {}).get(path) or str(hub.Location.of(path).pinned())
            for path in filter(hub.is_url, paths)
        }
        tables = names.renamed([self._table(self._commits.get(p, p)) for p in paths], flags.rename)
        for table in tables:
            names.require_fitting(table, config.rename_map)
        # Where no dataset has a rate, a policy's windows are steps as they stand.
        is_timed = flags.rate or any(table.fps for table in tables)
        for table in (table for table in tables if not table.fps and (flags.fps or is_timed)):
            if not flags.fps:
                raise ValueError(f"{table.name} has no frame rate. Give it with --dlimp.fps.")
            table.fps = flags.fps
        self.size = _size_to_repeat(tables, flags.resize)
        self._tables = tables

    def datasets(self, windows_of: Any, transforms: Any) -> tuple[Dataset, Any]:
        """For training and for evaluation. `windows_of` gives the policy's for a `meta`."""
        flags, config = self._flags, self._config
        shared = {"rate": flags.rate, "resize": self.size, "where": flags.where}
        drawing = {name: getattr(flags, name) for name in ("weights", "frame_weights", "balance")}
        kept, held = zip(
            *(_divided(t, config.dataset.eval_split) for t in self._tables), strict=True
        )
        self.train = Dataset(kept, image_transforms=transforms, **shared, **drawing)
        self.train._set_windows(windows := windows_of(self.train.meta))
        if flags.rate:
            warn_once(f"The policy's actions are for {flags.rate:g} Hz. Run the robot at that fps.")
        if not config.dataset.eval_split:
            return self.train, None
        evaluation = Dataset(held, delta_timestamps=windows, **shared)
        return self.train, _first_of_each_task(evaluation, config.max_eval_samples)

    def batches(
        self, step: int, shard: tuple[int, int], dropped: int, workers: Any, loading: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """From that step on. `loading` is for a `DataLoader`, which only image transforms need."""
        config, train = self._config, self.train
        self._loader: Loader = train._loader(
            config.batch_size,
            seed=config.seed or 0,
            shard=shard,
            start=step * config.batch_size * shard[1],
            drop_last_frames=dropped,
            transform=functools.partial(_collated, train),
            workers=0 if train.image_transforms else workers,
            **train._windowed(),
        )
        if self._saved:
            self._loader.load_state_dict(self._saved["state"])
        elif step:
            warn_once(
                "This checkpoint is from LeRobot's own loader, so the order of frames changes."
            )
        self._first = step, Place(**vars(self._loader._place))
        self._stride = config.batch_size * shard[1]
        if not train.image_transforms:
            return iter(self._loader)
        # They draw from PyTorch's global generator, so no two may run in one process at once.
        dataset = IterableDataset(self._loader)
        return iter(torch.utils.data.DataLoader(dataset, None, **loading))

    def save(self, checkpoint: Any, step: int) -> None:
        first, place = self._first
        position = place.position + (step - first) * self._stride
        state = self._loader._state_of(Place(place.seed, 0, position, step))
        contents = {"flags": vars(self._flags), "commits": self._commits, "state": state}
        storage.write_json(
            os.path.join(checkpoint, _FILE), {"format_version": _VERSION, **contents}
        )

    def _table(self, path: str) -> FrameTable:
        flags, episodes = self._flags, self._config.dataset.episodes
        if holds_table(path):
            if flags.image_format or flags.split:
                raise ValueError(f"{path} is a table, whose split and image format are settled.")
            table = FrameTable.open(path, cache_dir=flags.cache_dir)
            return table if episodes is None else _subset(table, _places(table, episodes, path))
        options: dict[str, Any] = {"cache_dir": flags.cache_dir, "image_format": flags.image_format}
        if flags.resize:
            options |= {"resize": flags.resize, "method": "bilinear"}
            options["image_format"] = flags.image_format or "raw"
        split = flags.split or "train"
        if episodes is not None:
            first = located(path, ALL, episodes=[0], keys="action*")
            if detect(first) == LEROBOT:
                if flags.split:
                    raise ValueError("Give only one of --dataset.episodes and --dlimp.split.")
                # LeRobot goes by `episode_index`, whatever the splits and any holes.
                split, source = ALL, open_dataset(first).source(ALL, keys=["action*"])
                episodes = _among([one.number for one in source.handles], episodes, path)
        return FrameTable.from_path(path, split, episodes=episodes, **options)


def _path_of(dataset: Any, lerobot_home: str) -> str:
    """Where LeRobot would look, unless its `repo_id` is a path."""
    name, revision, root = dataset.root or dataset.repo_id, dataset.revision, dataset.root
    if root and not storage.is_remote(root) and not os.path.exists(root):
        # LeRobot would download to that folder.
        name, root = (dataset.repo_id, None) if hub.ID.fullmatch(dataset.repo_id) else (name, root)
    if not (root or os.path.exists(name)) and hub.ID.fullmatch(name):
        if not revision and os.path.exists(recorded := os.path.join(lerobot_home, name, "meta")):
            return os.path.dirname(recorded)
        return str(hub.Location(name, revision and quote(revision, safe=""), ""))
    if revision:
        raise ValueError(
            f"--dataset.revision is for a Hub id in --dataset.repo_id, and not {name}."
        )
    return str(name)


def _size_to_repeat(tables: Sequence[FrameTable], size: Any) -> tuple[int, int] | None:
    """The resize that the saved preprocessor must do. Raises for what LeRobot cannot repeat."""
    cameras = [(t, c) for t in tables for c in t._columns if views.is_camera(c) and c.encoding]
    sizes = {tuple(size)} if size else set()
    for table, column in cameras:
        known: Any = column.encoding
        if known.turn or (known.fit and (known.fit, known.method) != ("stretch", "bilinear")):
            raise ValueError(
                f"The images of {table.name} were prepared with {known.preparation()}, which a "
                "robot that runs LeRobot would not repeat. Build that table with no turn, and with "
                "method='bilinear' or without resize=. Or edit the dataset with `dlimp convert`."
            )
        sizes |= {(known.height, known.width)} if known.fit else set()
    if len(sizes) > 1:
        raise ValueError(f"LeRobot resizes all cameras alike, but the sizes are {sorted(sizes)}.")
    for _, column in cameras if sizes else ():
        if is_exact(name := views.name_of(column), getattr(column.encoding, "dtype", "uint8")):
            raise ValueError(
                f"LeRobot's resize would spoil the depth or labels of {name}. Train without a "
                f"resize, or drop that key with --dlimp.rename={name}="
            )
    return sizes.pop() if sizes else None


def _places(table: FrameTable, episodes: Sequence[int], path: str) -> list[int]:
    column, rows = table._column("episode_index"), table._starts[:-1].clip(max=len(table) - 1)
    own = column.take(table._store, rows).tolist() if column else range(table.num_episodes)
    return _among(own, episodes, path)


def _among(numbers: Sequence[Any], episodes: Sequence[int], path: str) -> list[int]:
    places = {number: place for place, number in enumerate(numbers)}
    for number in sorted({*episodes} - places.keys())[:1]:
        raise ValueError(f"--dataset.episodes has {number}, which is no episode of {path}.")
    return [places[number] for number in episodes]


def _subset(table: FrameTable, episodes: Sequence[int]) -> FrameTable:
    return rebuilt(table, map(table._episode, episodes), table._encodings)


def _divided(table: FrameTable, share: float) -> tuple[FrameTable, Any]:
    """As LeRobot does, it holds out the last episodes of each task."""
    if not share:
        return table, None
    by_task, tasks = collections.defaultdict(list), views.instructions_of(table)[1]
    for episode, task in enumerate(tasks.codes_of(table._starts[:-1])):
        by_task[task].append(episode)
    held = {n for own in by_task.values() for n in own[len(own) - math.ceil(len(own) * share) :]}
    if not (kept := [episode for episode in range(table.num_episodes) if episode not in held]):
        raise ValueError(
            f"--dataset.eval_split={share} leaves {table.name} no episode to train on."
        )
    return _subset(table, kept), _subset(table, sorted(held))


def _first_of_each_task(dataset: Dataset, count: int) -> Any:
    """LeRobot's `max_eval_samples`, where 0 is all."""
    if not count:
        return dataset
    rows, by_task = dataset._indexed._sampling.spec.marks, []
    for number, view in enumerate(dataset._views):
        ranks = np.arange(dataset._sequence.sizes[number])
        column: Any = view._column("task_index")
        by_task.append(column.take(view._store, rows[number].rows(ranks) if rows else ranks))
    tasks = np.concatenate(by_task)
    each = max(1, count // len(distinct := np.unique(tasks)))
    chosen = np.concatenate([np.flatnonzero(tasks == task)[:each] for task in distinct])
    return torch.utils.data.Subset(dataset, chosen.tolist())


def _collated(dataset: Dataset, batch: Tree) -> dict[str, Any]:
    """Image transforms draw from each frame's `_seed`, so that a resumed run repeats them."""
    flat = {key: value for key, value in dataset._flat(batch).items() if key not in LANGUAGE}
    if transform := dataset.image_transforms:
        seeds = order.hashed(0, batch["_dataset_index"], *batch["_seed"].T)
        found = {key: list[Any]() for key in dataset._colours()}
        with torch.random.fork_rng([]):
            for row, seed in enumerate(seeds.tolist()):
                torch.default_generator.manual_seed(seed)
                for key, images in found.items():
                    images.append(transform(flat[key][row]))
        flat |= {key: torch.stack(images) for key, images in found.items()}
    return flat
