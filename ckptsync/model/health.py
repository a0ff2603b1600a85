"""Follows a run from checkpoint to checkpoint, and says of each whether it follows from the last good one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptsync.model.ledger import Entry
from ckptsync.model.record import fingerprint
from ckptsync.model.signs import Comparison, Summarised
from ckptsync.model.summary import MAX_HISTORY, Summary
from ckptsync.model.verdict import Health


class Assessment(NamedTuple):
    """What became of one checkpoint's comparison."""

    health: Health
    summary: Summary
    """With the history that the next checkpoint is judged by, if this one is good."""


def follow(
    good: Sequence[Summarised], later: Iterable[Summarised], *, hold: bool = True, held: Sequence[Entry] = ()
) -> Iterator[Assessment]:
    """Assesses each of `later` in turn. `good` has the last good checkpoint of each model, the newest first.

    With `hold`, one that is ruined does not become the last good one. `held` has the suspects among them all.
    """
    last_good = {point.entry.model_id: point for point in good}
    seen = [*(point.entry.replace(status="intact") for point in good), *held]
    for point in later:
        before = sorted((entry for entry in seen if entry.order <= point.entry.order), key=lambda entry: entry.order)
        assessment = _assess(point, last_good, {entry.model_id: entry for entry in before})
        yield assessment
        model_id = assessment.health.model_id or ""
        is_held = hold and assessment.health.outcome == "ruined"
        seen.append(point.entry.replace(model_id=model_id, status="suspect" if is_held else "intact"))
        if point.summary.rows and not is_held:
            last_good.pop(model_id, None)
            last_good = {model_id: Summarised(point.entry, assessment.summary)} | last_good


def _assess(new: Summarised, last_good: Mapping[str, Summarised], last_seen: Mapping[str, Entry]) -> Assessment:
    entry = new.entry
    for model_id in sorted(last_good, key=lambda model_id: model_id != entry.model_id):
        before = last_seen.get(model_id, last_good[model_id].entry)
        steps = None if before.step is None or entry.step is None else abs(entry.step - before.step)
        is_under_suspicion = before.suspect or entry.last_good is not None
        comparison = Comparison(last_good[model_id], new, steps, is_under_suspicion)
        if comparison.is_same_model and not _stands_apart(comparison):
            return _compared(comparison, model_id)
    # The id that it was given from its tensors' names may be that of a model which it has turned out not to be.
    is_taken = entry.model_id in last_good and bool(new.summary.rows) and not entry.is_trusted
    return Assessment(Health(outcome="not compared", model_id=own_id(new) if is_taken else entry.model_id), new.summary)


def _stands_apart(comparison: Comparison) -> bool:
    """Another run with no sure sign of ruin gets a group of its own, which raises no alarm and displaces nothing."""
    is_new = not (comparison.new.entry.is_trusted or comparison.is_under_suspicion)
    return is_new and comparison.is_of_another_run and not any(sign.sure for sign in comparison.signs())


def _compared(comparison: Comparison, model_id: str) -> Assessment:
    good, new = comparison.good, comparison.new
    sign = None if new.entry.is_trusted else next(iter(comparison.signs()), None)
    if new.entry.is_trusted:
        model_id = new.entry.model_id
    elif comparison.is_an_extract and not (sign and sign.sure):
        model_id = own_id(new)
    health = Health(
        outcome="follows" if not sign else "ruined" if sign.sure else "unusual",
        reason=sign and sign.words,
        compared_with=good.entry.name,
        last_good=good.entry.order,
        model_id=model_id,
    )
    # The same weights saved twice show nothing about how the run changes.
    is_repeat = new.entry.replaces or good.summary.weights_hash == new.summary.weights_hash
    history = (*good.summary.history, *(() if is_repeat else [comparison.drift]))
    return Assessment(health, new.summary.replace(history=history[-MAX_HISTORY:]))


def own_id(point: Summarised) -> str:
    """An id for a model that no other in its folder has."""
    elements = sum(row.elements for row in point.summary.rows)
    return fingerprint([point.summary.names, elements, point.entry.writer])[:12]
