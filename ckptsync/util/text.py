"""Numbers and names as people read them."""

import re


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


def looks_like_a_metric(name: str) -> bool:
    return bool(re.search(r"loss|acc|score|ppl|perplex|f1|bleu|reward|error|metric|eval|val|top\d", name, re.I))


def printable(text: str) -> str:
    """Spells out control characters, so that a file's name cannot move the cursor or forge a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
