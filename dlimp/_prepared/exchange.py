"""Puts references to prepared images in the place of a source's own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dlimp._base.keys import is_selected
from dlimp._base.notices import warn_once
from dlimp._base.schema import Encoding, common
from dlimp._formats.fetching import Shard
from dlimp._formats.source import Source
from dlimp._media.images import ImageOptions
from dlimp._prepared.prepare import prepare


class Exchange:
    def __init__(
        self,
        source: Source,
        indices: Sequence[int],
        strings: Sequence[str],
        images: ImageOptions,
        cache_dir: object,
        skips: bool,
        beam: tuple[object, object] | None,
    ) -> None:
        """Prepares the images that the cache lacks. `strings` are the keys with strings."""
        for glob in set(images.sizes) - {"*"}:
            if not any(is_selected(key, [glob]) for key in strings):
                raise ValueError(
                    f"resize: {glob!r} matches no image. The keys of strings are {strings}."
                )
        images = replace(images, subsampling="444")
        self.cache, self._episodes = prepare(
            source, indices, strings, images, cache_dir, skips, beam
        )
        self.skipped = sorted(set(indices) - self._episodes.keys())
        self.encodings: dict[str, Encoding] = {}
        self.shards: dict[str, Shard] = {}
        for key in strings:
            if takes := [take for own in self._episodes.values() if (take := own[key])]:
                fit = images.fit if images.size_for(key) else None
                method = images.method if fit and images.method != "lanczos3" else None
                turn = source.options.corrections.turn_of((key,))
                self.encodings[key] = common(
                    {replace(t.encoding, fit=fit, method=method, turn=turn) for t in takes}
                )
                self.shards |= {t.shard_id: Shard(self.cache.path_of(t.key), t.size) for t in takes}
        for glob in images.sizes or ["*"] if self._episodes else ():
            if not any(is_selected(key, [glob]) for key in self.encodings):
                warn_once(
                    f"Nothing is prepared for {glob!r}, which matches no image of {source.root}."
                )

    def takes(self, indices: Sequence[int]) -> list[object]:
        """They decide what `rows` gives these episodes."""
        return [self._episodes[index] for index in indices]

    def rows(self, index: int, key: str, stored: np.ndarray) -> np.ndarray:
        if not len(stored) or (take := self._episodes[index][key]) is None:
            return stored
        found = np.array(self.cache.references(take), object).reshape(-1, *stored.shape[1:])
        # The last observation may have been dropped.
        return np.array(np.broadcast_to(found[: len(stored)], stored.shape))
