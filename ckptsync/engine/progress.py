"""Shows one transfer at a time, though a run has two lanes."""

import threading

from ckptsync.results import Progress, Transfer


class ProgressBoard:
    """Passes on an upload if there is one, and otherwise the oldest of the other steps. Any thread may use it."""

    def __init__(self, show: Progress | None) -> None:
        self._show = show or (lambda _: None)
        self._lock = threading.Lock()
        self._transfers: dict[object, Transfer] = {}
        self.current: Transfer | None = None

    def reporter(self) -> Progress:
        """Returns the function through which one job reports."""
        job = object()

        def report(transfer: Transfer | None) -> None:
            with self._lock:
                if transfer:
                    self._transfers[job] = transfer
                else:
                    self._transfers.pop(job, None)
                shown = min(self._transfers.values(), key=lambda other: other.action != "sending", default=None)
                if shown is not self.current:
                    self.current = shown
                    self._show(shown)

        return report
