"""One log of metrics. It is indexed in blocks, so that a look at a long one costs only what was added."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync import formats
from ckptsync.model.record import FORMAT, fingerprint
from ckptsync.source.discover import names
from ckptsync.source.metrics import rows, tensorboard
from ckptsync.source.metrics.rows import LogRow, Table
from ckptsync.util import state

_BLOCK = 1 << 18
_MOST_INDEXES = 200
_FINISHED_AFTER = 60
_LOOKED_AT = 8
"""How many blocks at each end are searched for what is wrong with a log."""
_COUNT = rb"""["']?\s{0,9}[:=#]?\s{0,9}["'\[]?\s{0,9}"""
_NUMBER = rb"(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_STEPS = re.compile(
    rb"(?:(?:steps?|iter(?:_num|ation)?)%b|\| {0,9}(?=\d+/)|(?m:^)(?=\d+ (?:train|val) ))%b" % (_COUNT, _NUMBER)
)
_EPOCHS = re.compile(rb"(?<![a-z_])epoch%b%b" % (_COUNT, _NUMBER))
_EVALUATIONS_FOLDER = re.compile(r"(.*[-_])?(val|valid(ation)?|eval|test)", re.I)


class LogBlock(NamedTuple):
    """A stretch of whole lines or records. It may claim more than its rows have, and never less."""

    start: int
    end: int
    steps: Sequence[float]
    """The lowest and the highest, if it has any."""
    epochs: Sequence[float]
    has_loss: bool
    has_save: bool
    epoch_before: float | None = None


class Log:
    """Lines of text, a JSON array of rows, a table, or TensorBoard's events. Raises `OSError`.

    With `most`, a first look reads only so many bytes of its end.
    """

    def __init__(self, path: Path, most: int | None = None) -> None:
        self._path, self._size, self._most = path, path.stat().st_size, most
        self._is_table, self._has_events = path.suffix.lower() in (".csv", ".tsv"), tensorboard.is_event_file(path.name)
        self._table = Table.of(_lines(self._read(0, _BLOCK))) if self._is_table else None
        may_be_an_array = path.suffix.lower() == ".json" and self._size <= (most or self._size)
        self._array = self._rows_of_an_array() if may_be_an_array else None
        self.blocks = self._indexed() if self._array is None else [_summed_up(0, self._size, self._array)]

    def rows(self, is_wanted: Callable[[LogBlock], bool]) -> Iterator[LogRow]:
        for block in filter(is_wanted, self.blocks):
            yield from self._array or self._rows(self._read(block.start, block.end), block.epoch_before)

    def problem(self) -> str | None:
        """Why it gives no metrics, or fewer than it seems to have."""
        if self._is_table and not self._table and self._size:
            return "has no header in UTF-8 that names a step or an epoch, so no metric is read from it"
        counted = [block for block in self.blocks if block.steps or block.epochs][:_LOOKED_AT]
        if self.blocks and not any(
            row.step is not None or row.epoch is not None for row in self.rows(counted.__contains__)
        ):
            return "has no row with a step or an epoch, so no metric is read from it"
        ends = [*self.blocks[:_LOOKED_AT], *self.blocks[_LOOKED_AT:][-_LOOKED_AT:]]
        for block in ends if self._array is None and not self._has_events else ():
            if (index := self._first_broken(block)) is not None:
                above = sum(self._read(b.start, b.end).count(b"\n") for b in self.blocks if b.start < block.start)
                return f"has a row that does not parse, on line {above + index + 1:,}, so a metric may be missing"
        return None

    def _first_broken(self, block: LogBlock) -> int | None:
        # The last line may still be being written.
        lines = _lines(self._read(block.start, block.end).rpartition(b"\n")[0])
        if not self._table:
            return next((index for index, line in enumerate(lines) if rows.is_broken_json(line)), None)
        above = 0 if block.start else self._table.line
        return None if (index := self._table.first_broken(lines[above:])) is None else above + index

    def _indexed(self) -> list[LogBlock]:
        """The blocks that were full at an earlier look are kept in the local state."""
        place = state.home() / "logs" / f"{fingerprint([str(self._path), self._most, FORMAT])}.json"
        stored, blocks = state.load(place) if self._size > _BLOCK else {}, []
        with contextlib.suppress(KeyError, TypeError, IndexError):
            earlier = [LogBlock(*fields) for fields in stored["blocks"]]
            blocks = earlier if stored["sample"] == self._sample(earlier[-1].end) else []
        known, first = len(blocks), max(0, self._size - (self._most or self._size))
        while data := self._read(start := blocks[-1].end if blocks else first, min(start + _BLOCK, self._size)):
            before = blocks[-1].epochs[-1] if blocks and blocks[-1].epochs else None
            blocks.append(self._events_block(start, data) if self._has_events else self._block(start, data, before))
        if len(full := blocks[:-1]) > known:
            state.save(place, {"blocks": full, "sample": self._sample(full[-1].end)})
            state.keep_latest(place.parent, _MOST_INDEXES)
        return blocks

    def _sample(self, end: int) -> str:
        """It changes when the log is written anew."""
        return hashlib.sha256(self._read(0, 4096) + self._read(max(0, end - 4096), end)).hexdigest()

    def _block(self, start: int, data: bytes, epoch_before: float | None) -> LogBlock:
        if start + len(data) < self._size:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or data
        if self._is_table:
            return _summed_up(start, start + len(data), list(self._rows(data, None)))
        data = data.lower()
        steps, epochs = (
            [min(float(text.replace(b",", b"")), 1 << 62) for text in regex.findall(data)]
            for regex in (_STEPS, _EPOCHS)
        )
        spans = _span(steps), _span([*epochs, epoch_before if epoch_before in steps else None])
        return LogBlock(
            start, start + len(data), *spans, b"loss" in data or b" train " in data, b"save" in data, epoch_before
        )

    def _events_block(self, start: int, data: bytes) -> LogBlock:
        records = list(tensorboard.records(data))
        if not (whole := [record for record in records if record[1] <= len(data)]):
            # It is a picture or the like, and larger than a block.
            return LogBlock(
                start, min(start + (records[0][1] if records else len(data)), self._size), (), (), False, False
            )
        steps = _span([tensorboard.step_of(data, at) + shift for at, _ in whole for shift in (0, 1)])
        epochs = _span([row.epoch for row in self._rows(data, None)]) if b"epoch_" in data else ()
        return LogBlock(start, start + whole[-1][1], steps, epochs, b"loss" in data.lower(), has_save=False)

    def _read(self, start: int, end: int) -> bytes:
        with formats.File(self._path) as file:
            return os.pread(file.descriptor, max(0, end - start), start)

    def _rows(self, data: bytes, epoch_before: float | None) -> Iterator[LogRow]:
        folder, is_open_ended = self._path.parent, not data.endswith((b"\n", b"\r"))
        if self._has_events:
            found = tensorboard.rows(data, is_evaluation=bool(_EVALUATIONS_FOLDER.fullmatch(folder.name)))
        elif self._table:
            is_growing = time.time() - self._path.stat().st_mtime < _FINISHED_AFTER
            found = self._table.rows(_lines(data), is_open_ended=is_open_ended, is_growing=is_growing)
        else:
            yield from () if self._is_table else rows.in_lines(_lines(data), epoch_before, is_open_ended=is_open_ended)
            return
        # Lightning logs the batch's index, and names a checkpoint by how many batches are done.
        is_lightning = folder.name.startswith("version_") or (folder / "hparams.yaml").exists()
        for row in found:
            if row.step is not None and (is_lightning or (self._table and "epoch" in self._table.keys)):
                yield row._replace(step=row.step + 1)
            if row.step is None or not is_lightning:
                yield row

    def _rows_of_an_array(self) -> list[LogRow] | None:
        with contextlib.suppress(formats.Torn):
            match formats.read_json(self._path):
                case list(found) | {"log_history": list(found)}:
                    return [rows.row_of(row) for row in found if isinstance(row, dict)]
        return None


def problem_in(path: Path, most: int | None = None) -> str | None:
    """What is wrong with a file that is named like a log."""
    with contextlib.suppress(OSError):
        return Log(path, most).problem() if names.may_have_metrics(path.name) and path.suffix != ".json" else None
    return None


def _lines(data: bytes) -> list[str]:
    return re.split("\r\n|[\r\n]", data.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r"))


def _summed_up(start: int, end: int, found: Sequence[LogRow]) -> LogBlock:
    steps, epochs = _span([row.step for row in found]), _span([row.epoch for row in found])
    return LogBlock(start, end, steps, epochs, has_loss=True, has_save=False)


def _span(values: Sequence[float | None]) -> list[float]:
    known = [value for value in values if value is not None]
    return [min(known), max(known)] if known else []
