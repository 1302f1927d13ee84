"""Clips with each kind of colour tag, read and converted. It also runs on an older PyAV.

Usage: python colour_tags.py FOLDER
"""

import itertools
import sys
from pathlib import Path

import av
import numpy as np

import dlimp as dl
from dlimp._cli import main
from dlimp._formats.opening import open_dataset
from dlimp._media import decoding

COLOURS = np.array([[30, 200, 30], [200, 30, 10], [20, 40, 220], [235, 235, 235]])
# By FFmpeg's number, the weights of red and blue: BT.709, untagged, BT.601 twice, and BT.2020.
SPACES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114)}
SPACES[9] = (0.2627, 0.0593)
PICTURE = np.uint8(COLOURS).repeat(16, 0)[None].repeat(64, 0)


def write_tagged(path, space, is_full):
    """The planes follow from the standards' formulas, with no library's conversion."""
    red, blue = SPACES[space]
    pixels = PICTURE / 255
    luma = pixels @ [red, 1 - red - blue, blue]
    chroma = [(pixels[..., n] - luma) / (2 - 2 * weight) for n, weight in ((2, blue), (0, red))]
    planes = [luma * 255 if is_full else 16 + luma * 219]
    planes += [128 + one[::2, ::2] * (255 if is_full else 224) for one in chroma]
    planes = np.uint8(np.rint(np.concatenate([plane.ravel() for plane in planes]))).reshape(-1, 64)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"crf": "5", "g": "2"})
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 1 + is_full
        for _ in range(3):
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.colorspace, frame.color_range = space, 1 + is_full
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def assert_colours(path, tolerance):
    source = open_dataset(path).source()
    assert len(source)
    for index in range(len(source)):
        (camera,) = (c for c in source.read(index).columns if source.schema.fields[c.key].encoding)
        seen = np.asarray(decoding.opened(camera.rows[-1]))[32, 8::16]
        assert abs(seen - COLOURS).max() <= tolerance, (source.locate(index), seen)


def check(folder):
    (folder / "clips").mkdir()
    for space, is_full in itertools.product(SPACES, (False, True)):
        write_tagged(folder / f"clips/{space}-{is_full}.mp4", space, is_full)
    assert_colours(folder / "clips", 3)
    for codec in ("av1", "h264"):
        episodes = [{"observation": {"image": PICTURE[None].repeat(3, 0)}}]
        dl.write_lerobot(episodes, folder / codec, fps=10, video_codec=codec, workers=0)
        assert_colours(folder / codec, 6)
    command = ["convert", "auto", "--format", "lerobot", "--workers", "0"]
    assert main([*command, str(folder / "clips"), str(folder / "encoded")]) == 0
    assert_colours(folder / "encoded", 8)

    # A conversion from LeRobot copies the packets, whose tags must come along.
    (video,) = (folder / "h264").rglob("*.mp4")
    write_tagged(video, 1, True)
    assert main([*command, str(folder / "h264"), str(folder / "copied")]) == 0
    for name in ("h264", "copied"):
        assert_colours(folder / name, 3)


if __name__ == "__main__":
    check(Path(sys.argv[1]))
    print(av.__version__)
