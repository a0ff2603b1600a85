"""When a trainer is stopped, how often it is started again, and from how far back. It is all pure."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Order
from ckptsync.model.record import iso
from ckptsync.model.trouble import Trouble

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 120
_INTERVALS_MISSED, _LEAST_STALL = 4, 30
_RECENT = 6
_MOST_SAVED_BY_CRASHES = 3


class Point(NamedTuple):
    """How far training had come at a save."""

    step: int | None
    saved_at: str

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(entry.step, iso(entry.saved_at))

    def is_before(self, other: "Point") -> bool:
        if self.step is None or other.step is None:
            return self.saved_at < other.saved_at
        return self.step < other.step


@dataclass(frozen=True)
class Tries:
    """What has been tried since training last got further."""

    used: int = 0
    furthest: Point | None = None
    """The newest good checkpoint that there has been."""
    rolled_back_to: Point | None = None
    """Where the last rollback went, unless training has passed `furthest` since."""
    has_gone_further_back: bool = False
    saved_by_crashes: int = 0
    """How often in a row that one has no step, and was saved just as its trainer ended."""

    def with_newest_good(self, newest: Point | None, *, is_from_the_end: bool = False) -> "Tries":
        """A checkpoint that is only made again after a rollback is no progress, or a lasting fault would never end."""
        if not newest or (self.furthest and not self.furthest.is_before(newest)):
            return self
        if newest.step is not None:
            return Tries(furthest=newest)
        # Without steps, nothing tells such a checkpoint from a new one, and nor one that each crash saves anew.
        in_a_row = self.saved_by_crashes + 1 if is_from_the_end else 0
        is_progress = not self.has_gone_further_back and in_a_row <= _MOST_SAVED_BY_CRASHES
        return Tries(furthest=newest, saved_by_crashes=in_a_row) if is_progress else self

    def after_a_restart(self) -> Self:
        return replace(self, used=self.used + 1)

    def after_a_rollback(self, to: Point | None) -> Self:
        is_further = bool(to and self.furthest and to.is_before(self.furthest))
        return replace(self, used=self.used + 1, rolled_back_to=to, has_gone_further_back=is_further)

    @property
    def pause(self) -> float:
        """Seconds to wait after a crash."""
        return float(min(_FIRST_PAUSE * 4**self.used, _LONGEST_PAUSE))


def has_gone_bad(entry: Entry, others: Iterable[Entry]) -> bool:
    """Whether this verdict is one to act on: a rejection or a second suspect in a row, with nothing good after it."""
    line = [other for other in others if other.line == entry.line and not other.is_alias]
    if any(other.good and other.order > entry.order for other in line):
        return False
    before = (other for other in line if other.name != entry.name or other.order != entry.order)
    return entry.status == "rejected" or (entry.suspect and any(map(entry.was_compared_across, before)))


def first_of_the_stretch(bad: Entry, others: Iterable[Entry]) -> Entry:
    """The earliest of the saves that lead up to a bad one and are not to be trusted, judged or not."""
    earlier = (other for other in others if other.line == bad.line and other.order < bad.order and not other.is_alias)
    first, floors = bad, _places_before_the_trouble(bad)
    for save in sorted(earlier, key=lambda save: save.order, reverse=True):
        is_doubted = save.bad or save.suspect or loss_had_left_its_range(save.troubles)
        # Another generation's were dealt with by an earlier rollback.
        if save.order.generation != bad.order.generation or not (is_doubted or any(f < save.order for f in floors)):
            break
        first, floors = save, floors + _places_before_the_trouble(save)
    return first


def _places_before_the_trouble(save: Entry) -> list[Order]:
    rising = (trouble.before for trouble in save.troubles if loss_had_left_its_range([trouble]))
    return [*filter(None, [save.last_good]), *rising]


def loss_had_left_its_range(troubles: Iterable[Trouble]) -> bool:
    """Whether a good save already shows the divergence that came after it, and so is no place to go back to."""
    fresh = (trouble for trouble in troubles if trouble.is_fresh and not trouble.is_quiet)
    return any("loss" in figure.lower() for trouble in fresh for figure in trouble.awaits)


def past_the_end(saves: Sequence[Entry], stored: Iterable[Entry]) -> set[str]:
    """The folders of those that a finished job has made when it was started again.

    Trainer then takes one step more and saves that. A pod that keeps restarting would so replace all the real saves.
    """
    if not (past := [save for save in saves if save.last_step and (save.step or 0) > save.last_step]):
        return set()
    ends = {(entry.line, entry.step) for entry in (*stored, *saves) if entry.may_be_good}
    return {save.folder for save in past if (save.line, save.last_step) in ends}


def longest_silence(saved_at: Sequence[float]) -> float | None:
    """The seconds without a save after which a run has stalled, going by the times of its saves so far."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(sorted(saved_at))]
    # Copies of old saves all arrive at once.
    recent = [gap for gap in gaps if gap > 0.5][-_RECENT:]
    return max(_INTERVALS_MISSED * statistics.median_high(recent), _LEAST_STALL) if recent else None
