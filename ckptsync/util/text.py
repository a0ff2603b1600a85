"""Numbers and names as people read them."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TextIO

_OF_A_COUNT = re.compile(
    r"\b(batches|iters|iterations|interval|every|freq\w*|runtime|seconds?|secs|duration|elapsed|num|n|count|samples"
    r"|examples|steps|epochs|patience)\b|\b(tokens|time|size|scale|weight|coef|len|length|batch|idx|index|ms|sec)$"
)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} B" if unit == "B" else f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[object], most: int) -> str:
    """The first few, and how many more there are."""
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most:,} more" * (len(names) > most)


def mentions_a_metric(name: str) -> bool:
    return bool(re.search(r"loss|acc|score|ppl|perplex|f1|bleu|reward|error|metric|eval|val|top\d", name, re.I))


def looks_like_a_metric(name: str) -> bool:
    """Whether it says how good a model is. A count, a duration or a setting does not, even beside `eval`."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()
    return mentions_a_metric(words.replace("accum", "")) and not _OF_A_COUNT.search(words)


def printable(text: str) -> str:
    """Spells out control characters, so that a file's name cannot move the cursor or forge a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width(stream: TextIO | None = None) -> int | None:
    """`None` in a pipe, where a row stays on one line so that grep finds all of it."""
    return (
        shutil.get_terminal_size((_columns_of(stream), 0)).columns
        if (stream := stream or sys.stdout).isatty()
        else None
    )


def wrapped(words: str, columns: int | None, indent: str = "", later: str | None = None) -> list[str]:
    """Names, paths and commands are never broken, so that they can be copied."""
    if not columns:
        return [indent + words]
    wrapper = textwrap.TextWrapper(columns, indent, later or indent, break_long_words=False, break_on_hyphens=False)
    glued = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), words)
    return [line.replace("\0", " ") for line in wrapper.wrap(glued)]


def _columns_of(stream: TextIO) -> int:
    return os.get_terminal_size(stream.fileno()).columns or 80
