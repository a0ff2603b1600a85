"""What a checkpoint's name and its own files say about its step and metrics, with what its logs add."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from ckptsync import formats
from ckptsync.formats.contents import Scalar, optimizer_step
from ckptsync.model import losses, naming
from ckptsync.model.record import fingerprint
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.metrics.logged import NOISE, Logs, Moment, at_steps, last_logged_step, logged_for
from ckptsync.source.metrics.rows import STEP_KEYS, LogRow, Metrics, as_step, numbers_in
from ckptsync.util import text

Unit = Literal["steps", "epochs"] | None

_MAX_STORED = 20
_HOLDERS = ("", "state.", "train_state.", "trainer.", "meta.")
_JSON = re.compile(r".*\.json|metrics/metrics")  # the second is Orbax's
_SETTINGS_FILE = re.compile(r"config|token|vocab|index|args|hparams|manifest|merges|trainer_state|sched|optim")
_SETTING = re.compile(
    r"(.*\.)?(\w*(args|config|cfg|opts?|options|hparams|hyper_parameters|settings|param_shapes)\.|loops\.|optim|lr_sched)"
)
_WITHOUT_VALUES = (".safetensors", ".distcp", ".metadata")


class Stated(NamedTuple):
    """What a checkpoint's name, files and logs say about it."""

    step: int | None
    counts: Unit
    metrics: Metrics
    run_id: str | None = None
    loss_noise: float | None = None


def of(
    candidates: Collection[Candidate],
    logs: Callable[[Candidate], Logs],
    metric: str | None,
    numbers: Collection[int],
    *,
    alone: bool,
) -> dict[str, Stated]:
    """By stat hash. `numbers` has those of all the source's checkpoints.

    A log's last step can only be that of a checkpoint which is `alone`.
    """
    stated, to_look_up = {}, {}
    for candidate in candidates:
        own, its_logs = inside(candidate, metric), logs(candidate)
        step = last_logged_step(its_logs.attached) if own.step is None and alone else own.step
        stated[candidate.stat_hash] = own._replace(step=step, metrics=in_name(candidate.name) | own.metrics)
        if step is not None and any(its_logs := needed(its_logs, own.metrics, metric)):
            moment = Moment.of(candidate.name, step, own.metrics)._replace(updates=_updates(candidate, step))
            to_look_up[candidate.stat_hash] = moment, its_logs
    logged = logged_for(to_look_up, metric, numbers)
    everything = {key: logged.get(key, {}) | own.metrics for key, own in stated.items()}
    return {
        key: own._replace(metrics=worth_storing(everything[key], metric), loss_noise=everything[key].get(NOISE))
        for key, own in stated.items()
    }


def _updates(candidate: Candidate, step: int) -> int | None:
    """How many steps its optimizer has made, if that is far more than its number says."""
    files = sorted(
        (role != "optimizer", name) for name, role in candidate.roles.items() if role in ("optimizer", "weights")
    )
    if not files or "trainer_state.json" in candidate.files.stats or files[0][1].endswith(_WITHOUT_VALUES):
        return None
    updates = optimizer_step(formats.values(candidate.files.path(files[0][1])))
    return updates if updates and updates > 2 * (step + 1) else None


def needed(logs: Logs, metrics: Metrics, metric: str | None) -> Logs:
    """A checkpoint that states its own loss and the run's metric needs no log that nobody has named."""
    return logs if lacks_any(metrics, metric) else logs._replace(found=())


def lacks_any(metrics: Metrics, metric: str | None) -> bool:
    return not losses.training_loss(metrics) or bool(metric and not naming.spelt_as(metric, metrics))


def inside(candidate: Candidate, metric: str | None) -> Stated:
    """What a checkpoint's own files state. The number in its name stands in for the step."""
    values = _values_in(candidate.files, candidate.weights)
    step, found, run_id = _step_among(values), _metrics_among(values, metric), None
    with contextlib.suppress(formats.Torn, OSError, KeyError, TypeError):
        if "trainer_state.json" in candidate.files.stats:
            step, _, logged, run_id, _ = _trainer_state(candidate.files.path("trainer_state.json"))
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
    found = {key: value for key, value in numbers_in(values).items() if key == metric or not _SETTING.match(key)}
    # Ultralytics keeps the values of its log under `train_metrics`.
    held = [key for key in found if key.lower().endswith(f".{metric}".lower()) and not re.search(r"best|\.\d+\.", key)]
    return found | {metric: found[held[0]]} if metric and held and metric not in found else found


def _trainer_state(path: Path) -> Stated:
    state = formats.read_json(path)
    step = as_step(state["global_step"])
    rows = [LogRow(as_step(row.get("step")), None, row) for row in state["log_history"] if isinstance(row, dict)]
    metrics = numbers_in({"epoch": state.get("epoch")}) | at_steps(rows, [step or 0])[step or 0]
    steps = sorted({row.step for row in rows if row.step is not None})
    # A history that was cut short does not begin with its first interval, and begins elsewhere in each save.
    is_whole = len(steps) > 1 and 2 * steps[0] <= steps[1]
    return Stated(step, "steps", metrics, fingerprint(numbers_in(rows[0].values))[:8] if is_whole else None)


def in_name(name: str) -> Metrics:
    pairs = re.findall(r"([A-Za-z][\w/]*)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|-?inf)", name)
    # Ignite puts the step before the metric: `best_model_2_accuracy=0.93.pt`.
    pairs = [(re.sub(r".*_\d+_", "", key), value) for key, value in pairs]
    # In `checkpoints/val/loss=0.5.ckpt`, nothing shows where the folder's name ends and the metric's begins.
    return numbers_in({"/".join(key.split("/")[-depth:]): float(value) for key, value in pairs for depth in (1, 2, 3)})


def worth_storing(metrics: Metrics, metric: str | None) -> Metrics:
    """The run's metric comes first, spelt as its rules spell it. The losses are stored however many there are."""
    if metric and (spelt := naming.spelt_as(metric, metrics)):
        metrics = {metric if key == spelt else key: value for key, value in metrics.items()}
    is_no_metric = (*STEP_KEYS, NOISE).__contains__
    keys = [key for key in metrics if key == metric or not (is_no_metric(key) or len(key) > 100 or _SETTING.match(key))]
    ranked = sorted(keys, key=lambda key: (key != metric, not text.looks_like_a_metric(key)))
    needed = {metric, *losses.names_of(keys)}
    return {key: metrics[key] for at, key in enumerate(ranked) if key in needed or at < _MAX_STORED}
