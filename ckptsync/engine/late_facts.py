"""The metrics and other names that a checkpoint gets after it was sent. They must count before it is pruned."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptsync.config import Settings
from ckptsync.engine.situation import Situation
from ckptsync.model import lines
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.source import attachments, metrics
from ckptsync.source.log_owners import LogOwners
from ckptsync.source.metrics import Moment
from ckptsync.source.pointers import Pointers
from ckptsync.source.scanner import Snapshot


def with_late_facts(ledger: Ledger, settings: Settings, situation: Situation) -> Ledger:
    renamed, metric, snapshot = with_late_names(ledger, situation), ledger.rules.metric, situation.snapshot
    ledger = ledger.with_entries(*renamed) if renamed else ledger
    latest = _latest_stretches(ledger, snapshot) if metric and (settings.attach or snapshot.logs) else ()
    scored = with_late_metrics([e for e in latest if metric not in e.metrics], metric, settings, snapshot)
    scored = [entry for entry in scored if metric in entry.metrics]
    return ledger.with_entries(*scored) if scored else ledger


def with_late_metrics(
    entries: Sequence[Entry], metric: str | None, settings: Settings, snapshot: Snapshot
) -> list[Entry]:
    """Returns them with what has been logged for them by now, as an evaluation that follows its save is."""
    may_be_logged = snapshot.logs and any(metrics.lacks_any(entry.metrics, metric) for entry in entries)
    if not (entries and settings.source and (settings.attach or may_be_logged)):
        return list(entries)
    attached = tuple(attachments.find(settings.source, settings.attach).files.values())
    owners = LogOwners(dataclasses.replace(snapshot, attached=attached), [entry.name for entry in entries])
    saves = {
        e.folder: (
            Moment.of(e.name, e.step, e.metrics),
            metrics.needed(owners.logs_of(e.name, e.file_time), e.metrics, metric),
        )
        for e in entries
        if e.step is not None
    }
    logged = metrics.logged_for(saves, metric, snapshot.numbers)
    return [e.replace(metrics=metrics.worth_storing(logged.get(e.folder, {}) | e.metrics, metric)) for e in entries]


def with_late_names(ledger: Ledger, situation: Situation) -> list[Entry]:
    """Returns those entries that the source now has under more names, as when an evaluation copies one to `best.pt`.

    A trainer may also write its first pointer well after its first save.
    """
    names: dict[str, set[str]] = defaultdict(set)
    pointers: dict[str, tuple[str, Pointers]] = {}
    snapshot = situation.snapshot
    for key, found in snapshot.found.items():
        is_a_copy = found.is_one_file and not found.number and not found.problem
        if (found.also_named or is_a_copy) and (entry := situation.stored_as.get(key)):
            names[entry.folder].update(found.also_named, [found.name] * (is_a_copy and entry.files == 1))
        if found.family in snapshot.pointers and (entry := situation.stored_as.get(key)) and not entry.removed_at:
            pointers[entry.line] = entry.folder, snapshot.pointers[found.family]
    known = {e.line for e in ledger.checkpoints.values() if e.pointers} if pointers else ()
    late = dict(value for line, value in pointers.items() if line not in known)
    listed = (ledger.checkpoints[folder] for folder in {*names, *late} & ledger.checkpoints.keys())
    return [
        entry.replace(also_named=sorted({*entry.also_named, *more}), pointers=late.get(entry.folder, entry.pointers))
        for entry in listed
        if not entry.removed_at
        and ((more := names[entry.folder] - {entry.name, *entry.also_named}) or entry.folder in late)
    ]


def _latest_stretches(ledger: Ledger, snapshot: Snapshot) -> Iterator[Entry]:
    """The checkpoints that this source's logs speak of: of each series, those since its last restart or rollback."""
    latest: dict[str, Entry] = {}
    for line in lines.by_line(ledger.listed()).values():
        is_ours = any(not entry.sources or set(snapshot.sources) & set(entry.sources) for entry in line)
        if is_ours and latest.setdefault(line[-1].series, line[0]) is line[0]:
            yield from (entry for entry in line if entry.order.generation == line[0].order.generation)
