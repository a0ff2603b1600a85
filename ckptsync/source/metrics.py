"""A checkpoint's step and metrics: from its name, from inside it, or from a log."""

import contextlib
import itertools
import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ckptsync import formats
from ckptsync.formats.contents import Scalar
from ckptsync.model import naming
from ckptsync.model.record import fingerprint
from ckptsync.model.signs import TRAINING_LOSS
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.discover import names
from ckptsync.source.logs import STEP_KEYS, Log, LogBlock, LogRow, as_step
from ckptsync.util import text

Metrics = dict[str, float | None]
Unit = Literal["steps", "epochs"] | None

_MAX_STORED = 20
_HOLDERS = ("", "state.", "train_state.", "trainer.", "meta.")
_JSON = re.compile(r".*\.json|metrics/metrics")  # the second is Orbax's
_SETTINGS_FILE = re.compile(r"config|token|vocab|index|args|hparams|manifest|merges|trainer_state|sched|optim")
_SETTING = re.compile(
    r"(.*\.)?(\w*(args|config|cfg|opts?|options|hparams|hyper_parameters|settings|param_shapes)\.|loops\.|optim|lr_sched)"
)
_WITHOUT_VALUES = (".safetensors", ".distcp", ".metadata")
_EPOCH_ROUNDING = 0.00501
"""Trainer prints its epoch with two decimals, or with four digits."""
_BLOCKS_BACK = 8


class Moment(NamedTuple):
    """When in its run a checkpoint was saved."""

    step: int
    epoch: float | None = None
    is_keras: bool = False

    @classmethod
    def of(cls, name: str, step: int, metrics: Metrics) -> "Moment":
        in_name = (f.value for f in naming.parse(name.rpartition("/")[2]).fields if f.counts is naming.Counts.EPOCHS)
        return cls(step, next(in_name, metrics.get("epoch")), name.endswith((".keras", ".h5")))


class Stated(NamedTuple):
    """What a checkpoint's name, files and logs say about it."""

    step: int | None
    counts: Unit
    metrics: Metrics
    run_id: str | None = None


def of(
    candidates: Collection[Candidate],
    logs: Mapping[str, tuple[Path, ...]],
    metric: str | None,
    numbers: Collection[int],
    *,
    alone: bool,
) -> dict[str, Stated]:
    """By stat hash. `numbers` has those of all the source's checkpoints.

    A log's last step can only be that of a checkpoint which is `alone`.
    """
    stated, moments = {}, {}
    for candidate in candidates:
        step, counts, found, run_id = inside(candidate, metric)
        if step is None and alone:
            step = last_logged_step(logs[candidate.name])
        stated[candidate.stat_hash] = Stated(step, counts, in_name(candidate.name) | found, run_id)
        if step is not None:
            moments[candidate.stat_hash] = Moment.of(candidate.name, step, found)
    logged = {group: in_logs(group, set(moments.values()), numbers) for group in set(logs.values())}
    for candidate in candidates:
        own = stated[key := candidate.stat_hash]
        from_logs = logged[logs[candidate.name]].get(moments[key], {}) if key in moments else {}
        stated[key] = own._replace(metrics=worth_storing(from_logs | own.metrics, metric))
    return stated


def inside(candidate: Candidate, metric: str | None) -> Stated:
    """What a checkpoint's own files state. The number in its name stands in for the step."""
    values = _values_in(candidate.files, candidate.weights)
    step, found, run_id = _step_among(values), _metrics_among(values, metric), None
    with contextlib.suppress(formats.Torn, OSError, KeyError, TypeError):
        if "trainer_state.json" in candidate.files.stats:
            step, _, logged, run_id = _trainer_state(candidate.files.path("trainer_state.json"))
            found |= logged
    epoch = as_step(values["epoch"]) if isinstance(values.get("epoch"), int) else None
    return Stated(*_step_of(candidate, step, epoch), found, run_id)


def _step_of(candidate: Candidate, step: int | None, epoch: int | None) -> tuple[int | None, Unit]:
    """Chooses among the number in its name, and the step and the epoch inside it."""
    if not (number := candidate.number):
        return (step, "steps") if step is not None else (epoch, None if epoch is None else "epochs")
    # One may count the steps that are done, and the other name the last of them.
    if number.is_step or (step is not None and number.is_deliberate and abs(step - number.value) <= 1):
        return number.value, "steps"
    if step is not None:
        return step, "steps"
    is_an_epoch = number.value in (epoch, Moment.of(candidate.name, number.value, {}).epoch)
    return number.value, "epochs" if is_an_epoch else None


def _values_in(files: Files, weights: Collection[str]) -> dict[str, Scalar]:
    shallow = sorted((path for path in files.stats if path.count("/") < 2), key=lambda path: "/" in path)
    sources = [path for path in shallow if _JSON.fullmatch(path) and not _SETTINGS_FILE.search(path)][:50]
    if "trainer_state.json" not in files.stats:
        models = [path for path in shallow if path in weights and not path.endswith(_WITHOUT_VALUES)]
        # A pickle takes long to read, and the ranks' files all say the same.
        sources += sorted(models, key=lambda path: ("optim_states" in path, "state" not in path))[:2]
    return {key: value for path in reversed(sources) for key, value in formats.values(files.path(path)).items()}


def _step_among(values: dict[str, Scalar]) -> int | None:
    steps = [values.get(holder + key) for holder in _HOLDERS for key in STEP_KEYS]
    steps += [value for key, value in reversed(values.items()) if key.endswith("num_updates") and "max_" not in key]
    steps += [value for key, value in values.items() if re.fullmatch(r"\w*progress\.global_step", key)]
    return next((step for value in steps if (step := as_step(value)) is not None), None)


def _metrics_among(values: Mapping[str, Scalar], metric: str | None) -> Metrics:
    found = {key: value for key, value in _numbers(values).items() if key == metric or not _SETTING.match(key)}
    # Ultralytics keeps the values of its log under `train_metrics`.
    held = [key for key in found if key.endswith(f".{metric}") and not re.search(r"best|\.\d+\.", key)]
    return found | {metric: found[held[0]]} if metric and held and metric not in found else found


def _trainer_state(path: Path) -> Stated:
    state = formats.read_json(path)
    step = as_step(state["global_step"])
    rows = [LogRow(as_step(row.get("step")), None, row) for row in state["log_history"] if isinstance(row, dict)]
    metrics = _numbers({"epoch": state.get("epoch")}) | _at_steps(rows, [step or 0])[step or 0]
    steps = sorted({row.step for row in rows if row.step is not None})
    # A history that was cut short does not begin with its first interval, and begins elsewhere in each save.
    is_whole = len(steps) > 1 and 2 * steps[0] <= steps[1]
    return Stated(step, "steps", metrics, fingerprint(_numbers(rows[0].values))[:8] if is_whole else None)


def in_name(name: str) -> Metrics:
    pairs = re.findall(r"([A-Za-z][\w/]*)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|-?inf)", name)
    # Ignite puts the step before the metric: `best_model_2_accuracy=0.93.pt`.
    pairs = [(re.sub(r".*_\d+_", "", key), value) for key, value in pairs]
    # In `checkpoints/val/loss=0.5.ckpt`, nothing shows where the folder's name ends and the metric's begins.
    return _numbers({"/".join(key.split("/")[-depth:]): float(value) for key, value in pairs for depth in (1, 2, 3)})


def in_logs(
    paths: Collection[Path], moments: Collection[Moment], numbers: Collection[int] = ()
) -> dict[Moment, Metrics]:
    """A row is matched by its step or, if it has none, by its epoch."""
    found: dict[Moment, Metrics] = defaultdict(dict)
    for path in paths if moments else ():
        with contextlib.suppress(OSError):
            log, steps = Log(path), sorted({moment.step for moment in moments})
            by_step = _at_steps(log.rows(_blocks_for(log.blocks, steps).__contains__), steps)
            for moment, metrics in _at_epochs(log, moments, numbers).items():
                found[moment] |= metrics | by_step.get(moment.step, {})
    return found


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


def has_no_rows(path: Path) -> bool:
    """Whether it is named like a log and has something in it, but nothing that is read as metrics."""
    if not (names.is_log(path.name) or path.suffix.lower() in (".csv", ".tsv")):
        return False
    with contextlib.suppress(OSError):
        log = Log(path)
        rows = log.rows([block for block in log.blocks if block.steps or block.epochs][:_BLOCKS_BACK].__contains__)
        return bool(log.blocks) and not any(row.step is not None or row.epoch is not None for row in rows)
    return False


def worth_storing(metrics: Metrics, metric: str | None) -> Metrics:
    keys = (key for key in metrics if key == metric or not (key in STEP_KEYS or len(key) > 100 or _SETTING.match(key)))
    ranked = sorted(keys, key=lambda key: (key != metric, not text.looks_like_a_metric(key)))
    return {key: metrics[key] for key in ranked[:_MAX_STORED]}


def _blocks_for(blocks: Sequence[LogBlock], steps: Sequence[int]) -> list[LogBlock]:
    """Those that may have one of the steps, and for each the last that may have a training loss before it."""
    wanted = [block for block in blocks if _has_any(block.steps, steps)]
    with_loss = [block for block in reversed(blocks) if block.has_loss and block.steps]
    return wanted + [b for step in steps for b in itertools.islice((b for b in with_loss if b.steps[0] < step), 2)]


def _has_any(span: Sequence[float], values: Sequence[float], slack: float = 0) -> bool:
    index = bisect_left(values, span[0] - slack) if span else len(values)
    return index < len(values) and values[index] <= span[1] + slack


def _at_steps(rows: Iterable[LogRow], steps: Sequence[int]) -> dict[int, Metrics]:
    """A metric counts only at its own step, but the training loss is seldom logged at just that one."""
    exact: dict[int, Metrics] = defaultdict(dict)
    latest_loss: dict[int, Metrics] = defaultdict(dict)
    for step, _, values in rows:
        if step is None or (index := bisect_left(steps, step)) == len(steps):
            continue
        if step == steps[index]:
            exact[step] |= _numbers(values)
        elif losses := {key: values[key] for key in TRAINING_LOSS if key in values}:
            latest_loss[steps[index]] = _numbers(losses)
    return {step: latest_loss[step] | exact[step] for step in steps}


def _at_epochs(log: Log, moments: Collection[Moment], numbers: Collection[int]) -> dict[Moment, Metrics]:
    shift = _epoch_shift(log, numbers, is_keras=any(moment.is_keras for moment in moments))
    epochs = {moment: (moment.step if moment.epoch is None else moment.epoch) + shift for moment in moments}
    wanted, by_epoch = sorted(epochs.values()), defaultdict(list)
    for row in log.rows(lambda block: _has_any(block.epochs, wanted, _EPOCH_ROUNDING)):
        if row.step is None and row.epoch is not None and _has_any([row.epoch] * 2, wanted, _EPOCH_ROUNDING):
            by_epoch[row.epoch].append(row)
    found: dict[Moment, Metrics] = {moment: {} for moment in moments}
    for moment, epoch in epochs.items():
        nearest = min(by_epoch, key=lambda other: abs(other - epoch), default=math.inf)
        for row in by_epoch[nearest] if abs(nearest - epoch) <= _EPOCH_ROUNDING else ():
            if moment.epoch is not None or isinstance(row.epoch, int):
                found[moment] |= _numbers(row.values)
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


def _numbers(values: Mapping[str, object], prefix: str = "", depth: int = 0) -> Metrics:
    found: Metrics = {}
    for key, value in values.items():
        if isinstance(value, dict) and depth < 8:
            found |= _numbers(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63):
            found[f"{prefix}{key}"] = float(value) if math.isfinite(value) else None
    return found
