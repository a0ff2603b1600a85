"""Which of the plan's jobs to start or stop now. It is a pure function, with the clock as an argument."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ckptsync.engine.jobs import Check, CheckFromStore, CheckpointJob, Compare, Job, Lane, Maintenance, Outcome, Upload
from ckptsync.engine.lifecycle import Pin, State
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Phase, Situation
from ckptsync.model import packs


@dataclass(frozen=True)
class Activity:
    """What one run's lanes are doing, and what is due in them besides the plan's jobs."""

    running: Mapping[Lane, Job] = field(default_factory=dict)
    paused_until: Mapping[Lane, float] = field(default_factory=dict)
    ledger_is_fresh: bool = True
    """A job has only just read it."""
    started: Mapping[Lane, int] = field(default_factory=dict)
    """How many uploads and how many checks have been started so far."""
    tidy_at: float = math.inf
    refresh_at: float = math.inf
    """When to look what others have done to the run, even with nothing to send."""
    delete_local: bool = False


@dataclass(frozen=True)
class Orders:
    """What to do now. Checkpoints are named by their job's key."""

    start: Sequence[Job] = ()
    cancel: Sequence[str] = ()
    hurry: Sequence[str] = ()
    """The jobs that must leave out all that can wait."""
    wake_at: float = math.inf
    """When the passing of time alone may change these orders."""
    waits_for_a_copy: bool = False


@dataclass(frozen=True)
class _Due:
    """Those of the plan's jobs that could start now, if their lane were free."""

    comparisons: Sequence[Compare]
    uploads: Sequence[Upload]
    checks: Sequence[CheckpointJob]
    bytes_first: bool
    """It is the grace time and something is yet to be sent, so all that can wait must wait."""


def schedule(situation: Situation, plan: Plan, activity: Activity, now: float) -> Orders:
    """Gives each free lane its next job, and names the jobs that are in the way."""
    due = _due(situation, plan, activity, now)
    if situation.phase is Phase.DRY_RUN:
        return Orders(start=() if activity.running else due.comparisons[:1])
    in_grace = situation.phase is Phase.GRACE
    upload = _whose_turn(due.uploads, activity.started.get(Lane.UPLOAD, 0))
    waits_for_a_copy = bool(upload and situation.local[upload.key].pin is Pin.COPYING and not in_grace)

    to_send: Job | None = due.comparisons[0] if due.comparisons else None if waits_for_a_copy else upload
    if not to_send and _is_time_to_tidy(situation, due, activity, now):
        to_send = Maintenance.TIDY
    is_stale = activity.refresh_at <= now and activity.paused_until.get(Lane.UPLOAD, 0) <= now
    if (to_send or is_stale) and not activity.ledger_is_fresh:
        to_send = Maintenance.REFRESH
    to_check: Job | None = _whose_turn(_least_failed(due.checks, situation), activity.started.get(Lane.CHECK, 0))
    if activity.delete_local and not due.bytes_first:
        to_check = Maintenance.DELETE_LOCAL

    return Orders(
        start=[job for job in (to_send, to_check) if job and Lane.of(job) not in activity.running],
        cancel=_no_longer_wanted(situation, plan) + (_in_the_way(situation, plan, activity, due) if in_grace else []),
        hurry=[key for key, local in situation.local.items() if local.has_job and due.bytes_first],
        wake_at=_next_deadline(situation, activity, now),
        waits_for_a_copy=waits_for_a_copy,
    )


def _due(situation: Situation, plan: Plan, activity: Activity, now: float) -> _Due:
    def is_due(job: CheckpointJob) -> bool:
        retry, local = situation.retries.get(job.key), situation.local.get(job.key)
        is_free = not local or local.state is State.READY or (isinstance(job, Check) and local.awaits_check)
        return is_free and (not retry or retry.retry_at <= now) and activity.paused_until.get(Lane.of(job), 0) <= now

    comparisons, checks = [job for job in plan.comparisons if is_due(job)], [job for job in plan.checks if is_due(job)]
    # Only a verdict removes older checkpoints, so at a full quota it must come first.
    must_make_room = _met_a_full_quota(situation, plan) and (Lane.CHECK in activity.running or bool(checks))
    uploads = [] if must_make_room else [job for job in plan.uploads if is_due(job)]
    if _a_base_is_coming(situation) and (Lane.CHECK in activity.running or checks):
        newest = {entry.line: entry.order for entry in reversed(situation.ledger.listed())}
        uploads = [job for job in uploads if job.entry.order > newest.get(job.entry.line, ())]
    is_uploading = isinstance(activity.running.get(Lane.UPLOAD), Upload | Compare)
    in_grace = situation.phase is Phase.GRACE
    bytes_first = in_grace and bool(comparisons or uploads or is_uploading or _unpublished_with_a_job(situation, plan))
    if bytes_first:
        checks = [job for job in checks if not _is_published(job.key, plan)]
    return _Due(comparisons, uploads, checks, bytes_first)


def _a_base_is_coming(situation: Situation) -> bool:
    """The older checkpoints of a packed run's backlog wait for its first verdict, or all would stand alone."""
    ledger = situation.ledger
    return bool(ledger.rules.pack) and situation.phase is not Phase.GRACE and not packs.givers(ledger)


def _is_time_to_tidy(situation: Situation, due: _Due, activity: Activity, now: float) -> bool:
    is_paused = any(until > now for until in activity.paused_until.values())
    # When a daemon ends, a tidy that failed would close the lane to a save that is in its quiet time.
    is_ending = situation.daemon and situation.phase is not Phase.WATCHING
    save_is_coming = is_ending and any(end > now for end in _ends_of_quiet_times(situation))
    is_busy = activity.running or due.uploads or due.checks or activity.delete_local
    return activity.tidy_at <= now and not (is_busy or is_paused or save_is_coming)


def _next_deadline(situation: Situation, activity: Activity, now: float) -> float:
    retries = (retry.retry_at for retry in situation.retries.values())
    times = (
        *retries,
        *_ends_of_quiet_times(situation),
        *activity.paused_until.values(),
        activity.tidy_at,
        activity.refresh_at,
    )
    return min((time for time in times if time > now), default=math.inf)


def _ends_of_quiet_times(situation: Situation) -> list[float]:
    return [local.ready_at for local in situation.local.values() if local.state is State.SETTLING]


def _whose_turn(jobs: Sequence[CheckpointJob], started: int) -> CheckpointJob | None:
    """The most urgent, and every other time the oldest of those that take turns."""
    patient = [job for job in jobs if job.takes_turns]
    return patient[-1] if patient and started % 2 else next(iter(jobs), None)


def _least_failed(checks: Sequence[CheckpointJob], situation: Situation) -> list[CheckpointJob]:
    """A check that keeps failing goes behind the others."""

    def failures(job: CheckpointJob) -> int:
        retry = situation.retries.get(job.key)
        return retry.tries if retry and retry.outcome is Outcome.FAILED else 0

    fewest = min(map(failures, checks), default=0)
    return [job for job in checks if failures(job) == fewest]


def _met_a_full_quota(situation: Situation, plan: Plan) -> bool:
    return any((retry := situation.retries.get(job.key)) and retry.met_full_quota for job in plan.uploads)


def _is_published(key: str, plan: Plan) -> bool:
    """Whether the store keeps its bytes even if the job goes no further."""
    return key in plan.delivered or all(entry.folder != key for entry in plan.unsent)


def _unpublished_with_a_job(situation: Situation, plan: Plan) -> bool:
    return any(x.has_job and not _is_published(key, plan) for key, x in situation.local.items())


def _no_longer_wanted(situation: Situation, plan: Plan) -> list[str]:
    """The jobs between the lanes whose check has become needless, as when a newer checkpoint has displaced theirs."""
    wanted = {job.key for job in plan.checks}
    return [key for key, local in situation.local.items() if local.awaits_check and key not in wanted]


def _in_the_way(situation: Situation, plan: Plan, activity: Activity, due: _Due) -> list[str]:
    """In the grace time: a check while there are bytes to send, and an upload ahead of a newer, more urgent one."""
    keys = []
    check, upload = activity.running.get(Lane.CHECK), activity.running.get(Lane.UPLOAD)
    if due.bytes_first and isinstance(check, Check | CheckFromStore) and _is_published(check.key, plan):
        keys.append(check.key)
    if due.uploads and isinstance(upload, Upload):
        urgency = {job.key: -place for place, job in enumerate(plan.uploads)}
        is_wanted, waiting = upload.key in urgency, due.uploads[0]
        if not is_wanted or (waiting.entry.order > upload.entry.order and urgency[waiting.key] > urgency[upload.key]):
            keys.append(upload.key)
    return keys
