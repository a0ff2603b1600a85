"""What is wanted: the uploads, checks and pins. It is a pure function of the situation.

Uploads follow from retention. The rules are asked about the checkpoints that are not stored as if they were there
and good, and those that would be kept are sent. `schedule.py` then says which of the jobs to start now.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Check, CheckFromStore, CheckpointJob, Compare, Outcome, Upload
from ckptsync.engine.lifecycle import LocalCheckpoint, State
from ckptsync.engine.pins import Method
from ckptsync.engine.situation import Phase, Situation
from ckptsync.model import lines, naming, placing, restarts, retention
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.manifest import Save
from ckptsync.source.scanner import Snapshot

_SPARE_PINS = 8
_FRONT = 2
_MOST_TOGETHER, _MOST_BYTES_TOGETHER, _MOST_FILES_TOGETHER = 32, 64_000_000, 400


@dataclass(frozen=True)
class Uploads:
    """Which of the unsent checkpoints to send."""

    uploads: Sequence[Upload]
    """The most urgent first."""
    spare: Collection[str]
    """Those that are not wanted now, but would be if newer ones turned out bad."""
    delivered: Collection[str] = ()
    """Those of which this machine has stored all that it can, though they are not listed."""


Chooser = Callable[[Situation, Sequence[Entry]], Uploads]


@dataclass(frozen=True)
class Plan:
    """All the work that is wanted, whether it has begun or not. Each list has the most urgent first."""

    unsent: Sequence[Entry] = ()
    """The checkpoints that are ready here and not listed in the store, newest first."""
    comparisons: Sequence[Compare] = ()
    uploads: Sequence[Upload] = ()
    checks: Sequence[Check | CheckFromStore] = ()
    pins: Mapping[str, Method] = field(default_factory=dict)
    """By stat hash."""
    expendable: Sequence[str] = ()
    """The order in which to drop pins from a full spool."""
    delivered: Collection[str] = ()
    later: Sequence[CheckpointJob] = ()
    """In a plan for the front of a long backlog, the jobs that it leaves out."""

    @property
    def jobs(self) -> list[CheckpointJob]:
        return [*self.comparisons, *self.uploads, *self.checks]


def choose_by_the_rules(situation: Situation, unsent: Sequence[Entry]) -> Uploads:
    """The choice of a machine that has complete checkpoints to itself."""
    rules, wanted = situation.ledger.rules, kept_if_all_goes_well(situation, unsent)
    uploads = [Upload(e.folder, e, takes_turns=retention.is_milestone(e, rules)) for e in unsent if e.folder in wanted]
    may_be_needed = (
        retention.kept([*situation.ledger.listed(), *unsent], rules) if len(uploads) < len(unsent) else set()
    )
    return Uploads(_newest_of_each_line_first(uploads), may_be_needed - wanted)


def _newest_of_each_line_first(uploads: Sequence[Upload]) -> list[Upload]:
    """No line waits for another's backlog."""
    places: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(uploads, key=lambda job: next(places[job.entry.line]) > 0)


def kept_if_all_goes_well(situation: Situation, unsent: Sequence[Entry]) -> set[str]:
    """The folders that the rules would keep if all were found good, but for those that are stuck."""
    keys = {key for key, retry in situation.retries.items() if retry.outcome is Outcome.STUCK}
    stuck = keys | {situation.stored_as[key].folder for key in keys & situation.stored_as.keys()}
    entries = [*situation.ledger.listed(), *unsent]
    if retention.keeps_each(entries, situation.ledger.rules):
        return {entry.folder for entry in entries}
    pairs = zip(entries, retention.presumed_good(entries), strict=True)
    return retention.kept((entry if entry.folder in stuck else good for entry, good in pairs), situation.ledger.rules)


def plan(situation: Situation, choose: Chooser = choose_by_the_rules) -> Plan:
    ready = [local for key, local in situation.local.items() if not local.is_held_back and key not in situation.done]
    unsent = unsent_entries([local.save for local in ready if _is_to_be_sent(local, situation)], situation)
    return _plan(situation, ready, unsent, choose(situation, unsent))


def plan_the_front(situation: Situation, full: Plan) -> tuple[Situation, Plan]:
    """Plans only the next few of an earlier plan's jobs, and returns that with the part of the situation that it saw.

    The source and the rules must be as they were, and no job may have found anything wrong.
    """
    local, stored = situation.local, situation.stored_as
    jobs = [job for job in (*full.uploads, *full.checks) if job.key in local]
    sent = {key for key in local.keys() & stored.keys() if not stored[key].removed_at}
    keys = _front(situation, full, jobs, sent)
    near = dataclasses.replace(situation, local={key: local[key] for key in keys})
    unsent = [entry for entry in full.unsent if entry.folder in local and entry.folder not in sent]
    in_front = [entry for entry in unsent if entry.folder in keys]
    ready = [one for key, one in near.local.items() if key not in situation.done]
    made = _plan(near, ready, in_front, choose_by_the_rules(near, in_front), is_front=True)
    return near, dataclasses.replace(made, unsent=unsent, later=[job for job in jobs if job.key not in keys])


def _front(situation: Situation, full: Plan, jobs: Sequence[CheckpointJob], sent: Collection[str]) -> set[str]:
    """The keys of the next comparison or else of the next uploads, of the next checks, and of what is running."""
    uploads, checks = [job for job in jobs if job.key not in sent], [job for job in jobs if job.key in sent]
    waiting = (job.entry for job in full.comparisons if job.key in situation.local)
    front: list[CheckpointJob] = [*itertools.islice(_comparisons(waiting, situation), 1)]
    front = front or [*uploads[:_FRONT], *small_ones(uploads), *[job for job in uploads if job.takes_turns][-_FRONT:]]
    busy = (State.COMPARING, State.UPLOADING, State.CHECKING)
    return {
        *(job.key for job in (*front, *checks[:_FRONT], *small_ones(checks))),
        *(k for k, x in situation.local.items() if x.state in busy),
    }


def small_ones(jobs: Sequence[CheckpointJob]) -> list[CheckpointJob]:
    """As many of the first as may share a commit."""
    first = jobs[:_MOST_TOGETHER]
    sizes, files = (
        itertools.accumulate(j.entry.bytes for j in first),
        itertools.accumulate(j.entry.files for j in first),
    )
    totals = zip(first, sizes, files, strict=True)
    return [job for job, size, count in totals if size <= _MOST_BYTES_TOGETHER and count <= _MOST_FILES_TOGETHER]


def _plan(
    situation: Situation,
    ready: Sequence[LocalCheckpoint],
    unsent: Sequence[Entry],
    choice: Uploads,
    *,
    is_front: bool = False,
) -> Plan:
    uploads = _hardest_to_replace_first(choice.uploads, situation) if situation.phase is Phase.GRACE else choice.uploads
    comparisons = list(_comparisons(unsent, situation))
    spare = [entry for entry in unsent if entry.folder in choice.spare]
    checks = _checks(situation, ready, [*(job.entry for job in uploads), *spare], is_front=is_front)
    wanted: list[CheckpointJob] = [*comparisons, *uploads, *(job for job in checks if isinstance(job, Check))]
    pins = _pins(situation, wanted, spare)
    return Plan(unsent, comparisons, uploads, checks, pins, _expendable(situation, wanted, spare), choice.delivered)


def _is_to_be_sent(local: LocalCheckpoint, situation: Situation) -> bool:
    entry = situation.stored_as.get(local.stat_hash)
    is_listed = entry is not None and not entry.removed_at
    return not is_listed and (situation.scope is None or local.stat_hash in situation.scope)


def _hardest_to_replace_first(uploads: Sequence[Upload], situation: Situation) -> list[Upload]:
    """The newest, then what a rule keeps for its own sake, such as the best, and last the rest of the newest N."""
    special = _kept_for_their_own_sake([*situation.ledger.listed(), *(job.entry for job in uploads)], situation)
    by_order = lines.newest_first(job.entry for job in uploads)
    return [Upload(entry.folder, entry) for entry in sorted(by_order, key=lambda entry: entry.folder not in special)]


def _kept_for_their_own_sake(entries: Sequence[Entry], situation: Situation) -> set[str]:
    """The folders of the newest, and of those that would stay for more than being among the newest N."""
    return retention.kept(retention.presumed_good(entries), situation.ledger.rules.replace(keep=1))


def _comparisons(unsent: Iterable[Entry], situation: Situation) -> Iterator[Compare]:
    for entry in unsent:
        key = entry.folder
        if key not in situation.matches and (
            alike := situation.identities.lookalikes(situation.local[key], situation.ledger)
        ):
            yield Compare(key, entry, tuple(alike))


def _checks(
    situation: Situation, ready: Sequence[LocalCheckpoint], to_be_published: Sequence[Entry], *, is_front: bool
) -> list[Check | CheckFromStore]:
    """Newest first, since its verdict may make the checks of older ones needless. What is not here comes last."""
    listed = situation.ledger.listed()
    needed = retention.kept(listed, situation.ledger.rules)
    unchecked = [e for e in listed if situation.needs_check(e) and e.folder in needed and not e.bad]
    # Of two local copies of one checkpoint, the one that has a job keeps it.
    holders = {
        situation.stored_as[local.stat_hash].folder: local.stat_hash
        for local in sorted(ready, key=lambda local: local.has_job)
        if local.stat_hash in situation.stored_as
    }
    unpublished = [entry for entry in to_be_published if situation.local[entry.folder].state is State.UPLOADED]
    # That question costs a pass over all that is stored, and a backlog's front is too short for a job to starve in.
    lasting = _kept_for_their_own_sake(listed, situation) if len(unchecked) > 1 and not is_front else set()
    return [
        *(Check(entry.folder, entry) for entry in lines.newest_first(unpublished)),
        *(Check(holders[e.folder], e, takes_turns=e.folder in lasting) for e in unchecked if e.folder in holders),
        *(
            CheckFromStore(e.folder, e)
            for e in (() if is_front else unchecked)
            if e.status == "pending" and not _is_here(e, holders, situation)
        ),
    ]


def _is_here(entry: Entry, holders: Collection[str], situation: Situation) -> bool:
    """Whether local files hold it, or may once their quiet time is over or the upload that lists it has ended."""
    return entry.folder in holders or any(
        local.name == entry.name and local.state in (State.SETTLING, State.UPLOADING)
        for local in situation.local.values()
    )


def _pins(situation: Situation, wanted: Sequence[CheckpointJob], spare: Sequence[Entry]) -> dict[str, Method]:
    """What is settling is pinned too, since a rotation may come before the quiet time is over."""
    stored_names = {entry.name for entry in situation.ledger.checkpoints.values()}
    to_upload = {job.key for job in wanted if isinstance(job, Upload)}
    settling = [key for key, local in situation.local.items() if local.state is State.SETTLING]

    def method(key: str) -> Method:
        local = situation.local[key]
        if key not in situation.snapshot.found:
            return Method.KEEP
        # A one-shot push would rather start again than copy ahead of need, and the grace time is for uploads.
        worth_a_copy = key in to_upload or (local.state is State.SETTLING and situation.daemon)
        if not worth_a_copy or situation.phase is Phase.GRACE:
            return Method.LINK
        name_is_reused = local.name in stored_names or not local.candidate.number
        return Method.COPY_OR_LINK if name_is_reused and situation.daemon else Method.LINK_OR_COPY

    keys = dict.fromkeys([*settling, *(job.key for job in wanted), *(entry.folder for entry in spare[:_SPARE_PINS])])
    return {key: method(key) for key in keys} | {e.folder: Method.KEEP for e in spare if e.folder not in keys}


def _expendable(situation: Situation, wanted: Sequence[CheckpointJob], spare: Sequence[Entry]) -> list[str]:
    """The spare ones, then those that the store has, and milestones last. The most urgent job keeps its pin."""

    def worth(job: CheckpointJob) -> tuple[bool, bool, float]:
        is_listed = situation.ledger.still_listed(job.entry) is not None
        return not is_listed, retention.is_milestone(job.entry, situation.ledger.rules), job.entry.saved_at

    keys = [*(entry.folder for entry in reversed(spare)), *(job.key for job in sorted(wanted[1:], key=worth))]
    in_use = {key for key, local in situation.local.items() if local.has_job and not local.awaits_check}
    return [key for key in dict.fromkeys(keys) if key not in in_use and (not wanted or key != wanted[0].key)]


def unsent_entries(saves: Sequence[Save], situation: Situation) -> list[Entry]:
    """Returns an entry for each that a person has not deleted, newest first, with its stat hash for a folder."""
    stored, rules = situation.ledger.checkpoints.values(), situation.ledger.rules
    run_has_optimizer = any(entry.has_optimizer for entry in stored)
    unscannable = {e.names_hash for e in stored if e.good} - {e.names_hash for e in stored if e.was_scanned}
    placed: list[Entry] = []
    fresh: list[Entry] = []
    for save in (*saves, *situation.departed):
        guesses = {"resumable": retention.looks_resumable(save, run_has_optimizer)}
        entry = Unsent.of_save(save, **guesses, scanned="none" if save.names_hash in unscannable else None)
        if match := situation.matches.get(entry.folder):
            placed.append(_in_its_old_place(entry, match))
        else:
            fresh.append(entry)
    claims = placing.Claims(situation.held, copied(fresh, situation.snapshot, situation.stored_as))
    placed += placing.place(stored, fresh, claims, as_one=rules.group_by == "none")
    gone, suspects = {save.stat_hashes[0] for save in situation.departed}, [e for e in stored if e.status == "suspect"]
    gone |= set() if situation.is_named else restarts.past_the_end(placed, stored)
    is_deleted = _test_of_deletion(situation)
    return lines.newest_first(_doubted(e, suspects) for e in placed if e.folder not in gone and not is_deleted(e))


def copied(fresh: Iterable[Entry], snapshot: Snapshot, stored_as: Mapping[str, Entry]) -> set[str]:
    """What was written in one go with a copy of a stored checkpoint is part of that copy, however new it looks."""
    found, bursts = snapshot.found, snapshot.bursts
    copies = {
        bursts.get(key)
        for key, entry in stored_as.items()
        if key in found and key not in entry.stat_hashes and found[key].saved_at > entry.horizon
    } - {None}
    names = {entry.name for entry in stored_as.values()} if copies else ()
    return {entry.folder for entry in fresh if entry.name not in names and bursts.get(entry.folder) in copies}


def _in_its_old_place(entry: Entry, match: Match) -> Entry:
    """One that was removed goes back to its place, and one that has grown comes right after its earlier self."""
    earlier, has_grown = match.entry, match.relation == "grown"
    is_another_name = entry.series != earlier.series and not naming.is_numbered_as_a_run(entry.series)
    entry = entry.replace(
        line=earlier.line,
        step=earlier.step,
        is_alias=earlier.is_alias or (is_another_name and naming.is_numbered_as_a_run(earlier.series)),
        order=earlier.order._replace(sequence=earlier.order.sequence + has_grown),
        generation_began_at=earlier.generation_began_at,
        replaces=earlier.folder if has_grown else None,
    )
    # What its checks measured is not in its files.
    known = {key: getattr(earlier, key) for key in ("resumable", "scanned", "checked_at", "probe")}
    return entry if has_grown else entry.replace(**known, metrics=earlier.metrics | entry.metrics)


def _doubted(entry: Entry, suspects: Sequence[Entry]) -> Entry:
    later = next((suspect for suspect in suspects if suspect.was_compared_across(entry)), None)
    return entry.replace(status="suspect", last_good=later.last_good) if later else entry


def _test_of_deletion(situation: Situation) -> Callable[[Entry], bool]:
    """Who deletes a line's oldest checkpoints does not want still older ones in their place."""
    deleted = [entry for entry in situation.ledger.checkpoints.values() if entry.deleted and not situation.is_named]
    oldest = {entry.line: entry.order for entry in situation.ledger.listed()} if deleted else {}
    floors = [entry for entry in deleted if entry.order <= oldest.get(entry.line, entry.order)]
    folders = {entry.folder for entry in deleted}

    def is_deleted(entry: Entry) -> bool:
        tombstone = situation.stored_as.get(entry.folder)
        later = (floor for floor in floors if floor.line == entry.line and entry.order <= floor.order)
        return bool(tombstone and tombstone.folder in folders) or any(entry.file_time <= e.horizon for e in later)

    return is_deleted
