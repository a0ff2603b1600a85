"""Runs a checkpoint's checks, turns their findings into a verdict, and records it."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Collection
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from ckptsync.checks.forward import Options, forward
from ckptsync.checks.scan import scan
from ckptsync.config import Settings, values
from ckptsync.errors import Cancelled
from ckptsync.model import health, retention
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged, fingerprint
from ckptsync.model.verdict import Forward, Health, ReadBack, Scan, Verdict, judge, with_health
from ckptsync.run import auditing, download
from ckptsync.run.comparing import NO_BACKLOG, Backlog, Predecessors
from ckptsync.run.run import Run, Task
from ckptsync.store.journal import Change, Edit
from ckptsync.util import cores, secrets
from ckptsync.util.threads import in_background

NO_PASS = Forward(outcome="skipped", reason="no node ran it on all of its files; `ckptsync verify` does")


class Findings(NamedTuple):
    """What the checks found."""

    scan: Scan
    forward: Forward | None
    """`None` if there was to be no pass, or no time for one."""


def options(settings: Settings) -> Options:
    return Options(
        device=settings.device,
        loader=settings.loader,
        trust_remote_code=settings.trust_remote_code,
        python=settings.check_python,
        timeout=settings.check_timeout,
        memory=settings.check_memory,
        model_config=settings.config_for_shards,
        probe=values.text_in(settings.probe) if settings.probe else None,
        launcher=settings.check_launcher,
    )


def options_id(settings: Settings) -> str:
    """A hash of the forward pass's settings, as `Entry.checked_with` stores it."""
    return fingerprint(dataclasses.astuple(options(settings)))


@dataclasses.dataclass(frozen=True)
class Subject:
    """Which of a folder's files to check."""

    folder: Path
    scanned: Collection[str]
    model: Collection[str]
    """The files for the forward pass. With none there is no pass."""
    is_part: bool = False
    """They are one node's, and cannot be published before they are checked. In a hurry they get no pass."""
    beside: Path | None = None
    """The folder in which the trainer saved it."""
    key: str | None = None
    """Its stat hash, for files on this machine."""


class Checks:
    """The checks of one checkpoint, on a thread of their own. Stopping the task ends them."""

    def __init__(self, name: str, subject: Subject, run: Run, task: Task) -> None:
        self._name, self._subject, self._options, self._task = name, subject, options(run.settings), task
        self._throttle, self._log, self._passes = run.movers.throttle, run.log, run.passes
        self._is_due = threading.Event()
        self._future: futures.Future[Findings] | None = None

    def start_early(self) -> None:
        """Starts them once a core is free, since getting the bytes off this machine comes first."""
        self._start()

    def start(self) -> None:
        self._is_due.set()
        self._start()

    def result(self) -> Findings:
        """Waits for the findings."""
        self._is_due.set()
        self._task.begin("checking", self._name)
        findings = self._start().result()
        if findings.forward or self._subject.is_part:
            return findings
        # The pass began early, and gave way to an upload.
        return findings._replace(forward=self.forward(self._task.cancel))

    def _start(self) -> futures.Future[Findings]:
        self._future = self._future or in_background(self._check)
        return self._future

    def _check(self) -> Findings:
        subject, task = self._subject, self._task
        cores.wait_for_a_free_one(self._is_due, task.cancel, task.hurry)
        if (scanned := self.scan()).hollow:
            return Findings(scanned, Forward(outcome="skipped", reason=scanned.hollow))
        if scanned.outcome in ("failed", "skipped") and not subject.is_part:
            return Findings(scanned, Forward(outcome="skipped", reason="the tensor scan did not pass"))
        stop = task.cancel if self._is_due.is_set() and not subject.is_part else task.hurry
        with contextlib.suppress(Cancelled):
            if subject.model and scanned.outcome in ("passed", "unread"):
                return Findings(scanned, self.forward(stop))
        if task.cancel.is_set():
            raise Cancelled
        return Findings(scanned, None)

    def scan(self) -> Scan:
        subject = self._subject
        return scan(
            subject.folder, list(subject.scanned), self._task.cancel, subject.is_part, python=self._options.python
        )

    def forward(self, stop: threading.Event) -> Forward:
        return self._passes.once(self._subject.key, stop, lambda: self._run_a_pass(stop))

    def _run_a_pass(self, stop: threading.Event) -> Forward:
        if stop.is_set():
            raise Cancelled
        # It may have to download an adapter's base model.
        environment = self._throttle.applied_to(dict(os.environ))
        subject = self._subject
        result = forward(subject.folder, list(subject.model), self._options, stop, environment, subject.beside)
        # A loader's error may quote anything, and these two are stored.
        said = {"reason": result.reason, "why_not_the_gpu": result.why_not_the_gpu}
        result = result.replace(**{key: secrets.redacted(words) for key, words in said.items() if words})
        if result.why_not_the_gpu:
            self._log.warning("ran on the CPU", checkpoint=self._name, cause=result.why_not_the_gpu)
        return result


def verdict_on(
    run: Run,
    task: Task,
    entry: Entry,
    read_back: ReadBack,
    findings: Findings,
    backlog: Backlog = NO_BACKLOG,
    found_by_a_node: Health | None = None,
) -> Verdict:
    """Judges a checkpoint by itself, and then beside those before it, whether they are stored or in the `backlog`."""
    scan, forward, found = findings.scan, findings.forward or NO_PASS, None
    entry = entry.with_probe(forward.probe)
    if retention.troubles_of([other for other in run.ledger.listed() if other.line == entry.line]):
        # A person may have accepted them while the checks ran.
        run.refresh()
    before = Predecessors(run, task, entry, run.ledger.listed(), backlog)
    status, reason = judge(scan, forward, before.diverged())
    if scan.summary:
        found, summary, _ = before.assess(scan.summary)
        found = health.with_a_nodes(found, found_by_a_node) if found_by_a_node else found
        scan = scan.replace(summary=summary)
        status, reason = with_health(status, reason, found, is_held=_is_held(run, entry, found))
    return Verdict(
        digest=entry.digest,
        status=status,
        reason=reason,
        checked_at=entry.next_check_time(),
        read_back=read_back,
        scan=scan,
        forward=forward,
        health=found,
    )


def download_and_check(run: Run, task: Task, entry: Entry, folder: Path, backlog: Backlog = NO_BACKLOG) -> Verdict:
    """Runs all the checks on the stored bytes, which are left in `folder`. The download is the read-back."""
    payloads = run.store.manifest(entry).payloads
    if bad := auditing.bad_copy(run.store, entry):
        raise bad
    download.fetch(run, task, entry, payloads, folder)
    findings = Checks(entry.name, Subject(folder, payloads, payloads), run, task).result()
    return verdict_on(run, task, entry, ReadBack(method="full", bytes=entry.stored_bytes), findings, backlog)


def with_verdict(run: Run, change: Change, entry: Entry, verdict: Verdict) -> Change:
    """Returns the change extended by the verdict, and by new ones for the suspects that it clears."""
    files = {entry.verdict_path: verdict.without_summary().encode()}
    # A summary that is there stays, since it may have more history.
    if verdict.scan.summary and not (entry.weights_hash and entry.is_trusted):
        files[entry.summary_path] = verdict.scan.summary.encode()
    change = dataclasses.replace(
        change, ledger=change.ledger.with_entries(entry.with_verdict(verdict)), put={**change.put, **files}
    )
    found = verdict.health if verdict.status in ("intact", "verified") else None
    for suspect in change.ledger.listed() if found and found.troubles else ():
        if found and suspect.suspect and suspect.line == entry.line and found.clears(suspect):
            with contextlib.suppress(Damaged):
                change = as_good(run, change, suspect)
    return change


def as_good(run: Run, change: Change, suspect: Entry, *, accepted: bool = False) -> Change:
    """Returns the change extended by the verdict that a suspect's own checks give it."""
    verdict = run.store.document(Verdict, suspect.verdict_path)
    status, reason = with_health(
        *judge(verdict.scan, verdict.forward), None if accepted else verdict.health, is_held=False
    )
    verdict = verdict.replace(status=status, reason=reason, checked_at=suspect.next_check_time())
    ledger = change.ledger.with_entries(suspect.with_verdict(verdict).replace(accepted=accepted))
    return dataclasses.replace(change, ledger=ledger, put={**change.put, suspect.verdict_path: verdict.encode()})


def record(run: Run, entry: Entry, verdict: Verdict, *, anew: bool = False) -> Entry:
    """Stores the verdict, and returns the entry as it is then."""
    return run.update(recording(run, entry, verdict, anew=anew), tidy=True).checkpoints.get(entry.folder, entry)


def as_if_recorded(run: Run, entry: Entry, verdict: Verdict) -> Entry:
    """The entry as `record` would return it, for a token that can only read."""
    change = recording(run, entry, verdict, anew=True)(run.ledger)
    return change.ledger.checkpoints[entry.folder] if change else entry


def recording(run: Run, entry: Entry, verdict: Verdict, *, anew: bool = False) -> Edit:
    """`anew` stores the verdict even if it has the same status as the last."""
    checked_with = None if verdict.forward.retry else options_id(run.settings)

    def edit(ledger: Ledger) -> Change | None:
        current = ledger.still_listed(entry)
        if not current or current.checked_at == verdict.checked_at:
            return None
        if _says_less(run, verdict, current) or (not anew and _is_no_news(verdict, current, checked_with)):
            return None
        scored = current.replace(checked_with=checked_with, metrics=entry.metrics | current.metrics)
        return with_verdict(run, Change(f"Mark {entry.folder[:80]} {verdict.status}", ledger), scored, verdict)

    return edit


def _is_held(run: Run, entry: Entry, found: Health) -> bool:
    # A comparison that is less sure than the first was does not clear a suspect.
    stays_suspect = found.outcome != "follows" and entry.last_good is not None and not entry.accepted
    if not (run.rules.holds and (found.outcome == "ruined" or stays_suspect)):
        return False
    # In a backlog, the save that went on from it was judged first.
    later = (other for other in run.ledger.listed() if other.good and other.line == entry.line)
    return not any(entry.order in trouble.cleared for other in later for trouble in other.troubles)


def _is_no_news(verdict: Verdict, current: Entry, checked_with: str | None) -> bool:
    return verdict.status == current.status and (current.checked_with == checked_with or verdict.status != "intact")


def _says_less(run: Run, verdict: Verdict, current: Entry) -> bool:
    """A check that could not run overturns nothing that one which did run has found."""
    if verdict.status not in ("intact", "suspect"):
        return verdict.status == "pending"
    if verdict.status == "suspect" and current.is_trusted:
        return True
    if verdict.scan.unread and current.status != "pending" and current.scanned == "all":
        return True
    if verdict.forward.outcome == "skipped" and current.status in ("suspect", "rejected"):
        with contextlib.suppress(Damaged):
            before = run.store.document(Verdict, current.verdict_path).forward.outcome
            return before == "failed" or (before == "passed" and verdict.status == current.status)
    return current.status == "verified"
