"""`status`: which runs are meant, and how each stands. Without a DEST it imports no client and makes no request."""

import dataclasses
from collections.abc import Sequence

from ckptsync import config
from ckptsync.config import Settings, sweeps
from ckptsync.errors import Error, UsageError
from ckptsync.model.destination import Destination
from ckptsync.model.standing import ProblemKind
from ckptsync.report import status
from ckptsync.report.status import RunStatus

_PRIVATE = ("pid_started", "source_seen_until", "discovery", "sample_hashes", "view", "folder", "lines_note")


def statuses(wanted: Sequence[Settings] | None, *, expect_daemon: bool = False) -> list[RunStatus]:
    """With none `wanted`, those of all the runs on this machine."""
    runs = status.read_all()
    if wanted is None:
        return list(map(_up_to_date, runs))
    if expect_daemon:
        dests = [str(settings.dest) for settings in sweeps.expanded(wanted)]
        return [run for dest in dests for run in _of(dest, runs) or [RunStatus(dest, process="stopped")]]
    return [run for settings in wanted for run in _with_the_hubs_word(settings.dest, runs)]


def _up_to_date(run: RunStatus) -> RunStatus:
    if run.process != "stopped" or run.trouble:
        return run
    from ckptsync.commands.run_status import with_later_saves

    return with_later_saves(run)


def _of(dest: str, runs: Sequence[RunStatus]) -> list[RunStatus]:
    return [_up_to_date(run) for run in runs if run.dest == dest]


def _with_the_hubs_word(dest: Destination, here: Sequence[RunStatus]) -> list[RunStatus]:
    """For a parent, that of each run below it: those in the store, and those here that have sent nothing yet."""
    from ckptsync.commands.run_status import from_hub
    from ckptsync.restore import selection

    local = _of(str(dest), here)
    below = set() if local else {other for run in here if dest.covers(other := Destination.parse(run.dest))}
    try:
        on_hub = from_hub(selection.one_run(config.settings(dest=dest)))
    except selection.IsParent as parent:
        on_hub, below = None, below.union(parent.runs)
    except Error as error:
        affected = local or [run for other in below for run in _of(str(other), here)]
        if isinstance(error, UsageError) and below:
            on_hub = None
        elif all(run.mode == "push" for run in affected):
            raise
        else:
            return [dataclasses.replace(run, error=run.error or str(error)) for run in affected]
    if not on_hub or (below and not on_hub[0].checkpoints):
        return [run for other in sorted(below, key=str) for run in _with_the_hubs_word(other, here)]
    return on_hub


def as_json(run: RunStatus) -> dict[str, object]:
    def first(*kinds: ProblemKind, words: str) -> str | None:
        return next((words.format(problem) for problem in run.of_kind(*kinds)), None)

    return {key: value for key, value in vars(run).items() if key not in _PRIVATE} | {
        "safe": not run.trouble,
        "trouble": run.trouble,
        "error": run.error or next((p.cause for p in run.problems if run.mode == "push" and p.fails_a_push), None),
        "problems": [
            {"kind": p.kind, "checkpoint": p.name, "cause": p.cause, "remedy": p.remedy(run.dest)} for p in run.problems
        ],
        "rejected": first("rejected", words="{0.name}: {0.reason}"),
        "suspect": first("suspect", words="{0.name}: {0.reason}"),
        "damaged": [f"{problem.name}: {problem.reason}" for problem in run.of_kind("damaged")],
        "not_good": first("rejected", "suspect", "marked bad", "pending", "in parts", words="{0.headline}"),
        "not_stored": first("gone", "incomplete", "unsent", "waiting", "saved later", words="{0.headline}"),
        "behind": run.behind,
        "waiting_since": run.waiting_since,
        "notes": run.all_notes,
    }
