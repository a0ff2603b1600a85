"""`delete`: removes the named checkpoints, or a whole run and then its records, by the same steps as a prune."""

import dataclasses
from collections.abc import Collection, Sequence

from ckptsync import config
from ckptsync.config import Settings
from ckptsync.engine.engine import bases_of
from ckptsync.errors import NoCheckpoint, UsageError
from ckptsync.model import packs
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.multinode import join
from ckptsync.report import rows, status
from ckptsync.restore import selection
from ckptsync.results import Deleted
from ckptsync.run import Run, pruning
from ckptsync.store.journal import Change


def run_for(settings: Settings) -> Run:
    """Of the rules, only --squash counts."""
    only = {"squash": settings.squash} | {key: getattr(settings, key) for key in ("source", "spool")}
    return selection.one_run(config.settings(dest=settings.dest, **only), sets_rules=True)


def plan(run: Run, names: Sequence[str] | None) -> Deleted:
    """What `delete` would remove. Raises `NoCheckpoint` if there is no such run."""
    ledger = run.refresh()
    if names is not None:
        return _plan_for(run, {entry.folder for name in names for entry in _meant_by(run, name)})
    if not (ledger.checkpoints or ledger.parts or ledger.closed_parts):
        selection.check_is_empty(run)
        raise NoCheckpoint(f"{run.dest} holds no run to delete; `ckptsync runs` lists those that there are.")
    if daemon := next((s for s in status.read_all() if (s.dest, s.process) == (str(run.dest), "running")), None):
        raise UsageError(f"A daemon is still sending to {run.dest} (pid {daemon.pid} on {daemon.host}); stop it first.")
    notes = [f"the runs below {run.dest} stay"] * run.journal.is_known_parent()
    notes += [f"{part.name} goes too, of which only parts were stored" for part in list(ledger.parts.values())[:1]]
    if refs := run.journal.other_refs():
        notes.append(f"what {', '.join(refs[:5])} can reach stays stored; remove that on the Hub to free it")
    return Deleted(
        dest=str(run.dest),
        checkpoints=[rows.checkpoint(run.dest, entry, ledger.rules) for entry in ledger.listed()],
        attached=sorted(ledger.attached),
        stored_bytes=packs.storage_of(ledger),
        dry_run=True,
        bytes_reclaimed=0,
        history_kept=run.journal.why_history_stays(run.rules),
        notes=notes,
    )


def _meant_by(run: Run, name: str) -> list[Entry]:
    entries = selection.named(run, name)
    if len(entries) > 1 and name != entries[0].line:
        some = ", ".join(f"{entry.digest[:8]} (in {entry.line})" for entry in entries[:5])
        raise UsageError(f"{len(entries)} checkpoints are named {name!r}; give the digest of one: {some}.")
    return entries


def _plan_for(run: Run, folders: Collection[str]) -> Deleted:
    listed = run.ledger.listed()
    chosen, others = ([entry for entry in listed if (entry.folder in folders) is is_in] for is_in in (True, False))
    emptied = {entry.line for entry in chosen if entry.good} - {entry.line for entry in others if entry.good}
    return Deleted(
        dest=str(run.dest),
        checkpoints=[rows.checkpoint(run.dest, entry, run.rules) for entry in chosen],
        attached=[],
        stored_bytes=packs.storage(listed) - packs.storage(others),
        dry_run=True,
        bytes_reclaimed=0,
        history_kept=run.journal.why_history_stays(run.rules),
        notes=[f"no good checkpoint of the line {line} is left" for line in sorted(emptied)],
    )


def delete(run: Run, planned: Deleted, *, whole_run: bool) -> Deleted:
    """Stops if a whole run has gained a checkpoint since the plan, which nobody has agreed to lose."""
    agreed, unread = {(checkpoint.path, checkpoint.digest) for checkpoint in planned.checkpoints}, set[str]()

    def left(ledger: Ledger) -> list[Entry]:
        return [entry for entry in ledger.listed() if (rows.path(run.dest, entry), entry.digest) in agreed]

    def edit(ledger: Ledger) -> Change | None:
        others = (e for e in ledger.listed() if (rows.path(run.dest, e), e.digest) not in agreed)
        if whole_run and (new := next(others, None)):
            raise UsageError(f"{new.name} has just been stored in {run.dest}; stop what is sending, and delete again.")
        doomed = [entry.replace(deleted=not whole_run) for entry in left(ledger)]
        change, damaged = pruning.unlisting(run.store, ledger, doomed, gives_up_on=lambda _: True)
        unread.update(entry.name for entry in damaged)
        if whole_run:
            change = Change(
                "Delete the run", change.ledger.replace(attached={}), remove={**ledger.attached, **change.remove}
            )
            change = join.without(run.store, change, ledger.parts.values())
        return change if change.remove else None

    while left(ledger := run.update(edit, tidy=True)) or (whole_run and ledger.parts):
        pass
    notes = [*planned.notes, *(f"the files of {name} stay, since its manifest is damaged" for name in sorted(unread))]
    if whole_run:
        if not run.journal.forget():
            notes.append("its record stays, so that a later `ckptsync delete` can free what is left")
        bases_of(run.settings).keep_only()
        status.forget(str(run.dest))
    return dataclasses.replace(planned, dry_run=False, bytes_reclaimed=run.journal.reclaimed, notes=notes)
