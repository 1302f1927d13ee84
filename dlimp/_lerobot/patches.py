"""All that touches LeRobot's internals: its trainer runs with five of its functions replaced."""

import argparse
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import Any
from unittest import mock

from dlimp._base.notices import warn_once

TESTED = "0.6.1"
_TRAINER = "lerobot.scripts.lerobot_train"
_USED = {
    "accelerate": ["PartialState"],
    "lerobot.common.train_utils": ["load_training_step"],
    "lerobot.datasets.factory": ["resolve_delta_timestamps"],
    "lerobot.processor": ["ImageCropResizeProcessorStep"],
    "lerobot.transforms": ["ImageTransforms"],
    "lerobot.utils.constants": ["HF_LEROBOT_HOME", "IMAGENET_STATS", "TRAINING_STATE_DIR"],
}
_REPLACED = (
    *("make_train_eval_datasets", "make_pre_post_processors", "_dataloader_worker_kwargs"),
    *("cycle", "save_checkpoint"),
)
# Flags that cannot be honoured, each with the values that can, and the reason.
_REFUSED = {
    "--dataset.streaming": (("false",), "dlimp shuffles exactly, and fetches only what it needs"),
    "--dataset.repo_type": (("dataset",), "dlimp reads no buckets of the Hub"),
    "--dataset.video_backend": (("pyav",), "dlimp decodes video with PyAV"),
    "--job.target": (("local",), "a remote job would run without dlimp"),
    "--tolerance_s": ((), "dlimp gives each row the frame within half a step, or refuses it"),
    "--reward_model": ((), "dlimp trains policies"),
}


def train(flags: argparse.Namespace, others: Sequence[str]) -> None:
    given = _by_flag(others)
    for name, value in given.items():
        allowed, reason = _REFUSED.get(name.partition(".")[0], _REFUSED.get(name, ((value,), "")))
        if value not in allowed:
            raise ValueError(f"Leave out {name}, since {reason}.")
    if flags.data and "--dataset.root" in given:
        raise ValueError("--dlimp.data takes the place of --dataset.root. Give only one of them.")
    if not given.keys() & {"--dataset.repo_id", "--config_path"}:
        first = flags.data[0] if flags.data else _by_flag(others, str).get("--dataset.root")
        # LeRobot requires a name, for its logs.
        others = (
            [*others, f"--dataset.repo_id={os.path.basename(first.rstrip('/'))}"]
            if first
            else others
        )
    trainer, used = _imported()
    hooks = _Hooks(flags, used, vars(trainer).copy(), _by_flag(others, str))
    replaced = {name: getattr(hooks, name.lstrip("_")) for name in _REPLACED}
    with mock.patch.multiple(trainer, **replaced), mock.patch("sys.argv", [sys.argv[0], *others]):
        trainer.main()


def _by_flag(arguments: Sequence[str], form: Any = str.lower) -> dict[str, str]:
    found: dict[str, str] = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, sign, value = argument.partition("=")
        found |= {name: form(value if sign else following)} if name.startswith("--") else {}
    return found


def _imported() -> tuple[Any, Any]:
    install = f"Run: pip install 'lerobot[training]=={TESTED}'"
    try:
        version = metadata.version("lerobot")
    except metadata.PackageNotFoundError:
        raise ImportError(f"LeRobot is not installed beside dlimp. {install}") from None
    try:
        trainer = importlib.import_module(_TRAINER)
        modules = {name: importlib.import_module(name) for name in _USED}
        used = {name: getattr(modules[m], name) for m, names in _USED.items() for name in names}
        # A function that is still there, but no longer called, would be replaced to no effect.
        for name in sorted({*_REPLACED} - {*inspect.unwrap(trainer.train).__code__.co_names}):
            raise AttributeError(f"its trainer does not call {name}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"LeRobot {version} lacks what dlimp relies on ({error}). {install}"
        ) from None
    if version != TESTED:
        warn_once(f"This is LeRobot {version}, and dlimp was tested with {TESTED}.")
    return trainer, SimpleNamespace(**used)


class _Hooks:
    def __init__(self, flags: Any, used: Any, stock: dict[str, Any], given: dict[str, str]) -> None:
        self._flags, self._used, self._stock, self._given = flags, used, stock, given

    def make_train_eval_datasets(self, config: Any) -> tuple[Any, Any]:
        from dlimp._lerobot.training import Run

        used, options = self._used, config.dataset
        if options.streaming or config.is_reward_model_training:
            raise ValueError(
                "dlimp trains policies, and without dataset.streaming. Change the config."
            )
        home, path = str(used.HF_LEROBOT_HOME), self._given.get("--config_path", "")
        self._config, self._run = config, Run(self._flags, config, home, path)
        transforms = options.image_transforms
        datasets = self._run.datasets(
            lambda meta: used.resolve_delta_timestamps(config.trainable_config, meta),
            used.ImageTransforms(transforms) if transforms.enable else None,
        )
        meta = datasets[0].meta
        if meta.depth_keys and options.depth_output_unit != "mm":
            raise ValueError(
                "Leave out --dataset.depth_output_unit, since dlimp gives depth as stored."
            )
        for key in datasets[0]._colours() if options.use_imagenet_stats else ():
            meta.stats[key] |= used.IMAGENET_STATS if meta.shapes[key][2] == 3 else {}
        logging.info(f"dlimp reads {meta.repo_id}, with {meta.shapes}")
        return datasets

    def make_pre_post_processors(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        before, after = self._stock["make_pre_post_processors"](*arguments, **keywords)
        stock, size = self._used.ImageCropResizeProcessorStep, self._run.size

        class Resize(stock):  # type: ignore[misc, valid-type]
            """It is saved as the stock step, which would also resize a camera's `_is_pad`."""

            def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
                images = {k: v for k, v in observation.items() if not k.endswith("_is_pad")}
                if not self.crop_params_dict:
                    sides = tuple(self.resize_size or ())
                    images = {
                        k: v for k, v in images.items() if getattr(v, "shape", ())[-2:] != sides
                    }
                return observation | super().observation(images)

        steps = [Resize(**s.get_config()) if isinstance(s, stock) else s for s in before.steps]
        if size and any(isinstance(step, Resize) and step.crop_params_dict for step in steps):
            raise ValueError(
                "This policy crops its cameras at their own size. Train without a resize."
            )
        own = [Resize(resize_size=size)] if size else []
        before.steps = [*own, *(step for step in steps if not (own and isinstance(step, Resize)))]
        return before, after

    def dataloader_worker_kwargs(self, config: Any) -> dict[str, Any]:
        import torch

        # A new iterator would otherwise take a draw from the model, and not alike after a resume.
        return {**self._stock["_dataloader_worker_kwargs"](config), "generator": torch.Generator()}

    def cycle(self, stock_loader: Any) -> Iterator[dict[str, Any]]:
        config, used, state = self._config, self._used, self._used.PartialState()
        folder = config.resume and config.checkpoint_path / used.TRAINING_STATE_DIR
        batches = self._run.batches(
            used.load_training_step(folder) if folder else 0,
            (state.process_index, state.num_processes),
            getattr(config.trainable_config, "drop_n_last_frames", 0) or 0,
            config.num_workers if "--num_workers" in self._given else None,
            {"num_workers": config.num_workers, **self.dataloader_worker_kwargs(config)},
        )
        return (
            {k: v.to(state.device) if hasattr(v, "to") else v for k, v in batch.items()}
            for batch in batches
        )

    def save_checkpoint(self, *, checkpoint_dir: Any, step: int, **others: Any) -> None:
        self._stock["save_checkpoint"](checkpoint_dir=checkpoint_dir, step=step, **others)
        self._run.save(checkpoint_dir, step)
