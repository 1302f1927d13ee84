"""The length and the instructions of every episode of a split, for the page's list."""

import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

from dlimp._base import storage
from dlimp._base.keys import RESERVED
from dlimp._base.notices import warn_once
from dlimp._base.wording import counted, in_bytes, one_line
from dlimp._formats.opening import ALL, StoredDataset
from dlimp._formats.source import EpisodeError, Source
from dlimp._tools.reading import with_progress
from dlimp._tools.scenes import holds_instructions, names_instruction
from dlimp._write.tags import Tagger

# From about here, reading all records takes minutes.
_MANY_BYTES = 10**10


def list_episodes(stored: StoredDataset, source: Source, split: str) -> dict[str, Any]:
    """It decodes no image. A damaged episode is listed with its fault, so that it can be marked."""
    _warn_if_slow(source, split)
    fields = source.schema.fields
    keys = [k for k, f in fields.items() if f.kind in ("text", "blank") and names_instruction(k)]
    # Many episodes share a text, so rows hold its position.
    texts: dict[bytes, int] = {}
    rows: list[dict[str, Any]] = []
    entries = with_progress(_entries(stored, source, split), f"listing {split}", len(source))
    tagger = Tagger({n: (source.format, source.locate(n)) for n in range(len(source))})
    for number, entry in enumerate(entries):
        # Now, while the bar shows the progress and the episode's file is in memory.
        tagger.contents(number)
        try:
            # No episode has a reserved key, so asking for those reads only the length.
            episode = source.read(number, keys or RESERVED, lazy=True)
        except EpisodeError as error:
            rows.append({"entry": entry, "texts": [], "fault": one_line(error.cause)})
            continue
        columns = sorted(filter(holds_instructions, episode.columns), key=lambda c: c.key)
        own = dict.fromkeys(text for column in columns for text in column.rows.flat)
        positions = [texts.setdefault(text, len(texts)) for text in own if text.strip()]
        rows.append({"entry": entry, "texts": positions, "length": episode.length})
    rows = [{**row, "tag": str(tagger.tag(number))} for number, row in enumerate(rows)]
    if damaged := sum("fault" in row for row in rows):
        warn_once(
            f"{counted(damaged, 'episode')} cannot be read, as the page's list shows. "
            "`dlimp verify` lists every fault."
        )
    listed = {"rows": rows, "texts": [text.decode(errors="replace") for text in texts]}
    # The browser keeps marks under this id, so that they never pass to renumbered episodes.
    identity = json.dumps([os.path.abspath(stored.path), listed])
    return {**listed, "id": hashlib.sha256(identity.encode()).hexdigest()}


def _entries(stored: StoredDataset, source: Source, split: str) -> Iterator[str]:
    """What `convert --exclude` calls each episode: its number in a whole split, never a slice."""

    def entry(name: str, number: int) -> str:
        return f"{name}:{number}" if len(stored.splits) > 1 else str(number)

    def places(of: Source) -> Iterator[str]:
        return (str(of.locate(number)) for number in range(len(of)))

    if split in stored.splits:
        return (entry(split, number) for number in range(len(source)))
    wanted = set(places(source))
    found = {
        place: entry(name, number)
        for name in stored.splits
        for number, place in enumerate(places(stored.source(name)))
        if place in wanted
    }
    return (found[place] for place in places(source))


def _warn_if_slow(source: Source, split: str) -> None:
    """A record is read whole, images and all, whichever keys are wanted."""
    size = sum(storage.size(path) or 0 for path in source.files) if source.holds_records else 0
    if size > _MANY_BYTES and "[" not in split:
        warn_once(
            f"Listing the episodes reads {in_bytes(size)}. For a quick look at a part, pass "
            f"--split '{'train' if split == ALL else split}[:100]'."
        )
