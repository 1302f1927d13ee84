"""An mp4 of episodes one after another, with their cameras side by side over a caption."""

import math
import textwrap
from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dlimp._tools.scenes import Scene, text_at

try:
    import av
except ImportError as error:
    raise ImportError("An mp4 needs PyAV: pip install 'dlimp[video]'.") from error

_MOST_COLUMNS = 4
_LEAST_WIDTH = 384
_LINE_HEIGHT, _FONT_SIZE, _MARGIN = 18, 13, 6
_INSTRUCTION_LINES = 2
_BACKGROUND, _TEXT, _LABEL = (20, 22, 26), (240, 240, 240), (160, 166, 176)


def write(read_scenes: Callable[[], Iterable[Scene]], path: str, fps: float, size: int) -> None:
    """Reads the scenes twice: a video has one size, and a camera may be missing from the first."""
    names = dict.fromkeys(camera.name for scene in read_scenes() for camera in scene.cameras)
    if not names:
        raise ValueError(
            "These episodes have no images that can be read. Write an .html file to see their "
            "plots and faults."
        )
    layout = _Layout(list(names), size)
    with av.open(path, "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001))
        stream.width, stream.height, stream.pix_fmt = layout.width, layout.height, "yuv420p"
        for scene in read_scenes():
            steps = range(scene.length)
            films = [camera.pictures(steps, size) for camera in scene.cameras]
            for step, *pictures in zip(steps, *films, strict=True):
                frame = av.VideoFrame.from_ndarray(layout.draw(scene, step, pictures), "rgb24")
                container.mux(stream.encode(frame))
        container.mux(stream.encode())


class _Layout:
    def __init__(self, camera_names: list[str], size: int) -> None:
        self._names, self._size = camera_names, size
        self._font = ImageFont.load_default(_FONT_SIZE)
        rows = math.ceil(len(camera_names) / _MOST_COLUMNS)
        self._columns = math.ceil(len(camera_names) / rows)
        self._caption_top = rows * (_LINE_HEIGHT + size)
        height = self._caption_top + (1 + _INSTRUCTION_LINES) * _LINE_HEIGHT + 2 * _MARGIN
        # H.264 needs even sides.
        self.width, self.height = (
            side + side % 2 for side in (max(_LEAST_WIDTH, self._columns * size), height)
        )

    def draw(self, scene: Scene, step: int, pictures: list[np.ndarray | None]) -> np.ndarray:
        canvas = Image.new("RGB", (self.width, self.height), _BACKGROUND)
        pen = ImageDraw.Draw(canvas)
        for camera, picture in zip(scene.cameras, pictures, strict=True):
            row, column = divmod(self._names.index(camera.name), self._columns)
            left, top = column * self._size, row * (_LINE_HEIGHT + self._size)
            pen.text((left + _MARGIN, top + 1), camera.name, _LABEL, self._font)
            if picture is not None:
                tile = ImageOps.pad(Image.fromarray(picture), (self._size,) * 2, color=_BACKGROUND)
                canvas.paste(tile, (left, top + _LINE_HEIGHT))
        for number, line in enumerate(self._caption(scene, step)):
            top = self._caption_top + _MARGIN + number * _LINE_HEIGHT
            pen.text((_MARGIN, top), line, _TEXT if number else _LABEL, self._font)
        return np.asarray(canvas)

    def _caption(self, scene: Scene, step: int) -> list[str]:
        texts = dict.fromkeys(text_at(runs, step) for runs in scene.instructions.values())
        characters = int(self.width / self._font.getlength("n"))
        instruction = " | ".join(filter(None, texts))
        lines = textwrap.wrap(instruction, characters, max_lines=_INSTRUCTION_LINES)
        return [f"episode {scene.number}, step {step} of {scene.length}", *lines]
