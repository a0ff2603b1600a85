"""What was passed over in a source, for the log, `status` and the result of a push."""

import threading

from structlog.stdlib import BoundLogger


class Notes:
    """Logs each note once, and remembers it. Any thread may add one."""

    def __init__(self, log: BoundLogger) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._notes: set[str] = set()

    def add(self, note: str, event: str = "passed over") -> None:
        with self._lock:
            is_new = note not in self._notes
            self._notes.add(note)
        if is_new:
            self._log.warning(event, reason=note)

    def all(self) -> list[str]:
        with self._lock:
            return sorted(self._notes)
