"""One run's two lanes: the jobs that are running, and the pipelines that wait between them."""

from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass

from ckptsync.engine.assignment import Assignment
from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.jobs import Check, CheckpointJob, Job, Lane
from ckptsync.engine.pipeline import Pipeline
from ckptsync.engine.plan import Plan
from ckptsync.engine.progress import ProgressBoard
from ckptsync.engine.situation import Situation
from ckptsync.engine.work import Report, Work
from ckptsync.run import Task
from ckptsync.util.threads import in_background


@dataclass(frozen=True)
class Started:
    """A job on its thread."""

    job: Job
    assignment: Assignment
    report: futures.Future[Report]


class Lanes:
    """Starts each job on a thread of its own, and calls `wake` when it has ended. Only the engine's thread uses it."""

    def __init__(self, work: Work, board: ProgressBoard, wake: Callable[[], None]) -> None:
        self._work, self._board, self._wake = work, board, wake
        self._running: dict[Lane, Started] = {}
        self._awaiting_check: dict[str, Pipeline] = {}

    def running(self) -> dict[Lane, Job]:
        return {lane: started.job for lane, started in self._running.items()}

    def start(self, job: Job, situation: Situation, plan: Plan, head_start: HeadStart | None) -> None:
        pipeline = self._awaiting_check.pop(job.key, None) if isinstance(job, Check) else None
        task = pipeline.task if pipeline else Task(self._board.reporter())
        assignment = Assignment(task, situation, plan, not (self._running or self._awaiting_check), head_start)
        report = in_background(lambda: self._work.do(job, assignment, pipeline))
        self._running[Lane.of(job)] = Started(job, assignment, report)
        report.add_done_callback(lambda _: self._wake())

    def collect(self) -> Iterator[Started]:
        """Yields the jobs that have ended. An upload's pipeline is kept for its check."""
        for lane in [lane for lane, started in self._running.items() if started.report.done()]:
            started = self._running.pop(lane)
            started.assignment.task.progress(None)
            if started.assignment.head_start:
                started.assignment.head_start.cancel()
            if pipeline := started.report.result().pipeline:
                self._awaiting_check[pipeline.job.key] = pipeline
            else:
                started.assignment.task.stop()
            yield started

    def cancel(self, key: str) -> bool:
        """Stops a checkpoint's job. Returns whether that ended it, as it does between the lanes."""
        if task := self._tasks().get(key):
            task.stop()
        return self._awaiting_check.pop(key, None) is not None

    def hurry(self, key: str) -> None:
        self._tasks()[key].hurry.set()

    def close(self, seconds: float) -> None:
        """Stops every job, and waits so long for their threads."""
        for task in (*self._tasks().values(), *(started.assignment.task for started in self._running.values())):
            task.stop()
        futures.wait([started.report for started in self._running.values()], seconds)

    def _tasks(self) -> dict[str, Task]:
        running = {s.job.key: s.assignment.task for s in self._running.values() if isinstance(s.job, CheckpointJob)}
        return running | {key: pipeline.task for key, pipeline in self._awaiting_check.items()}
