"""The handle by which a job is stopped, and by which it reports its progress."""

import threading
from dataclasses import dataclass, field

from ckptsync.hub import Control
from ckptsync.results import Action, Progress, Transfer


@dataclass(frozen=True, eq=False)
class Task:
    """Belongs to one job. Neither token interrupts a write to the ledger, which may hold the repo's lease."""

    progress: Progress = lambda _: None
    cancel: threading.Event = field(default_factory=threading.Event)
    """Ends the job's transfers and checks."""
    hurry: threading.Event = field(default_factory=threading.Event)
    """Ends only the work that the job does ahead of time, or could do without."""

    def stop(self) -> None:
        self.cancel.set()
        self.hurry.set()

    def begin(self, action: Action, name: str, total: int = 0) -> Control:
        """Shows that a step has begun, and returns the control for its transfer."""
        self.progress(Transfer(action, name, 0, total))
        return Control(self.cancel, lambda done: self.progress(Transfer(action, name, min(done, total), total)))
