"""Follows a line from checkpoint to checkpoint, and says of each whether it follows from the last good one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptsync.model.entry import Entry
from ckptsync.model.signs import Comparison, Summarised
from ckptsync.model.summary import MAX_HISTORY, Summary
from ckptsync.model.verdict import Health


class Assessment(NamedTuple):
    """What became of one checkpoint's comparison."""

    health: Health
    summary: Summary
    """With the history that the next checkpoint is judged by, if this one is good."""


def follow(
    good: Summarised | None, later: Iterable[Summarised], *, hold: bool = True, held: Sequence[Entry] = ()
) -> Iterator[Assessment]:
    """Assesses each of `later` in turn, beginning from the last good checkpoint.

    With `hold`, one that is ruined does not become the last good one. `held` has the suspects among them all.
    """
    first, fallback = good, None
    seen = [*([good.entry.replace(status="intact")] if good else ()), *held]
    for point in later:
        before = max((e for e in seen if e.order <= point.entry.order), key=lambda e: e.order, default=None)
        comparison = good and _comparison(good, point, before or good.entry)
        if comparison and comparison.is_same_model:
            health, summary = _compared(comparison)
        else:
            health, summary = Health(outcome="not compared"), point.summary
            # Another model under the same names must not cost the first its last checkpoint.
            fallback = first.entry.folder if first and summary.rows and not point.entry.is_trusted else fallback
        yield Assessment(health.replace(fallback=fallback), summary)
        is_held = hold and health.outcome == "ruined"
        seen.append(point.entry.replace(status="suspect" if is_held else "intact"))
        if point.summary.rows and not is_held:
            good = Summarised(point.entry, summary)


def _comparison(good: Summarised, new: Summarised, before: Entry) -> Comparison:
    """`before` is the save just before the new one, good or not."""
    steps = None if before.step is None or new.entry.step is None else abs(new.entry.step - before.step)
    return Comparison(good, new, steps, before.suspect or new.entry.last_good is not None)


def _compared(comparison: Comparison) -> Assessment:
    good, new = comparison.good, comparison.new
    sign = None if new.entry.is_trusted else next(iter(comparison.signs()), None)
    health = Health(
        outcome="follows" if not sign else "ruined" if sign.sure else "unusual",
        reason=sign and sign.words,
        compared_with=good.entry.name,
        last_good=good.entry.order,
    )
    # The same weights saved twice show nothing about how the run changes.
    is_repeat = new.entry.replaces or good.summary.weights_hash == new.summary.weights_hash
    history = (*good.summary.history, *(() if is_repeat else [comparison.drift]))
    return Assessment(health, new.summary.replace(history=history[-MAX_HISTORY:]))
