"""Signs in a save's losses: those that the trainer logged, and the one that a forward pass measured."""

import math
import re
from collections.abc import Iterator, Sequence

from ckptsync.model import losses
from ckptsync.model.comparison import (
    FARTHEST,
    STEADY,
    Comparison,
)
from ckptsync.model.losses import Witness
from ckptsync.model.trouble import ANY, FAR, Level, Sign
from ckptsync.model.verdict import PROBE_LOSS

_CRITIC = re.compile(r"(^|[._/])(net_?)?D([._]|$)|(?i:(^|[._/])(disc(riminator)?s?|net_d)([._]|$))")
_VOCABULARY = re.compile(r"(embed_tokens|wte|tok_emb\w*|token_embeddings?|word_embeddings|embed_in|lm_head)\.weight$")


def has_a_usual_loss(c: Comparison) -> bool:
    """What the file itself shows outranks what the trainer logged. With no loss to go by, it has none."""
    if (growth := _telling_probe_growth(c)) is not None:
        return growth <= 1.3
    witnesses = losses.witnesses(c.new.entry, c.earlier)
    # A loss that has come most of its way is noisier than a few saves show.
    limits = (max(w.noisy_up_to, min(w.first / 4, 3 * w.usual)) for w in witnesses)
    return bool(witnesses) and all(
        w.value is not None and w.value <= limit for w, limit in zip(witnesses, limits, strict=True)
    )


def _logged_losses(c: Comparison) -> Iterator[Sign]:
    witnesses = [] if c.went_back else losses.witnesses(c.new.entry, c.earlier)
    is_learning = any(w.is_training and w.value is not None and w.value < w.calm[-1] for w in witnesses)
    for w in witnesses:
        before = f"{w.usual:.4g} in the last good saves"
        if w.value is None:
            yield Sign(f"its {w.name} is not a finite number", Level.DOUBT, w.name, (-FAR, w.usual_up_to))
        elif level := _level_of_rise(c, w, w.value, is_learning=is_learning):
            yield Sign(f"its {w.name} is {w.value:.4g}, against at most {before}", level, w.name, (-FAR, w.usual_up_to))
        elif w.is_training and (level := _level_of_fall(w)):
            usual = (w.usual / 10, FAR) if level is Level.DOUBT else ANY
            yield Sign(f"its {w.name} fell to {w.value:.4g}, from {before}", level, w.name, usual)


def _level_of_rise(c: Comparison, w: Witness, value: float, *, is_learning: bool) -> Level | None:
    if value <= w.usual_up_to or (w.is_training and _may_rise_by_itself(c, w)):
        return None
    if value > w.noisy_up_to and _has_lost_all(c, w, value):
        return Level.SUSPECT
    if w.is_training and w.growth < 1.6 and _may_be_one_batch(c):
        return Level.DOUBT if w.high > 1 else Level.HINT
    if w.is_training:
        # One reading may be noise, so it takes more high ones or a far jump.
        is_far = value - w.noisy_up_to > 1.5 * (w.noisy_up_to - w.usual)
        return Level.DOUBT if is_far or w.high >= (1 if value > w.noisy_up_to else 2) else Level.HINT
    is_overfitting = is_learning and (value <= w.noisy_up_to or (value - w.usual < 1 and w.growth < 3))
    return None if is_overfitting else Level.DOUBT if value > w.noisy_up_to else Level.HINT


def _has_lost_all(c: Comparison, w: Witness, value: float) -> bool:
    """Whether a language model is back to guessing, or any loss has exploded, with no `probe_loss` to say otherwise."""
    sizes = (row.shape[0] for row in c.new.summary.rows if len(row.shape) == 2 and _VOCABULARY.search(row.name))
    chance = math.log(max(sizes, default=1) or 1)
    has_forgotten = w.usual < 0.75 * chance and 0.9 * chance < value < 3 * chance
    has_exploded = value > 20 and w.growth > (10 if (c.correlation or 1) < STEADY else 100)
    return (has_forgotten or has_exploded) and (_telling_probe_growth(c) or FAR) > 1.3


def _may_rise_by_itself(c: Comparison, w: Witness) -> bool:
    """A GAN's loss does as its critic learns. So does one batch's, once it is small and the weights move as before."""
    if any(_CRITIC.search(pair.new.name) for pair in c.bulk) or any(map(_CRITIC.search, c.new.summary.files)):
        return w.growth < 10 or (w.value or 0) < 5
    return w.growth < 10 and (w.value or 0) < 0.4 * w.first and _may_be_one_batch(c)


def _may_be_one_batch(c: Comparison) -> bool:
    """Whether no log shows how noisy the training loss is, and the weights move as they did before."""
    turns = [(pair.turn or 0, pair.past.turn) for pair in c.correlated if pair.past.turn is not None]
    return c.new.entry.loss_noise is None and 2 * sum(now <= 1.2 * usual + 0.02 for now, usual in turns) > len(turns)


def _level_of_fall(w: Witness) -> Level | None:
    """It collapses when all labels are masked or padding, or the loader repeats one batch. Trainer logs 0 for NaN."""

    def is_steady(values: Sequence[float]) -> bool:
        return len(values) > 1 and 0.1 < min(values) > max(values) / 1.5

    value, calm = w.value or 0, w.calm
    if (value == 0 and min(calm) > 0.1) or (is_steady(calm) and 0 < value < min(calm) / 10):
        return Level.DOUBT
    # The save before may have caught it half way.
    if is_steady(calm[:-1]) and 0 < value < min(calm[:-1]) / 30:
        return Level.DOUBT
    return Level.HINT if is_steady(calm) and 0 < value < 0.75 * min(calm) else None


def _probe_loss(c: Comparison) -> Iterator[Sign]:
    before, after, growth = c.good.entry.probe, c.new.entry.probe, _telling_probe_growth(c)
    if not (before and after and growth) or c.went_back or growth <= 1.3 or (rise := after.loss - before.loss) <= 1:
        return
    usual = [drift.probe_growth for drift in c.history if drift.probe_growth]
    if usual and max(usual) < 1.1:
        is_sure = c.stretch <= FARTHEST and growth > 1.5 and rise > 1.5
    else:
        # A narrow fine-tune can forget ordinary text quickly at its start.
        is_near = c.stretch <= FARTHEST if usual else not c.steps or c.is_no_farther_than_it_came
        is_sure = is_near and growth > 2 and rise > 4
    is_sure = (is_sure or after.loss > 0.9 * after.chance) and max(usual, default=1) < 1.25
    words = f"its probe_loss is {after.loss:.3g}, against {before.loss:.3g} in {c.name}"
    yield Sign(words, Level.SUSPECT if is_sure else Level.DOUBT, PROBE_LOSS, (0, 1.3 * before.loss))


def _telling_probe_growth(c: Comparison) -> float | None:
    """A model that never knew the text, such as one of another language, may drift anywhere on it."""
    return c.probe_growth if (before := c.good.entry.probe) and before.loss <= 0.6 * before.chance else None


FINDERS = (_probe_loss, _logged_losses)
