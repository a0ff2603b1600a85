"""File events. They only wake an engine early, so that losing them costs nothing but time."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from ckptsync.source import times
from ckptsync.source.discover import names

_KINDS = [
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileCreatedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
]


class FileEvents(events.FileSystemEventHandler):
    """Watches a source, or the folder of a sweep for all its runs, since Linux allows a user only 128 watchers.

    Any thread may use it.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listeners: dict[Callable[[], None], Path] = {}
        self._observer: BaseObserver | None = None
        self._watched: object = None
        self._lock = threading.Lock()

    def listen(self, source: Path, wake: Callable[[], None]) -> None:
        """`wake` is called, on watchdog's thread, whenever a file in the source may have been saved."""
        with self._lock:
            self._listeners = self._listeners | {wake: self._root.resolve() / source.relative_to(self._root)}

    def leave(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._listeners = {other: source for other, source in self._listeners.items() if other != wake}
            if not self._listeners:
                self._stop()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        paths = [Path(str(path)) for path in (event.src_path, event.dest_path) if path]
        listeners = self._listeners
        for wake, source in listeners.items() if not names.is_log(paths[0].name) else ():
            if len(listeners) == 1 or any(source in path.parents or source == path for path in paths):
                wake()

    def renew(self, note: Callable[[str], None]) -> bool:
        """Follows a folder that appears late, or is replaced. Returns whether it exists."""
        folder = self._root.parent if self._root.is_file() else self._root
        try:
            # A folder that is deleted and made again often gets the same inode.
            identity = folder.stat().st_ino, times.born_at(folder)
        except OSError:
            return False
        with self._lock:
            has_ended = self._observer and not all(emitter.is_alive() for emitter in self._observer.emitters)
            if identity != self._watched or has_ended:
                self._stop()
                self._watched = identity
                self._start(folder, note)
        return True

    def _start(self, folder: Path, note: Callable[[str], None]) -> None:
        try:
            observer = Observer()
            observer.schedule(self, str(folder.resolve()), recursive=folder == self._root, event_filter=[*_KINDS])
            observer.start()
            self._observer = observer
        except OSError as error:
            note(f"there are no file events ({error.strerror}), so new saves are found by the periodic scan alone")

    def _stop(self) -> None:
        if self._observer:
            with contextlib.suppress(OSError):
                self._observer.stop()
        self._observer = self._watched = None
