"""Ranks the runs below a parent by the best checkpoint that each still has."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.model import retention
from ckptsync.model.entry import Entry, Rules
from ckptsync.restore import selection
from ckptsync.restore.selection import Choice
from ckptsync.results import Copied, Exported, Pulled
from ckptsync.run import Run, rules

R = TypeVar("R", Pulled, Exported, Copied)


class Placing(NamedTuple):
    """One good checkpoint of one run, with its value of the metric."""

    run: Run
    entry: Entry
    value: float


def ranked(runs: Sequence[Run], settings: Settings) -> tuple[list[Placing], str]:
    """All their good checkpoints that have the metric, best first, and that metric. The ledgers must have been read."""
    each = [rules.with_flags(run.ledger, settings) for run in runs]
    named = {(one.metric, one.mode) for one in each if one.metric and one.mode}
    if len({(metric.lower(), mode) for metric, mode in named}) != 1:
        cause = "Its runs go by different metrics" if named else "To find the best run takes a metric"
        raise UsageError(cause, "add --metric NAME, with --mode min|max unless it is a loss")
    metric, mode = min(named)
    # An entry cannot be hashed, and those of two runs may be equal.
    owners = {id(entry): run for run in runs for entry in run.ledger.listed() if entry.good}
    good = [entry for run in runs for entry in run.ledger.listed() if entry.good]
    rules.check_metric(good, metric)
    best_first = retention.ranked(good, Rules(metric=metric, mode=mode))
    if not best_first:
        raise BadCheckpoint(f"No run has a good checkpoint with a finite {metric}", "see `ckptsync runs`")
    return [Placing(owners[id(entry)], entry, entry.metrics[metric] or 0) for entry in best_first], metric


def with_the_chosen(settings: Settings, choice: Choice, job: Callable[[Run, Choice], R]) -> R:
    """Does the job for DEST or, if the best is wanted of a parent, for the best checkpoint of all its runs."""
    try:
        return job(selection.one_run(settings), choice)
    except selection.IsParent as parent:
        if not choice.best:
            raise
        runs = selection.read_all(settings, parent.runs)
    placings, metric = ranked(runs, settings)
    passed_over: list[str] = []
    for run, entry, value in (p for p in placings if p.entry.resumable or not choice.resumable):
        try:
            result: R = job(run, Choice(name=entry.digest))
        except BadCheckpoint as error:
            passed_over.append(f"in {run.dest}, {error.cause}")
            continue
        note = f"of {len(runs)} runs, {run.dest} has the best {metric}, {value:g}"
        return dataclasses.replace(result, notes=[*passed_over, note, *result.notes])
    raise BadCheckpoint(f"No checkpoint with a {metric} can be used", (passed_over or ["leave out --resumable"])[0])
