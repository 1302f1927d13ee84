"""How encoded images begin."""

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG"
# Those of all the formats that TensorFlow decodes.
SIGNATURES = (JPEG, PNG, b"GIF8", b"BM", b"RIFF")
TIFF = (b"II*\0", b"MM\0*")
RAW_MARK, RAW_MARK_AT = b"dlmp", 6
# Where a PNG states its width and height, its bit depth and its colour type.
SIDES, BIT_DEPTH, COLOUR_TYPE = 16, 24, 25


def format_of(string: bytes) -> str | None:
    """Only those whose signatures no text begins with, unlike those of BMP and GIF."""
    return "jpeg" if string.startswith(JPEG) else "png" if string.startswith(PNG) else None


def is_raw(string: bytes) -> bool:
    """Whether it is a BMP of `images.lossless`, which marks those in the header's spare field."""
    return string.startswith(b"BM") and string.startswith(RAW_MARK, RAW_MARK_AT)
