"""How each run on this machine stands. A daemon writes it, and `status` reads it without a request."""

import contextlib
import os
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ckptsync.util import state, text

HEARTBEAT = 30
_FORGOTTEN_AFTER = 7 * 86400


def _process_id(pid: int | str = "self") -> str | None:
    """Unlike a pid, it is not used again."""
    with contextlib.suppress(OSError):
        facts = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if facts[0] == "Z" else facts[19]
    return None


@dataclass
class RunStatus:
    """One run as `status` shows it, and as its status file stores it."""

    dest: str
    source: str | None = None
    mode: Literal["watch", "wrapper", "push", "hub"] = "watch"
    """Who wrote it. `hub` means that nothing on this machine serves the run, and the Hub was asked."""
    process: Literal["running", "stopped", "dead"] = "running"
    newest_good: dict[str, Any] | None = None
    newest_good_at: float | None = None
    rejected: str | None = None
    """The newest checkpoint and the reason, if it was rejected."""
    waiting: list[dict[str, str]] = field(default_factory=list)
    waiting_since: float | None = None
    behind_after: float = 3600
    transfer: dict[str, Any] | None = None
    checkpoints: int = 0
    stored_bytes: int = 0
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    host: str = field(default_factory=state.host)
    pid: int = field(default_factory=os.getpid)
    pid_started: str | None = field(default_factory=_process_id)
    updated_at: float = 0

    @property
    def behind(self) -> bool:
        return self.waiting_since is not None and time.time() - self.waiting_since > self.behind_after

    @property
    def trouble(self) -> str | None:
        """Why the run is not safe, if it is not."""
        if self.process == "dead":
            return "the daemon is dead"
        if self.process == "stopped" and self.mode == "watch":
            return "the daemon is stopped"
        if self.rejected:
            return "the newest checkpoint was rejected"
        if self.behind:
            return f"behind by {text.duration(time.time() - (self.waiting_since or 0))}"
        return "failing" if self.error else None

    def save(self, folder: Path) -> None:
        state.save(folder / "status.json", asdict(self) | {"updated_at": time.time()})


def read_all() -> list[RunStatus]:
    """One for each source and destination: a live daemon's, or else the latest."""
    found = []
    for path in (state.home() / "runs").glob("*/status.json"):
        with contextlib.suppress(TypeError):
            stored = state.load(path)
            status = RunStatus(**{f.name: stored[f.name] for f in fields(RunStatus) if f.name in stored})
            silent_for = time.time() - status.updated_at
            # A home folder may be shared, and another host's processes can be judged only by their heartbeat.
            here = status.host == state.host()
            alive = _process_id(status.pid) == status.pid_started if here else silent_for < 4 * HEARTBEAT
            if status.process == "running" and not alive:
                status.process, status.transfer = "dead", None
            if status.process == "running" or silent_for < _FORGOTTEN_AFTER:
                found.append(status)
    found.sort(key=lambda s: (s.process == "running", s.process == "dead" and s.host == state.host(), s.updated_at))
    return sorted({(s.dest, s.source): s for s in found}.values(), key=lambda status: status.dest)
