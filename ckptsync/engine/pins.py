"""Makes and releases pins for the inventory. A copy is made on a thread of its own, so nothing else waits for it."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from enum import Enum, auto

from structlog.stdlib import BoundLogger

from ckptsync.engine.lifecycle import LocalCheckpoint, Pin, Trigger
from ckptsync.source.candidate import Files
from ckptsync.source.discover.found import Found
from ckptsync.source.notes import Notes
from ckptsync.source.spool import PinFile, Spool
from ckptsync.util import text
from ckptsync.util.threads import in_background


class Method(Enum):
    """How a pin may be made."""

    KEEP = auto()
    """A pin that is there stays, and none is made."""
    LINK = auto()
    LINK_OR_COPY = auto()
    COPY_OR_LINK = auto()
    """For a name that the trainer uses again, since a hard link does not survive an overwrite in place."""


@dataclass(frozen=True)
class _Copy:
    """The copy that is being made."""

    stat_hash: str
    result: futures.Future[Files | None]
    cancel: threading.Event


class Pins:
    """Each method that takes a record returns it as it is afterwards. `wake` is called when a copy has ended."""

    def __init__(self, spool: Spool, notes: Notes, log: BoundLogger, wake: Callable[[], None]) -> None:
        self._spool, self._notes, self._log, self._wake = spool, notes, log, wake
        self._copy: _Copy | None = None

    def recover(self) -> Iterator[LocalCheckpoint]:
        """The checkpoints that an earlier process left in the spool."""
        for stored in self._spool.recover():
            local = LocalCheckpoint.found(stored.candidate).after(Trigger.SEEN_COMPLETE)
            local = local.after(Trigger.QUIET_TIME_OVER) if stored.is_ready else local
            yield dataclasses.replace(local, pin=Pin.HELD, seen_at=stored.seen_at)

    def pin(self, local: LocalCheckpoint, method: Method) -> LocalCheckpoint:
        """Links it or begins to copy it. One that cannot be pinned can still be sent from where it is."""
        if local.pin is not Pin.NONE or method is Method.KEEP:
            return local
        copy_first = method is Method.COPY_OR_LINK and self._spool.has_room(local.files.bytes)
        if not copy_first and (linked := self._spool.link(local.stat_hash, local.files)):
            return self._held(local, linked)
        if method is Method.LINK or self._copy:
            return local
        if not (copy_first or self._spool.has_room(local.files.bytes)):
            self._notes.add(
                "the spool has no room for a copy, so a rotation may take a checkpoint first; see --spool-max"
            )
            return local
        cancel = threading.Event()
        self._copy = _Copy(local.stat_hash, in_background(lambda: self._spool.copy(local.files, cancel)), cancel)
        self._copy.result.add_done_callback(lambda _: self._wake())
        return dataclasses.replace(local, pin=Pin.COPYING)

    def finish_copy(self, records: Mapping[str, LocalCheckpoint]) -> list[LocalCheckpoint]:
        """Returns the record whose copy has ended, if there is one."""
        if not (self._copy and self._copy.result.done()):
            return []
        copy, self._copy = self._copy, None
        if copy.cancel.is_set():
            self._spool.discard_copy()
            return []
        local, files = records[copy.stat_hash], copy.result.result()
        if files and (pinned := self._spool.adopt(local.stat_hash, files)):
            return [self._held(local, pinned)]
        self._spool.discard_copy()
        if not local.files.is_unchanged():
            return [dataclasses.replace(local, pin=Pin.NONE)]
        self._notes.add(f"{self._spool.folder} cannot be written, so nothing is pinned; choose another with --spool")
        linked = self._spool.link(local.stat_hash, local.files)
        return [self._held(local, linked) if linked else dataclasses.replace(local, pin=Pin.FAILED)]

    def remember(self, local: LocalCheckpoint) -> None:
        """Writes down a pin's record, for a process that comes after a crash."""
        if local.pin is Pin.HELD:
            pinned = dataclasses.replace(local.candidate, files=local.files)
            self._spool.write(PinFile(candidate=pinned, seen_at=local.seen_at, is_ready=not local.is_held_back))

    def unpin(self, local: LocalCheckpoint, found: Found) -> LocalCheckpoint:
        self.release(local)
        return dataclasses.replace(local, pin=Pin.NONE, files=Files.of(found))

    def release(self, local: LocalCheckpoint) -> None:
        if local.pin is Pin.HELD:
            self._spool.release(local.stat_hash)
        elif local.pin is Pin.COPYING and self._copy:
            self._copy.cancel.set()

    def beyond_the_limits(self, records: Mapping[str, LocalCheckpoint], expendable: Sequence[str]) -> Iterator[str]:
        """Yields pins to drop, in the order given, for as long as the spool is too full."""
        if not (pinned := [records[key] for key in expendable if key in records and records[key].pin is Pin.HELD]):
            return
        held, largest = self._spool.held_bytes(), max(local.save.bytes for local in records.values())
        for local in pinned:
            if self._spool.excess(held, 0, largest) <= 0:
                return
            if freed := self._spool.held_bytes(local.stat_hash):
                held -= freed
                self._log.warning("dropped from the full spool", checkpoint=local.name, freed=text.size(freed))
                yield local.stat_hash

    def close(self, records: Iterable[LocalCheckpoint], in_source: Collection[str]) -> None:
        for local in records:
            if local.stat_hash in in_source or local.pin is Pin.COPYING:
                self.release(local)
            elif local.pin is Pin.HELD:
                self._log.warning("left in the spool", checkpoint=local.name, folder=str(local.files.folder))
        if self._copy:
            futures.wait([self._copy.result], 1)
            self._spool.discard_copy()
        self._spool.close()

    def _held(self, local: LocalCheckpoint, files: Files) -> LocalCheckpoint:
        self.remember(local := dataclasses.replace(local, pin=Pin.HELD, files=files))
        return local
