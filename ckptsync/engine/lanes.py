"""One run's two lanes: each job runs on a thread of its own, and hands a report back to the engine."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.jobs import Check, CheckpointJob, Job, Lane, Outcome, Upload
from ckptsync.engine.pipeline import (
    Assignment,
    Pipeline,
)
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.engine.work import Report, Ticket, Work, uploaded
from ckptsync.results import Progress, Transfer
from ckptsync.run import Task
from ckptsync.util.threads import in_background


class ProgressBoard:
    """Passes on an upload if there is one, and otherwise the oldest of the other steps. Any thread may use it."""

    def __init__(self, show: Progress | None) -> None:
        self._show = show or (lambda _: None)
        self._lock = threading.Lock()
        self._transfers: dict[object, Transfer] = {}
        self.current: Transfer | None = None

    def reporter(self) -> Progress:
        """Returns the function through which one job reports."""
        job = object()

        def report(transfer: Transfer | None) -> None:
            with self._lock:
                if transfer:
                    self._transfers[job] = transfer
                else:
                    self._transfers.pop(job, None)
                shown = min(self._transfers.values(), key=lambda other: other.action != "sending", default=None)
                if shown is not self.current:
                    self.current = shown
                    self._show(shown)

        return report


class _Started(NamedTuple):
    """A job on its thread, with those that go along."""

    tickets: Sequence[Ticket]
    report: futures.Future[Report]
    at: float


class Lanes:
    """Starts each job on a thread of its own, and calls `wake` when it has ended. Only the engine's thread uses it."""

    def __init__(self, work: Work, board: ProgressBoard, wake: Callable[[], None]) -> None:
        self._work, self._board, self._wake = work, board, wake
        self._running: dict[Lane, _Started] = {}
        self._awaiting_check: dict[str, Pipeline] = {}
        self.pace = dict.fromkeys(Lane, float("inf"))
        """How many seconds each lane's last checkpoints took, each."""

    def running(self) -> dict[Lane, Job]:
        return {lane: started.tickets[0].job for lane, started in self._running.items()}

    def start(self, jobs: Sequence[Job], situation: Situation, plan: Plan, head_start: HeadStart | None) -> None:
        tickets: list[Ticket] = []
        for job in jobs:
            pipeline = self._awaiting_check.pop(job.key, None) if isinstance(job, Check) else None
            task = pipeline.task if pipeline else Task(self._board.reporter())
            is_alone = not (self._running or self._awaiting_check or jobs[1:])
            tickets.append(
                Ticket(job, Assignment(task, situation, plan, is_alone, None if tickets else head_start), pipeline)
            )
        report = in_background(lambda: self._work.do(tickets[0], tickets[1:]))
        self._running[Lane.of(jobs[0])] = _Started(tickets, report, time.monotonic())
        report.add_done_callback(lambda _: self._wake())

    def collect(self) -> Iterator[tuple[Ticket, Report]]:
        """Yields the jobs that have ended. An upload's pipeline is kept for its check."""
        for lane in [lane for lane, started in self._running.items() if started.report.done()]:
            tickets, done, began_at = self._running.pop(lane)
            if isinstance(tickets[0].job, Upload | Check):
                self.pace[lane] = (time.monotonic() - began_at) / len(tickets)
            # For one that was left behind, nothing has happened. The first comes last, since only its failure counts.
            reports = [done.result(), *map(uploaded, done.result().others)]
            reports += [Report(Outcome.PROGRESSED)] * (len(tickets) - len(reports))
            for ticket, report in reversed([*zip(tickets, reports, strict=True)]):
                ticket.assignment.task.progress(None)
                if ticket.assignment.head_start:
                    ticket.assignment.head_start.cancel()
                if report.pipeline:
                    self._awaiting_check[report.pipeline.job.key] = report.pipeline
                else:
                    ticket.assignment.task.stop()
                yield ticket, report

    def cancel(self, key: str) -> bool:
        """Stops a checkpoint's job. Returns whether that ended it, as it does between the lanes."""
        if task := self._tasks().get(key):
            task.stop()
        return self._awaiting_check.pop(key, None) is not None

    def hurry(self, key: str) -> None:
        self._tasks()[key].hurry.set()

    def close(self, seconds: float) -> None:
        """Stops every job, and waits so long for their threads."""
        for task in (
            *self._tasks().values(),
            *(started.tickets[0].assignment.task for started in self._running.values()),
        ):
            task.stop()
        futures.wait([started.report for started in self._running.values()], seconds)

    def _tasks(self) -> dict[str, Task]:
        tickets = (ticket for started in self._running.values() for ticket in started.tickets)
        running = {t.job.key: t.assignment.task for t in tickets if isinstance(t.job, CheckpointJob)}
        return running | {key: pipeline.task for key, pipeline in self._awaiting_check.items()}
