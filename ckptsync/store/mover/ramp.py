"""How many connections to use. Each costs memory, so there are only as many as make the transfer faster. It is pure."""

import math

_SAMPLE = 0.28
"""Seconds over which a rate is measured."""
_GAIN = 1.2
_TRIAL = 2.5
"""Seconds that more connections get to show a gain."""
_ANEW = 60
"""Seconds after which it looks again whether fewer would do."""
_BEGUN = 1_000_000


class Ramp:
    """Triples `connections` for as long as the rate grows with them, and takes back a rise that gains nothing."""

    def __init__(self, most: int) -> None:
        self.connections = self._proved = 1
        self.rate = 0.0
        """Bytes a second, lately."""
        self._most, self._best = most, 0.0
        self._raised_at = math.inf
        self._first: int | None = None
        self._last: tuple[int, float] | None = None

    def observe(self, carried: int, now: float) -> None:
        """`carried` counts the bytes on the wire so far."""
        self._first = carried if self._first is None else self._first
        # The first bytes only fill a socket's buffer, and say nothing about the link.
        if not self._last:
            self._last = (carried, now) if carried - self._first > _BEGUN else None
            return
        if now - self._last[1] < _SAMPLE:
            return
        self.rate, self._last = (carried - self._last[0]) / (now - self._last[1]), (carried, now)
        if self.rate > _GAIN * self._best:
            self._best, self._proved, self._raised_at = self.rate, self.connections, now
            self.connections = min(3 * self.connections, self._most)
        elif now - self._raised_at > _ANEW:
            self._best, self.connections = 0, max(1, self._proved // 3)
        elif now - self._raised_at > _TRIAL:
            self.connections = self._proved
