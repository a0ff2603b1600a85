"""Rows in columns, with nothing cut off however narrow the terminal is."""

import os
import sys
from collections.abc import Collection, Sequence

from rich.cells import cell_len

from ckptsync.util import text

_COLOURS = {"verified": 32, "intact": 36, "pending": 33, "suspect": 35, "rejected": 31}
_ROOM_FOR_WORDS = 50


def labelled(label: str, words: str) -> str:
    """Later lines begin below the first word."""
    lines = text.wrapped(text.printable(words), text.width(), " " * len(label))
    return label + "\n".join(lines)[len(label) :]


def show(titles: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[str]) -> None:
    """The last column has words. They go below their row where there is too little room beside it.

    If even the other columns do not fit, the first gets a line of its own.
    """
    table = [[text.printable(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(cell_len(row[at]) for row in table) for at in range(len(titles) - 1)]
    columns, used = text.width(), sum(widths) + 2 * len(widths)
    if is_split := bool(columns and used - 2 > columns):
        used -= widths[0] - 2
    has_room = not columns or columns - used >= min(_ROOM_FOR_WORDS, max(len(row[-1]) for row in table))
    for number, (*cells, words) in enumerate(table):
        padded = [
            _padded(cell, size, title in numbers, number)
            for cell, size, title in zip(cells, widths, titles, strict=False)
        ]
        if is_split:
            print(padded[0].rstrip())
            padded[0] = "  "
        line, more = "  ".join(padded), text.wrapped(words, columns, " " * (used if has_room else 4))
        if has_room and more:
            line, more = f"{line}  {more[0].lstrip()}", more[1:]
        print("\n".join([line.rstrip(), *(more if number else ())]))


def _padded(cell: str, size: int, is_a_number: bool, row: int) -> str:
    gap, colour = " " * (size - cell_len(cell)), _COLOURS.get(cell) if row else 1
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        cell = f"\x1b[{colour}m{cell}\x1b[0m"
    return gap + cell if is_a_number else cell + gap
