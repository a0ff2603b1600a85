"""Notices that a run's saves have stopped coming."""

import time

from ckptsync.engine.run_state import RunState
from ckptsync.model import restarts
from ckptsync.util import text


class Pace:
    """Belongs to the thread of one run's worker. `limit` is --stalled."""

    def __init__(self, limit: float | None, *, has_trainer: bool) -> None:
        self._limit, self._has_trainer = limit, has_trainer
        self._began_at = self._active_at = time.time()
        self.deadline: tuple[float, float] | None = None
        """When the trainer last showed life, and for how long it may be silent. Any thread may read it."""

    def observe(self, state: RunState) -> None:
        before = self._active_at
        self._active_at = max([before, *state.situation.snapshot.changed_at.values()])
        # A daemon beside a folder in which nothing has happened yet may be serving a run that is over.
        if self._limit or self._has_trainer or self._active_at > self._began_at:
            silence = self._limit or _usual_silence(state)
            self.deadline = (self._active_at, silence) if silence else None

    def why_it_has_stalled(self) -> str | None:
        if not (deadline := self.deadline) or time.time() - deadline[0] <= deadline[1]:
            return None
        return f"no save has come for {text.duration(deadline[1])}"


def _usual_silence(state: RunState) -> float | None:
    ours = {*state.lines, *(entry.line for entry in state.plan.unsent)}
    saves = [entry for entry in state.saves() if entry.line in ours and not entry.is_alias]
    times: dict[str, list[float]] = {}
    for entry in saves:
        times.setdefault(entry.line, []).append(entry.saved_at)
    # Beside the regular saves there may be a `best.pt`, which comes when it comes.
    return min(filter(None, map(restarts.longest_silence, times.values())), default=None)
