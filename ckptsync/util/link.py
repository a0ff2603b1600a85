"""One direction of a network link, held to a rate."""

import threading
import time
from collections.abc import Callable

BLOCK = 1 << 20
# How late a sender may be and still make the time up. Without it each sleep's overshoot would lower the rate.
SLACK = 0.02


class Link:
    """Holds all of its connections together to one rate, in bytes a second; 0 is unlimited."""

    def __init__(self, rate: Callable[[], float]) -> None:
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def block(self) -> int:
        """How much to move at once: little on a slow link, so that it keeps moving and soon feels a new rate."""
        rate = self._rate()
        return min(BLOCK, 1 + int(rate * SLACK)) if rate else BLOCK

    def carry(self, count: int) -> None:
        if not (rate := self._rate()):
            return
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - SLACK) + count / rate
            wait = self._free_at - now
        if wait > 0:
            time.sleep(wait)
