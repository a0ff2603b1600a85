"""The logged losses as witnesses: which of a save's metrics they are, and what is usual for each in its run."""

import functools
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptsync.model.entry import Entry

_HOLDER = r"((metrics|meta|state|stats|logs?)\.)?"
_LOSS = r"((total|lm|avg|mean|epoch|batch|ce|nll|running|reduced_train)[ _])?loss(_(step|epoch|total|avg))?"
_TRAINING, _EVALUATION = (
    re.compile(rf"{_HOLDER}(({split})[/_. -]?){optional}{_LOSS}|{_LOSS}[/_.]({split})", re.I)
    for split, optional in (("train(ing)?", "?"), ("eval|val|valid(ation)?|dev|test", ""))
)
_NO_LOSS = re.compile(r"best|min|max|scale|weight|coef|lambda|eval|val|dev|test|noise|probe|\.\d+(\.|$)", re.I)
_CALM = 3
"""What is usual is the highest of the last three calm saves. A rise that has levelled off is the new calm."""


class Witness(NamedTuple):
    """One loss of a save, beside the saves before it."""

    name: str
    value: float | None
    """`None` if it is not finite."""
    calm: Sequence[float]
    usual_up_to: float
    noisy_up_to: float
    """Up to here, the run's own noise may explain it."""
    high: int
    """How many saves just before it were above what is usual too."""
    is_training: bool
    first: float
    """The earliest that is known."""

    @property
    def usual(self) -> float:
        return max(self.calm)

    @property
    def growth(self) -> float:
        return self.value / self.usual if self.value and min(self.calm) > 0 else 1


@functools.lru_cache(maxsize=1024)
def is_training_loss(name: str) -> bool:
    return bool(_TRAINING.fullmatch(name))


def training_loss(names: Iterable[str]) -> str | None:
    """The likeliest of these names. One such as `box_loss` will do if it is the only loss."""
    names = [name for name in names if "loss" in name.lower()]
    others = [name for name in names if not _NO_LOSS.search(name)]
    return min(filter(is_training_loss, names), key=len, default=others[0] if len(others) == 1 else None)


def names_of(names: Iterable[str]) -> list[str]:
    """Of these names, those of the training loss and of the evaluation's."""
    evaluation = min(filter(_EVALUATION.fullmatch, names := list(names)), key=len, default=None)
    return [name for name in (training_loss(names), evaluation) if name]


def witnesses(entry: Entry, earlier: Sequence[Entry]) -> list[Witness]:
    """Those of its losses that the saves before it have too. `earlier` has the oldest first."""
    found = []
    for name in names_of(entry.metrics):
        readings = [(value, e.accepted) for e in earlier if (value := e.metrics.get(name)) is not None]
        if readings:
            is_training = name == training_loss(entry.metrics)
            # A loss that is on its way up would seem noisy.
            noises = [e.loss_noise for e in earlier[-_CALM:] if e.loss_noise is not None and is_training]
            noise = min(noises, default=0)
            calm, high, wobble = _sorted_out(readings, noise, may_creep=not is_training)
            limits = _limits(calm, wobble, readings[0][0])
            found.append(Witness(name, entry.metrics[name], calm, *limits, len(high), is_training, readings[0][0]))
    return found


def _sorted_out(
    readings: Sequence[tuple[float, bool]], noise: float, *, may_creep: bool
) -> tuple[list[float], list[float], float]:
    """The last calm readings, the high ones since, and by what share the loss goes up by chance.

    An evaluation's `may_creep` up, as the model overfits. For any other, small rises do not raise what is usual.
    """
    calm, high, rises, rising = list[float](), list[float](), list[float](), list[float]()
    wobble, lowest, before = 1.4 * noise, math.inf, readings[0][0]
    for value, is_accepted in readings:
        is_calm = not calm or value <= _limits(calm, wobble, readings[0][0])[0]
        # Only a rise that is taken back shows noise. A fall by itself is progress.
        if value > before > 0:
            rising.append(math.log(value / before))
        elif is_calm:
            rises, rising = [*rises, *rising], []
        wobble, before = max(statistics.median(rises or [0]), 1.4 * noise), value
        if is_calm:
            ceiling = math.inf if may_creep or lowest <= 0 else lowest * math.exp(min(2 * wobble, 9))
            calm, high = [*calm, min(value, ceiling)][-_CALM:], []
            lowest = min(lowest, max(calm)) if len(calm) == _CALM else lowest
        elif (len(high := [*high, value]) >= _CALM and value - high[-_CALM] <= 0.05 * abs(value)) or is_accepted:
            calm, high, rising, lowest = high[-_CALM:], [], [], math.inf
    return calm, high, wobble


def _limits(calm: Sequence[float], wobble: float, first: float) -> tuple[float, float]:
    """Up to where a loss is usual, and up to where it may be noise."""
    usual = max(calm)
    if min(calm) <= 0:
        # A GAN's or a policy's has no scale but its own range.
        spread = usual - min(calm) + (0.3 if len(calm) == _CALM else 3) * max(map(abs, calm))
        return usual + 2 * spread, usual + 4 * spread
    floors = (1.15, 1.3) if len(calm) == _CALM else (1.2, 1.35)
    # A loss that has all but reached zero goes up and down by any factor.
    negligible = min(1 + 0.02 * first / usual, 10)
    ratios = min(max(floors[0], math.exp(min(wobble, 1))), 2), min(max(floors[1], math.exp(min(2 * wobble, 9))), 10)
    return usual * max(ratios[0], negligible), usual * max(ratios[1], negligible)
