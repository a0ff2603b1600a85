"""Runs the checks on a checkpoint's local files, and records what they found."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ckptsync import retention
from ckptsync.checks.forward import Options, forward
from ckptsync.checks.scan import scan
from ckptsync.config import Settings
from ckptsync.errors import Cancelled
from ckptsync.hub import Change
from ckptsync.ledger import Entry, Ledger
from ckptsync.record import Damaged, fingerprint
from ckptsync.sync.run import Run
from ckptsync.verdict import Forward, ReadBack, Scan, Verdict, judge

NOT_WHOLE_HERE = Forward(outcome="skipped", reason="no node holds all of it; `ckptsync verify` runs it whole")


def options(settings: Settings) -> Options:
    return Options(
        device=settings.device,
        loader=settings.loader,
        trust_remote_code=settings.trust_remote_code,
        python=settings.check_python,
        timeout=settings.check_timeout,
        memory=settings.check_memory,
    )


def options_id(settings: Settings) -> str:
    return fingerprint(dataclasses.astuple(options(settings)))


class Checks:
    """The scan and the forward pass, running beside whatever the caller does next."""

    def __init__(self, run: Run, name: str, future: Future[tuple[Scan, Forward]], go: threading.Event) -> None:
        self._run, self._name, self._future, self._go = run, name, future, go

    def start_now(self) -> None:
        """Until this is called they wait for a free core, since getting the bytes off this machine comes first."""
        self._go.set()

    def result(self) -> tuple[Scan, Forward]:
        self.start_now()
        self._run.meter("checking", self._name, 0)
        while not self._run.cancel.is_set():
            with contextlib.suppress(TimeoutError):
                return self._future.result(0.1)
        raise Cancelled


@contextlib.contextmanager
def checking(
    run: Run, name: str, folder: Path, names: Collection[str], *, part_of: Collection[str] | None = None
) -> Iterator[Checks]:
    """For one node's part, `part_of` has the files for a forward pass, or is empty if there is to be none."""
    go, stop = threading.Event(), threading.Event()
    model = list(names if part_of is None else part_of)

    def check() -> tuple[Scan, Forward]:
        _wait_for_a_free_core(go)
        scanned = scan(folder, list(names), stop, part=part_of is not None)
        if not model:
            return scanned, NOT_WHOLE_HERE
        if scanned.outcome != "passed":
            return scanned, Forward(outcome="skipped", reason="the tensor scan did not pass")
        return scanned, forward(folder, model, options(run.settings), stop)

    with ThreadPoolExecutor(1) as pool:
        try:
            yield Checks(run, name, pool.submit(check), go)
        finally:
            stop.set()
            go.set()


def _wait_for_a_free_core(go: threading.Event) -> None:
    def idle_seconds() -> float:
        with Path("/proc/stat").open() as stat:
            return int(stat.readline().split()[4]) / os.sysconf("SC_CLK_TCK")

    with contextlib.suppress(OSError):
        idle = idle_seconds()
        while not go.wait(1):
            before, idle = idle, idle_seconds()
            if idle - before > 0.9:
                return


def verdict_on(
    entry: Entry, ledger: Ledger, read_back: ReadBack, found: tuple[Scan, Forward], backlog: Iterable[Entry] = ()
) -> Verdict:
    """`backlog` has checkpoints that were never sent, whose metrics the guard must still know."""
    others = [*ledger.checkpoints.values(), *(unsent.but(status="intact") for unsent in backlog)]
    status, reason = judge(*found, retention.diverged(entry, others, ledger.rules))
    return Verdict(
        digest=entry.digest,
        status=status,
        reason=reason,
        checked_at=time.time(),
        read_back=read_back,
        scan=found[0],
        forward=found[1],
    )


def record(
    run: Run, entry: Entry, verdict: Verdict, extend: Callable[[Change], Change] = lambda c: c, *, anew: bool = False
) -> Entry:
    """`anew` stores it even if it has the same status as the last."""
    checked_with = None if verdict.forward.retry else options_id(run.settings)

    def edit(ledger: Ledger) -> Change | None:
        current = ledger.checkpoints.get(entry.folder)
        if not current or current.removed_at or abs(current.checked_at - verdict.checked_at) < 1e-5:
            return None
        if _says_less(run, verdict, current) or (not anew and _is_no_news(verdict, current, checked_with)):
            return None
        judged = current.judged(verdict).but(checked_with=checked_with, metrics=entry.metrics | current.metrics)
        title = f"Mark {entry.folder[:80]} {verdict.status}"
        return extend(Change(title, ledger.having(judged), {entry.verdict_path: verdict.encode()}))

    # Work that shows progress may be called off for something newer, which must not happen under a lease.
    run.progress(None)
    stored = run.update(edit, tidy=True).checkpoints.get(entry.folder, entry)
    announce(run, stored, verdict)
    return stored


def announce(run: Run, entry: Entry, verdict: Verdict) -> None:
    report = run.log.info if entry.good else run.log.error if entry.bad else run.log.warning
    report(entry.status, checkpoint=entry.name, device=verdict.forward.device, reason=entry.reason or verdict.reason)


def demote(run: Run, entry: Entry, reason: str) -> None:
    """A bad copy is not a bad checkpoint: it is pending until a node that has the files sends them again."""

    def edit(ledger: Ledger) -> Change | None:
        current = ledger.checkpoints.get(entry.folder)
        if not current or current.removed_at or current.bad or (current.status, current.reason) == ("pending", reason):
            return None
        pending = current.but(status="pending", reason=reason, checked_at=time.time())
        return Change(f"Mark {entry.folder[:80]} pending", ledger.having(pending), remove={entry.verdict_path: None})

    run.update(edit, tidy=True)


def _is_no_news(verdict: Verdict, current: Entry, checked_with: str | None) -> bool:
    return verdict.status == current.status and (current.checked_with == checked_with or verdict.status != "intact")


def _says_less(run: Run, verdict: Verdict, current: Entry) -> bool:
    """A check that could not run overturns nothing that one which did run has found."""
    if verdict.status != "intact":
        return verdict.status == "pending"
    if current.status == "rejected":
        with contextlib.suppress(Damaged):
            return run.store.document(Verdict, current.verdict_path).forward.outcome == "failed"
    return current.status == "verified"
