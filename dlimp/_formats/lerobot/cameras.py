"""An episode's camera as LeRobot holds it: colour as video, and the rest as exact images."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from dlimp._base.episodes import Column
from dlimp._base.keys import Key, is_depth, joined
from dlimp._base.limits import require_pixels
from dlimp._base.notices import notice
from dlimp._base.schema import Encoding, Field
from dlimp._base.sources import Frames
from dlimp._formats.lerobot import depth, statistics
from dlimp._media import decoding, encoders, images, packets
from dlimp._media.encoders import Clip
from dlimp._media.images import ImageOptions

# How many of an episode's frames are counted, if they must be decoded only for statistics.
_SAMPLED = 17
# What LeRobot's editing tools encode with.
_ENCODER_SETTINGS = ("g", "crf", "preset", "fast_decode", "extra_options")
Frame = np.ndarray | bytes


@dataclass(frozen=True)
class Video:
    fps: int
    codec: str
    crf: int
    # By feature, the codec of video that exists already. LeRobot's tools need one for each camera.
    codecs: Mapping[str, str] = field(default_factory=dict)
    # Whether video that has that codec is copied, rather than encoded with `crf`.
    copies: bool = True

    def codec_for(self, key: str) -> str:
        return self.codecs.get(key.replace("/", "."), self.codec)


@dataclass(frozen=True)
class Style:
    # None keeps colour images in the parquet files.
    video: Video | None
    # Its readers take frames by their number, know no depth video, and read uint16 as int16.
    is_version_2: bool


@dataclass(frozen=True)
class Camera:
    encoding: Encoding
    # Without one, its images are the rows of its column.
    clip: Clip | None
    # As `depth.settings_of` gives them.
    settings: Mapping[str, Any]
    histogram: np.ndarray
    has_gaps: bool = False

    def describe(self, path: Key) -> Field:
        image_format = "video" if self.clip else ""
        return Field(path, "string", (), "image", self.encoding, self.has_gaps, image_format)


def encode(path: Key, frames: Iterable[Frame], options: ImageOptions, style: Style) -> Column:
    """Reads `frames` once, one at a time. Those that are `""` become black."""
    key, remaining, blanks = joined(path), iter(frames), 0
    for first in remaining:
        if len(first):
            break
        blanks += 1
    else:
        return Column(path, _strings([b""] * blanks), False)
    frames = itertools.chain([b""] * blanks, [first], remaining)
    if style.video and is_colour(first, key):
        size = options.size_for(key) or _shape_of(first, key)[:2]
        return _as_video(path, frames, size, options, style.video)
    return _as_images(path, frames, options, style)


def copy(path: Key, frames: Frames, options: ImageOptions, style: Style) -> Column | None:
    """The packets of a LeRobot dataset's video, unless its frames must be encoded again."""
    if frames.video_settings is None or not (video := style.video) or not video.copies:
        return None
    if style.is_version_2 and depth.scale_of(frames.video_settings):
        return None
    key, stamps, index = joined(path), frames.positions(), packets.index_of(frames.path)
    if options.size_for(key) not in (None, (index.header.height, index.header.width)):
        return None
    if (clip := encoders.cut(index, stamps, video.fps)) is None:
        notice(f"Key {key!r} is encoded again, since its frames are no plain run of an mp4 file.")
        return None
    if clip.codec != video.codec_for(key) and not depth.scale_of(frames.video_settings):
        notice(f"Key {key!r} is encoded again, from {clip.codec} to {video.codec_for(key)}.")
        return None
    # Some episodes may have to be encoded again, and all need one codec.
    if style.is_version_2 and (clip.count != len(stamps) or clip.codec not in encoders.CODECS):
        notice(
            f"Key {key!r} is encoded again, since a file of 2.1 holds only its episode's frames."
        )
        return None
    if frames.video_settings.get("has_audio"):
        notice(f"The sound in the videos of {key!r} is left out.")
    with warnings.catch_warnings():
        # That advice is for training.
        warnings.filterwarnings("ignore", "dlimp: The keyframes")
        sample = [*map(np.asarray, frames.read([stamps[step] for step in _sampled(len(stamps))]))]
    kept = {
        name: value
        for name, value in frames.video_settings.items()
        if name in (*_ENCODER_SETTINGS, *depth.SETTINGS)
    }
    camera = Camera(
        Encoding(sample[0].dtype.name, *sample[0].shape),
        clip,
        kept,
        statistics.histogram(sample, len(stamps)),
    )
    return _column(path, [b""] * len(stamps), camera)


def black(key: str, encoding: Encoding, length: int, style: Style) -> Column:
    """For an episode that lacks a camera which others have."""
    if style.video and encoding.dtype != "uint8":
        raise ValueError(
            f"Some episodes lack the depth video {key!r}, which LeRobot cannot leave empty. Leave "
            "out those episodes, or that key."
        )
    frames = [np.zeros([side or 0 for side in encoding.shape], encoding.dtype)] * length
    options = ImageOptions("png", 100, {})
    if style.video:
        return _as_video((key,), frames, frames[0].shape[:2], options, style.video)
    return _as_images((key,), frames, options, style)


def codec_of(path: str) -> str:
    """Empty for a damaged file, which is reported when its episode is converted."""
    with contextlib.suppress(ValueError), packets.opened(path) as stream:
        return str(stream.codec_context.codec.canonical_name)
    return ""


def is_colour(frame: Frame, key: str) -> bool:
    """Whether it is a picture, and so may lose detail. Depth and masks may not."""
    shape = _shape_of(frame, key)
    pixels = np.broadcast_to(np.uint8(0), (1, *shape))
    return shape[2:] == (3,) and images.colour_axis(pixels, key) == -1


def pixels_of(image: bytes) -> np.ndarray:
    """`[H, W, C]` of an image in a parquet file."""
    opened = decoding.opened(image)
    is_mapped = opened.mode in ("P", "CMYK")
    return np.atleast_3d(np.asarray(opened.convert("RGB") if is_mapped else opened))


def _shape_of(frame: Frame, key: str) -> tuple[Any, ...]:
    """Of its pixels, or `()` unless they are uint8."""
    if isinstance(frame, np.ndarray):
        return frame.shape if frame.dtype == np.uint8 else ()
    encoding = images.describe(Column((key,), _strings([frame]), False)).encoding
    return encoding.shape if encoding and encoding.dtype == "uint8" else ()


def _as_video(
    path: Key, frames: Iterable[Frame], size: Any, options: ImageOptions, video: Video
) -> Column:
    key, gaps = joined(path), list[int]()
    codec = video.codec_for(key) if video.codec_for(key) in encoders.CODECS else video.codec
    require_pixels(*size)
    histogram = np.zeros((3, 256))

    def checked() -> Iterator[np.ndarray]:
        nonlocal histogram
        for step, frame in enumerate(frames):
            if not len(frame):
                gaps.append(step)
                frame = np.zeros((*size, 3), np.uint8)
            try:
                is_fitting = _shape_of(frame, key)[2:] == (3,)
                pixels = encoders.rgb_pixels(frame, key, options) if is_fitting else None
            except (OSError, SyntaxError, ValueError) as error:
                raise ValueError(f"it has no usable image at step {step}: {error}") from None
            if pixels is None or pixels.shape[:2] != tuple(size):
                raise ValueError(
                    f"it is not uint8 {[*size, 3]} at step {step}, as it is before. Resize or "
                    "convert the images alike."
                )
            histogram += statistics.histogram([pixels], 1)
            yield pixels

    try:
        clip = encoders.encode(checked(), size, video.fps, codec, video.crf)
    except ValueError as error:
        raise ValueError(f"Key {key!r} cannot be stored as video: {error}") from None
    preset = encoders.AV1_PRESET if codec == "av1" else None
    camera = Camera(
        Encoding("uint8", size[0], size[1], 3),
        clip,
        {"g": encoders.KEYFRAME_INTERVAL, "crf": video.crf, "preset": preset},
        histogram,
        bool(gaps),
    )
    return _column(path, [b""] * clip.count, camera)


def _as_images(path: Key, frames: Iterable[Frame], options: ImageOptions, style: Style) -> Column:
    key = joined(path)
    pairs = list(images.encoded(frames, key, options))
    dtype, shape = next(pixels for _, pixels in pairs if pixels)
    strings = [string for string, _ in pairs]
    if has_gaps := not all(strings):
        blank = images.png(np.zeros(shape, dtype))
        strings = [string or blank for string in strings]
    is_widened = style.is_version_2 and (dtype, shape[2]) == ("uint16", 1)
    if dtype == "float32" or is_widened:
        strings = [_as_tiff(string, dtype) for string in strings]
    is_depth_map = is_depth(key) and dtype != "uint8" and shape[2] == 1
    # As in LeRobot, floats are metres and integers are millimetres.
    settings = {"is_depth_map": True, "depth_unit": "m" if dtype == "float32" else "mm"}
    sample = (pixels_of(strings[step]) for step in _sampled(len(strings)))
    camera = Camera(
        Encoding(dtype, *shape),
        None,
        settings if is_depth_map else {depth.NARROW: True} if is_widened else {},
        statistics.histogram(sample, len(strings)),
        has_gaps,
    )
    return _column(path, strings, camera)


def _as_tiff(png: bytes, dtype: str) -> bytes:
    """Of 32 bits. `images.png` keeps floats as RGBA, which LeRobot would take for colour."""
    file = io.BytesIO()
    values = np.asarray(decoding.opened(png))
    values = values.view("<f4")[..., 0] if dtype == "float32" else values.astype(np.int32)
    Image.fromarray(values).save(file, "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def _sampled(length: int) -> list[int]:
    return sorted({(length - 1) * part // (_SAMPLED - 1) for part in range(_SAMPLED)})


def _strings(strings: list[bytes]) -> np.ndarray:
    return np.fromiter(strings, object, len(strings))


def _column(path: Key, strings: list[bytes], camera: Camera) -> Column:
    return Column(path, _strings(strings), False, camera=camera)
