"""Whether a run is safe. `push`, `watch`, `status`, `runs`, the metrics and the alerts all ask `standing`.

A line is safe if its newest save is stored and good, and all that it keeps can be restored.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from ckptsync.errors import BadCheckpoint, Error, Unreachable
from ckptsync.model import lines
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger

ProblemKind = Literal[
    "stuck", "rejected", "suspect", "damaged", "gone", "marked bad", "incomplete", "unsent", "pending", "unverified",
    "waiting", "saved later", "in parts", "empty",
]  # fmt: skip
"""The gravest first. From `waiting` on, a push that has ended has done all that it could."""
_KINDS = get_args(ProblemKind)
_WORDS: dict[ProblemKind, tuple[str, str]] = {
    "stuck": ("{name} cannot be sent or checked", ""),
    "rejected": ("{name} is rejected", "{back}"),
    "suspect": ("{name} is suspect", "{back}; {accept}"),
    "damaged": ("{name} cannot be restored", "push it again from a machine that has it, or mark it bad"),
    "gone": ("{name} is no longer stored", "if it is still on a disk, push it by name"),
    "marked bad": ("{name} is marked bad", "`ckptsync list` shows the good ones, if any"),
    "incomplete": ("{name} is not complete", "push again once it is"),
    "unsent": ("{name} is not stored yet", "send it with `ckptsync push`"),
    "pending": ("{name} is pending", "push it again, or run `ckptsync verify`"),
    "unverified": ("{name} is intact but not verified", ""),
    "waiting": ("{name} is not stored yet", "send it with `ckptsync push`"),
    "saved later": ("{name} was saved later, and is not stored yet", "send it with `ckptsync push`"),
    "in parts": ("{name} is stored only in parts", "push it from the other nodes"),
    "empty": ("no good checkpoint yet", "send one with `ckptsync push`"),
}


@dataclass(frozen=True)
class Problem:
    """One reason why a run is not safe."""

    kind: ProblemKind
    name: str = ""
    """The checkpoint's."""
    reason: str | None = None
    since: float | None = None
    """When it began to wait, for what may pass by itself."""

    @property
    def headline(self) -> str:
        return _WORDS[self.kind][0].format(name=self.name)

    @property
    def cause(self) -> str:
        return f"{self.headline}: {self.reason.rstrip('.')}" if self.reason else self.headline

    def remedy(self, dest: str) -> str:
        return _WORDS[self.kind][1].format(back=going_back(dest), accept=accepting(dest, self.name))

    @property
    def fails_a_push(self) -> bool:
        return _KINDS.index(self.kind) < _KINDS.index("waiting")

    def as_error(self, dest: str) -> Error:
        if self.kind in ("stuck", "unverified"):
            # Their reasons end with a remedy of their own.
            return BadCheckpoint(f"{self.cause}." if self.kind == "unverified" else self.reason or "")
        return (Unreachable if self.kind == "unsent" else BadCheckpoint)(self.cause, self.remedy(dest))


@dataclass(frozen=True)
class SourceView:
    """What a source adds to the ledger's picture."""

    lines: tuple[str, ...] = ()
    """The stored lines that it has saves of."""
    unstored: tuple[Problem, ...] = ()
    """For each of its series whose newest save is not stored, why not."""
    require: str = "intact"


def going_back(dest: str, fallback: str | None = None) -> str:
    """Saves after a `fallback` count as good until they are marked."""
    resume = f"`{shlex.join(['ckptsync', 'resume', dest, 'FOLDER'])}`"
    if not fallback:
        return f"to go back to the last good one, stop the job and run {resume}"
    mark = shlex.join(["ckptsync", "mark", dest, fallback, "last-good"])
    return f"to go back, stop the job and run `{mark}` and {resume}"


def accepting(dest: str, name: str, purpose: str = "to accept it") -> str:
    return f"{purpose}, run `{shlex.join(['ckptsync', 'mark', dest, name, 'ok'])}`"


def standing(ledger: Ledger, source: SourceView | None = None, *, all_lines: bool = False) -> list[Problem]:
    """The problems of a source's lines, or of all lines if there is no source. With none, the run is safe."""
    listed = lines.by_line(ledger.listed())
    view, names = source or SourceView(), [*listed] if all_lines or not source else []
    ours = dict.fromkeys([*names, *view.lines])
    known = lines.by_line(entry for entry in ledger.checkpoints.values() if entry.line in ours)
    ended, good = lines.ended(listed), [e for name in ours for e in listed.get(name, ()) if e.good]
    problems = list(view.unstored)
    for name in ours:
        if name in listed:
            problems += _of_a_line(known[name], has_ended=name in ended)
        elif not (name in known and (good or known[name][0].rolled_back)):
            problems.append(Problem("gone", known[name][0].name if name in known else name))
    for part in ledger.parts.values():
        head = next(iter(listed.get(part.line, ())), None)
        if part.order[:2] > head.order[:2] if head else all(part.saved_at > entry.saved_at for entry in good):
            problems.append(Problem("in parts", part.name, since=part.found_at))
    if not good:
        problems.append(Problem("empty"))
    elif view.require == "verified" and (newest := lines.of_one_run(good)[0]).status != "verified":
        problems.append(Problem("unverified", newest.name, newest.reason))
    return sorted(problems, key=lambda problem: _KINDS.index(problem.kind))


def problem_of(entry: Entry) -> Problem | None:
    """Why one stored checkpoint is not good, if it is not."""
    if entry.mark == "bad":
        return Problem("marked bad", entry.name)
    if entry.status in ("rejected", "suspect"):
        return Problem("rejected" if entry.bad else "suspect", entry.name, entry.reason)
    if entry.damaged:
        return Problem("damaged", entry.name, entry.reason)
    return None if entry.good else Problem("pending", entry.name, entry.reason, entry.found_at)


def _of_a_line(entries: Sequence[Entry], *, has_ended: bool) -> Iterator[Problem]:
    """`entries` has its tombstones too, since removing a bad save does not make a good one follow it."""
    heads: dict[str, Entry] = {}
    # Two writers may list one save at once, and one good copy is enough.
    proved = {(entry.name, entry.step, entry.digest) for entry in entries if entry.good and not entry.removed_at}
    for entry in entries:
        is_unchecked = entry.status == "pending" and not (entry.bad or entry.damaged)
        if (entry.bad and entry.rolled_back) or (is_unchecked and (entry.name, entry.step, entry.digest) in proved):
            continue
        if not entry.removed_at or (entry.bad and not entry.deleted):
            is_head = heads.setdefault(entry.series if entry.is_alias else "", entry) is entry and not has_ended
            if (is_head or (entry.damaged and not entry.bad)) and (problem := problem_of(entry)):
                yield problem
