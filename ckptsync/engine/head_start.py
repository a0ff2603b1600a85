"""Sends a checkpoint's bytes during its quiet time. They have no path on the Hub until its upload job takes over."""

import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from ckptsync.engine.lifecycle import LocalCheckpoint, State
from ckptsync.engine.situation import Phase, Situation
from ckptsync.errors import Cancelled
from ckptsync.model.manifest import Payload
from ckptsync.run import Run, screening
from ckptsync.run.upload import Sender
from ckptsync.source.candidate import Files
from ckptsync.source.notes import Notes
from ckptsync.source.spool import Spool
from ckptsync.store.transfers import Control
from ckptsync.util.threads import in_background

_WORTH_IT = range(1_000_000, 20_000_000_000)
"""Bytes. A larger checkpoint gains too little from a few seconds to be read once more for them."""


def candidate(situation: Situation) -> LocalCheckpoint | None:
    """The source's newest checkpoint, if it is in its quiet time. The rules nearly always want that one."""
    found = situation.snapshot.found
    newest = max(found, key=lambda key: found[key].saved_at, default="")
    local = situation.local.get(newest)
    if not local or local.state is not State.SETTLING or newest in situation.matches:
        return None
    return local if local.files.bytes in _WORTH_IT and situation.phase is not Phase.DRY_RUN else None


class HeadStart:
    """One such upload, on a thread of its own. If it fails or its files change, only its time is lost."""

    def __init__(self, run: Run, notes: Notes, local: LocalCheckpoint, spool: Spool) -> None:
        self.stat_hash = local.stat_hash
        self._run, self._notes, self._local, self._spool = run, notes, local, spool
        self._cancel, self._lock = threading.Event(), threading.Lock()
        self._arrivals: dict[str, Payload] = {}
        self._meter: Callable[[int], None] = lambda _: None
        self._arrived: Callable[[str, Payload], None] = lambda *_: None
        self._result = in_background(self._upload)

    def cancel(self) -> None:
        self._cancel.set()

    def take_over(self, files: Files, control: Control, arrived: Callable[[str, Payload], None]) -> dict[str, Payload]:
        """Waits for its end as if the caller had begun it, and returns those of `files` that are up."""
        with self._lock:
            self._meter, self._arrived = control.meter, arrived
            for name, payload in self._arrivals.items():
                arrived(name, payload)
        # A write through a mapping need not change a file's time, so only the bytes show that they were the last.
        hashed = in_background(lambda: self._hash(files))
        steps: list[futures.Future[Any]] = [self._result, hashed]
        for step in steps:
            while not futures.wait([step], 0.1).done:
                if control.cancel.is_set():
                    self.cancel()
                    raise Cancelled
            if step.exception() or not step.result():
                return {}
        now = hashed.result()
        return {name: sent for name, sent in self._result.result().items() if sent.sha256 == now.get(name)}

    def _hash(self, files: Files) -> dict[str, str]:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        return {name: payload.sha256 for name, payload in files.hashed(files.stats).items()}

    def _upload(self) -> dict[str, Payload]:
        run, local = self._run, self._local
        sample_hash = local.files.sample_hash(with_names=not local.candidate.one_file)
        if any(entry.sample_hash == sample_hash for entry in run.ledger.checkpoints.values()):
            return {}
        files = screening.what_may_leave(run, local.candidate, local.files.in_its_folder(), self._notes)
        run.backend.create(run.settings.public)
        control, sender = (
            Control(self._cancel, lambda done: self._meter(done)),
            Sender(run, local.save, files, self._spool),
        )
        payloads = sender.send(files.stats, control, self._note, pack=bool(run.rules.pack))
        return payloads if files.is_unchanged() else {}

    def _note(self, name: str, payload: Payload) -> None:
        with self._lock:
            self._arrivals[name] = payload
            self._arrived(name, payload)
