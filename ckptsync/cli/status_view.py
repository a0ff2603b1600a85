"""`status`: is my run safe?"""

import dataclasses
import os
import sys
import time
from collections.abc import Iterator, Sequence

from ckptsync import config
from ckptsync.cli import columns, output
from ckptsync.config import Settings, sweeps
from ckptsync.errors import BadCheckpoint, Error, NoCheckpoint, UsageError
from ckptsync.model.destination import Destination
from ckptsync.model.standing import ProblemKind
from ckptsync.report import status
from ckptsync.report.status import RunStatus
from ckptsync.util import text

_PRIVATE = ("pid_started", "source_seen_until", "discovery", "sample_hashes", "view", "folder", "lines_note")


def show(wanted: Sequence[Settings] | None, *, check: bool, expect_daemon: bool) -> None:
    # Someone who asks how things stand should not wait through a minute of retries.
    os.environ.setdefault("CKPTSYNC_PATIENCE", "5")
    runs = status.read_all()
    if wanted is None:
        runs = list(map(_up_to_date, runs))
    elif expect_daemon:
        dests = [str(settings.dest) for settings in sweeps.expanded(wanted)]
        runs = [run for dest in dests for run in _of(dest, runs) or [RunStatus(dest, process="stopped")]]
    else:
        runs = [run for settings in wanted for run in _with_the_hubs_word(settings.dest, runs)]
    if output.as_json:
        output.result({"runs": [_plain(run) for run in runs]})
    elif runs:
        print("\n\n".join("\n".join(_lines(run)) for run in runs))
    else:
        print("No daemon is running here, and none has lately; start one with `ckptsync watch SOURCE DEST`.")
    if check and (not runs or any(run.trouble for run in runs)):
        has_nothing = all(run.mode == "hub" and not (run.checkpoints or run.waiting) for run in runs if run.trouble)
        sys.exit(NoCheckpoint.exit_code if has_nothing else BadCheckpoint.exit_code)


def _up_to_date(run: RunStatus) -> RunStatus:
    if run.process != "stopped" or run.trouble:
        return run
    from ckptsync.commands.status import with_later_saves

    return with_later_saves(run)


def _of(dest: str, runs: Sequence[RunStatus]) -> list[RunStatus]:
    return [_up_to_date(run) for run in runs if run.dest == dest]


def _with_the_hubs_word(dest: Destination, here: Sequence[RunStatus]) -> list[RunStatus]:
    """For a parent, that of each run below it: those on the Hub, and those here that have sent nothing yet."""
    from ckptsync.commands.status import from_hub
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


def _plain(run: RunStatus) -> dict[str, object]:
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
        "notes": _notes(run),
    }


def _notes(run: RunStatus) -> list[str]:
    return [*filter(None, [run.lines_note]), *run.notes]


def _lines(run: RunStatus) -> Iterator[str]:
    word = run.trouble or "safe"
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        word = f"\x1b[1;{33 if run.trouble and run.transfer else 31 if run.trouble else 32}m{word}\x1b[0m"
    yield f"{text.printable(run.dest)}: {word}"
    for label, value in _rows(run):
        yield columns.labelled(f"  {label:<12} ", value)


def _rows(run: RunStatus) -> Iterator[tuple[str, str]]:
    if run.source:
        yield "source", run.source
    if run.process == "running":
        yield "daemon", f"running, pid {run.pid} on {run.host}"
    elif run.mode != "hub" and run.updated_at:
        ago = text.duration(time.time() - run.updated_at)
        remedy = "; start it again" if run.process == "dead" or run.mode == "watch" else ""
        yield (
            ("last push", f"{ago} ago")
            if run.mode == "push"
            else ("daemon", f"{run.process}, last seen {ago} ago{remedy}")
        )
    if good := run.newest_good:
        age = text.duration(time.time() - (run.newest_good_at or 0))
        caveat = f"; {good['reason']}" if "not scanned" in (good["reason"] or "") else ""
        yield "newest good", f"{good['name']}, {good['status']}, saved {age} ago{caveat}"
    for problem in run.of_kind("rejected", "suspect", "damaged", "gone", "marked bad", "unverified")[:10]:
        words = ": ".join(filter(None, [problem.name, problem.reason]))
        yield problem.kind, "; ".join(filter(None, [words, problem.remedy(run.dest)]))
    if transfer := run.transfer:
        amount = f", {text.size(transfer['done'])} of {text.size(transfer['total'])}" if transfer["total"] else ""
        yield "now", f"{transfer['action']} {transfer['name']}{amount}"
    for row in run.waiting[:5]:
        yield "waiting", f"{row['name']}: {row['reason']}"
    if len(run.waiting) > 5:
        yield "waiting", f"{len(run.waiting) - 5} more"
    yield "stored", f"{text.count(run.checkpoints, 'checkpoint')}, {text.size(run.stored_bytes)}"
    for note in _notes(run):
        yield "note", note
    if run.error:
        yield "error", run.error
