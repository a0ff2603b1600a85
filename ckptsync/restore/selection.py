"""Finds the run and the checkpoints that a command is about, and the first of them that turns out to be good."""

import contextlib
import shlex
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckptsync.config import Settings, sweeps
from ckptsync.errors import BadCheckpoint, NeedsPerson, NoCheckpoint, Unreachable, UsageError
from ckptsync.model import lines, restarts, retention
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry
from ckptsync.model.restarts import Point
from ckptsync.multinode import join, parts
from ckptsync.restore.staging import LostItsTurn
from ckptsync.run import Run, Task, auditing, download, rules, verdicts
from ckptsync.source import foreign
from ckptsync.source.discover import names
from ckptsync.util import text

T = TypeVar("T")


class IsParent(UsageError):
    """It must not pass for a run with no checkpoint, from which a job would start anew."""

    def __init__(self, dest: Destination, runs: Sequence[Destination]) -> None:
        some = text.some_of(runs, 20)
        super().__init__(f"{dest} is not one run, but the parent of these: {some}; choose one of them.")
        self.runs = runs


def check_is_empty(run: Run) -> None:
    """For a run whose ledger lists nothing. Raises unless there really is nothing."""
    run.backend.check_visible()
    if run.backend.exists and not (run.ledger.checkpoints or run.ledger.parts) and (runs := run.journal.runs_below()):
        raise IsParent(run.dest, runs)


def check_is_apart(run: Run, folder: Path) -> None:
    """For a folder that checkpoints are fetched into, from which other files may be moved away."""
    if run.dest.lies_in(folder):
        raise UsageError(f"{run.dest} lies inside {folder}, where it would be taken for local saves; keep them apart.")


def notes_on(run: Run) -> list[str]:
    """A push that forgot `{name}` makes a sweep's parent a run, which then no longer stands for the others."""
    note = f"{run.dest} is a run itself, so it does not cover the runs below it; '{run.dest}/{{name}}' does"
    return [note] if run.journal.is_known_parent() else []


def one_run(settings: Settings, *, sets_rules: bool = False) -> Run:
    """Raises if DEST has `{name}` in it."""
    if not settings.dest.is_sweep:
        return Run(settings, sets_rules=sets_rules)
    if runs := _stored_runs(settings):
        raise IsParent(settings.dest, runs)
    if settings.source:
        raise NoCheckpoint(f"{settings.dest} has no run yet; send one with `ckptsync push`.")
    raise UsageError(f"No run is known for {settings.dest}; put a run's own name in place of {{name}}.")


def all_runs(settings: Settings) -> list[Run]:
    """The run that DEST is, or those that it stands for."""
    try:
        run = one_run(settings)
        if not run.refresh().listed():
            check_is_empty(run)
    except IsParent as parent:
        return [Run(settings.model_copy(update={"dest": dest})) for dest in parent.runs]
    return [run]


def read_all(settings: Settings, dests: Sequence[Destination]) -> list[Run]:
    """These runs, with their ledgers."""
    runs = [Run(settings.model_copy(update={"dest": dest, "source": None})) for dest in dests]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Run.refresh, runs))
    return runs


def _stored_runs(sweep: Settings) -> list[Destination]:
    # Someone's other repos may have such names too, so only the sweep's own folders can say which are meant.
    if not (parent := sweep.dest.parent):
        return [run.dest for run in sweeps.expanded([sweep])]
    run = Run(sweep.model_copy(update={"dest": parent}))
    run.refresh()
    run.backend.check_visible()
    return [dest for dest in (run.journal.runs_below() if run.backend.exists else ()) if sweep.dest.covers(dest)]


def join_parts(run: Run, task: Task) -> list[str]:
    """Joins the parts that are all there. Returns a note on each checkpoint for which that fails."""
    try:
        causes = {part.name: str(problem) for part, problem in join.join_all(run, task)}
    except NeedsPerson as error:
        # A token that can only read is still good for the checkpoints that are listed.
        if not run.ledger.listed():
            raise
        causes = {entry.name: str(error) for entry in join.unjoined(run)}
    for name, cause in causes.items():
        run.log.warning("passed over", checkpoint=name, reason=cause)
    return [f"the parts of {name} could not be joined: {cause.rstrip('.')}" for name, cause in causes.items()]


def listed(run: Run) -> list[Entry]:
    """Returns the run's checkpoints, newest first. Raises if there are none."""
    if entries := run.ledger.listed():
        return entries
    if unjoined := join.unjoined(run):
        raise BadCheckpoint(f"{unjoined[0].name} is stored in parts that are not joined; run `ckptsync prune`.")
    check_is_empty(run)
    if waiting := parts.waiting(run.ledger):
        raise NoCheckpoint(f"{run.dest} holds no checkpoint, only parts of {waiting[0].name}: {waiting[0].reason}.")
    if not _foreign_weights(run):
        raise none_in(run)
    # They may be those of the run's first checkpoint, which has arrived since the ledger was read.
    if entries := run.refresh().listed():
        return entries
    raise _foreign_weights(run) or none_in(run)


def _foreign_weights(run: Run) -> BadCheckpoint | None:
    """Exit 3 lets a job start from scratch, so it is not given for a place where another tool has put some."""
    is_unused = run.backend.exists and not (
        run.ledger.checkpoints or run.ledger.closed_parts or run.journal.was_interrupted
    )
    files = {
        p: file for p, file in (run.backend.list("") if is_unused else {}).items() if not p.startswith(".ckptsync/")
    }
    weights = [path for path, file in files.items() if foreign.may_be_weights(path, file.bytes)]
    # Some publish each checkpoint as a branch.
    refs = run.journal.other_refs() if is_unused and not run.dest.prefix else ()
    if not (path := next(iter([*sorted(weights, key=lambda path: not names.is_weights(path)), *refs]), None)):
        return None
    return BadCheckpoint(
        f"{run.dest} may hold weights that ckptsync did not store, such as in {path}",
        "take them over with `ckptsync adopt`, or give DEST a place of its own for a new run",
    )


def none_in(run: Run) -> NoCheckpoint:
    if not run.backend.exists:
        return NoCheckpoint(f"{run.dest} does not exist, so it holds no checkpoint; check its spelling.")
    return NoCheckpoint(f"{run.dest} holds no checkpoint; send one with `ckptsync push`.")


def named(run: Run, name: str | None) -> list[Entry]:
    """Returns those of that name, or else of that folder, line or digest, newest first. With no name, returns all."""
    entries = listed(run)
    if name is None:
        return entries
    wanted = name.rstrip("/")
    for matches in (
        lambda e: wanted == e.name,
        lambda e: wanted in e.also_named,
        lambda e: wanted in (e.folder, run.dest.path(e.place), e.line),
        lambda e: wanted == e.name.rpartition("/")[2] or (len(wanted) >= 8 and e.digest.startswith(wanted)),
    ):
        if found := list(filter(matches, entries)):
            return found
    raise BadCheckpoint(f"{run.dest} has no checkpoint named {wanted!r}; `ckptsync list` shows those that it has.")


def _way_to_have_it(run: Run, entry: Entry | None) -> str:
    """For a checkpoint that was asked for by name or step, and refused."""
    if entry and entry.bad:
        word = "keep" if entry.status == "rejected" else "clear"
        command = shlex.join(["ckptsync", "mark", str(run.dest), entry.folder, word])
        return f"to have it all the same, first run `{command}`"
    if entry and entry.damaged:
        return "push it again from a machine that has it"
    return (
        "leave out --require verified, or run `ckptsync verify`"
        if run.settings.require == "verified"
        else "choose another from `ckptsync list`"
    )


class Restart(NamedTuple):
    """What `watch` asks of `resume` when it starts its trainer again. Only the folder's own lines count then."""

    before: Point | None = None
    """Later saves are passed over, unless they have been found good."""
    is_strict: bool = False
    """Even those are."""
    is_a_rollback: bool = False
    """So are good ones whose loss had already left its range."""
    is_offline: bool = False

    def allows(self, entry: Entry) -> bool:
        if entry.bad or entry.suspect or (self.is_a_rollback and restarts.loss_had_left_its_range(entry.troubles)):
            return False
        return not self.before or Point.of(entry).is_before(self.before) or (entry.good and not self.is_strict)


@dataclass(frozen=True)
class Choice:
    """With nothing given, the newest."""

    name: str | None = None
    step: int | None = None
    best: bool = False
    resumable: bool = False
    restart: Restart | None = None

    def __post_init__(self) -> None:
        if isinstance(self.step, str):
            raise UsageError(f"The step {self.step!r} is text; give it as a number.")
        if (self.name is not None) + (self.step is not None) + self.best > 1:
            raise UsageError("--name, --step and --best each choose a checkpoint; give only one of them.")

    def use_first_good(
        self, run: Run, task: Task, use: Callable[[Entry, list[str]], T], among: Callable[[], list[Entry]] | None = None
    ) -> T:
        """`use` gets a checkpoint and notes on those passed over. If it raises `BadCheckpoint`, it gets the next.

        `among` returns the checkpoints to choose from, by default those that are listed.
        """
        run.backend.transfers.warm_up()
        run.refresh()
        notes = join_parts(run, task)
        passed_over: dict[str, str] = {}
        while left := [entry for entry in self._in_question(run, among) if entry.folder not in passed_over]:
            entry = left[0]
            try:
                # One who asks for a suspect by name or step may want to see whether to accept it.
                is_named = self.name is not None or self.step is not None
                is_meant = is_named and not (entry.suspect and any(other.good for other in left))
                if objection := self._objection(run, entry, is_meant=is_meant):
                    raise BadCheckpoint(objection)
                return use(entry, [*notes, *self._other_lines(run, entry), *passed_over.values()])
            except LostItsTurn:
                continue
            except BadCheckpoint as error:
                passed_over[entry.folder] = error.cause
                run.log.warning("passed over", checkpoint=entry.name, reason=error.cause)
                # A prune may have replaced what was being fetched.
                if run.refresh().still_listed(entry) and isinstance(error, download.BadCopy):
                    with contextlib.suppress(NeedsPerson, Unreachable):
                        auditing.record_bad_copy(run, entry, error)
        first = next(iter(passed_over.values()))
        if self.name is None and self.step is None:
            raise BadCheckpoint(f"{first}, and no good one of its line can take its place", "see `ckptsync list`")
        raise BadCheckpoint(first, _way_to_have_it(run, run.ledger.checkpoints.get(next(iter(passed_over)))))

    def checked(self, run: Run, task: Task, entry: Entry, scratch: Path) -> Entry:
        """Finishes the checks of one that is pending, which leaves its files in `scratch`. Raises unless it is good."""
        if entry.status != "pending":
            return entry
        verdict = verdicts.download_and_check(run, task, entry, scratch)
        try:
            entry = verdicts.record(run, entry, verdict)
        except (NeedsPerson, Unreachable):
            # The files are here and checked. A token that can only read, or a limit on commits, does not change that.
            entry = entry.with_verdict(verdict)
        if objection := self._objection(run, entry) or (not entry.good and f"{entry.name} cannot be checked"):
            shutil.rmtree(scratch)
            raise BadCheckpoint(objection)
        return entry

    def _other_lines(self, run: Run, entry: Entry) -> list[str]:
        """Returns a note that names them, if there are any."""
        heads, group = lines.apart(run.ledger.listed(), run.rules), lines.group_of(entry, run.rules)
        others = [e for e in heads if lines.group_of(e, run.rules) != group and not lines.are_one_run(e, entry)]
        if not others or self.name is not None:
            return []
        names = ", ".join(other.folder for other in others[:10]) + ", …" * (len(others) > 10)
        note = f"{entry.name} is of one of several lines; the others end with {names}, and `pull --name` fetches those"
        run.log.warning("other lines", checkpoint=entry.name, reason=note)
        return [note]

    def _in_question(self, run: Run, among: Callable[[], list[Entry]] | None) -> list[Entry]:
        """Good or not, in order of preference. Training never goes on from another experiment than the latest."""
        entries, step = (among and self.name is None and among()) or named(run, self.name), self.step
        if self.name is None and step is None and not self.best:
            usable = {entry.line for entry in entries if (self.resumable and not entry.mark) or not entry.bad}
            entries = [entry for entry in entries if entry.line in usable] or entries
            entries = lines.of_one_run(entries, run.rules, resumable=self.resumable)
        if step is not None and not (entries := [entry for entry in entries if entry.step == step]):
            raise BadCheckpoint(f"{run.dest} has no checkpoint of step {step}; `ckptsync list` shows what it has.")
        if self.best:
            ranking = rules.with_flags(run.ledger, run.settings)
            rules.check_metric(entries, ranking.metric)
            if not (ranking.metric and ranking.mode):
                raise UsageError("--best needs a metric; add --metric NAME --mode min|max.")
            if not (entries := retention.ranked(entries, ranking)):
                raise BadCheckpoint(f"No checkpoint in {run.dest} has a finite {ranking.metric}; choose one by --step.")
        # Whoever marks all of those bad means to go back to one that was slimmed.
        if self.resumable and any(entry.has_optimizer and entry.mark != "bad" for entry in entries):
            entries = [entry for entry in entries if entry.has_optimizer]
        return entries

    def _objection(self, run: Run, entry: Entry, *, is_meant: bool = False) -> str | None:
        """Why this checkpoint will not do, if it will not."""
        if entry.bad and not (is_meant and entry.mark == "keep"):
            return f"{entry.name} is " + ("marked bad" if entry.mark == "bad" else f"rejected ({entry.reason})")
        if entry.suspect and not (is_meant and run.settings.require == "intact"):
            return f"{entry.name} is suspect ({entry.reason})"
        if entry.status == "intact" and run.settings.require == "verified":
            return f"{entry.name} is only intact"
        if entry.good and self.resumable and entry.has_optimizer and not entry.resumable:
            return f"{entry.name} is not resumable ({entry.reason})"
        return None
