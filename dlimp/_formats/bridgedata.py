"""Raw BridgeData: a folder of JPEGs and pickles for each trajectory."""

import contextlib
import functools
import re
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import numpy as np

from dlimp._base import annotations, pickles
from dlimp._base.sources import Deferred, Handle, Options, Splits, Values
from dlimp._formats.finding import in_natural_order, report_missing

_CAMERAS = ("images0", "images1", "images2")
_OBSERVATIONS, _ACTIONS = "obs_dict.pkl", "policy_out.pkl"
# Before this day, each image was taken one step late.
_LAG_FIXED = datetime(2021, 7, 23)
_DEEPEST = 8


def find(root: str, options: Options) -> Splits:
    top = Path(root)
    if any((top / name).exists() for name in (_OBSERVATIONS, _ACTIONS)):
        folders = [top]
    elif not (folders := _trajectories(top, options.depth)):
        depth = next((d for d in range(1, _DEEPEST) if _trajectories(top, d)), None)
        raise FileNotFoundError(
            f"{root} has no DATE/raw/traj_group*/traj* below {options.depth - 1} levels of folders."
            + (f" Pass --depth {depth}." if depth else "")
        )

    handles, absent = [], []
    for folder in folders:
        recorded = _recording_time(folder)
        if recorded is None and folder != top:
            raise ValueError(
                f"{folder.parents[2]} must be named as in 2021-07-23_14-30-00, since the date "
                "tells whether the camera lags."
            )
        lacking = [
            path for name in (_OBSERVATIONS, _ACTIONS) if not (path := folder / name).exists()
        ]
        absent += lacking
        if not lacking:
            handles.append(Handle(str(folder), details=bool(recorded and recorded < _LAG_FIXED)))
    report_missing("files", absent, "leave out their trajectories", skip=options.skip_missing)
    return {"train": handles}


def read(handle: Handle, opened: ExitStack) -> Values:
    folder, lag = Path(handle.path), int(handle.details)
    observations = pickles.load(folder / _OBSERVATIONS)
    if not isinstance(observations, dict) or "full_state" not in observations:
        raise ValueError(f"{folder / _OBSERVATIONS} has no 'full_state'.")
    state = np.asarray(observations["full_state"])
    actions = _actions(folder / _ACTIONS)
    if len(actions) != len(state) - 1:
        raise ValueError(
            f"{_ACTIONS} has {len(actions)} actions, but {len(state)} states need {len(state) - 1}."
        )
    for camera in _CAMERAS:
        yield (
            ("obs", camera),
            Deferred(
                functools.partial(_images, folder / camera, len(state), lag), len(state) - lag
            ),
        )
    yield ("obs", "state"), state[lag:]
    yield ("actions",), actions[: len(actions) - lag]
    text = folder / "lang.txt"
    yield ("lang",), annotations.first_line(text) if text.exists() else ""


def _trajectories(top: Path, depth: int) -> list[Path]:
    return in_natural_order(
        folder
        for folder in top.glob("*/" * depth + "raw/traj_group*/traj*")
        if folder.is_dir()
        and not any("lmdb" in part or part[0] == "." for part in folder.relative_to(top).parts)
    )


def _recording_time(trajectory: Path) -> datetime | None:
    with contextlib.suppress(IndexError, ValueError):
        return datetime.strptime(trajectory.parents[2].name, "%Y-%m-%d_%H-%M-%S")
    return None


def _actions(path: Path) -> np.ndarray:
    try:
        return np.stack([a["actions"] if isinstance(a, dict) else a for a in pickles.load(path)])
    except (KeyError, TypeError):
        raise ValueError(f"{path} must list arrays, or dicts with 'actions'.") from None


def _images(folder: Path, count: int, lag: int) -> list[bytes]:
    paths = [path for path in folder.glob("im_*.jpg") if re.fullmatch(r"im_\d+", path.stem)]
    if not paths:
        return [b""] * (count - lag)
    if len(paths) != count:
        raise ValueError(f"{folder} has {len(paths)} images for {count} states.")
    paths.sort(key=lambda path: int(path.stem.removeprefix("im_")))
    return [path.read_bytes() for path in paths[lag:]]
