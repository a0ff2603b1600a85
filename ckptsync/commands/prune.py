"""`prune`: applies a run's rules, with no local files."""

import dataclasses

from ckptsync.config.schema import Settings
from ckptsync.errors import NoCheckpoint
from ckptsync.multinode import join
from ckptsync.multinode.parts import complete_saves
from ckptsync.restore import selection
from ckptsync.results import Pruned
from ckptsync.run import Run, Task, pruning, rules


def prune(run: Run, *, dry_run: bool) -> Pruned:
    _check_metric_before_any_write(run)
    if not dry_run:
        selection.join_parts(run, Task())
        join.remove_stale(run)
    try:
        selection.listed(run)
    except NoCheckpoint:
        # An upload or some nodes' parts may have been abandoned before the first checkpoint was complete.
        if run.backend.exists and not dry_run:
            pruning.prune(run)
        raise
    pruned = pruning.prune(run, dry_run=dry_run)
    return dataclasses.replace(pruned, notes=[*pruned.notes, *selection.notes_on(run)])


def _check_metric_before_any_write(run: Run) -> None:
    """The first write stores the flags, a misspelled metric among them."""
    with rules.spelling_first(lambda: run.ledger.listed(), run.settings.metric):
        ledger = run.refresh()
    if run.settings.metric or run.settings.keep_best:
        # A lone part says nothing, since only one of the nodes knows the metrics.
        parts = [part for save in complete_saves(ledger) for part in save]
        rules.check_metric([*ledger.listed(), *parts], ledger.rules.metric)


def plan_to_confirm(settings: Settings) -> Pruned | None:
    """The plan, if the flags change the run's rules and it removes something."""
    run = selection.one_run(settings, sets_rules=True)
    planned = prune(run, dry_run=True)
    has_new_rules = run.rules != run.stored_rules
    return planned if has_new_rules and not all(c.keep and not c.slim for c in planned.checkpoints) else None
