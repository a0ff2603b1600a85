"""Finds the checkpoints that a command is about, in the ledger as it was last read."""

from ckptsync.commands import parents
from ckptsync.errors import BadCheckpoint, NeedsPerson, NoCheckpoint
from ckptsync.model.entry import Entry
from ckptsync.multinode import joining, parts
from ckptsync.run import Run, Task
from ckptsync.source import names


def join_parts(run: Run, task: Task) -> list[str]:
    """Joins the parts that are all there. Returns a note on each checkpoint for which that fails."""
    try:
        causes = {part.name: str(problem) for part, problem in joining.join_all(run, task)}
    except NeedsPerson as error:
        # A token that can only read is still good for the checkpoints that are listed.
        if not run.ledger.listed():
            raise
        causes = {entry.name: str(error) for entry in joining.unjoined(run)}
    for name, cause in causes.items():
        run.log.warning("passed over", checkpoint=name, reason=cause)
    return [f"the parts of {name} could not be joined: {cause.rstrip('.')}" for name, cause in causes.items()]


def listed(run: Run) -> list[Entry]:
    """Returns the run's checkpoints, newest first. Raises if there are none."""
    if entries := run.ledger.listed():
        return entries
    if unjoined := joining.unjoined(run):
        raise BadCheckpoint(f"{unjoined[0].name} is stored in parts that are not joined; run `ckptsync prune`.")
    parents.check_is_empty(run)
    if waiting := parts.waiting(run.ledger):
        raise NoCheckpoint(f"{run.dest} holds no checkpoint, only parts of {waiting[0].name}: {waiting[0].reason}.")
    raise _foreign_weights(run) or none_in(run)


def _foreign_weights(run: Run) -> BadCheckpoint | None:
    """Exit 3 lets a job start from scratch, so it is not given for a place where another tool has put some."""
    is_unused = run.store.exists and not (
        run.ledger.checkpoints or run.ledger.closed_parts or run.store.was_interrupted
    )
    paths = (path for path in (run.store.list("") if is_unused else ()) if not path.startswith(".ckptsync/"))
    if not (path := min(filter(names.is_weights, paths), default=None)):
        return None
    return BadCheckpoint(
        f"{run.dest} holds weights that ckptsync did not store, such as {path}",
        "fetch them with `hf download`, or give DEST a prefix of its own for a new run",
    )


def none_in(run: Run) -> NoCheckpoint:
    if not run.store.exists:
        return NoCheckpoint(f"{run.dest} does not exist, so it holds no checkpoint; check its spelling.")
    return NoCheckpoint(f"{run.dest} holds no checkpoint; send one with `ckptsync push`.")


def named(run: Run, name: str | None) -> list[Entry]:
    """Returns those of that name, or else of that folder, line or digest, newest first. With no name, returns all."""
    entries = listed(run)
    if name is None:
        return entries
    wanted = name.rstrip("/")
    for matches in (
        lambda e: wanted == e.name,
        lambda e: wanted in (e.folder, run.dest.path(e.folder), e.line),
        lambda e: wanted == e.name.rpartition("/")[2] or (len(wanted) >= 8 and e.digest.startswith(wanted)),
    ):
        if found := list(filter(matches, entries)):
            return found
    raise BadCheckpoint(f"{run.dest} has no checkpoint named {wanted!r}; `ckptsync list` shows those that it has.")
