"""A limit on how much work of one kind runs at a time."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from ckptsync.errors import Cancelled


@dataclass(eq=False)
class _Ticket:
    """One piece of work's place in the queue."""

    cost: float
    running: bool = False


class Limit:
    """Lets work through in the order of arrival, for as long as its costs fit into `capacity`.

    Small work may pass large work that waits, but only if that delays the large work by nothing. Work that costs more
    than the whole capacity runs alone.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self._tickets: list[_Ticket] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def turn(self, cancel: threading.Event, cost: float = 1) -> Iterator[None]:
        """Waits until there is room. Raises `Cancelled` if `cancel` is set first."""
        ticket = _Ticket(cost)
        try:
            with self._changed:
                self._tickets.append(ticket)
                while not self._may_start(ticket):
                    if cancel.is_set():
                        raise Cancelled
                    self._changed.wait(0.1)
                ticket.running = True
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                self._tickets.remove(ticket)
                self._changed.notify_all()

    def is_in_use(self) -> bool:
        with self._changed:
            return bool(self._tickets)

    def has_queue(self) -> bool:
        """Whether any work waits for its turn."""
        with self._changed:
            return not all(ticket.running for ticket in self._tickets)

    def _may_start(self, ticket: _Ticket) -> bool:
        in_use = sum(other.cost for other in self._tickets if other.running)
        fits = in_use + ticket.cost <= self.capacity
        first = next(index for index, other in enumerate(self._tickets) if not other.running)
        if self._tickets[first] is ticket:
            return fits or not in_use
        have_passed = sum(other.cost for other in self._tickets[first:] if other.running)
        return fits and self._tickets[first].cost + have_passed + ticket.cost <= self.capacity
