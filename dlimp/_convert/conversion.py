"""The course of `dlimp convert`, whatever the kind of input."""

import os
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dlimp._convert import splitting, staging
from dlimp._convert.kinds import KINDS, source_of
from dlimp._convert.layouts import Layout, RldsLayout, TfrecordLayout
from dlimp._convert.loader import Edits, Loader
from dlimp._convert.source import Options, Splits, say
from dlimp._formats import storage
from dlimp._formats.manifest import Manifest
from dlimp._formats.paths import as_path, is_remote
from dlimp._writing.images import ImageOptions, Size
from dlimp._writing.options import output_folder

_LISTED_SKIPS = 10
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class Conversion:
    """Everything that shapes the output. None stands for the kind's default."""

    kind: str
    input: str
    output: str
    options: Options
    edits: Edits
    format: str
    name: str | None
    train_proportion: float | None
    seed: int | None
    shard_size: int | None
    resize: Mapping[str, Size]
    image_format: str | None
    jpeg_quality: int | None
    last_action: str | None

    def run(self, *, overwrite: bool, on_error: str | None, **running: Any) -> None:
        """`running` goes to the writer."""
        if self.last_action and not KINDS[self.kind].may_end_on_observation:
            kinds = [name for name, kind in KINDS.items() if kind.may_end_on_observation]
            raise ValueError(f"--last-action is only for {', '.join(kinds)}.")
        root, output = self._checked_paths()
        layout = self._layout(root, output)
        staging.require_free(layout, overwrite=overwrite)
        splits = self._splits(root)
        images = self._image_options()
        forces = (self.image_format is not None, self.jpeg_quality is not None)
        load = Loader(self.kind, self.edits, images, *forces, self.last_action)
        load.require_matches([handle for handles in splits.values() for handle in handles])
        on_error = on_error or KINDS[self.kind].on_error

        def write(split: str) -> None:
            layout.write(
                split,
                splits[split],
                load=load,
                overwrite=True,
                on_error=on_error,
                image_format=images.format,
                jpeg_quality=images.jpeg_quality,
                resize=images.sizes,
                shard_episodes=self.shard_size,
                progress=sys.stderr.isatty(),
                **({"shard_bytes": sys.maxsize} if self.shard_size else {}),
                **running,
            )

        options = replace(self.options, skip_missing=False)
        settings = repr(replace(self, input=root, output="", options=options))
        with warnings.catch_warnings():
            # `_report` says both, with the final paths and the flags that help.
            warnings.filterwarnings("ignore", "dlimp: (Skipped|RLDS holds float64)")
            manifests = staging.write_splits(
                layout, splits, settings, write, overwrite=overwrite, skips=on_error == "skip"
            )
        self._report(layout, manifests)

    def _checked_paths(self) -> tuple[str, str]:
        if not self.input:
            raise ValueError("The input path is empty.")
        root, output = as_path(self.input), output_folder(self.output)
        if is_remote(root) and self.kind != "rlds":
            raise ValueError(f"Only rlds can be read from a URL. Copy or mount {root} first.")
        if not storage.exists(root):
            raise FileNotFoundError(f"There is no file or folder {root}.")
        for resolve in (os.path.abspath, os.path.realpath):
            if Path(resolve(root)).is_relative_to(resolve(output)):
                raise ValueError(
                    f"The output {output} is or holds the input {root}. Write elsewhere."
                )
        if os.path.isfile(output):
            raise FileExistsError(f"{output} is a file. Name a folder to write to.")
        return root, output

    def _layout(self, root: str, output: str) -> Layout:
        if self.format == "tfrecord":
            return TfrecordLayout(output)
        return RldsLayout(output, self.name or _name_from(root))

    def _splits(self, root: str) -> Splits:
        splits = source_of(self.kind).find(root, self.options)
        if not any(splits.values()):
            raise ValueError(f"{root} has no episodes to convert.")
        proportion = self.train_proportion
        proportion = KINDS[self.kind].train_proportion if proportion is None else proportion
        if proportion is not None:
            splits = splitting.hold_out(splits, root, proportion, self.seed or 0)
        elif self.seed is not None:
            say("--seed does nothing without --train-proportion.")
        for split, handles in splits.items():
            if not handles and proportion not in (0, 1):
                say(f"The split {split} has no episodes, and is left out.")
        return {split: handles for split, handles in splits.items() if handles}

    def _image_options(self) -> ImageOptions:
        # The first glob that matches decides, so the one for all images goes last.
        sizes = dict(self.resize)
        if general := sizes.pop("*", KINDS[self.kind].resize):
            sizes["*"] = general
        return ImageOptions(self.image_format or "jpeg", self.jpeg_quality or _JPEG_QUALITY, sizes)

    def _report(self, layout: Layout, manifests: Mapping[str, Manifest]) -> None:
        wide = set()
        for split, contents in manifests.items():
            path, shards = layout.manifest_path(split, is_draft=False), contents.shards
            if contents.skipped:
                say(f"Skipped {len(contents.skipped)} episode(s) of {split}. {path} lists them.")
            for skip in contents.skipped[:_LISTED_SKIPS]:
                say(f"Skipped {skip['source']}: {skip['reason']}")
            print(
                f"{split}: {sum(shard.episodes for shard in shards):,} episode(s), "
                f"{sum(shard.frames for shard in shards):,} frames, "
                f"{sum(shard.bytes for shard in shards) / 1e6:,.1f} MB in {os.path.dirname(path)}"
            )
            wide |= {key for key, field in contents.fields.items() if field["dtype"] == "float64"}
        cameras = [f for m in manifests.values() for f in m.fields.values() if f["kind"] == "image"]
        if self.image_format and not cameras:
            say("--image-format did nothing, since no key holds images.")
        if self.jpeg_quality and all(camera["image_format"] == "png" for camera in cameras):
            say("--jpeg-quality did nothing, since no image is a JPEG.")
        if wide and self.format == "rlds":
            say(
                f"RLDS holds float64 as bytes, so read {len(wide)} key(s), such as {min(wide)!r}, "
                "with decode_tensors=True. For Octo or OpenVLA, name the actions and states "
                "with --float32."
            )


def _name_from(root: str) -> str:
    """A name that TFDS takes, from the input's file or folder."""
    path = Path(root)
    if re.fullmatch(r"\d+\.\d+\.\d+", path.name):
        path = path.parent
    text = path.stem if path.is_file() else path.name
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")
