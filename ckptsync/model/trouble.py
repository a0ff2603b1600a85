"""Troubles: what the signs have found in a line, and which checkpoint stays as its fallback until that has passed.

Each judged save carries the troubles that are open as of it, so a line's are those of its newest.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, Self

from pydantic import Field

from ckptsync.model.manifest import Order, Save
from ckptsync.model.record import Record

Range = tuple[float, float]
FAR = 1e300
"""Stands for no bound, since JSON has no infinity."""
ANY: Range = (-FAR, FAR)
"""For a hint that counts only if the next save adds to it."""
_MOST = 2


class Level(IntEnum):
    """How sure a sign is. A needless fallback costs bytes, and a needless suspect costs hours of training."""

    HINT = auto()
    """It may be noise, or the start of something. The save before it stays, and nobody is told."""
    DOUBT = auto()
    """Healthy training can show it too. The save before it stays, and the user is told."""
    SUSPECT = auto()
    """The save is not resumed from, unless training goes on from it soundly."""
    RUIN = auto()
    """No training gives this, so only a person can accept it."""


class Sign(NamedTuple):
    """One way in which a save does not follow from the last good one."""

    words: str
    """A clause that names the tensor or the figure."""
    level: Level
    figure: str
    usual: Range | None = None
    """Where the figure must return to. With none, the change lasts until a person accepts it."""


class Trouble(Record):
    """The signs that began at one save, with those of the same kind that followed at once."""

    name: str
    step: int | None = None
    """Of the first save that showed it."""
    before: Order
    last_good: str
    """The place and the name of its fallback."""
    reason: str = ""
    is_quiet: bool = True
    """It has had nothing but hints."""
    is_fresh: bool = False
    """The save that carries it has shown one of its signs."""
    awaits: dict[str, Range | None] = Field(default_factory=dict)
    """The figures that have yet to recover."""
    cleared: tuple[Order, ...] = ()
    """The suspects that training has gone on from."""

    def with_signs(self, signs: Sequence[Sign], save: Save) -> Self:
        """`signs` are that save's, the most telling first."""
        is_loud = any(sign.level > Level.HINT for sign in signs)
        return self.replace(
            reason=f"by {save.name} " * bool(self.reason) + signs[0].words if signs and self.is_quiet else self.reason,
            is_quiet=self.is_quiet and not is_loud,
            is_fresh=bool(signs),
            awaits=_both(self.awaits, {sign.figure: sign.usual for sign in reversed(signs)}),
        )

    def is_undone_by(self, sign: Sign, figures: Mapping[str, float]) -> bool:
        """Whether the sign shows nothing but a figure's return, as when the old tokenizer is put back."""
        usual = self.awaits.get(sign.figure)
        return sign.level is Level.DOUBT and usual != ANY and _is_within(figures.get(sign.figure), usual)

    def with_later(self, other: "Trouble") -> Self:
        """Returns it standing for the other too, whose own fallback goes."""
        return self.replace(
            reason=other.reason if self.is_quiet else self.reason,
            is_quiet=self.is_quiet and other.is_quiet,
            is_fresh=self.is_fresh or other.is_fresh,
            awaits=_both(self.awaits, other.awaits),
            cleared=(*self.cleared, *other.cleared)[-4:],
        )


def carried_on(
    troubles: Sequence[Trouble], signs: Sequence[Sign], figures: Mapping[str, float], save: Save, last_good: Save
) -> tuple[Trouble, ...]:
    """The troubles as of a save that has these signs and figures."""
    still_open = []
    for trouble in troubles:
        its_own = [sign for sign in signs if trouble.is_fresh and sign.figure in trouble.awaits]
        signs = [sign for sign in signs if sign not in its_own]
        awaits = {name: usual for name, usual in trouble.awaits.items() if not _is_within(figures.get(name), usual)}
        trouble = trouble.replace(awaits=awaits).with_signs(its_own, save)
        if trouble.awaits and (trouble.is_fresh or not trouble.is_quiet):
            still_open.append(trouble)
    begun = (
        [
            Trouble(name=save.name, step=save.step, before=last_good.order, last_good=last_good.name).with_signs(
                signs, save
            )
        ]
        if signs
        else []
    )
    return at_most_two([*still_open, *begun])


def at_most_two(troubles: Sequence[Trouble]) -> tuple[Trouble, ...]:
    """The first and the latest. One that is still going on counts as the latest, whatever else comes with it."""
    left: list[Trouble] = []
    for trouble in sorted(troubles, key=lambda trouble: trouble.before):
        if left and (left[-1].before == trouble.before or (len(left) == _MOST and left[-1].is_fresh)):
            left[-1] = left[-1].with_later(trouble)
        elif len(left) == _MOST:
            left = [left[0].with_later(left[1]), trouble]
        else:
            left.append(trouble)
    return tuple(left)


def _is_within(value: float | None, usual: Range | None) -> bool:
    return value is not None and usual is not None and usual[0] <= value <= usual[1]


def _both(earlier: Mapping[str, Range | None], later: Mapping[str, Range | None]) -> dict[str, Range | None]:
    """A figure must return to where it was at first, and one lasting change makes it last."""
    return {**later, **earlier} | {name: None for name, usual in later.items() if usual is None}
