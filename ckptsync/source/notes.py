"""What was passed over in a source, for the log, `status` and the result of a push."""

import threading

from structlog.stdlib import BoundLogger


class Notes:
    """Logs each note once, and remembers it. Any thread may add one."""

    def __init__(self, log: BoundLogger) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._notes: set[str] = set()
        self._on_the_source: frozenset[str] = frozenset()

    def add(self, note: str, event: str = "passed over") -> None:
        with self._lock:
            is_new = note not in self._notes
            self._notes.add(note)
        if is_new:
            self._log.warning(event, reason=note)

    def take_from_a_scan(self, notes: frozenset[str]) -> None:
        """These replace the last scan's, since a file that was on its own may have joined a checkpoint since."""
        before, self._on_the_source = self._on_the_source, notes
        for note in sorted(notes - before):
            self._log.warning("passed over", reason=note)

    def has(self, note: str) -> bool:
        return note in self._notes

    def all(self) -> list[str]:
        with self._lock:
            return sorted(self._notes | self._on_the_source)
