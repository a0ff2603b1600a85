"""Which checkpoint `pull`, `resume` and `export` take: the first of those asked for that turns out to be good."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ckptsync.commands import selection
from ckptsync.errors import BadCheckpoint, NeedsPerson, Unreachable, UsageError
from ckptsync.model import lines, retention
from ckptsync.model.entry import Entry
from ckptsync.run import Run, Task, auditing, fetching, rules, verdicts

T = TypeVar("T")


@dataclass(frozen=True)
class Choice:
    """With nothing given, the newest."""

    name: str | None = None
    step: int | None = None
    best: bool = False
    resumable: bool = False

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
        run.store.transfers.warm_up()
        run.refresh()
        notes = selection.join_parts(run, task)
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
            except BadCheckpoint as error:
                passed_over[entry.folder] = error.cause
                run.log.warning("passed over", checkpoint=entry.name, reason=passed_over[entry.folder])
                # A prune may have replaced what was being fetched.
                if run.refresh().still_listed(entry) and isinstance(error, fetching.BadCopy):
                    with contextlib.suppress(NeedsPerson, Unreachable):
                        auditing.record_bad_copy(run, entry, error)
        first = next(iter(passed_over.values()))
        raise BadCheckpoint(f"{first}, and no good one of its line can take its place", "see `ckptsync list`")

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
        """Good or not, in order of preference. Another experiment never stands in for the latest."""
        entries, step = (among and among()) or selection.named(run, self.name), self.step
        if self.name is None and step is None and not self.best:
            entries = lines.of_one_run(entries, run.rules, resumable=self.resumable)
        if step is not None and not (entries := [entry for entry in entries if entry.step == step]):
            raise BadCheckpoint(f"{run.dest} has no checkpoint of step {step}; `ckptsync list` shows what it has.")
        if self.best:
            ranking = rules.with_flags(run.rules, run.settings)
            rules.check_metric(entries, ranking.metric)
            if not (ranking.metric and ranking.mode):
                raise UsageError("--best needs a metric; add --metric NAME --mode min|max.")
            if not (entries := retention.ranked(entries, ranking)):
                raise BadCheckpoint(f"No checkpoint in {run.dest} has a finite {ranking.metric}; choose one by --step.")
        if self.resumable and any(entry.has_optimizer for entry in entries):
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
            return f"Training cannot resume from {entry.name} ({entry.reason})"
        return None
