"""`verify`: checks a stored checkpoint again, from the Hub's own bytes."""

import tempfile
from pathlib import Path

from ckptsync.commands import selection
from ckptsync.errors import BadCheckpoint, Error
from ckptsync.report import rows
from ckptsync.results import Verified
from ckptsync.run import Run, Task, fetching, verdicts
from ckptsync.util import state


def verify(run: Run, task: Task, name: str | None) -> Verified:
    run.refresh()
    selection.join_parts(run, task)
    entry = selection.named(run, name)[0]
    (home := run.settings.spool or state.home()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="verify-", dir=home) as scratch:
        try:
            verdict = fetching.download_and_check(run, task, entry, Path(scratch))
        except fetching.BadCopy as bad:
            verdicts.record_bad_copy(run, entry, bad.reason)
            raise
    if verdict.status == "pending":
        raise Error(f"{entry.name} could not be checked, as {verdict.reason}; try again.")
    task.progress(None)
    entry = verdicts.record(run, entry, verdict, anew=True)
    result = Verified(rows.checkpoint(run.dest, entry), verdict.as_json())
    if entry.status not in ("verified", run.settings.require):
        error = BadCheckpoint(f"{entry.name} is {entry.status}: {(entry.reason or verdict.reason or '').rstrip('.')}.")
        error.result = result
        raise error
    return result
