"""The files that make a folder a LeRobot dataset. Finding them needs none of its packages."""

from typing import TYPE_CHECKING

from dlimp._base import storage
from dlimp._base.sources import OutputFlags
from dlimp._formats.finding import matching
from dlimp._formats.lerobot import manifest

if TYPE_CHECKING:
    from dlimp._formats.lerobot.sink import LerobotSink

INFO = "meta/info.json"
# Those of either version, and GR00T's statistics, which would describe episodes that are gone.
# meta/modality.json is not among them, since people write that by hand.
_PATTERNS = (
    *(INFO, manifest.NAME, manifest.METADATA_NAME),
    *("meta/stats.json", "meta/stats_gr00t.json", "meta/relative_stats.json"),
    *(f"meta/{name}.{kind}" for name in ("tasks", "subtasks") for kind in ("jsonl", "parquet")),
    *("meta/episodes.jsonl", "meta/episodes_stats.jsonl", "meta/episodes/chunk-*/*.parquet"),
    *("data/chunk-*/*.parquet", "videos/*/chunk-*/*.mp4", "videos/chunk-*/*/*.mp4"),
)


def for_conversion(folder: str, flags: OutputFlags, first_input: str) -> "LerobotSink":
    from dlimp._formats.lerobot.sink import LerobotSink

    # Names that come from another dataset are kept as they are.
    return LerobotSink(folder, flags, checks_names=False)


def files_in(folder: str) -> list[str]:
    return own_files(folder) if storage.exists(storage.under(folder, INFO)) else []


def own_files(root: str) -> list[str]:
    """Also those that a stopped write has left without meta/info.json."""
    return [path for pattern in _PATTERNS for path in matching(storage.under(root, pattern))]
