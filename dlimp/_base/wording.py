"""Errors, counts and tables as text for a terminal."""

import re
from collections.abc import Sequence

# Where in a graph an op failed, which TensorFlow puts around its message.
_GRAPH_PLACE = re.compile(
    r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:\w+\]( name: \S*)?|(?s:.*most recent call last.*?\n\n(?! ))"
    r"|Error in user-defined function passed to .*? transformation with iterator: \S+"
)
_ASSERTION = re.compile(r"assertion failed: \[(.*?)\]\s*(\[\[|$)", re.DOTALL)


def one_line(problem: Exception | str) -> str:
    text = str(problem)
    if isinstance(problem, OSError) and problem.strerror and problem.filename:
        text = f"{problem.filename}: {problem.strerror}."
    elif hasattr(problem, "node_def"):
        assertion = _ASSERTION.search(text)
        text = assertion[1] if assertion else _GRAPH_PLACE.sub("", text)
    lines = filter(None, map(str.strip, text.splitlines()))
    return printable(" ".join(lines)) or type(problem).__name__


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{int(unit != 'B')}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def episode_range(episodes: range) -> str:
    first, last = episodes.start, episodes.stop - 1
    return f"episode {first}" if first == last else f"episodes {first}-{last}"


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or `>` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
