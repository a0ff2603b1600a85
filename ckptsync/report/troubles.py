"""Since when a line has been in trouble, and what the user can do about it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptsync.model import lines, retention
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Order
from ckptsync.model.standing import accepting, going_back
from ckptsync.results import Trouble


class Onset(NamedTuple):
    """Where an open trouble began."""

    before: Order | None
    name: str
    step: int | None
    reason: str
    fallback: str | None
    """As a command would name it."""
    is_held: bool
    """No good save has come since."""

    def as_trouble(self, remedy: str = "") -> Trouble:
        return Trouble(self.step, self.name, self.reason, self.fallback, remedy)


def onsets(line: Sequence[Entry]) -> list[Onset]:
    """For a line's entries, newest first. Its tombstones count, since removing a bad save does not undo it."""
    listed = [entry for entry in line if not entry.removed_at]
    fallbacks = {t.before: _unique_name(entry, listed) for entry, t in reversed([*retention.fallbacks(listed)])}
    good = next((entry for entry in listed if entry.good and not entry.is_alias), None)
    newest_good = good.order if good else ()
    found = [
        Onset(t.before, t.name, t.step, t.reason, fallbacks.get(t.before, t.last_good), newest_good <= t.before)
        for t in retention.troubles_of(listed)
        if not t.is_quiet
    ]
    # A rejected save is compared with none, and so carries no trouble.
    first = next((entry for entry in reversed(line) if entry.order > newest_good and _has_failed(entry)), None)
    if not first or any(onset.is_held and (onset.step or 0) <= (first.step or 0) for onset in found):
        return found
    before, fallback = (good.order, _unique_name(good, listed)) if good else (None, None)
    held = Onset(before, first.name, first.step, first.reason or "", fallback, is_held=True)
    return [*(onset for onset in found if not onset.is_held), held]


def _has_failed(entry: Entry) -> bool:
    """Whether its checks were against it, and no person has dealt with that."""
    return entry.status in ("suspect", "rejected") and not (entry.is_alias or entry.deleted or entry.mark == "bad")


def of_ledger(dest: str, ledger: Ledger) -> Iterator[tuple[str, Onset, Trouble]]:
    """Each open trouble, with its line."""
    for name, line in _troubled(ledger).items():
        for onset in onsets(line):
            fallback = onset.fallback
            ways = (
                [going_back(dest)] if onset.is_held else [going_back(dest, fallback), accepting(dest, fallback or "")]
            )
            yield name, onset, onset.as_trouble("; ".join(ways) if fallback else "")


def fallback_notes(dest: str, ledger: Ledger) -> dict[str, str]:
    """By folder, why each fallback is kept and how to let it go."""
    if not any(map(retention.troubles_of, _troubled(ledger, with_ended=True).values())):
        return {}
    decisions = retention.plan(ledger.listed(), ledger.rules)
    return {d.entry.folder: note for d in decisions if (note := fallback_note(dest, d, ledger))}


def fallback_note(dest: str, decision: retention.Decision, ledger: Ledger) -> str | None:
    if not (reason := next((reason for reason in decision.reasons if reason.startswith(retention.FALLBACK)), None)):
        return None
    line = [entry for entry in ledger.listed() if entry.line == decision.entry.line and not entry.is_alias]
    # While no later save is good, it can go only if a suspect is accepted.
    is_the_newest = not any(entry.good and entry.order > decision.entry.order for entry in line)
    meant = next((entry for entry in line if entry.suspect and is_the_newest), decision.entry)
    return f"{reason}; {accepting(dest, _unique_name(meant, line), 'to let it go')}"


def in_words(trouble: Trouble) -> str:
    since = trouble.since if trouble.since_step is None else f"step {trouble.since_step} ({trouble.since})"
    return f"since {since}: {trouble.reason}"


def _troubled(ledger: Ledger, *, with_ended: bool = False) -> dict[str, list[Entry]]:
    """The lines that may have an open trouble, with their tombstones."""
    names, settled = set(), set()
    for entry in ledger.listed():
        if entry.line not in settled and (entry.troubles or entry.status in ("suspect", "rejected")):
            names.add(entry.line)
        if entry.line not in settled and entry.good and not entry.is_alias:
            settled.add(entry.line)
    names -= lines.ended(lines.by_line(ledger.listed())) if names and not with_ended else set()
    return lines.by_line(entry for entry in ledger.checkpoints.values() if entry.line in names) if names else {}


def _unique_name(entry: Entry, listed: Sequence[Entry]) -> str:
    """A name that each save overwrites does not say which is meant."""
    return entry.folder if sum(other.name == entry.name for other in listed) > 1 and entry.digest else entry.name
