"""Datasets of robot trajectories.

import dlimp as dl

table = dl.FrameTable.from_path(path, resize=224)
for batch in dl.Loader(table, 64, seed=0, window={"action": range(16)}):
    ...
"""

import typing as _typing

from dlimp._base.extras import on_first_use as _on_first_use

__version__ = "0.1.0"

__all__ = [
    "DLataset",
    "FrameTable",
    "Loader",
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
    from dlimp._table.deriving import align_datasets
    from dlimp._table.frame_table import FrameTable
    from dlimp._table.loader import Loader
    from dlimp._tools.inspection import describe
    from dlimp._write.writers import write_lerobot, write_rlds, write_tfrecords
    from dlimp.dataset import DLataset
    from dlimp.utils import parallel_vmap, vmap
else:
    __getattr__, __dir__ = _on_first_use(
        globals(),
        {
            "._jax.hosts": "shard_for",
            "._recipe.recipe": "Recipe",
            "._statistics.compute": "compute_statistics",
            "._statistics.statistics": "Statistics",
            "._table.deriving": "align_datasets",
            "._table.frame_table": "FrameTable",
            "._table.loader": "Loader",
            "._tools.inspection": "describe",
            "._write.writers": "write_lerobot write_rlds write_tfrecords",
            ".dataset": "DLataset",
            ".utils": "parallel_vmap vmap",
        },
    )
