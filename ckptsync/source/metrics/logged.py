"""Matches the rows of logs with saves, by step or by epoch."""

import contextlib
import itertools
import math
import statistics
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckptsync.model import losses, naming
from ckptsync.source.metrics.log import Log, LogBlock
from ckptsync.source.metrics.rows import LogRow, Metrics, numbers_in

K = TypeVar("K")
NOISE = "loss noise"
"""It comes with a save's metrics, and is stored apart from them."""

_EPOCH_ROUNDING = 0.00501
"""Trainer prints its epoch with two decimals, or with four digits."""
_BLOCKS_BACK = 8
_MOST_UNASKED = 32_000_000
"""How much is read of a log that nobody has named. It may turn out to be a dataset."""


class Logs(NamedTuple):
    """Those that speak of one checkpoint. Where two have a metric, the later one counts."""

    attached: tuple[Path, ...] = ()
    found: tuple[Path, ...] = ()
    """They lie in the source and are not sent. Only the losses and the run's metric are taken from them."""


class Moment(NamedTuple):
    """When in its run a checkpoint was saved."""

    step: int
    epoch: float | None = None
    is_keras: bool = False
    updates: int | None = None
    """Its optimizer's count of steps, where its own number counts something else."""

    @classmethod
    def of(cls, name: str, step: int, metrics: Metrics) -> "Moment":
        in_name = (f.value for f in naming.parse(name.rpartition("/")[2]).fields if f.counts is naming.Counts.EPOCHS)
        return cls(step, next(in_name, metrics.get("epoch")), name.endswith((".keras", ".h5")))

    @property
    def counts_epochs(self) -> bool:
        return self.step == self.epoch


def logged_for(
    saves: Mapping[K, tuple[Moment, Logs]], metric: str | None, numbers: Collection[int]
) -> dict[K, Metrics]:
    """Reads each log once for all the saves that it speaks of. `numbers` has those of all the source's checkpoints."""
    moments: dict[tuple[Path, bool], set[Moment]] = defaultdict(set)
    for moment, logs in saves.values():
        for key in _keys(logs):
            moments[key].add(moment)
    read = {key: in_logs([key[0]], some, numbers, None if key[1] else _MOST_UNASKED) for key, some in moments.items()}
    found: dict[K, Metrics] = {}
    for save, (moment, logs) in saves.items():
        found[save] = {}
        for key in _keys(logs):
            metrics = read[key].get(moment, {})
            wanted = metrics if key[1] else [*losses.names_of(metrics), NOISE, naming.spelt_as(metric, metrics)]
            found[save] |= {name: value for name, value in metrics.items() if name in wanted}
    return found


def _keys(logs: Logs) -> list[tuple[Path, bool]]:
    return [*((path, False) for path in logs.found), *((path, True) for path in logs.attached)]


def in_logs(
    paths: Collection[Path], moments: Collection[Moment], numbers: Collection[int] = (), most: int | None = None
) -> dict[Moment, Metrics]:
    """A row is matched by its step or, if it has none, by its epoch."""
    found: dict[Moment, Metrics] = defaultdict(dict)
    for path in paths if moments else ():
        with contextlib.suppress(OSError):
            log, steps = Log(path, most), sorted({moment.step for moment in moments})
            rows = log.rows(_blocks_for(log.blocks, steps).__contains__)
            by_step = at_steps(rows, steps) if _steps_can_match(log, moments) else {}
            for moment, metrics in _at_epochs(log, moments, numbers).items():
                found[moment] |= metrics | by_step.get(moment.step, {})
            for moment, metrics in _at_updates(log, moments, numbers).items():
                found[moment] |= metrics
    return found


def _at_updates(log: Log, moments: Collection[Moment], numbers: Collection[int]) -> dict[Moment, Metrics]:
    """The training loss, from a log whose steps go far beyond the saves' numbers, as beside `checkpoint_3`."""
    highest = max((block.steps[1] for block in log.blocks if block.steps), default=0)
    if highest < 3 * (max(numbers, default=0) + 1) or not (
        updates := sorted({m.updates for m in moments if m.updates})
    ):
        return {}
    found = at_steps(log.rows(_blocks_for(log.blocks, updates).__contains__), updates)
    return {
        moment: {
            name: value
            for name, value in found[moment.updates].items()
            if name == NOISE or losses.is_training_loss(name)
        }
        for moment in moments
        if moment.updates
    }


def _steps_can_match(log: Log, moments: Collection[Moment]) -> bool:
    """They cannot if the saves are numbered by epoch, and the log has several steps in each."""
    has_both = any(block.steps and block.epochs and block.steps[1] > block.epochs[1] + 1 for block in log.blocks)
    return not (has_both and all(moment.counts_epochs for moment in moments))


def last_logged_step(paths: Collection[Path]) -> int | None:
    """The step of the last line that reports a save, or else of the last line."""
    last = saved = None
    for path in paths:
        with contextlib.suppress(OSError):
            log = Log(path)
            counted = [block for block in log.blocks if block.steps or block.epochs or block.has_save]
            with_saves = [index for index, block in enumerate(counted) if block.has_save][-_BLOCKS_BACK:]
            wanted = [*counted[-2:], *(counted[index - back] for index in with_saves for back in (0, min(index, 1)))]
            for step, epoch, values in log.rows(wanted.__contains__):
                last = step if step is not None else epoch if isinstance(epoch, int) else last
                if any("save" in item.lower() for pair in values.items() for item in pair if isinstance(item, str)):
                    saved = last
    return last if saved is None else saved


def _blocks_for(blocks: Sequence[LogBlock], steps: Sequence[int]) -> list[LogBlock]:
    """Those that may have one of the steps, and for each the last that may have a training loss before it."""
    wanted = [block for block in blocks if _has_any(block.steps, steps)]
    with_loss = [block for block in reversed(blocks) if block.has_loss and block.steps]
    return wanted + [b for step in steps for b in itertools.islice((b for b in with_loss if b.steps[0] < step), 2)]


def _has_any(span: Sequence[float], values: Sequence[float], slack: float = 0) -> bool:
    index = bisect_left(values, span[0] - slack) if span else len(values)
    return index < len(values) and values[index] <= span[1] + slack


def at_steps(rows: Iterable[LogRow], steps: Sequence[int]) -> dict[int, Metrics]:
    """A metric counts only at its own step, but the training loss is seldom logged at just that one."""
    exact: dict[int, Metrics] = defaultdict(dict)
    latest_loss: dict[int, Metrics] = defaultdict(dict)
    lately: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=30))
    recent: dict[int, tuple[float, ...]] = {}
    for step, _, values in rows:
        if step is None or (index := bisect_left(steps, step)) == len(steps):
            continue
        loss = numbers_in({key: value for key, value in values.items() if losses.is_training_loss(key)})
        # A loss from far back is of another time, or of a log whose steps count something else.
        if loss and 2 * step >= steps[index]:
            latest_loss[steps[index]] |= loss
        if loss and (value := loss[name := min(loss, key=len)]) and value > 0 and value not in [*lately[name]][-1:]:
            lately[name].append(value)
            recent[steps[index]] = tuple(lately[name])
        if step == steps[index]:
            exact[step] |= numbers_in(values)
    return {step: _noise(recent.get(step, ())) | latest_loss[step] | exact[step] for step in steps}


def _noise(values: Sequence[float]) -> Metrics:
    """Only the rises count, so that a loss which falls quickly does not seem noisy."""
    changes = [math.log(later / first) for first, later in itertools.pairwise(values)]
    if len(changes) < 9:
        return {}
    return {NOISE: round(max(0, statistics.quantiles(changes, method="inclusive")[-1]), 3)}


def _at_epochs(log: Log, moments: Collection[Moment], numbers: Collection[int]) -> dict[Moment, Metrics]:
    shift = _epoch_shift(log, numbers, is_keras=any(moment.is_keras for moment in moments))
    epochs = {moment: (moment.step if moment.epoch is None else moment.epoch) + shift for moment in moments}
    wanted, by_epoch = sorted(epochs.values()), defaultdict(list)
    for row in log.rows(lambda block: _has_any(block.epochs, wanted, _EPOCH_ROUNDING)):
        if row.epoch is not None and _has_any([row.epoch] * 2, wanted, _EPOCH_ROUNDING):
            by_epoch[row.epoch].append(row)
    found: dict[Moment, Metrics] = {moment: {} for moment in moments}
    for moment, epoch in epochs.items():
        nearest = min(by_epoch, key=lambda other: abs(other - epoch), default=math.inf)
        for row in by_epoch[nearest] if abs(nearest - epoch) <= _EPOCH_ROUNDING else ():
            if row.step is None and (moment.epoch is not None or isinstance(row.epoch, int)):
                found[moment] |= numbers_in(row.values)
            elif moment.counts_epochs or isinstance(row.epoch, int):
                found[moment] |= numbers_in({k: value for k, value in row.values.items() if losses.is_training_loss(k)})
    return found


def _epoch_shift(log: Log, numbers: Collection[int], *, is_keras: bool) -> int:
    """What to add to a save's epoch to get the log's, where one of the two counts from 0 and the other from 1."""
    logged = [epoch for block in log.blocks for epoch in block.epochs]
    if not (logged and numbers):
        return 0
    if (min(logged), min(numbers)) == (1, 0) and max(logged) > max(numbers):
        return 1
    # Keras always does so, also when it saves only some epochs.
    is_behind = is_keras or (min(numbers) == 1 and max(logged) == max(numbers) - 1)
    return -1 if min(logged) == 0 and min(numbers) > 0 and is_behind else 0
