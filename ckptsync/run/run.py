"""One run's ledger as this process reads and changes it, and the handle of a job that works on it."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ckptsync.config import Settings
from ckptsync.errors import Cancelled
from ckptsync.model.entry import Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import PACK, blob_payload
from ckptsync.model.upgrade import upgraded
from ckptsync.model.verdict import Verdict
from ckptsync.report import card
from ckptsync.results import Action, Progress, Transfer
from ckptsync.run import events, rules
from ckptsync.run.events import Event, Judged, Removed, Slimmed
from ckptsync.run.passes import Passes
from ckptsync.store import hub
from ckptsync.store.journal import Change, Edit
from ckptsync.store.movers import Movers
from ckptsync.store.opening import open_store
from ckptsync.store.transfers import Control
from ckptsync.util import scratch, secrets, state
from ckptsync.util.limit import Limit
from ckptsync.util.log import log


@dataclass(frozen=True, eq=False)
class Task:
    """Belongs to one job. Neither token interrupts a write to the ledger, which may hold the repo's lease."""

    progress: Progress = lambda _: None
    cancel: threading.Event = field(default_factory=threading.Event)
    """Ends the job's transfers and checks."""
    hurry: threading.Event = field(default_factory=threading.Event)
    """Ends only the work that the job does ahead of time, or could do without."""

    def stop(self) -> None:
        self.cancel.set()
        self.hurry.set()

    def sleep(self, seconds: float) -> None:
        """Raises `Cancelled` as soon as the job is."""
        if self.cancel.wait(seconds):
            raise Cancelled

    def begin(self, action: Action, name: str, total: int = 0) -> Control:
        """Shows that a step has begun, and returns the control for its transfer."""
        self.progress(Transfer(action, name, 0, total))
        return Control(self.cancel, lambda done: self.progress(Transfer(action, name, min(done, total), total)))


class Run:
    """The way to one destination. Any thread may use it: reads and writes of the ledger take turns.

    With `sets_rules`, the flags in `settings` are stored with the first write. `listener` gets each event, on the
    thread that caused it. The runs of a daemon share `movers`.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        sets_rules: bool = False,
        listener: Callable[[Event], None] = lambda _: None,
        movers: Movers | None = None,
    ) -> None:
        self.settings, self.dest = settings, settings.dest
        self.log = log.bind(run=str(self.dest))
        self._closed = threading.Event()
        self.movers = movers or Movers(settings.memory_cap, settings.max_rate)
        self.store, self.journal = open_store(settings, self.movers, self._closed)
        self.backend = self.store.backend
        self.journal.root_card = functools.partial(card.of_root, self.dest.id)
        self._ledger, self.read_at = Ledger(), 0.0
        self._turns, self.passes = Limit(1), Passes()
        # Flags are written once. If they were written with every change, a daemon would undo a person's later ones.
        self._sets_rules, self._flags_are_stored = sets_rules, False
        self._listeners = [listener]
        self._edited: dict[str, Verdict | None] = {}
        """The folders that our writes may have changed, until a ledger has shown what became of them."""
        self._unannounced: deque[tuple[Event, str | None]] = deque()

    @property
    def ledger(self) -> Ledger:
        """The last that was read or written, with the flags that are yet to be stored."""
        return self._with_flags(self._ledger)

    @property
    def rules(self) -> Rules:
        return self.ledger.rules

    @property
    def stored_rules(self) -> Rules:
        return self._ledger.rules

    def refresh(self) -> Ledger:
        """Reads the ledger again."""
        with self._turn():
            self._see(self.journal.read())
        rules.check(self.rules)
        return self.ledger

    def refresh_unless_busy(self) -> None:
        """A job that is at the ledger just now has read it, and an upload should not wait for that job's squash."""
        if not self._turns.is_in_use():
            self.refresh()

    def update(self, edit: Edit, *, tidy: bool = False) -> Ledger:
        """Applies `edit` to the latest ledger. `tidy` also reclaims storage and updates the verified branch."""

        def with_flags_and_card(as_read: Ledger) -> Change | None:
            ledger = self._with_flags(stored := upgraded(as_read))
            change = edit(ledger)
            if not change and ledger is not stored and stored.checkpoints:
                change = Change("Change the rules", ledger)
            if not change:
                return None
            self._edited |= _edited_folders(stored, change)
            change = self._sparing_bases(change)
            return self._with_card(change) if self.dest.kind == "repo" else change

        with self._turn():
            self.journal.update(with_flags_and_card, self._see, tidy=tidy)
            self._flags_are_stored = self._flags_are_stored or bool(self._ledger.checkpoints)
            return self._ledger

    def scratch_folder(self) -> contextlib.AbstractContextManager[Path]:
        """A temporary one for downloads."""
        return scratch.download_folder(self.settings.spool or state.home())

    def announce(self, event: Event, history_kept: str | None = None) -> None:
        events.write_to_log(self.log, self.dest, event, history_kept)
        for listener in self._listeners:
            listener(event)

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Adds one, before any other thread has the run."""
        self._listeners.append(listener)

    def close(self, patience: float = 0) -> None:
        """Ends every request of the run, and announces what has landed.

        A write gets `patience` seconds to end first, since one that is cut short may leave its lease behind.
        """
        if patience:
            (timer := threading.Timer(patience, self._closed.set)).start()
            with contextlib.suppress(Cancelled), self._turns.turn(self._closed):
                self._closed.set()
            timer.cancel()
        self._closed.set()
        self._announce_all()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._turns.turn(self._closed):
            try:
                yield
                self._edited = {}
            finally:
                self._announce_all()

    def _see(self, ledger: Ledger) -> None:
        """Takes a ledger that was read or written, and turns what is new in it into events."""
        news = events.between(str(self.dest), self._ledger, ledger := upgraded(ledger), self._edited)
        self._ledger, self.read_at = ledger, time.time()
        for event in news:
            history_kept = self.journal.why_history_stays(self.rules) if isinstance(event, Removed | Slimmed) else None
            self._unannounced.append((event, history_kept))
        # A good verdict waits for the end of the write, so that whoever acts on it finds the verified branch in place.
        # A ledger with no news means that the write has ended, or has failed and begins again.
        if not any(isinstance(event, Judged) and event.entry.good for event in news):
            self._announce_all()

    def _announce_all(self) -> None:
        # `close` may come from another thread, and whoever gets an event out of the queue announces it.
        while self._unannounced:
            with contextlib.suppress(IndexError):
                self.announce(*self._unannounced.popleft())

    def _with_flags(self, ledger: Ledger) -> Ledger:
        if not self._sets_rules or (self._flags_are_stored and ledger.rules.changed_at):
            return ledger
        changed = rules.with_flags(ledger, self.settings)
        # The stored ones too, as an earlier release did not search them.
        labels = dict(itertools.starmap(without_secrets, (ledger.labels | self.settings.label).items()))
        if (changed, labels) == (ledger.rules, ledger.labels):
            return ledger
        is_copied = changed.is_copied if changed == ledger.rules else None
        return ledger.replace(rules=changed.replace(changed_at=time.time(), is_copied=is_copied), labels=labels)

    def _sparing_bases(self, change: Change) -> Change:
        """An edit removes all that a checkpoint needed. Only here is it decided which of that others still need."""
        if not (packs := {p: file for p, file in change.remove.items() if p.endswith(PACK) and p not in change.put}):
            return change
        spared = packs.keys() - self.store.not_in_use(change.ledger, packs, change.put).keys()
        return dataclasses.replace(change, remove={p: file for p, file in change.remove.items() if p not in spared})

    def _with_card(self, change: Change) -> Change:
        files = card.render(self.dest, change.ledger)
        there = {
            path: stored
            for path, stored in self.journal.stat_as_read(files).items()
            if not self.journal.is_root_card(stored)
        }
        # Anyone else's file at either path, an edited card included, stays as it is.
        foreign = there.keys() - self.store.holding(change.ledger.card, there)
        if "README.md" in foreign or "README.md" in change.put:
            return change
        files = {path: data for path, data in files.items() if path not in foreign}
        hashes = change.ledger.card | {path: blob_payload(data) for path, data in files.items()}
        return dataclasses.replace(change, ledger=change.ledger.replace(card=hashes), put={**change.put, **files})


def own_secrets() -> dict[str, str]:
    """The token and the keys that this process has, each with its kind. Those of other stores have no telling form."""
    keys = {os.environ.get(name): "an S3 key" for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")}
    # A short one, such as a test server's, may well be an ordinary word.
    known = {key: kind for key, kind in keys.items() if key and len(key) >= 16}
    return known | ({token: "a Hub token"} if (token := hub.current_token()) and len(token) >= 7 else {})


@functools.lru_cache(maxsize=256)
def without_secrets(key: str, value: str) -> tuple[str, str]:
    """A label's key can be what shows its value to be a password."""
    before = after = f"{key}={value}"
    for secret in own_secrets():
        after = after.replace(secret, "<secret>")
    if (after := secrets.redacted(after)) == before:
        return key, value
    log.warning("left a secret out of a label", label=(key := secrets.redacted(key)))
    return key, after.removeprefix(f"{key}=")


def _edited_folders(stored: Ledger, change: Change) -> dict[str, Verdict | None]:
    """The folders whose entries the change touches, each with the verdict that it writes, if any."""
    edited: dict[str, Verdict | None] = {}
    for folder, entry in change.ledger.checkpoints.items():
        if entry is not stored.checkpoints.get(folder):
            written = change.put.get(entry.verdict_path)
            edited[folder] = Verdict.decode(written, entry.verdict_path) if isinstance(written, bytes) else None
    return edited
