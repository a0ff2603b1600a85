"""How each run on this machine stands. A daemon writes it, and `status` reads it without a request."""

import contextlib
import dataclasses
import functools
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from ckptsync.model import lines, packs
from ckptsync.model.destination import Destination
from ckptsync.model.ledger import Ledger
from ckptsync.model.standing import Problem, ProblemKind, SourceView, standing
from ckptsync.report import rows, troubles
from ckptsync.util import state, text

HEARTBEAT = 30
_FORGOTTEN_AFTER = 7 * 86400
_OWN, _UPDATE = "status.json", "update.json"
_FROM_THE_LEDGER = (
    *("problems", "newest_good", "newest_good_at", "suspects", "read_at", "lines_note", "troubles", "fallbacks"),
    *("checkpoints", "stored_bytes", "sample_hashes"),
)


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
    """Who wrote it. `hub` means that nothing on this machine serves the run, and the store was asked."""
    process: Literal["running", "stopped", "dead"] = "running"
    view: SourceView | None = None
    problems: list[Problem] = field(default_factory=lambda: [Problem("empty")])
    """What `standing` has returned."""
    lines_note: str | None = None
    newest_good: dict[str, Any] | None = None
    newest_good_at: float | None = None
    suspects: int = 0
    troubles: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each open `Trouble`."""
    fallbacks: list[dict[str, str]] = field(default_factory=list)
    source_seen_until: float | None = None
    """When the newest checkpoint that was seen in the source was saved, by the clock of its disk."""
    discovery: dict[str, Any] = field(default_factory=dict)
    """The settings with which the source was looked at."""
    sample_hashes: list[str] = field(default_factory=list)
    """Of the newest checkpoints in the store. They tell a copy that was fetched from a later save."""
    read_at: float = 0
    """When the store was last asked."""
    waiting: list[dict[str, str]] = field(default_factory=list)
    behind_after: float = 3600
    transfer: dict[str, Any] | None = None
    checkpoints: int = 0
    stored_bytes: int = 0
    error: str | None = None
    stalled: str | None = None
    starts: list[dict[str, Any]] = field(default_factory=list)
    """The latest starts of its trainer, as a receipt has them."""
    notes: list[str] = field(default_factory=list)
    host: str = field(default_factory=state.host)
    pid: int = field(default_factory=os.getpid)
    pid_started: str | None = field(default_factory=_process_id)
    updated_at: float = 0

    folder: str | None = None
    """Where it is stored."""

    def of_kind(self, *kinds: ProblemKind) -> list[Problem]:
        return [problem for problem in self.problems if problem.kind in kinds]

    @property
    def all_notes(self) -> list[str]:
        return [*filter(None, [self.lines_note]), *self.notes]

    @property
    def waiting_since(self) -> float | None:
        return min((problem.since for problem in self.problems if problem.since), default=None)

    @property
    def behind(self) -> bool:
        return self.waiting_since is not None and time.time() - self.waiting_since > self.behind_after

    @property
    def trouble(self) -> str | None:
        """Why the run is not safe, if it is not: its daemon's state, or else its gravest problem."""
        if self.process == "dead" or (self.process, self.mode) == ("stopped", "watch"):
            return f"the daemon is {self.process}"
        if grave := self.of_kind("rejected", "suspect", "damaged", "gone"):
            damaged = f"{text.count(len(self.of_kind('damaged')), 'checkpoint')} cannot be restored"
            return damaged if grave[0].kind == "damaged" else grave[0].headline
        if self.starts and self.starts[-1].get("ending") in ("failed", "stalled", "went bad"):
            return f"training has ended, as {self.starts[-1]['reason']}"
        if self.behind:
            return f"behind by {text.duration(time.time() - (self.waiting_since or 0))}"
        return "failing" if self.error else next((problem.headline for problem in self.problems), None)

    def save(self, folder: Path, name: str = _OWN) -> None:
        fields = vars(self) | {"updated_at": self.updated_at if name != _OWN else time.time(), "folder": str(folder)}
        plain = {"problems": [vars(problem) for problem in self.problems], "view": self.view and asdict(self.view)}
        state.save(folder / name, fields | plain)

    def save_as_update(self) -> None:
        """For another process than its owner, which has seen a later ledger. An idle daemon would not learn of that."""
        if self.folder:
            self.save(Path(self.folder), _UPDATE)

    @staticmethod
    def delete(folder: Path) -> None:
        with contextlib.suppress(OSError):
            (folder / _OWN).unlink()


def forget(dest: str) -> None:
    """Takes a run that was deleted out of `status`."""
    for path in (state.home() / "runs").glob(f"*/{_OWN}"):
        if state.load(path).get("dest") == dest:
            RunStatus.delete(path.parent)


def _read(folder: Path) -> RunStatus:
    """Raises `ValueError` for a file that is damaged, or is from an earlier release."""
    own, update = state.load(folder / _OWN), state.load(folder / _UPDATE)
    if update.get("view") == own.get("view") and update.get("read_at", 0) > own.get("read_at", 0):
        own |= {key: update.get(key) for key in _FROM_THE_LEDGER}
    return _adapter().validate_python({"problems": None} | own)


@functools.cache
def _adapter() -> TypeAdapter[RunStatus]:
    return TypeAdapter(RunStatus)


def read_all() -> list[RunStatus]:
    """One for each source and destination: a live daemon's, or else the latest."""
    found = []
    for path in (state.home() / "runs").glob(f"*/{_OWN}"):
        with contextlib.suppress(TypeError, ValueError):
            status = _read(path.parent)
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


def of_ledger(status: RunStatus, ledger: Ledger, read_at: float, *, all_lines: bool = False) -> RunStatus:
    """Returns the status as it is with this ledger. With no source, it is about all the run's lines."""
    listed, dest, view = ledger.listed(), Destination.parse(status.dest), status.view
    own_lines = view.lines if view and not all_lines else ()
    ours = [entry for entry in listed if entry.good and (not own_lines or entry.line in own_lines)]
    good = next(iter(lines.of_one_run(ours)), None)
    notes = troubles.fallback_notes(status.dest, ledger)
    return dataclasses.replace(
        status,
        problems=standing(ledger, view, all_lines=all_lines),
        newest_good=asdict(rows.checkpoint(dest, good, ledger.rules)) if good else None,
        newest_good_at=good.saved_at if good else None,
        suspects=sum(entry.suspect for entry in listed),
        troubles=[
            asdict(t) for line, _, t in troubles.of_ledger(status.dest, ledger) if not own_lines or line in own_lines
        ],
        fallbacks=[{"name": ledger.checkpoints[folder].name, "reason": note} for folder, note in notes.items()],
        sample_hashes=[entry.sample_hash for entry in listed[:200]],
        read_at=read_at,
        lines_note=lines.note_on(listed, ledger.rules),
        checkpoints=len(listed),
        stored_bytes=packs.storage(listed),
    )
