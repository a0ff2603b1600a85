"""`verify`: checks a stored checkpoint again, from the Hub's own bytes."""

from ckptsync.commands import selection
from ckptsync.errors import BadCheckpoint, Error
from ckptsync.report import rows
from ckptsync.results import Verified
from ckptsync.run import Run, Task, auditing, fetching, verdicts
from ckptsync.util import scratch, state


def verify(run: Run, task: Task, name: str | None) -> Verified:
    run.refresh()
    selection.join_parts(run, task)
    entry = selection.named(run, name)[0]
    with scratch.download_folder(run.settings.spool or state.home()) as folder:
        try:
            verdict = verdicts.download_and_check(run, task, entry, folder)
        except fetching.BadCopy as bad:
            auditing.record_bad_copy(run, entry, bad)
            raise
    if verdict.status == "pending":
        raise Error(f"{entry.name} could not be checked, as {verdict.reason}; try again.")
    task.progress(None)
    entry = verdicts.record(run, entry, verdict, anew=True)
    result = Verified(rows.checkpoint(run.dest, entry, run.rules), verdict.without_summary().as_json())
    if entry.mark == "bad":
        problem = f"{entry.name} is marked bad; if it is not, run `ckptsync mark` on it with clear."
    elif entry.status not in ("verified", run.settings.require):
        problem = f"{entry.name} is {entry.status}: {(entry.reason or verdict.reason or '').rstrip('.')}."
    else:
        return result
    error = BadCheckpoint(problem)
    error.result = result
    raise error
