"""File events. They only wake the engine early, so that losing them costs nothing but time."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ckptsync.source import names

_KINDS = [
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileCreatedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
]


class Waker(events.FileSystemEventHandler):
    """Calls `wake`, on watchdog's thread, whenever a file in the source may have been saved."""

    def __init__(self, source: Path, wake: Callable[[], None], note: Callable[[str], None]) -> None:
        self._source, self._wake, self._note = source, wake, note
        self._observer: BaseObserver | None = None
        self._watched: int | None = None

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if not names.is_log(Path(str(event.src_path)).name):
            self._wake()

    def renew(self) -> None:
        """Follows a source that appears late, or is replaced."""
        folder = self._source.parent if self._source.is_file() else self._source
        try:
            inode = folder.stat().st_ino
        except OSError:
            return
        if inode == self._watched:
            return
        self.close()
        self._watched = inode
        try:
            observer = Observer()
            observer.schedule(self, str(folder.resolve()), recursive=folder == self._source, event_filter=[*_KINDS])
            observer.start()
            self._observer = observer
        except OSError as error:
            self._note(
                f"there are no file events ({error.strerror}), so new saves are found by the periodic scan alone"
            )

    def close(self) -> None:
        if self._observer:
            with contextlib.suppress(OSError):
                self._observer.stop()
        self._observer = None
