"""The life of a checkpoint on this machine. Every change of its state is a row of `TRANSITIONS`.

A scan finds a save, and it is INCOMPLETE until its markers and formats say otherwise. It is then SETTLING for the quiet
time, and READY after that. From READY a job may take it: to compare it with stored checkpoints that look like it, or to
send it down the pipeline. However a job ends, the checkpoint is READY again, and the next plan decides from the ledger
whether anything is left to do. If not, it is DONE. It is GONE when its files are, from the source and the spool alike.

DONE and GONE end the record and release its pin. No row leads there from a state that has a job, which is why a job
can rely on its pin. Nothing here does any I/O.
"""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

from ckptsync.model.manifest import Save
from ckptsync.source.candidate import Candidate, Files


class State(Enum):
    """Where a checkpoint is on its way."""

    FOUND = auto()
    INCOMPLETE = auto()
    SETTLING = auto()
    READY = auto()
    COMPARING = auto()
    UPLOADING = auto()
    UPLOADED = auto()
    """Its bytes are up, and it cannot be published until its checks have run. That is so for one node's part."""
    PUBLISHED = auto()
    """It is listed as pending, and waits for the check lane."""
    CHECKING = auto()
    DONE = auto()
    GONE = auto()


class Trigger(Enum):
    """What moves a checkpoint on."""

    SEEN_INCOMPLETE = auto()
    SEEN_COMPLETE = auto()
    QUIET_TIME_OVER = auto()
    COMPARISON_STARTED = auto()
    UPLOAD_STARTED = auto()
    BYTES_ARRIVED = auto()
    PUBLISHED = auto()
    CHECK_STARTED = auto()
    JOB_ENDED = auto()
    NOTHING_LEFT_TO_DO = auto()
    FILES_LOST = auto()


_ENDINGS = {Trigger.NOTHING_LEFT_TO_DO: State.DONE, Trigger.FILES_LOST: State.GONE}
_SIGHTINGS = {Trigger.SEEN_INCOMPLETE: State.INCOMPLETE, Trigger.SEEN_COMPLETE: State.SETTLING}

TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.FOUND: _SIGHTINGS,
    State.INCOMPLETE: {**_SIGHTINGS, **_ENDINGS},
    State.SETTLING: {**_SIGHTINGS, Trigger.QUIET_TIME_OVER: State.READY, **_ENDINGS},
    State.READY: {
        Trigger.COMPARISON_STARTED: State.COMPARING,
        Trigger.UPLOAD_STARTED: State.UPLOADING,
        Trigger.CHECK_STARTED: State.CHECKING,
        **_ENDINGS,
    },
    State.COMPARING: {Trigger.JOB_ENDED: State.READY},
    State.UPLOADING: {
        Trigger.PUBLISHED: State.PUBLISHED,
        Trigger.BYTES_ARRIVED: State.UPLOADED,
        Trigger.JOB_ENDED: State.READY,
    },
    State.UPLOADED: {Trigger.CHECK_STARTED: State.CHECKING, Trigger.JOB_ENDED: State.READY},
    State.PUBLISHED: {Trigger.CHECK_STARTED: State.CHECKING, Trigger.JOB_ENDED: State.READY},
    State.CHECKING: {Trigger.JOB_ENDED: State.READY},
    State.DONE: {},
    State.GONE: {},
}


class Pin(Enum):
    """Whether the spool keeps a checkpoint from the trainer's rotation."""

    NONE = auto()
    COPYING = auto()
    HELD = auto()
    FAILED = auto()
    """A copy failed late, as at a disk quota, and is not made again."""


@dataclass(frozen=True, slots=True)
class LocalCheckpoint:
    """All that the engine knows about one checkpoint on this machine."""

    state: State
    candidate: Candidate
    files: Files
    """Where to read it: in the spool while the pin is held, and otherwise in the trainer's folder."""
    pin: Pin
    seen_at: float
    """When the trainer's folder last held just these files."""
    ready_at: float = 0
    """When its quiet time ends."""
    reason: str = ""
    """What the last scan that held it back was waiting for."""

    @classmethod
    def found(cls, candidate: Candidate) -> Self:
        return cls(State.FOUND, candidate, candidate.files, Pin.NONE, candidate.save.found_at)

    def after(self, trigger: Trigger) -> Self:
        """Returns the record in its next state. Raises if the table has no such row, which is a bug."""
        if trigger not in TRANSITIONS[self.state]:
            raise RuntimeError(f"{self.name} is {self.state.name}, where {trigger.name} cannot happen")
        return dataclasses.replace(self, state=TRANSITIONS[self.state][trigger])

    @property
    def save(self) -> Save:
        """From READY on it has the step and the metrics that its files state."""
        return self.candidate.save

    @property
    def stat_hash(self) -> str:
        return self.candidate.stat_hash

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def is_held_back(self) -> bool:
        return self.state in (State.INCOMPLETE, State.SETTLING)

    @property
    def has_job(self) -> bool:
        return Trigger.JOB_ENDED in TRANSITIONS[self.state]

    @property
    def awaits_check(self) -> bool:
        """Whether its job is between the two lanes."""
        return self.state in (State.UPLOADED, State.PUBLISHED)
