"""A checkpoint's step and metrics: from its name, from inside it, or from a log."""

import contextlib
import csv
import json
import math
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ckptsync import formats
from ckptsync.source import names
from ckptsync.source.candidate import Candidate
from ckptsync.util import text

Metrics = dict[str, float | None]

_MAX_STORED = 20
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "iter", "global_steps", "_step")
_HOLDERS = ("", "state.", "train_state.", "trainer.", "meta.")
_JSON = re.compile(r".*\.json|metrics/metrics")  # the second is Orbax's
_SETTINGS_FILE = re.compile(r"config|token|vocab|index|args|hparams|manifest|merges|trainer_state")
_TRAINING_LOSS = ("loss", "train_loss", "train/loss", "train.loss")


def of(
    candidates: Collection[Candidate], logs: Mapping[str, tuple[Path, ...]], metric: str | None, *, alone: bool
) -> dict[str, tuple[int | None, Metrics]]:
    """By stat hash, the step and the metrics. A log's last step can only be that of a checkpoint which is `alone`."""
    stated = []
    for candidate in candidates:
        step, found = inside(candidate.files.folder, candidate.files.stats, metric)
        if candidate.number and (candidate.number.is_step or step is None):
            step = candidate.number.value
        if step is None and alone:
            step = last_logged_step(logs[candidate.name])
        stated.append((candidate, step, in_name(candidate.name) | found))
    steps = {step for _, step, _ in stated if step is not None}
    logged = {group: in_logs(group, steps) for group in set(logs.values())}
    return {
        c.stat_hash: (step, worth_storing(logged[logs[c.name]].get(-1 if step is None else step, {}) | found, metric))
        for c, step, found in stated
    }


def inside(folder: Path, paths: Collection[str], metric: str | None) -> tuple[int | None, Metrics]:
    """The step and the metrics that a checkpoint's own files state."""
    shallow = sorted((path for path in paths if path.count("/") < 2), key=lambda path: "/" in path)
    sources = [path for path in shallow if _JSON.fullmatch(path) and not _SETTINGS_FILE.search(path)][:50]
    if "trainer_state.json" not in paths:
        models = [path for path in shallow if names.is_model(path) and not path.endswith((".safetensors", ".distcp"))]
        # A pickle takes long to read, and the ranks' files all say the same.
        sources += sorted(models, key=lambda path: "state" not in path)[:2]
    values = {key: value for path in reversed(sources) for key, value in formats.values(folder / path).items()}
    keys = [holder + key for holder in _HOLDERS for key in _STEP_KEYS]
    step = next((s for key in keys if (s := _step(values.get(key))) is not None), _epoch(values))
    found = {k: v for k, v in _numbers(values).items() if k == metric or not re.match(r"loops\.|optimizer|lr_sched", k)}
    with contextlib.suppress(formats.Torn, OSError, KeyError, TypeError):
        if "trainer_state.json" in paths:
            state = formats.read_json(folder / "trainer_state.json")
            step = _step(state["global_step"])
            rows = ((_step(row.get("step")), row) for row in state["log_history"] if isinstance(row, dict))
            found |= _at_steps(rows, [step or 0]).get(step or 0, {})
    return step, found


def in_name(name: str) -> Metrics:
    pairs = re.findall(r"([A-Za-z][\w/]*)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|-?inf)", name)
    # In `checkpoints/val/loss=0.5.ckpt`, nothing shows where the folder's name ends and the metric's begins.
    return _numbers({"/".join(key.split("/")[-depth:]): float(value) for key, value in pairs for depth in (1, 2, 3)})


def in_logs(logs: Collection[Path], steps: Collection[int]) -> dict[int, Metrics]:
    found: dict[int, Metrics] = {}
    for log in logs if steps else ():
        for step, metrics in _at_steps(_rows(log), steps).items():
            found.setdefault(step, {}).update(metrics)
    return found


def last_logged_step(logs: Collection[Path]) -> int | None:
    """The step of the last line that reports a save, or else of the last line."""
    last = saved = None
    for log in logs:
        for step, row in _rows(log):
            last = last if step is None else step
            if any("save" in str(item).lower() for pair in row.items() for item in pair if isinstance(item, str)):
                saved = last
    return last if saved is None else saved


def worth_storing(metrics: Metrics, metric: str | None) -> Metrics:
    keys = (key for key in metrics if key == metric or (key not in _STEP_KEYS and len(key) <= 100))
    ranked = sorted(keys, key=lambda key: (key != metric, not text.looks_like_a_metric(key)))
    return {key: metrics[key] for key in ranked[:_MAX_STORED]}


def _at_steps(rows: Iterator[tuple[int | None, Mapping[str, object]]], steps: Collection[int]) -> dict[int, Metrics]:
    """A metric counts only at its own step, but the training loss is seldom logged at just that one."""
    ordered = sorted(steps)
    exact: dict[int, Metrics] = {}
    latest_loss: dict[int, Metrics] = {}
    for step, row in rows:
        if step is None or (index := bisect_left(ordered, step)) == len(ordered):
            continue
        if step == ordered[index]:
            exact.setdefault(step, {}).update(_numbers(row))
        elif losses := {key: row[key] for key in _TRAINING_LOSS if key in row}:
            latest_loss[ordered[index]] = _numbers(losses)
    return {step: latest_loss.get(step, {}) | exact.get(step, {}) for step in latest_loss | exact}


def _rows(log: Path) -> Iterator[tuple[int | None, Mapping[str, object]]]:
    with contextlib.suppress(OSError, csv.Error), log.open(encoding="utf-8-sig", errors="replace") as stream:
        lines = iter(lambda: stream.readline(1 << 20), "")
        if log.suffix.lower() not in (".csv", ".tsv"):
            for line in lines:
                with contextlib.suppress(ValueError, RecursionError):
                    start = re.search(r'{\s*"', line)
                    row = json.JSONDecoder().raw_decode(line, start.start() if start else len(line))[0]
                    yield next((_step(row[key]) for key in _STEP_KEYS if key in row), _epoch(row)), row
            return
        lightning = log.parent.name.startswith("version_") or log.with_name("hparams.yaml").exists()
        # A cut last line would still parse, with a wrong number in it.
        header = next(lines, "")
        delimiter = max(",;\t", key=header.count)
        names_row = next(csv.reader([header], delimiter=delimiter), [])
        keys = [key.strip().lower() if key.strip().lower() in (*_STEP_KEYS, "epoch") else key for key in names_row]
        for cells in csv.DictReader((line for line in lines if line.endswith("\n")), keys, delimiter=delimiter):
            row = {}
            for key, cell in cells.items():
                with contextlib.suppress(ValueError, TypeError, AttributeError):
                    row[key.strip()] = float(cell)
            columns = {key.strip() for key in cells if key}
            step = _step(row.get(next((key for key in _STEP_KEYS if key in columns), "epoch")))
            # Lightning logs the batch's index, and names a checkpoint by how many batches are done.
            if step is not None and (lightning or {"step", "epoch"} <= columns):
                yield step + 1, row
            if not lightning:
                yield step, row


def _numbers(values: Mapping[str, object], prefix: str = "", depth: int = 0) -> Metrics:
    found: Metrics = {}
    for key, value in values.items():
        if isinstance(value, dict) and depth < 8:
            found |= _numbers(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63):
            found[f"{prefix}{key}"] = float(value) if math.isfinite(value) else None
    return found


def _epoch(values: Mapping[str, object]) -> int | None:
    """Trainer's epochs are fractions of a run that is counted in steps, even when one is `3.0`."""
    return _step(epoch) if isinstance(epoch := values.get("epoch"), int) else None


def _step(value: object) -> int | None:
    whole = type(value) in (int, float) and isinstance(value, int | float) and 0 <= value < 1 << 62 and value % 1 == 0
    return int(value) if whole else None  # type: ignore[call-overload]
