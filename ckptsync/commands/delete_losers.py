"""`delete --except-best N`: removes the runs of a sweep that others have beaten. Any doubt keeps a run."""

import dataclasses

from ckptsync.commands import delete
from ckptsync.commands.run_status import keeping_up_to_date
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.model.destination import Destination
from ckptsync.report import status
from ckptsync.restore import selection, winners
from ckptsync.restore.winners import Placing
from ckptsync.results import Ranked, Winnowed
from ckptsync.run import Run, auditing


def plan(settings: Settings, count: int) -> Winnowed:
    if count < 1:
        raise UsageError(f"--except-best {count} would keep no run", "give 1 or more")
    runs = selection.all_runs(settings)
    if [run.dest for run in runs] == [settings.dest]:
        raise UsageError(f"{settings.dest} is one run, and not a sweep", "to thin it out, use `prune --keep-best N`")
    runs = selection.read_all(settings, [run.dest for run in runs])
    placings, metric = winners.ranked(runs, settings)
    best: dict[Run, Placing] = {}
    for placing in placings:
        best.setdefault(placing.run, placing)
    top = [*best.values()][:count]
    for run, entry, _ in top:
        if damage := auditing.find_damage(run.store, [entry], [entry]):
            cause = f"In {run.dest}, {entry.name} cannot be restored ({damage[entry.folder]})"
            raise BadCheckpoint(cause, "repair it or mark it bad, and try again")
    rows, doomed = [], []
    for run in (*best, *(run for run in runs if run not in best)):
        why = _why_it_stays(run, best.get(run), top, metric)
        size, value = sum(entry.stored_bytes for entry in run.ledger.listed()), best[run].value if run in best else None
        rows.append(Ranked(str(run.dest), value, size, keep=bool(why), reason=why))
        doomed += [] if why else [delete.plan(_to_delete(settings, str(run.dest)), None)]
    return Winnowed(metric, rows, doomed, dry_run=True)


def carry_out(settings: Settings, planned: Winnowed) -> Winnowed:
    deleted = []
    for one in planned.deleted:
        with keeping_up_to_date(_to_delete(settings, one.dest)) as run:
            deleted.append(delete.delete(run, one, whole_run=True))
    return dataclasses.replace(planned, deleted=deleted, dry_run=False)


def _why_it_stays(run: Run, its_best: Placing | None, top: list[Placing], metric: str) -> str | None:
    listed = run.ledger.listed()
    if not its_best:
        return f"it has no good checkpoint with a {metric} to compare"
    if any(placing.run is run for placing in top):
        return f"best {len(top)} by {metric}"
    if its_best.value == top[-1].value:
        return "it ties with one of the best"
    if marked := next((entry for entry in listed if entry.mark == "keep"), None):
        return f"{marked.name} is marked keep"
    if run.ledger.parts or any(entry.status == "pending" and not entry.damaged for entry in listed):
        return "not all its checkpoints are checked yet"
    is_served = any((one.dest, one.process) == (str(run.dest), "running") for one in status.read_all())
    return "a daemon is still sending to it" if is_served else None


def _to_delete(settings: Settings, dest: str) -> Run:
    return delete.run_for(settings.model_copy(update={"dest": Destination.parse(dest), "source": None}))
