"""Signs in what a save holds beside its weights: its optimizer, scheduler, tokenizer and config."""

from collections.abc import Iterator

from ckptsync.model.comparison import (
    OPTIMIZER_STEP,
    Comparison,
)
from ckptsync.model.trouble import FAR, Level, Sign
from ckptsync.model.verdict import not_resumable

SCHEDULER_STEP, MISFITS, BLANK_MOMENTS = "scheduler step", "moments that fit no weight", "share of blank moments"
STATE_SIZE = "values in the optimizer's state"
TOKENIZER, CONFIG = "tokenizer", "config: "
SOUND_STATE, OPTIMIZER_RUNS = "sound state", "optimizer runs"


def _broken_state(c: Comparison) -> Iterator[Sign]:
    if (why := c.new.summary.bad_state) and not c.good.summary.bad_state:
        yield Sign(not_resumable(why), Level.DOUBT, SOUND_STATE, (1, 1))


def _optimizers_step(c: Comparison) -> Iterator[Sign]:
    if not c.is_next_save or (steps := c.change_in(OPTIMIZER_STEP)) is None:
        return
    before = c.good.summary.figures[OPTIMIZER_STEP]
    usual = [drift.optimizer_steps for drift in c.history if drift.optimizer_steps is not None]
    was_counting = min(usual) > 0 if usual else before > max(1, c.good.entry.order.step / 2)
    if was_counting and (steps < 0 or (steps == 0 and c.has_trained)):
        words = f"its optimizer is at step {before + steps:,.0f}, after {before:,.0f} in {c.name}"
        yield Sign(words, Level.DOUBT, OPTIMIZER_RUNS, None if steps else (1, 1))


def _moments(c: Comparison) -> Iterator[Sign]:
    if not c.is_next_save:
        return
    before = c.good.summary.figures
    is_meant = c.new.entry.is_finished and not c.new.entry.has_optimizer
    was_usual = all(entry.has_optimizer for entry in c.earlier[-3:])
    if was_usual and not is_meant and (c.change_in(STATE_SIZE) or 0) < -0.9 * before.get(STATE_SIZE, 0):
        yield Sign(
            f"it has no optimizer state, unlike {c.name}", Level.DOUBT, STATE_SIZE, (before[STATE_SIZE] / 2, FAR)
        )
    if (c.change_in(MISFITS) or 0) > 0 == before[MISFITS]:
        yield Sign(f"its optimizer's moments fit no weight, unlike in {c.name}", Level.DOUBT, MISFITS, (0, 0))
    if (c.change_in(BLANK_MOMENTS) or 0) > 0.1:
        words = f"many of its optimizer's moments are zeros, unlike in {c.name}"
        yield Sign(words, Level.DOUBT, BLANK_MOMENTS, (0, before[BLANK_MOMENTS] + 0.05))


def _scheduler(c: Comparison) -> Iterator[Sign]:
    if c.is_next_save and (steps := c.change_in(SCHEDULER_STEP) or 0) < 0:
        before = c.good.summary.figures[SCHEDULER_STEP]
        words = f"its scheduler began again: it is at step {before + steps:,.0f}, after {before:,.0f} in {c.name}"
        yield Sign(words, Level.DOUBT, SCHEDULER_STEP)


def _settings(c: Comparison) -> Iterator[Sign]:
    for name, before in c.good.summary.figures.items() if c.is_next_save else ():
        if name.startswith((TOKENIZER, CONFIG)) and c.change_in(name):
            what = f"{name.removeprefix(CONFIG)} in its config" if name.startswith(CONFIG) else "its tokenizer"
            yield Sign(f"{what} is not that of {c.name}", Level.DOUBT, name, (before, before))


FINDERS = (_broken_state, _optimizers_step, _moments, _scheduler, _settings)
