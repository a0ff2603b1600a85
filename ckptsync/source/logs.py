"""Reads rows of metrics from a log. It is indexed in blocks, so that a look at a long one costs only what was added."""

import contextlib
import csv
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync import formats
from ckptsync.model.record import fingerprint
from ckptsync.util import state

STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "iter", "global_steps", "_step")

_BLOCK = 1 << 18
_MOST_INDEXES = 200
_FINISHED_AFTER = 60
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf(?:inity)?)"
_IS_NUMBER = re.compile(_NUMBER, re.I)
_PYTHON_PAIR = re.compile(rf"'([^']{{1,100}})': (?:[\w.]{{1,20}}\()?('?)({_NUMBER})\2(?=[,)}}])", re.I)
_STEPS = re.compile(rb"""(?:step|steps|iter|iter_num|iteration)["']\s*:\s*["']?(\d[\d.e+]*)""")
_EPOCHS = re.compile(rb"""epoch["']\s*:\s*["']?(\d[\d.e+-]*)""")


class LogRow(NamedTuple):
    """One line of a log."""

    step: int | None
    epoch: float | None
    """An `int` if the run is counted in epochs. Trainer's are fractions of one that is counted in steps, even `3.0`."""
    values: Mapping[str, object]


class LogBlock(NamedTuple):
    """A stretch of whole lines. It may claim more than its rows have, and never less."""

    start: int
    end: int
    steps: Sequence[float]
    """The lowest and the highest, if it has any."""
    epochs: Sequence[float]
    has_loss: bool
    has_save: bool


class Log:
    """A file of JSON lines or Python dicts among other text, a JSON array of rows, or a table. Raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, path.stat().st_size
        self._header = self._read(0, _BLOCK).splitlines()[:1] if path.suffix.lower() in (".csv", ".tsv") else []
        self._array = self._rows_of_an_array() if path.suffix.lower() == ".json" else None
        self.blocks = self._indexed() if self._array is None else [_summed_up(0, self._size, self._array)]

    def rows(self, is_wanted: Callable[[LogBlock], bool]) -> Iterator[LogRow]:
        for block in filter(is_wanted, self.blocks):
            yield from self._rows(self._read(block.start, block.end)) if self._array is None else self._array

    def _indexed(self) -> list[LogBlock]:
        """The blocks that were full at an earlier look are kept in the local state."""
        place = state.home() / "logs" / f"{fingerprint(str(self._path))}.json"
        stored, blocks = state.load(place) if self._size > _BLOCK else {}, []
        with contextlib.suppress(KeyError, TypeError, IndexError):
            earlier = [LogBlock(*fields) for fields in stored["blocks"]]
            blocks = earlier if stored["sample"] == self._sample(earlier[-1].end) else []
        known = len(blocks)
        while data := self._read(start := blocks[-1].end if blocks else 0, min(start + _BLOCK, self._size)):
            if start + len(data) < self._size:
                data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or data
            blocks.append(self._block(start, data))
        if len(full := blocks[:-1]) > known:
            state.save(place, {"blocks": full, "sample": self._sample(full[-1].end)})
            state.keep_latest(place.parent, _MOST_INDEXES)
        return blocks

    def _sample(self, end: int) -> str:
        """It changes when the log is written anew."""
        return hashlib.sha256(self._read(0, 4096) + self._read(max(0, end - 4096), end)).hexdigest()

    def _block(self, start: int, data: bytes) -> LogBlock:
        if self._header:
            return _summed_up(start, start + len(data), list(self._rows(data)))
        steps, epochs = (_span([_float(text) for text in regex.findall(data)]) for regex in (_STEPS, _EPOCHS))
        return LogBlock(start, start + len(data), steps, epochs, b"loss" in data, b"save" in data.lower())

    def _read(self, start: int, end: int) -> bytes:
        with formats.File(self._path) as file:
            return os.pread(file.descriptor, max(0, end - start), start)

    def _rows(self, data: bytes) -> Iterator[LogRow]:
        lines = data.decode("utf-8-sig", "replace").splitlines()
        if not self._header:
            return (_row(values) for line in lines if "{" in line and (values := _values_in(line)))
        is_growing = time.time() - self._path.stat().st_mtime < _FINISHED_AFTER
        return self._table(lines, is_open_ended=not data.endswith((b"\n", b"\r")), is_growing=is_growing)

    def _table(self, lines: list[str], *, is_open_ended: bool, is_growing: bool) -> Iterator[LogRow]:
        header = self._header[0].decode("utf-8-sig", "replace")
        delimiter = max(",;\t", key=header.count)
        with contextlib.suppress(csv.Error):
            keys, *table = ([cell.strip() for cell in row] for row in csv.reader([header, *lines], delimiter=delimiter))
            keys = [key.lower() if key.lower() in (*STEP_KEYS, "epoch") else key for key in keys]
            if is_open_ended and table and (len(table[-1]) < len(keys) or (is_growing and _looks_cut(table))):
                table[-1].pop()
            is_lightning = (
                self._path.parent.name.startswith("version_") or self._path.with_name("hparams.yaml").exists()
            )
            for cells in table:
                # Where cells are set apart by semicolons, the decimal mark is a comma.
                numbers = zip(
                    keys, (cell.replace(",", ".") if delimiter == ";" else cell for cell in cells), strict=False
                )
                row = _row({key: float(cell) for key, cell in numbers if _IS_NUMBER.fullmatch(cell)})
                if row.step is None:
                    yield row._replace(epoch=None if set(keys) & {*STEP_KEYS} else as_step(row.epoch))
                    continue
                # Lightning logs the batch's index, and names a checkpoint by how many batches are done.
                if is_lightning or "epoch" in keys:
                    yield row._replace(step=row.step + 1)
                if not is_lightning:
                    yield row

    def _rows_of_an_array(self) -> list[LogRow] | None:
        with contextlib.suppress(formats.Torn):
            match formats.read_json(self._path):
                case list(rows) | {"log_history": list(rows)}:
                    return [_row(row) for row in rows if isinstance(row, dict)]
        return None


def as_step(value: object) -> int | None:
    whole = type(value) in (int, float) and isinstance(value, int | float) and 0 <= value < 1 << 62 and value % 1 == 0
    return int(value) if whole else None  # type: ignore[call-overload]


def _values_in(line: str) -> Mapping[str, object]:
    if start := re.search(r'{\s*"', line):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(json.JSONDecoder().raw_decode(line, start.start())[0])
    pairs = _PYTHON_PAIR.findall(line)
    return {key: int(text) if text.isdigit() and len(text) < 19 and not quote else text for key, quote, text in pairs}


def _row(values: Mapping[str, object]) -> LogRow:
    values = {k: float(v) if isinstance(v, str) and _IS_NUMBER.fullmatch(v) else v for k, v in values.items()}
    step, epoch = next((as_step(values[key]) for key in STEP_KEYS if key in values), None), values.get("epoch")
    return LogRow(step, epoch if isinstance(epoch, int | float) and 0 <= epoch < 1 << 62 else None, values)


def _looks_cut(table: Sequence[Sequence[str]]) -> bool:
    """A last line that was cut would still parse, with a wrong number at its end."""
    above = [row[-1] for row in table[:-1] if row and row[-1][-1:].isdigit() and _IS_NUMBER.fullmatch(row[-1])]
    return bool(above) and all("." in cell for cell in above) and not re.search(r"\.\d", table[-1][-1])


def _summed_up(start: int, end: int, rows: Sequence[LogRow]) -> LogBlock:
    steps, epochs = _span([row.step for row in rows]), _span([row.epoch for row in rows])
    return LogBlock(start, end, steps, epochs, has_loss=True, has_save=False)


def _span(values: Sequence[float | None]) -> list[float]:
    known = [value for value in values if value is not None]
    return [min(known), max(known)] if known else []


def _float(text: bytes) -> float | None:
    try:
        return min(float(text), 1 << 62)
    except ValueError:
        return None
