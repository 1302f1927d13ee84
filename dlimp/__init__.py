"""Datasets of robot trajectories, on tf.data.

import dlimp as dl

frames = dl.DLataset.from_path(path, seed=0).flatten().shuffle(10_000)
for batch in frames.batch(256).iterator():
    ...
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

__all__ = [
    "DLataset",
    "FrameTable",
    "Recipe",
    "Statistics",
    "align_datasets",
    "augmentations",
    "compute_statistics",
    "dataset",
    "describe",
    "parallel_vmap",
    "shard_for",
    "transforms",
    "utils",
    "vmap",
    "write_lerobot",
    "write_rlds",
    "write_tfrecords",
]

if _typing.TYPE_CHECKING:
    from dlimp import augmentations, dataset, transforms, utils
    from dlimp._jax.hosts import shard_for
    from dlimp._recipe.recipe import Recipe
    from dlimp._statistics.compute import compute_statistics
    from dlimp._statistics.statistics import Statistics
    from dlimp._table.frame_table import FrameTable
    from dlimp._tools.inspection import describe
    from dlimp._write.writers import write_lerobot, write_rlds, write_tfrecords
    from dlimp.dataset import DLataset, align_datasets
    from dlimp.utils import parallel_vmap, vmap
else:
    # Loaded on first use, so that the command line starts without waiting for TensorFlow.
    _HOMES = {
        "DLataset": "dataset",
        "FrameTable": "_table.frame_table",
        "Recipe": "_recipe.recipe",
        "Statistics": "_statistics.statistics",
        "align_datasets": "dataset",
        "compute_statistics": "_statistics.compute",
        "describe": "_tools.inspection",
        "parallel_vmap": "utils",
        "shard_for": "_jax.hosts",
        "vmap": "utils",
        "write_lerobot": "_write.writers",
        "write_rlds": "_write.writers",
        "write_tfrecords": "_write.writers",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'dlimp' has no attribute {name!r}")
        module = _importlib.import_module(f"dlimp.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
