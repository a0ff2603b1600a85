"""Small checkpoints of a long backlog share their commits.

A commit, and the turn of the engine that follows it, cost time for each checkpoint that is listed, and the Hub
limits commits. So a job takes the next ones of its kind along. Whichever of those meets anything unusual is left for a
job of its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ckptsync.engine.jobs import Check, CheckpointJob, Job, Outcome, Upload
from ckptsync.engine.lifecycle import State
from ckptsync.engine.pipeline import Assignment, CheckpointPipeline, SourceChanged, record_and_prune
from ckptsync.engine.plan import Plan, small_ones
from ckptsync.engine.situation import Phase, Situation
from ckptsync.errors import Cancelled, Error
from ckptsync.model.entry import Entry
from ckptsync.model.verdict import Verdict
from ckptsync.run import Run
from ckptsync.store.journal import Edit, chained

T = TypeVar("T")
Member = tuple[CheckpointPipeline, Assignment]
_SECONDS = 5
"""How long a batch may keep a new save waiting."""


def companions(job: Job, plan: Plan, situation: Situation, pace: float) -> list[CheckpointJob]:
    """The jobs that go along with this one. `pace` is how many seconds the lane's last ones took each."""
    is_a_backlog = plan.later and situation.phase is not Phase.GRACE and not situation.ledger.rules.pack
    if not (is_a_backlog and isinstance(job, Upload | Check)) or job.key in situation.retries:
        return []
    alike = (
        other for other in plan.jobs if type(other) is type(job) and other.key not in (job.key, *situation.retries)
    )
    free = [other for other in alike if situation.local[other.key].state in (State.READY, State.PUBLISHED)]
    return small_ones([job, *free])[1 : int(_SECONDS / max(pace, 0.001))]


def upload(run: Run, first: Member, others: Iterable[Member]) -> list[CheckpointPipeline]:
    """Returns those that are listed now."""

    def send(pipeline: CheckpointPipeline, assignment: Assignment) -> tuple[CheckpointPipeline, Edit]:
        pipeline.send(assignment)
        return pipeline, pipeline.listing(with_attachments=pipeline is first[0])

    sent = [send(*first), *_until_one_fails(send, others)]
    ledger = run.update(chained([edit for _, edit in sent]))
    for pipeline, _ in sent:
        pipeline.find_in(ledger)
        pipeline.announce()
    return [pipeline for pipeline, _ in sent]


def check(run: Run, first: Member, others: Iterable[Member]) -> Outcome:
    """Returns the first one's outcome. The ledger shows what became of the others."""

    def judge(pipeline: CheckpointPipeline, assignment: Assignment) -> tuple[Entry, Verdict] | None:
        return pipeline.judge(findings, assignment) if (findings := pipeline.examine()) else None

    if not (judged := judge(*first)):
        return Outcome.PROGRESSED
    more = itertools.takewhile(_is_plain, _until_one_fails(judge, others)) if _is_plain(judged) else ()
    return record_and_prune(run, first[1].task, [judged, *filter(None, more)], first[1].situation)


def _is_plain(judged: tuple[Entry, Verdict] | None) -> bool:
    """Whether the verdicts on the others would be the same if this one had been recorded first."""
    if not judged or judged[1].status not in ("intact", "verified") or judged[1].forward.retry:
        return False
    return not (judged[1].health and any(trouble.is_fresh for trouble in judged[1].health.troubles))


def _until_one_fails(step: Callable[[CheckpointPipeline, Assignment], T], members: Iterable[Member]) -> Iterator[T]:
    with contextlib.suppress(Error, OSError, SourceChanged, Cancelled):
        for member in members:
            yield step(*member)
