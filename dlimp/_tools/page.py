"""One HTML file that plays episodes, with nothing to fetch. `assets/` holds its parts."""

import base64
import html
import json
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
import simplejpeg

from dlimp._base.keys import is_selected
from dlimp._tools.cameras import Camera, spread
from dlimp._tools.figures import ACTION_GLOBS
from dlimp._tools.scenes import Curves, Scene, words_of

_JPEG_QUALITY = 85
_BINS = 24
_SCRIPTS = ("elements.js", "numbers.js", "charts.js", "list.js", "player.js", "keys.js", "page.js")
_STATE_WORDS = {"state", "states", "proprio", "qpos", "joint", "joints"}
_BOOKKEEPING = re.compile(r"(.*[/_.])?(index|timestamps?|is_first|is_last|is_terminal|discount)")
# Up to here, float64 holds every integer.
_EXACT = 2**53


def embed(scenes: Iterable[Scene], size: int, max_frames: int) -> dict[str, Any]:
    """What a page needs in order to play these episodes."""
    episodes, actions, strings = [], [], []
    # One at a time, since a scene holds its episode's images at full size.
    for scene in scenes:
        episodes.append(_episode(scene, size, max_frames))
        actions.append({key: c for key, c in scene.curves.items() if _section(key) == "actions"})
        strings.append(scene.strings)
    # TFRecords do not declare their images, so only other episodes show that these should be some.
    cameras = {camera["name"] for episode in episodes for camera in episode["cameras"]}
    for episode, keys in zip(episodes, strings, strict=True):
        if lost := sorted(cameras.intersection(keys)):
            episode["fault"] = f"no image of {lost[0]!r} decodes."
    return {"episodes": episodes, "histograms": _histograms(actions)}


def render(title: str, summary: str, data: Mapping[str, Any]) -> str:
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(title),
        summary=html.escape(summary),
        style=_asset("page.css"),
        script="\n".join(map(_asset, _SCRIPTS)),
        # With no `<`, no text can end the script element or open a comment in it.
        data=json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("utf-8")


def _section(key: str) -> str:
    """The id of the page's part that plots it."""
    if is_selected(key, ACTION_GLOBS):
        return "actions"
    if _BOOKKEEPING.fullmatch(key):
        return "bookkeeping"
    return "state" if _STATE_WORDS.intersection(words_of(key)) else "others"


def _episode(scene: Scene, size: int, max_frames: int) -> dict[str, Any]:
    steps = spread(scene.length, max_frames)
    cameras = [_camera(camera, steps, size) for camera in scene.cameras]
    return {
        "number": scene.number,
        "length": scene.length,
        "pictureSteps": steps,
        "cameras": cameras,
        "fault": next((camera.fault for camera in scene.cameras if camera.fault), None),
        "instructions": list(scene.instructions.items()),
        "notes": list(scene.notes.items()),
        "curves": [
            {"key": key, "section": _section(key), "labels": curves.labels, **_packed(curves.rows)}
            for key, curves in scene.curves.items()
        ],
    }


def _camera(camera: Camera, steps: Sequence[int], size: int) -> dict[str, Any]:
    frames, aspect = [], None
    for picture in camera.pictures(steps, size):
        frames.append(_jpeg(picture))
        if picture is not None:
            aspect = aspect or picture.shape[1] / picture.shape[0]
    return {"name": camera.name, "frames": frames, "aspect": aspect}


def _packed(rows: np.ndarray) -> dict[str, str]:
    """As bytes, since JSON has no NaN. Times need float64, or integers if in nanoseconds."""
    is_huge = rows.dtype.kind in "iu" and max(int(rows.max()), -int(rows.min())) > _EXACT
    kind = f"{rows.dtype.kind if is_huge else 'f'}8"
    return {"type": kind, "values": _base64(rows.T.astype(f"<{kind}"))}


def _jpeg(picture: np.ndarray | None) -> str | None:
    if picture is None:
        return None
    return _base64(
        simplejpeg.encode_jpeg(np.ascontiguousarray(picture), _JPEG_QUALITY, "RGB", "420")
    )


def _base64(data: Any) -> str:
    return base64.b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()


def _histograms(episodes: Sequence[Mapping[str, Curves]]) -> list[dict[str, Any]]:
    """One for each dimension of each key, over its finite values."""
    parts: dict[tuple[str, int, str], list[np.ndarray]] = {}
    for by_key in episodes:
        for key, curves in by_key.items():
            for dimension, values in enumerate(curves.rows.T.astype(np.float64)):
                place = (key, dimension, curves.labels[dimension])
                parts.setdefault(place, []).append(values[np.isfinite(values)])
    return [
        {"key": key, "label": label, **_histogram(np.concatenate(values))}
        for (key, _, label), values in parts.items()
    ]


def _histogram(values: np.ndarray) -> dict[str, Any]:
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    # Scaled first, since NumPy refuses a range that is narrow beside its values.
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return {"low": low, "high": high, "counts": np.histogram(shares, _BINS, (0, 1))[0].tolist()}
