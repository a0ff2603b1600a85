"""Lines: sequences of saves in which each continues the one before. `placing.py` gives a save its line.

Order and retention are for each line by itself, so one experiment cannot remove another.
"""

import heapq
import operator
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ckptsync.model import naming
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.manifest import Save


def by_line(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The line that was saved to last comes first, and the newest first in each."""
    found: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=operator.attrgetter("order", "found_at", "folder"), reverse=True):
        found[entry.line].append(entry)
    return dict(sorted(found.items(), key=lambda line: (line[1][0].saved_at, line[1][0].order), reverse=True))


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for line in by_line(entries).values() for entry in line]


def group_of(save: Save, rules: Rules) -> str:
    """What the rules are applied to: its line, unless --group-by puts several lines together."""
    coarser = {"none": "*", "folder": posixpath.dirname(save.series) or ".", "model": save.names_hash}
    return coarser.get(rules.group_by or "") or save.line


def ended(lines: Mapping[str, Sequence[Entry]]) -> set[str]:
    """The lines whose series has since been started again, with success, at the same path on the same machine."""
    starts: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name, line in lines.items():
        if good := next((entry for entry in line if entry.good and not entry.is_alias), None):
            for site in (*good.sites, *good.sources):
                starts[good.series, site][name] = good.generation_began_at

    def has_ended(newest: Entry) -> bool:
        others = (start for site in (*newest.sites, *newest.sources) for start in starts[newest.series, site].items())
        return any(name != newest.line and began_at > newest.file_time for name, began_at in others)

    return {name for name, line in lines.items() if has_ended(_newest_of_its_series(line))}


def goes_with(side: Save, main: Save) -> bool:
    """Whether a save of another line is this one's run under another name: its `best.pt`, final model or export."""
    is_near = f"{posixpath.dirname(main.series)}/".startswith(f"{posixpath.dirname(side.series)}/".lstrip("/"))
    is_lesser = not naming.is_numbered_as_a_run(side.series) or (main.has_optimizer and not side.has_optimizer)
    return side.series != main.series and is_near and _have_one_source(side, main) and is_lesser


def are_one_run(one: Save, other: Save) -> bool:
    return goes_with(one, other) or goes_with(other, one)


def of_one_run(entries: Iterable[Entry], rules: Rules | None = None, *, resumable: bool = False) -> list[Entry]:
    """The latest line, with those that go with it. The furthest in training comes first.

    With `resumable`, a line that has no optimizer state gives way to one of the same source that has.
    """
    lines = list(by_line(entries).values())
    if len(lines) < 2 or (rules and rules.group_by == "none"):
        return [entry for line in lines for entry in line]
    if resumable:
        beside = (line for line in lines if _have_one_source(line[0], lines[0][0]))
        lines = [line for line in beside if any(entry.has_optimizer for entry in line)] or lines
    heads = [_newest_of_its_series(line) for line in lines]
    mains = (head for head in heads if goes_with(heads[0], head) and not goes_with(head, heads[0]))
    main = next(mains, heads[0])
    own = lines[heads.index(main)]
    # What was saved before this run began is of the run before it.
    began = min(entry.generation_began_at for entry in own) if "#" in main.series else 0
    sides = [line for line, head in zip(lines, heads, strict=True) if goes_with(head, main) and head.file_time >= began]

    def progress(entry: Entry) -> tuple[int, float]:
        before = (other.order.step for other in own if other.saved_at <= entry.saved_at)
        is_placed = entry.step is not None or entry.line == main.line
        return entry.order.step if is_placed else next(before, 0), entry.saved_at

    return list(heapq.merge(own, *sides, key=progress, reverse=True))


def run_by_run(entries: Collection[Entry]) -> list[Entry]:
    """All of them, with each line's `best.pt`, final model and exports in their places among its saves."""
    found: dict[str, Entry] = {}
    while left := [entry for entry in entries if entry.folder not in found]:
        found |= {entry.folder: entry for entry in of_one_run(left)}
    return list(found.values())


def apart(entries: Iterable[Entry], rules: Rules) -> list[Entry]:
    """The newest of each line that is kept by itself, without those that only go with another. The latest first."""
    groups = {group_of(line[0], rules): _newest_of_its_series(line) for line in reversed(by_line(entries).values())}
    heads = sorted(groups.values(), key=lambda head: head.saved_at, reverse=True)
    found: list[Entry] = []
    for head in sorted(heads, key=lambda e: (not naming.is_numbered_as_a_run(e.series), not e.has_optimizer)):
        if not any(are_one_run(head, main) for main in found):
            found.append(head)
    return [head for head in heads if head in found]


def note_on(entries: Iterable[Entry], rules: Rules) -> str | None:
    """Says that there is more than one line, if there is."""
    if len(heads := apart(entries, rules)) < 2:
        return None
    names = ", ".join(head.name for head in heads[:3]) + ", …" * (len(heads) > 3)
    return f"there are {len(heads):,} lines of checkpoints, which end with {names}; the rules apply to each by itself"


def _have_one_source(one: Save, other: Save) -> bool:
    """Format 1 did not record any."""
    return not (one.sources and other.sources and set(one.sources).isdisjoint(other.sources))


def _newest_of_its_series(line: Sequence[Entry]) -> Entry:
    return next((entry for entry in line if not entry.is_alias), line[0])
