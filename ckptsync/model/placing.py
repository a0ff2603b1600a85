"""Gives new saves their line, and their order in it. This is the one place where that is decided.

A save continues a line only if it is of the same series, comes later, and comes from a source that wrote that line or
took it over. Going back past saves that are bad or suspect begins a new generation of the line. Going back past others
begins a new line, since those may be a finished run.

File times alone mislead after `cp -r`, and steps alone after a rollback. So a save has gone back only if it was saved
after a later one had been found, both by the disk's clock, or if the line has other weights at its very step. Any other
takes its place by its step.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from ckptsync.model import naming
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Order, Save
from ckptsync.model.record import fingerprint

E = TypeVar("E", bound=Entry)
_SKEW = 0.001
"""A file time that is later than the horizon all the same is too far ahead to mean anything."""


@dataclass(frozen=True)
class Claims:
    """What a source has to show for the stored checkpoints that it did not write."""

    held: Mapping[str, str | None] = field(default_factory=dict)
    """The digests of those that it holds, has held or was given, each with the series of its copy if that is known."""
    copied: Collection[str] = ()
    """The new saves whose file times come from a copy, by folder."""


@dataclass(eq=False)
class _Line:
    """What is known about one line, at the time of the save that is being placed."""

    name: str
    members: list[Entry] = field(default_factory=list)
    sources: set[str] = field(default_factory=set)
    began: dict[int, float] = field(default_factory=dict)
    """By generation."""
    stored: list[Entry] = field(default_factory=list)
    latest: Entry | None = None
    """Of those that had been found by then."""
    top: Order = field(default_factory=lambda: Order(0, 0, 0))
    is_taken_over: bool = False
    weights_at: dict[tuple[int, int], str] = field(default_factory=dict)
    """By generation and step."""
    run_id: str | None = None
    steps_by_tag: dict[str | None, set[int | None]] = field(default_factory=lambda: defaultdict(set))

    def admits(self, save: Save) -> bool:
        """Whether nothing shows it to be of another run. A tag that all of several saves have is the run's."""
        has_a_tag = len(self.steps_by_tag) == 1 and len(next(iter(self.steps_by_tag.values()))) > 1
        has_another_tag = has_a_tag and None not in (save.tag, *self.steps_by_tag) and save.tag not in self.steps_by_tag
        return not has_another_tag and (not save.run_id or self.run_id in (None, save.run_id))

    def has_other_weights_at(self, generation: int, save: Save) -> bool:
        is_exact = save.counts == "steps" and save.step is not None and save.weights_id
        return bool(is_exact) and self.weights_at.get((generation, save.step or 0)) not in (None, save.weights_id)


def place(known: Iterable[Entry], new: Iterable[E], claims: Claims, *, as_one: bool = False) -> list[E]:
    """Returns the new saves with their lines. With `as_one`, all are of one series and source, and no line is new."""
    known, new = list(known), sorted(new, key=lambda save: (save.file_time, save.step or 0))
    placer = _Placer(known, claims, as_one)
    originals = {_weights(save) for save in itertools.chain[Entry](known, new) if _may_have_an_alias(save)}
    aliases = {s.folder for s in new if _weights(s) in originals and not naming.is_numbered_as_a_run(s.series)}
    placed = [placer.place(save) for save in new if save.folder not in aliases]
    # A trainer may write the other name first.
    twins = [save for save in itertools.chain[Entry](known, placed) if aliases and _may_have_an_alias(save)]
    return placed + [placer.as_alias(save, twins) or placer.place(save) for save in new if save.folder in aliases]


def line_name(save: Save, generation: int) -> str:
    """It is the same whichever of a line's saves is sent first, and whoever makes the plan."""
    return f"{save.series}@{fingerprint([save.series, save.sources, generation])[:6]}"


def goes_back(save: Save, latest: Save) -> bool:
    """A name may be saved several times in one epoch, but no training comes to the same step twice."""
    if save.step is None or latest.step is None:
        return False
    is_exact = save.counts == "steps" or (save.counts is None and "#" in save.series and save.name == latest.name)
    return save.step < latest.step or (save.step == latest.step and is_exact)


class _Placer:
    """Takes the new saves in the order of their file times."""

    def __init__(self, known: Sequence[Entry], claims: Claims, as_one: bool) -> None:
        self._claims, self._as_one = claims, as_one
        self._lines: dict[str, _Line] = {}
        self._by_series: dict[str, dict[str, _Line]] = defaultdict(dict)
        self._unseen: list[tuple[float, int, Entry]] = []
        self._count = itertools.count()
        for entry in known:
            self._add(entry).stored += [entry] * (not entry.is_alias)

    def place(self, save: E) -> E:
        while self._unseen and self._unseen[0][0] < save.file_time:
            found = heapq.heappop(self._unseen)[2]
            seen_in = self._lines[found.line]
            seen_in.latest = max(seen_in.latest or found, found, key=lambda entry: entry.order)
        line, generation = self._continued_by(save)
        names = (line_name(save, number) for number in itertools.count(generation))
        name = line.name if line else next(name for name in names if self._is_free(name))
        began = line and line.began.get(generation)
        step = save.step if save.step is not None else line.top.step if line else 0
        sequence = max(save.order.sequence, self._first_free_sequence(save, line) if line else 0)
        order, began = Order(generation, step, sequence), min(save.file_time, save.horizon) if began is None else began
        self._add(placed := save.replace(line=name, order=order, generation_began_at=began))
        return placed

    def as_alias(self, save: E, others: Sequence[Entry]) -> E | None:
        """Returns it in the line of the save that has its weights, with that one's step and metrics."""
        alike = (e for e in others if _weights(e) == _weights(save) and save.step in (None, e.step))
        if not (twin := max((e for e in alike if self._is_ours(e, save)), key=lambda e: e.saved_at, default=None)):
            return None
        if twin.sample_hash == save.sample_hash:
            # A copy goes behind its original, which is then sent first, and may save it the upload.
            order = twin.order._replace(sequence=twin.order.sequence - 1)
        else:
            before = (e for e in self._lines[twin.line].members if e.file_time <= save.file_time)
            order = max([twin.order, *(e.order for e in before)])._replace(sequence=save.order.sequence)
        shared = {key: getattr(twin, key) for key in ("line", "step", "counts", "generation_began_at")}
        return save.replace(**shared, order=order, is_alias=True, metrics=twin.metrics | save.metrics)

    def _continued_by(self, save: Entry) -> tuple[_Line | None, int]:
        """The line that it continues, if any, and its generation."""
        if not (line := self._likeliest_line(save)):
            return None, 0
        latest = line.latest
        generation = max((g for g, time in line.began.items() if time <= save.file_time), default=min(line.began))
        if save.folder in self._claims.copied or save.file_time > save.horizon + _SKEW:
            generation = latest.order.generation if latest else min(line.began)
        else:
            generation = max(generation, latest.order.generation if latest else 0)
            is_behind = latest and latest.order.generation == generation and goes_back(save, latest)
            if is_behind or line.has_other_weights_at(generation, save):
                passed = (e for e in line.members if e.order.generation == generation and not e.is_alias)
                is_a_fork = not self._as_one and any(e.may_be_good and goes_back(save, e) for e in passed)
                return None if is_a_fork else line, generation + 1
        return (None, generation + 1) if self._was_overtaken(save, line) else (line, generation)

    def _likeliest_line(self, save: Entry) -> _Line | None:
        """Of the source's own lines, or else of those that it took over, the last that had begun by then."""
        lines = [*self._lines.values()] if self._as_one else self._that_admit(save)
        own = [line for line in lines if self._as_one or not line.sources.isdisjoint(save.sources)]
        if len(choice := [*own, *(line for line in lines if line.is_taken_over)]) > 1:
            alive = [line for line in own if any(not entry.removed_at for entry in reversed(line.members))]
            choice = alive or choice
        choice.sort(key=lambda line: min(line.began.values()))
        if begun := [line for line in choice if min(line.began.values()) <= save.file_time]:
            # A run that was copied over another may have begun before it.
            return max(reversed(begun), key=lambda line: min(line.began) if line in own else 0)
        # What was saved before a source forked is not of the fork.
        return next((line for line in choice if self._as_one or line not in own or not min(line.began)), None)

    def _is_free(self, name: str) -> bool:
        """A final model may have been sent before the save whose line it is in."""
        return name not in self._lines or all(entry.is_alias for entry in self._lines[name].members)

    def _that_admit(self, save: Entry) -> list[_Line]:
        lines = [line for line in self._by_series[save.series].values() if line.admits(save)]
        return [line for line in lines if save.tag and save.tag in line.steps_by_tag] or lines

    def _was_overtaken(self, save: Entry, line: _Line) -> bool:
        """Whether another source has gone on from where this one stood, so that the two have forked."""
        if self._as_one or line.sources.issubset(save.sources):
            return False
        base = max((e for e in line.stored if self._is_ours(e, save)), key=lambda e: e.order, default=None)
        if not base or goes_back(save, base):
            return False
        ahead = [entry for entry in line.stored if entry.order > base.order and entry.may_be_good]
        # A job that moved on may have left saves behind that it had not sent.
        is_left_over = base.sources == save.sources and all(save.file_time < entry.horizon for entry in ahead)
        return bool(ahead) and not (is_left_over and (save.step or 0) <= line.top.step)

    def _first_free_sequence(self, save: Entry, line: _Line) -> int:
        """An overwritten name is newer than it was, even if that was on a disk whose clock is ahead of this one."""
        others = (e for e in line.stored if e.written_at or e.sources != save.sources) if save.step is None else ()
        return max((entry.order.sequence + 1 for entry in others if entry.name == save.name), default=0)

    def _is_ours(self, entry: Entry, save: Entry) -> bool:
        return entry.digest in self._claims.held or not set(entry.sources).isdisjoint(save.sources)

    def _add(self, entry: Entry) -> _Line:
        line = self._lines.get(entry.line) or self._lines.setdefault(entry.line, _Line(entry.line))
        line.members.append(entry)
        line.sources.update(entry.sources or [""])
        line.began.setdefault(entry.order.generation, entry.generation_began_at)
        line.is_taken_over |= entry.digest in self._claims.held
        if not entry.is_alias:
            line.top, line.run_id = max(line.top, entry.order), entry.run_id or line.run_id
            line.steps_by_tag[entry.tag].add(entry.step)
            if entry.weights_id and entry.step is not None:
                line.weights_at[entry.order.generation, entry.step] = entry.weights_id
            heapq.heappush(self._unseen, (entry.horizon, next(self._count), entry))
            for series in filter(None, [entry.series, self._claims.held.get(entry.digest)]):
                self._by_series[series][line.name] = line
        return line


def _weights(save: Save) -> str:
    return save.weights_id or save.sample_hash


def _may_have_an_alias(save: Save) -> bool:
    return bool(_weights(save)) and not save.is_alias and naming.is_numbered_as_a_run(save.series)
