"""Gathers the summaries that a checkpoint is compared with: from the store, or by scanning those before it."""

import bisect
import contextlib
import itertools
import operator
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ckptsync.checks.scan import scan
from ckptsync.errors import NeedsPerson
from ckptsync.model import health, lines, retention
from ckptsync.model.comparison import Summarised
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.health import Assessment
from ckptsync.model.manifest import MAY_BE_WEIGHTS, Order
from ckptsync.model.record import FORMAT, Damaged, fingerprint
from ckptsync.model.summary import Summary
from ckptsync.run import auditing, download
from ckptsync.run.run import Run, Task
from ckptsync.source.candidate import Files
from ckptsync.util import state

_order = operator.attrgetter("order")
_MOST_DOWNLOADS = 3
_MOST_SAVES, _FEWEST_SAVES, _MOST_BYTES = 64, 4, 200 * 10**9
"""How much of a backlog is scanned for one verdict."""


@dataclass(frozen=True)
class Backlog:
    """What this machine has of a run's other checkpoints."""

    unsent: Sequence[Entry] = ()
    files_of: Callable[[Entry], Files | None] = lambda _: None
    """A checkpoint's local files, for a stored one too."""


NO_BACKLOG = Backlog()


class Predecessors:
    """The checkpoints that came before one in its line. Each is summarised when it is first needed."""

    def __init__(self, run: Run, task: Task, entry: Entry, stored: Iterable[Entry], backlog: Backlog) -> None:
        self._run, self._task, self._backlog, self._rules = run, task, backlog, run.rules
        line, beside = list[Entry](), list[Entry]()
        for other in itertools.chain(stored, backlog.unsent):
            if other.folder != entry.folder and not (other.is_alias or other.bad):
                (line if other.line == entry.line else beside).append(other)
        self._own, self._entry = entry, _beside_its_run(entry, line, beside)
        line = [e for e in beside if e.line == self._entry.line] if self._entry is not entry else line
        line = sorted([*_before_the_fork(entry, line, beside), *line], key=_order)
        at = bisect.bisect_left(line, self._entry.order, key=_order)
        self._earlier, self._later = line[:at], line[at:]
        self._summaries: dict[str, Summary | None] = {}

    @cached_property
    def _others(self) -> list[Entry]:
        """What the guard judges by."""
        others = [*self._run.ledger.checkpoints.values(), *self._backlog.unsent] if self._rules.guard else []
        return retention.presumed_good(others)

    @cached_property
    def _removed(self) -> list[Entry]:
        """The tombstones of the saves before it, which still have their losses."""
        removed = (e for e in self._run.ledger.checkpoints.values() if e.removed_at and not e.is_alias)
        return [e for e in removed if e.line == self._entry.line and e.order < self._entry.order]

    def assess(self, summary: Summary) -> Assessment:
        """Compares the checkpoint with the last good one, which may itself have to be found first."""
        entry, new = self._entry, Summarised(self._entry, summary)
        # What format 1 could not scan may be in a format that is scanned now.
        trusted = (e for e in reversed(self._earlier) if e.checked_at and e.is_trusted)
        anchors = [*itertools.islice((e for e in trusted if e.scanned != "none" or not summary.rows), _MOST_DOWNLOADS)]
        anchors = anchors or [*filter(None, [self._next_good_instead()])]
        good = next(self._summarised(anchors), None)
        unread = anchors[0] if anchors and not (good and good.entry.folder == anchors[0].folder) else None
        if unread and not (ledger := self._run.refresh()).still_listed(unread):
            # Another writer has just pruned it, and has put a later one in its place.
            return Predecessors(self._run, self._task, self._own, ledger.listed(), self._backlog).assess(summary)
        at = bisect.bisect_right(self._earlier, anchors[0].order, key=_order) if anchors else 0
        held = [e for e in self._earlier[at:] if e.status == "suspect"]
        unjudged = [e for e in self._earlier[at:] if e.status == "pending"] if self._rules.health != "off" else []
        if held:
            unjudged = [entry for entry in unjudged if not any(s.was_compared_across(entry) for s in held)]
        suspect = next(self._summarised([e for e in held if e.checked_at][-1:]), None)
        known = [*self._removed, *self._earlier[:at][-health.LOOKED_BACK :], *held]
        found = self._follow(good and self._with_history(good), self._scannable(unjudged), new, known, suspect)
        if self._own.line != entry.line or (good and good.entry.line != entry.line):
            # It was set beside another line's checkpoint, which is not this line's to keep.
            return found._replace(health=found.health.replace(troubles=()))
        return health.without_a_comparison(found, entry, unread) if unread and not entry.is_trusted else found

    def _next_good_instead(self) -> Entry | None:
        """The newest is judged first, and its prune may have removed all the good ones before this one."""
        had_one = any(entry.good for entry in self._removed)
        return next((e for e in self._later if e.is_trusted and e.scanned != "none"), None) if had_one else None

    def diverged(self) -> str | None:
        """Why the guard rejects the checkpoint, if it does. An alias is judged by the save whose weights it has."""
        entry, rules = self._own, self._rules
        twins = (e for e in self._others if entry.is_alias and not e.is_alias and e.line == entry.line)
        twin = next((other for other in twins if other.step == entry.step), None)
        why = retention.diverged(twin or entry, self._others, rules)
        return f"its weights are those of {twin.name}, and {why}" if twin and why else why

    def _with_history(self, point: Summarised) -> Summarised:
        """A checkpoint that was pushed by itself, or by an earlier release, has none until it is given one."""
        if point.summary.history:
            return point
        before = [e for e in self._earlier if e.order < point.entry.order and not e.suspect]
        at_hand = itertools.islice((e for e in reversed(before) if e.weights_hash or self._backlog.files_of(e)), 2)
        *_, last = health.follow(None, [*self._summarised([*at_hand][::-1]), point])
        return point._replace(summary=last.summary)

    def _follow(
        self,
        good: Summarised | None,
        unjudged: Sequence[Entry],
        new: Summarised,
        known: Sequence[Entry],
        suspect: Summarised | None,
    ) -> Assessment:
        """Of a long backlog it scans the newest and as many of the rest, and then closes in on each trouble's start."""
        half = max(_FEWEST_SAVES, min(_MOST_SAVES, _MOST_BYTES // max(1, self._entry.bytes))) // 2
        older = unjudged[:-half]
        # With a power of two, the verdicts on its other saves scan the same ones.
        chosen = {
            e.folder: e for e in (*older[:: 1 << (max(len(older) - 1, 0) // half).bit_length()], *unjudged[-half:])
        }
        while True:
            later = [*self._summarised(sorted(chosen.values(), key=_order)), new]
            *_, last = health.follow(good, later, self._rules.health or "hold", known=known, suspect=suspect)
            befores = [trouble.before for trouble in last.health.troubles if not trouble.is_quiet]
            afters = ([entry for entry in unjudged if entry.order > before] for before in befores)
            gaps = (list(itertools.takewhile(lambda entry: entry.folder not in chosen, after)) for after in afters)
            if not (skipped := next(filter(None, gaps), None)):
                return last
            middle = skipped[len(skipped) // 2]
            chosen[middle.folder] = middle

    def _scannable(self, entries: list[Entry]) -> list[Entry]:
        """Those that are on this disk, and the newest few that a node which died has left in the store."""
        if self._rules.guard:
            entries = [entry for entry in entries if not retention.diverged(entry, self._others, self._rules)]
        far = [e.folder for e in entries if e.digest and not self._backlog.files_of(e)]
        too_far = set(far[:-_MOST_DOWNLOADS])
        return [entry for entry in entries if entry.folder not in too_far] if too_far else entries

    def _summarised(self, entries: Iterable[Entry]) -> Iterator[Summarised]:
        return (Summarised(entry, summary) for entry in entries if (summary := self._summary(entry)))

    def _summary(self, entry: Entry) -> Summary | None:
        if entry.folder not in self._summaries:
            self._summaries[entry.folder] = self._stored(entry) or self._of_local_files(entry) or self._fetched(entry)
        return self._summaries[entry.folder]

    def _stored(self, entry: Entry) -> Summary | None:
        with contextlib.suppress(Damaged):
            return self._run.store.document(Summary, entry.summary_path) if entry.weights_hash else None
        return None

    def _of_local_files(self, entry: Entry) -> Summary | None:
        if not (files := self._backlog.files_of(entry)):
            return None
        # The verdicts on a backlog each go through the same checkpoints.
        cached = state.home() / "summaries" / f"{fingerprint([str(files.folder), dict(files.stats), FORMAT])}.json"
        with contextlib.suppress(ValueError):
            if fields := state.load(cached):
                return Summary.model_validate(fields)
        summary = self._scan(entry, files.folder, list(files.stats))
        if not files.is_unchanged():
            return None
        if summary:
            state.save(cached, summary.as_json())
            state.keep_latest(cached.parent, 2 * _MOST_SAVES)
        return summary

    def _fetched(self, entry: Entry) -> Summary | None:
        """The last resort for a stored checkpoint with no summary: one that is pending, or is of format 1."""
        if isinstance(entry, Unsent) or entry.damaged:
            return None
        if entry.scanned == "none" and entry.checked_at:
            return Summary()
        try:
            with self._run.scratch_folder() as folder:
                weights = self._run.store.manifest(entry).files_with(*MAY_BE_WEIGHTS, "state", None)
                if shutil.disk_usage(folder).free > 3 * sum(payload.bytes for payload in weights.values()):
                    download.fetch(self._run, self._task, entry, weights, folder)
                    return self._scan(entry, folder, list(weights))
        except Damaged as damage:
            with contextlib.suppress(NeedsPerson):
                auditing.record_bad_copy(self._run, entry, damage)
        return None

    def _scan(self, entry: Entry, folder: Path, files: Sequence[str]) -> Summary | None:
        self._task.begin("checking", entry.name)
        return scan(folder, files, self._task.cancel, python=self._run.settings.check_python).summary


def _beside_its_run(entry: Entry, line: Sequence[Entry], others: Sequence[Entry]) -> Entry:
    """Returns the first `best.pt`, final model or export as if it were of the line that it came from."""
    if entry.is_alias or not others or any(other.order < entry.order for other in line):
        return entry
    before = (e for e in others if e.saved_at <= entry.saved_at and (entry.step is None or e.order.step <= entry.step))
    mains = (e for e in before if "#" in e.series and lines.goes_with(entry, e))
    if not (main := next(iter(lines.newest_first(mains)), None)):
        return entry
    order = Order(main.order.generation, entry.step or main.order.step, main.order.sequence + 1)
    return entry.replace(line=main.line, order=order)


def _before_the_fork(entry: Entry, line: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    """Until a line that went back has a good checkpoint, those of the same model that it went back from stand in."""
    if not entry.order.generation or any(other.is_trusted for other in line):
        return []
    alike = (
        e for e in others if (e.series, e.sources, e.names_hash) == (entry.series, entry.sources, entry.names_hash)
    )
    return [e for e in alike if e.is_trusted and e.order < entry.order and 0.9 < e.bytes / entry.bytes < 1.1]
