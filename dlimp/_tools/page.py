"""One HTML file that plays episodes, with nothing to fetch. `assets/` holds its parts."""

import base64
import html
import json
import string
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

import numpy as np
import tensorflow as tf

from dlimp._base.keys import is_selected
from dlimp._tools.cameras import Camera, spread
from dlimp._tools.figures import ACTION_GLOBS
from dlimp._tools.scenes import Scene

_JPEG_QUALITY = 85
_BINS = 24


def render(
    scenes: Iterable[Scene], title: str, summary: str, fps: int, size: int, max_frames: int
) -> str:
    episodes, actions = [], []
    # One at a time, since a scene holds its episode's images at full size.
    for scene in scenes:
        episodes.append(_episode(scene, size, max_frames))
        actions.append({key: rows for key, rows in scene.curves.items() if _is_action(key)})
    data = {"fps": fps, "episodes": episodes, "histograms": _histograms(actions)}
    return string.Template(_asset("page.html")).substitute(
        title=html.escape(title),
        summary=html.escape(summary),
        style=_asset("page.css"),
        script=_asset("charts.js") + _asset("player.js"),
        # With no `<`, no text can end the script element or open a comment in it.
        data=json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text("utf-8")


def _is_action(key: str) -> bool:
    return is_selected(key, ACTION_GLOBS)


def _episode(scene: Scene, size: int, max_frames: int) -> dict[str, Any]:
    steps = spread(scene.length, max_frames)
    return {
        "number": scene.number,
        "length": scene.length,
        "pictureSteps": steps,
        "cameras": [
            {"name": camera.name, "frames": [_jpeg(camera, step, size) for step in steps]}
            for camera in scene.cameras
        ],
        "instructions": list(scene.instructions.items()),
        "notes": list(scene.notes.items()),
        "curves": [
            # As bytes, since JSON has no NaN. In float64, which timestamps need.
            {"key": key, "isAction": _is_action(key), "values": _base64(rows.T.astype("<f8"))}
            for key, rows in scene.curves.items()
        ],
    }


def _jpeg(camera: Camera, step: int, size: int) -> str | None:
    picture = camera.picture(step, size)
    if picture is None:
        return None
    return _base64(tf.io.encode_jpeg(picture, quality=_JPEG_QUALITY).numpy())


def _base64(data: Any) -> str:
    return base64.b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()


def _histograms(episodes: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
    """One for each dimension of each key, over its finite values."""
    parts: dict[tuple[str, int], list[np.ndarray]] = {}
    for curves in episodes:
        for key, rows in curves.items():
            for dimension, values in enumerate(rows.T):
                parts.setdefault((key, dimension), []).append(values[np.isfinite(values)])
    return [
        {"key": key, "dimension": dimension, **_histogram(np.concatenate(values))}
        for (key, dimension), values in parts.items()
    ]


def _histogram(values: np.ndarray) -> dict[str, Any]:
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    # Scaled first, since NumPy refuses a range that is narrow beside its values.
    shares = (values - low) / (high - low) if high > low else np.full(len(values), 0.5)
    return {"low": low, "high": high, "counts": np.histogram(shares, _BINS, (0, 1))[0].tolist()}
