"""Reads rows of metrics from lines of text: JSON, Python dicts, a trainer's own words, or a table."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Metrics = dict[str, float | None]
STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "iter", "global_steps", "_step")

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf(?:inity)?)"
_IS_NUMBER = re.compile(_NUMBER, re.I)
_PYTHON_PAIR = re.compile(rf"'([^']{{1,100}})': (?:[\w.]{{1,20}}\()?('?)({_NUMBER})\2(?=[,)}}])", re.I)
_COUNT = r"\s{0,9}[:=#]?\s{0,9}\[?\s{0,9}(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?!\d|\.\d)"
_STEP_IN_WORDS, _EPOCH_IN_WORDS = (
    re.compile(rf"\b(?:{w}){_COUNT}") for w in ("global_step|step|iter(?:ation)?", "epoch")
)
_PROGRESS_BAR = re.compile(r"\| {0,9}(\d{1,15})/\d+ \[")
_EVALUATION = r"val(?:id(?:ation)?)?|eval|test|dev"
_LOSS_IN_WORDS = re.compile(
    rf"\b((?:(?:train(?:ing)?|{_EVALUATION}|lm|total)[ /-])?\w{{0,40}}loss)(?: at \w+ [\d,]+)?"
    rf"\s{{0,9}}[:=]?\s{{0,9}}(?:tensor\()?({_NUMBER})(?![\w/])"
)
_BARE_LINE = re.compile(rf"(\d{{1,15}}) (train|val) ({_NUMBER})")
"""As nanoGPT's kin write them."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_TENSOR = re.compile(r"^tensor\(([^,)]*).*")
_MOST_LINES_ABOVE_A_HEADER = 50


class LogRow(NamedTuple):
    """One line of a log."""

    step: int | None
    epoch: float | None
    """An `int` if the run is counted in epochs. Trainer's are fractions of one that is counted in steps, even `3.0`."""
    values: Mapping[str, object]


def as_step(value: object) -> int | None:
    whole = type(value) in (int, float) and isinstance(value, int | float) and 0 <= value < 1 << 62 and value % 1 == 0
    return int(value) if whole else None  # type: ignore[call-overload]


def numbers_in(values: Mapping[str, object], prefix: str = "", depth: int = 0) -> Metrics:
    """By dotted name, with `None` for one that is not finite."""
    found: Metrics = {}
    for key, value in values.items():
        if isinstance(value, dict) and depth < 8:
            found |= numbers_in(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63):
            found[f"{prefix}{key}"] = float(value) if math.isfinite(value) else None
    return found


def row_of(values: Mapping[str, object]) -> LogRow:
    values = {k: float(v) if isinstance(v, str) and _IS_NUMBER.fullmatch(v) else v for k, v in values.items()}
    step, epoch = next((as_step(values[key]) for key in STEP_KEYS if key in values), None), values.get("epoch")
    return LogRow(step, epoch if isinstance(epoch, int | float) and 0 <= epoch < 1 << 62 else None, values)


def in_lines(lines: Sequence[str], epoch: float | None, *, is_open_ended: bool) -> Iterator[LogRow]:
    """`epoch` is the last one that was logged before these lines."""
    step = math.inf
    for number, line in enumerate(lines, 1):
        # Words that were cut would still be read, with a wrong number at their end.
        is_whole = number < len(lines) or not is_open_ended
        if not (values := _in_braces(line) or (is_whole and _in_words(line))):
            continue
        row = row_of(values)
        if row.epoch is not None and row.step is not None:
            step, epoch = row.step, row.epoch
        # MMEngine's `step` counts iterations in a training row, and epochs in a validation row.
        counts_epochs = row.epoch is None and epoch is not None and row.step == epoch and epoch < step
        yield LogRow(None, row.step, row.values) if counts_epochs else row


def is_broken_json(line: str) -> bool:
    return line.startswith('{"') and not _as_json(line)


def _in_braces(line: str) -> Mapping[str, object]:
    if "{" not in line:
        return {}
    pairs = _PYTHON_PAIR.findall(line)
    as_python = {
        key: int(text) if text.isdigit() and len(text) < 19 and not quote else text for key, quote, text in pairs
    }
    return _as_json(line) or as_python


def _as_json(line: str) -> Mapping[str, object]:
    if start := re.search(r'{\s*"', line):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(json.JSONDecoder().raw_decode(line, start.start())[0])
    return {}


def _in_words(line: str) -> Mapping[str, object]:
    """The losses in a line such as `step 100: train loss 2.31, val loss 2.40`."""
    if bare := _BARE_LINE.fullmatch(line):
        return {"step": int(bare[1]), f"{bare[2]}_loss": float(bare[3])}
    if "loss" not in (line := line.lower()) or not (
        losses := [*_LOSS_IN_WORDS.finditer(line := _COLOUR.sub("", line))]
    ):
        return {}
    counted = {"epoch": _EPOCH_IN_WORDS.search(line), "step": _STEP_IN_WORDS.search(line) or _PROGRESS_BAR.search(line)}
    is_evaluation = re.search(rf"\b({_EVALUATION}|evaluating|validating)\b", line[: losses[0].start()])
    found = {"val_loss" if is_evaluation and m[1] == "loss" else m[1].replace(" ", "_"): float(m[2]) for m in losses}
    return found | {key: int(match[1].replace(",", "")) for key, match in counted.items() if match}


class Table(NamedTuple):
    """The header of a `.csv` or `.tsv` log."""

    keys: Sequence[str]
    delimiter: str
    line: int
    """How many lines there are up to it."""

    @classmethod
    def of(cls, lines: Sequence[str]) -> "Table | None":
        """Its header is the first line that names a step or an epoch. Comments and settings may come before that."""
        for number, line in enumerate(lines[:_MOST_LINES_ABOVE_A_HEADER], 1):
            delimiter = max(",;\t", key=line.count)
            keys = [
                key.lower() if key.lower() in (*STEP_KEYS, "epoch") else key
                for key in _cells(line.lstrip("# "), delimiter)
            ]
            if len(keys) > 1 and {*STEP_KEYS, "epoch"} & {*keys}:
                return cls(keys, delimiter, number)
        return None

    def rows(self, lines: Sequence[str], *, is_open_ended: bool, is_growing: bool) -> Iterator[LogRow]:
        table = [_cells(line, self.delimiter) for line in lines]
        if (
            is_open_ended
            and table
            and table[-1]
            and (len(table[-1]) < len(self.keys) or (is_growing and _looks_cut(table)))
        ):
            table[-1].pop()
        has_steps = not set(self.keys).isdisjoint(STEP_KEYS)
        for cells in table:
            # Two rows that have run together have their values in the wrong columns.
            if not any(cells[len(self.keys) :]):
                row = row_of(self._numbers(cells))
                yield row if row.step is not None else row._replace(epoch=None if has_steps else as_step(row.epoch))

    def first_broken(self, lines: Sequence[str]) -> int | None:
        """The index of the first line with too many cells, or with something else where the one above has a number."""
        above: Mapping[str, float] = {}
        for index, line in enumerate(lines):
            cells = _cells(line, self.delimiter)
            if line.startswith("#") or [*map(str.lower, cells)] == [*map(str.lower, self.keys)]:
                continue
            numbers = self._numbers(cells)
            words = {
                key for key, cell in zip(self.keys, cells, strict=False) if cell.lower() not in ("", "none", "n/a", "-")
            }
            if any(cells[len(self.keys) :]) or (words - numbers.keys()) & {*above, *STEP_KEYS, "epoch"}:
                return index
            above = numbers or above
        return None

    def _numbers(self, cells: Sequence[str]) -> dict[str, float]:
        # Where cells are not set apart by commas, the decimal mark may be one.
        texts = (_TENSOR.sub(r"\1", cell if self.delimiter == "," else cell.replace(",", ".")) for cell in cells)
        return {key: float(text) for key, text in zip(self.keys, texts, strict=False) if _IS_NUMBER.fullmatch(text)}


def _cells(line: str, delimiter: str) -> list[str]:
    """Each line is read by itself, so that one stray quote spoils no other."""
    with contextlib.suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    return []


def _looks_cut(table: Sequence[Sequence[str]]) -> bool:
    """A last line that was cut would still parse, with a wrong number at its end."""
    above = [row[-1] for row in table[:-1] if row and row[-1][-1:].isdigit() and _IS_NUMBER.fullmatch(row[-1])]
    return bool(above) and all("." in cell for cell in above) and not re.search(r"\.\d", table[-1][-1])
