"""Spares a save a second forward pass, where it has had one before its upload was over."""

import threading
from collections.abc import Callable

from ckptsync.model.verdict import Forward
from ckptsync.util.limit import Limit

_REMEMBERED = 8


class Passes:
    """One run's latest, by stat hash. Any thread may use it."""

    def __init__(self) -> None:
        self._turns = Limit(1)
        self._passed: dict[str, Forward] = {}

    def once(self, key: str | None, cancel: threading.Event, run_a_pass: Callable[[], Forward]) -> Forward:
        """Only a success is remembered, since a pass also fails when its files go."""
        if not key:
            return run_a_pass()
        with self._turns.turn(cancel):
            if (result := self._passed.get(key) or run_a_pass()).outcome == "passed":
                self._passed = dict([*self._passed.items(), (key, result)][-_REMEMBERED:])
            return result
