"""Says at once that a run has gone bad, for --if-bad and --on-bad.

A stored verdict comes only after the upload and the read-back, and the trainer would waste all that time. So the newest
save is also judged where it lies. Nothing of that is stored.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ckptsync.engine.jobs import Upload
from ckptsync.engine.pipeline import Assignment
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.errors import Cancelled, Error
from ckptsync.model import restarts
from ckptsync.model.entry import Entry
from ckptsync.model.verdict import ReadBack, judge
from ckptsync.run import Run, Task, verdicts
from ckptsync.run.events import Event, Judged, WentBad
from ckptsync.run.verdicts import NO_PASS, Checks, Findings, Subject
from ckptsync.util.threads import in_background

_NO_DIGEST = "0" * 64
_REMEMBERED = 20


class Sentinel:
    """Announces `WentBad`, once for each save. `look` is for the engine's thread, and `on_event` for any."""

    def __init__(self, run: Run, wake: Callable[[], None]) -> None:
        self._run, self._wake, self._task = run, wake, Task()
        self._looked_at: set[str] = set()
        self._announced: set[tuple[str, ...]] = set()
        self._unsent: list[Entry] = []
        self._judged: dict[tuple[str, ...], Entry] = {}
        """By stat hashes, what it has found of the latest saves."""
        self._scan: Future[None] | None = None
        self._one_pass, self._announcing = threading.Lock(), threading.Lock()

    def look(self, situation: Situation, plan: Plan) -> None:
        """Begins to judge the newest save of a line, unless a scan is under way."""
        self._unsent = list(plan.unsent)
        self._looked_at &= situation.local.keys()
        self._look_for_a_repeat(situation)
        if self._scan and not self._scan.done():
            return
        stored = {key: entry for key, entry in situation.stored_as.items() if not entry.removed_at}
        saves = sorted([*stored.items(), *((e.folder, e) for e in plan.unsent)], key=lambda save: save[1].order)
        for key, entry in {entry.line: (key, entry) for key, entry in saves if not entry.is_alias}.values():
            if entry.status == "pending" and key in situation.local and key not in self._looked_at:
                self._looked_at.add(key)
                self._start(key, entry, Assignment(self._task, situation, plan))
                return

    def on_event(self, event: Event) -> None:
        if isinstance(event, Judged):
            self._consider(event.entry)

    def close(self) -> None:
        self._task.stop()

    def _look_for_a_repeat(self, situation: Situation) -> None:
        """A fault that lasts can give the very bytes that were bad before, and those are not checked again."""
        newest = max(situation.snapshot.found.values(), key=lambda found: found.saved_at, default=None)
        entry = situation.stored_as.get(newest.stat_hash) if newest else None
        if (
            newest
            and entry
            and (entry.rolled_back or not entry.may_be_good)
            and newest.stat_hash not in entry.stat_hashes
        ):
            times = {"saved_at": newest.saved_at, "written_at": None, "found_at": situation.snapshot.taken_at}
            again = entry.replace(stat_hashes=[newest.stat_hash], name=newest.name, mark=None, **times)
            if entry.rolled_back:
                again = again.replace(status="rejected", reason=entry.reason or "it was rolled back before")
            self._consider(again)

    def _start(self, key: str, entry: Entry, assignment: Assignment) -> None:
        self._scan = in_background(lambda: self._scan_and_compare(key, entry, assignment))
        self._scan.add_done_callback(lambda _: self._wake())

    def _scan_and_compare(self, key: str, entry: Entry, assignment: Assignment) -> None:
        files = assignment.situation.local[key].files.in_its_folder()
        subject = Subject(files.folder, files.stats, files.stats, key=key)
        checks = Checks(entry.name, subject, self._run, self._task)

        def judged(findings: Findings) -> Entry:
            status, reason = judge(findings.scan, findings.forward or NO_PASS)
            # That much needs no request, so it works while the store is down.
            if status == "rejected":
                return entry.replace(status=status, reason=reason)
            save, backlog = entry.replace(digest=entry.digest or _NO_DIGEST), assignment.at_hand(Upload(key, entry))
            unread = ReadBack(method="sampled", bytes=0)
            return entry.with_verdict(verdicts.verdict_on(self._run, self._task, save, unread, findings, backlog))

        def consider(found: Entry) -> None:
            # Files that have changed or gone say nothing against the save.
            if files.is_unchanged():
                self._remember(found)
                self._consider(found)

        def with_a_pass(*, may_skip: bool) -> None:
            if self._one_pass.acquire(blocking=not may_skip):
                try:
                    with contextlib.suppress(Error, OSError, Cancelled):
                        consider(judged(Findings(scanned, checks.forward(self._task.cancel))))
                finally:
                    self._one_pass.release()

        # The checks that follow the upload say what went wrong here, if it lasts.
        with contextlib.suppress(Error, OSError, Cancelled):
            found = judged(Findings(scanned := checks.scan(), None))
            if found.status == "rejected" or scanned.hollow:
                consider(found)
            elif scanned.outcome in ("passed", "unread") and files.is_unchanged():
                self._remember(found)
                # A suspect waits for its pass, whose loss may speak for it. No later scan waits for that.
                in_background(lambda: with_a_pass(may_skip=not found.suspect))

    def _remember(self, entry: Entry) -> None:
        self._judged = dict([*self._judged.items(), (entry.stat_hashes, entry)][-_REMEMBERED:])

    def _consider(self, entry: Entry) -> None:
        saves = [*self._run.ledger.checkpoints.values(), *self._unsent]
        if entry.stat_hashes in self._announced or not restarts.has_gone_bad(entry, saves):
            return
        judged = (self._judged.get(save.stat_hashes, save) if save.status == "pending" else save for save in saves)
        since = restarts.first_of_the_stretch(entry, judged)
        with self._announcing:
            is_new = entry.stat_hashes not in self._announced
            self._announced.add(entry.stat_hashes)
        if is_new:
            self._run.announce(WentBad(entry, since))
