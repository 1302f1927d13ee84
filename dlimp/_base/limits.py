"""The limits that docs/limits.md states."""

# Protobuf's limit.
MAX_RECORD_BYTES = 2**31 - 1
MAX_PIXELS = 2**27
# In one step of a declared shape. As float32, more would not fit in a record.
MAX_VALUES = 2**29
# TFDS itself fails at about 50 levels.
MAX_NESTING = 32
MAX_SHARD_EPISODES = 2**40


class TooManyPixelsError(ValueError):
    def __str__(self) -> str:
        return f"an image is over the limit of {MAX_PIXELS:,} pixels. Store it at a smaller size."


# Measured rates vary a little, and 29.97 frames a second go by the name of 30.
RATE_TOLERANCE = 0.01


def require_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooManyPixelsError


def require_nesting(path: tuple[str, ...]) -> None:
    if len(path) > MAX_NESTING:
        raise ValueError(
            f"Key {'/'.join(map(str, path))!r} is nested deeper than the limit of "
            f"{MAX_NESTING} levels."
        )
