"""One run inside the daemon. One thread scans and pins, so that a slow or absent Hub never lets a rotation win."""

import ctypes
import dataclasses
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

from ckptsync.config import Settings, tuning
from ckptsync.daemon.file_events import Waker
from ckptsync.errors import Cancelled, Error, Unreachable, UsageError, explained
from ckptsync.model.ledger import Entry, Segment
from ckptsync.report.status import RunStatus
from ckptsync.results import Progress, Transfer
from ckptsync.sync import pruning, pushing, reporting
from ckptsync.sync.run import Run
from ckptsync.sync.syncer import Syncer

_SCAN_SHARE = 1 / 400
"""The most of one core that periodic scans may take."""
_STUCK_AFTER = 1800
# glibc keeps what a scan has freed, unless it is asked.
_give_back_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


def _longer(pause: float) -> float:
    return min(max(2 * pause, 1), tuning.seconds("backoff"))


class Worker:
    def __init__(self, settings: Settings, segment: Segment | None, progress: Progress | None) -> None:
        self.settings = settings
        self._show_progress = progress
        self._run = Run(settings, self._progress, sets_rules=True)
        self._syncer = Syncer(self._run, daemon=True, segment=segment)
        self._mode: Literal["watch", "wrapper"] = "wrapper" if segment else "watch"
        self._scan_now, self._work_now, self._has_read = threading.Event(), threading.Event(), threading.Event()
        self._stopping = threading.Event()
        self._closed, self._untidy = False, True
        self._scanning_since: float | None = None
        self._transfer: Transfer | None = None
        self._status: RunStatus | None = None
        self._has_changed = self.has_tried = False
        self._errors: dict[str, Error] = {}
        self.misconfigured: UsageError | None = None
        self.counts: Counter[str] = Counter()
        self.rejections: list[Entry] = []
        self._scanner = threading.Thread(target=self._scan_for_ever, daemon=True)
        self._sender = threading.Thread(target=self._send_for_ever, daemon=True)

    def start(self) -> None:
        missing = None if os.path.lexists(self._syncer.source.path) else "it does not exist yet"
        self._run.log.info("watching", source=str(self.settings.source), note=missing)
        self._scanner.start()
        self._sender.start()

    @property
    def error(self) -> Error | None:
        return next(iter(dict(self._errors).values()), None)

    @property
    def retries(self) -> int:
        return self._run.store.client.retries

    def is_alive(self) -> bool:
        stuck = (since := self._scanning_since) is not None and time.monotonic() - since > _STUCK_AFTER
        return self._scanner.is_alive() and (self._stopping.is_set() or self._sender.is_alive()) and not stuck

    def is_finished(self) -> bool:
        return not self._sender.is_alive()

    def status(self) -> RunStatus:
        # Summing up a long run takes a while, so it is done when something has happened and not at every tick.
        if self._has_changed or not self._status:
            self._has_changed = False
            self._status = reporting.of_syncer(self._syncer, self._mode, self._status)
        transfer, error = self._transfer, self.error
        return dataclasses.replace(
            self._status,
            transfer=dataclasses.asdict(transfer) if transfer else None,
            error=str(error) if error else None,
        )

    def save(self, status: RunStatus) -> None:
        status.save(self._syncer.slot.folder)

    def finish(self, trainer_ended: Literal["well", "badly"] | None) -> None:
        """Sends what is left, the newest first, and then ends."""
        self._syncer.source.hurry, self._syncer.source.trainer_ended = True, trainer_ended
        for event in (self._stopping, self._work_now, self._scan_now):
            event.set()

    def shortfall(self) -> Error | None:
        """Why the newest checkpoint is not safe, once the worker has finished or run out of time."""
        shortfall = pushing.shortfall(self._syncer)
        return (self.error or shortfall) if isinstance(shortfall, Unreachable) else shortfall

    def close(self) -> None:
        self._closed = True
        for event in (self._run.cancel, self._stopping, self._work_now, self._scan_now, self._has_read):
            event.set()
        self._sender.join(2)
        self._scanner.join(2)
        self.save(dataclasses.replace(self.status(), process="stopped", transfer=None))
        if not self._scanner.is_alive():
            self._syncer.close()

    def _scan_for_ever(self) -> None:
        source = self._syncer.source
        waker = Waker(source.path, self._scan_now, source.note)

        def scan() -> None:
            waker.renew()
            self._syncer.survey()
            _give_back_memory(0)

        # What the Hub has need not be looked at, so a moment's wait for its answer can save much.
        self._has_read.wait(2)
        while not self._closed:
            self._scan_now.clear()
            self._scanning_since, cpu = time.monotonic(), time.thread_time()
            scanned = self._guarded("scan", scan)
            self._scanning_since, cost = None, time.thread_time() - cpu
            if self._syncer.has_work():
                self._work_now.set()
                self._make_way_for_the_newest()
            due = [held.ready_at - time.time() for held in source.held if held.ready_at and scanned]
            time.sleep(min(max(0.02, cost), 1))
            self._scan_now.wait(max(0, min([max(self.settings.poll, min(cost / _SCAN_SHARE, 120)), *due])))
        waker.close()

    def _make_way_for_the_newest(self) -> None:
        planner, transfer = self._syncer.planner, self._transfer
        newest = next((job for job in planner.jobs if job.kind == "send"), None)
        active = next((job for job in planner.jobs if job.key == planner.active), None)
        busy = transfer and newest and active and newest.entry.order > active.entry.order
        if self._stopping.is_set() and busy and self._syncer.source.trainer_ended != "well":
            self._run.cancel.set()

    def _send_for_ever(self) -> None:
        pause = 0.0
        while not self._stopping.is_set():
            self._work_now.clear()
            if not (self._untidy or self._syncer.has_work() or self._stopping.is_set()):
                # Only the Hub can say whether the other nodes have finished. Otherwise there is nothing to ask it.
                pause = _longer(pause) if self.settings.node and self._run.ledger.parts else 0
                self._untidy = not self._work_now.wait(pause or None)
            elif self._guarded("send", self._work):
                pause = 0 if self._syncer.has_work() else pause
            else:
                self._untidy, pause = True, _longer(pause)
                self._stopping.wait(max(pause, getattr(self.error, "retry_after", 0)))
        self._send_the_rest()

    def _send_the_rest(self) -> None:
        self._untidy = self._untidy or bool(self.settings.attach)
        for setback in self._syncer.planner.setbacks.values():
            setback.retry_at = 0
        while not self._closed and self._guarded("scan", self._syncer.survey):
            if self._untidy or self._syncer.has_work():
                if not self._guarded("send", self._work):
                    return
            elif any(held.ready_at for held in self._syncer.source.held):
                time.sleep(0.2)
            else:
                return

    def _work(self) -> None:
        self._run.refresh()
        self._has_read.set()
        if self._syncer.step():
            self._untidy = self._untidy or not pruning.is_done(self._run)
        else:
            self._syncer.tidy()
            self._untidy = False
        self._account()

    def _guarded(self, activity: str, action: Callable[[], None]) -> bool:
        """Whatever goes wrong, the daemon says so once and stays up."""
        try:
            action()
        except Cancelled:
            if not self._closed:
                self._run.cancel.clear()
        except Exception as caught:
            error = explained(caught)
            if isinstance(error, UsageError) and activity == "send" and not self._has_read.is_set():
                self.misconfigured = error
            if str(error) != str(self._errors.get(activity)):
                unexpected = not isinstance(caught, Error | OSError)
                self._run.log.error("failing", cause=str(error), exc_info=unexpected or None)
            self._errors[activity] = error
            return False
        else:
            if self._errors.pop(activity, None):
                self._run.log.info("recovered")
        finally:
            self._has_changed = True
            self.has_tried = self.has_tried or activity == "send"
        return True

    def _account(self) -> None:
        syncer = self._syncer
        self.counts["bytes"] += sum(entry.bytes for entry in syncer.sent)
        self.counts.update(entry.status for entry in syncer.judged)
        self.rejections += [entry for entry in syncer.judged if entry.status == "rejected"]
        if syncer.judged and not self.settings.node:
            try:
                pruning.check_metric([*self._run.ledger.checkpoints.values()], self._run.rules.metric)
            except UsageError as error:
                syncer.source.note(str(error))
        for records in (syncer.sent, syncer.judged, self._run.removed):
            records.clear()
        syncer.survey()

    def _progress(self, transfer: Transfer | None) -> None:
        self._has_changed = self._has_changed or not (transfer and transfer.done)
        self._transfer = transfer
        if self._show_progress:
            self._show_progress(transfer)
