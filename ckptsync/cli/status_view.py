"""`status`: is my run safe?"""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from ckptsync.cli import columns, output
from ckptsync.commands import status
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, NoCheckpoint
from ckptsync.report import troubles
from ckptsync.report.status import RunStatus
from ckptsync.results import Trouble
from ckptsync.util import text


def show(wanted: Sequence[Settings] | None, *, check: bool, expect_daemon: bool) -> None:
    # Someone who asks how things stand should not wait through a minute of retries.
    os.environ.setdefault("CKPTSYNC_PATIENCE", "5")
    runs = status.statuses(wanted, expect_daemon=expect_daemon)
    if output.as_json:
        output.result({"runs": [status.as_json(run) for run in runs]})
    elif runs:
        print("\n\n".join("\n".join(_lines(run)) for run in runs))
    else:
        print("No daemon is running here, and none has lately; start one with `ckptsync watch SOURCE DEST`.")
    if check and (not runs or any(run.trouble for run in runs)):
        has_nothing = all(run.mode == "hub" and not (run.checkpoints or run.waiting) for run in runs if run.trouble)
        sys.exit(NoCheckpoint.exit_code if has_nothing else BadCheckpoint.exit_code)


def _colour(run: RunStatus) -> int:
    """Choose the terminal's colour for a run's state."""
    red, green, yellow = 31, 32, 33
    if run.trouble:
        return yellow if run.transfer else red
    return yellow if run.troubles or run.stalled else green


def _lines(run: RunStatus) -> Iterator[str]:
    caveat = run.stalled or ("its training is in trouble" if run.troubles else None)
    word = run.trouble or (f"safe, but {caveat}" if caveat else "safe")
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        word = f"\x1b[1;{_colour(run)}m{word}\x1b[0m"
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
    for start in run.starts:
        outcome = ": ".join(filter(None, [start.get("ending"), start.get("reason")])) or "running"
        began = f"{text.duration(time.time() - datetime.fromisoformat(start['began_at']).timestamp())} ago"
        yield "trainer", began + (f" from {start['resumed_from']}" if "resumed_from" in start else "") + f"; {outcome}"
    if good := run.newest_good:
        age = text.duration(time.time() - (run.newest_good_at or 0))
        caveat = f"; {good['reason']}" if re.search("not scanned|cannot resume", good["reason"] or "") else ""
        yield "newest good", f"{good['name']}, {good['status']}, saved {age} ago{caveat}"
    for problem in run.of_kind("rejected", "suspect", "damaged", "gone", "marked bad", "unverified")[:10]:
        words = ": ".join(filter(None, [problem.name, problem.reason]))
        yield problem.kind, "; ".join(filter(None, [words, problem.remedy(run.dest)]))
    for trouble in (Trouble(**fields) for fields in run.troubles):
        is_said = any(trouble.remedy in problem.remedy(run.dest) for problem in run.problems)
        yield "in trouble", troubles.in_words(trouble) + f"; {trouble.remedy}" * (bool(trouble.remedy) and not is_said)
    for fallback in run.fallbacks:
        yield "fallback", fallback["name"] + fallback["reason"].removeprefix("fallback")
    if transfer := run.transfer:
        amount = f", {text.size(transfer['done'])} of {text.size(transfer['total'])}" if transfer["total"] else ""
        yield "now", f"{transfer['action']} {transfer['name']}{amount}"
    for row in run.waiting[:5]:
        yield "waiting", f"{row['name']}: {row['reason']}"
    if len(run.waiting) > 5:
        yield "waiting", f"{len(run.waiting) - 5} more"
    yield "stored", f"{text.count(run.checkpoints, 'checkpoint')}, {text.size(run.stored_bytes)}"
    for note in run.all_notes:
        yield "note", note
    if run.error:
        yield "error", run.error
