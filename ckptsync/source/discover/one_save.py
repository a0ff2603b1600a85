"""What belongs to one save though it lies apart: its other names, such as `last` and `best`, and its training state."""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ckptsync.model.destination import storable
from ckptsync.source import times
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.kinds import Kind
from ckptsync.source.ready.completeness import is_same_save


def without_links(founds: Sequence[Found]) -> list[Found]:
    """Of several names for the same files, the one with a number speaks for all."""
    ranked = sorted(founds, key=lambda found: (not found.is_numbered, not found.number, found.loose))
    paths = {found.name for found in founds}
    taken: set[FileStat] = set()
    kept: dict[str, Found] = {}
    for found in ranked:
        linked = found.files and not found.is_numbered and taken.issuperset(found.files.values())
        # NeMo saves a step that is among its best for a second time.
        repeated = (first := re.sub(r"-last(?=(\.ckpt)?$)", "", found.name)) != found.name and first in paths
        if not (linked or (repeated and found.is_numbered)):
            kept.setdefault(found.stat_hash, found)
            taken.update(found.files.values())
        if (original := kept.get(found.stat_hash, found)) is not found:
            _add_name(original, found)
    return list(kept.values())


def without_repeats(founds: Sequence[Found]) -> list[Found]:
    """A file with no number may be a second save of another's tensors, with other bytes around them."""
    lone = sorted((found for found in founds if found.is_one_file), key=lambda found: found.saved_at)
    numbered, originals, repeats = [found for found in lone if found.number], list[Found](), set()
    for found in sorted((found for found in lone if not found.number), key=lambda found: found.place.label == "best"):
        # Only the nearest in time are opened, so that the cost of a scan does not grow with the run.
        at = bisect.bisect(numbered, found.saved_at, key=lambda other: other.saved_at)
        near = [
            *numbered[max(0, at - 1) : at + 1],
            *(o for o in originals if o.base == found.base and found.place.label),
        ]
        if original := next((o for o in near if is_same_save(found.path(*found.files), o.path(*o.files))), None):
            _add_name(original, found)
            repeats.add(found.name)
        else:
            originals.append(found)
    return [found for found in founds if found.name not in repeats]


def _add_name(original: Found, other: Found) -> None:
    if other.is_one_file and not other.number and all(map(storable, other.name.split("/"))):
        original.also_named += (other.name, *other.also_named)


def join(checkpoints: Sequence[Found], strays: Sequence[Found]) -> tuple[list[Found], list[Found]]:
    """Returns the checkpoints with their state, and the strays that are of none."""
    joined, left = list(checkpoints), []
    by_home: dict[Path, list[int]] = defaultdict(list)
    for index, found in enumerate(checkpoints if strays else ()):
        if found.has_weights:
            by_home[_home(found)].append(index)
    for stray in strays:
        near = _nearest(_home(stray), by_home)
        owner = _of_its_step(stray, near, checkpoints) if stray.number else _newest(stray, near, checkpoints)
        if owner is not None and _takes(joined[owner], stray):
            joined[owner] = joined[owner].joined(stray, is_borrowed=not stray.number)
        else:
            left.append(stray)
    return joined, left


def _home(found: Found) -> Path:
    """The folder in which it lies beside other saves."""
    return (
        found.base if found.loose or (found.is_a_run and found.has_weights and not found.number) else found.base.parent
    )


def _nearest(home: Path, by_home: dict[Path, list[int]]) -> list[int]:
    """The saves in the same folder or else in the one above, or in the only one below or beside it that has any."""
    if near := by_home.get(home) or by_home.get(home.parent):
        return near
    for parent in (home, home.parent):
        if others := [indexes for folder, indexes in by_home.items() if folder.parent == parent]:
            return others[0] if len(others) == 1 else []
    return []


def _of_its_step(stray: Found, near: Sequence[int], checkpoints: Sequence[Found]) -> int | None:
    same = (index for index in near if checkpoints[index].place.key == stray.place.key)
    return next((index for index in same if _is_written_with(checkpoints[index], stray, times.LONG_PAUSE)), None)


def _newest(stray: Found, near: Sequence[int], checkpoints: Sequence[Found]) -> int | None:
    """State that each save overwrites is the newest one's, unless that save has not got round to it yet."""
    labelled = [index for index in near if checkpoints[index].place.label == stray.place.label]
    others = [index for index in near if checkpoints[index].place.label != "best"]
    choice = labelled if stray.place.label == "best" else others or near
    if not (in_order := sorted(choice, key=lambda i: (checkpoints[i].saved_at, checkpoints[i].number or ()))):
        return None
    newest, before = checkpoints[in_order[-1]], checkpoints[in_order[-2:][0]]
    is_stale = before.number != newest.number and stray.saved_at < (before.saved_at + newest.saved_at) / 2
    pause = times.LONG_PAUSE if stray.has_optimizer else times.SHORT_PAUSE
    return in_order[-1] if not is_stale and _is_written_with(newest, stray, pause) else None


def _is_written_with(found: Found, stray: Found, pause: float) -> bool:
    weights = [found.files[name] for name in found.at_least(Kind.PRESUMED)]
    state = [stray.all_files[name] for name in stray.at_least(Kind.STATE) or stray.all_files]
    return times.in_one_burst([*weights, *state], pause)


def _takes(found: Found, stray: Found) -> bool:
    """A save that is a folder has all that it needs in there, unless that is the optimizer."""
    if stray.at_least(Kind.DATA) != stray.at_least(Kind.STATE) or (stray.has_weights and stray.base != found.base):
        return False
    if found.loose and found.base == stray.base:
        return found.files.keys().isdisjoint(stray.files)
    has_optimizer = any(content.has_optimizer for content in stray.contents.values())
    return (has_optimizer and not found.has_optimizer) or (bool(stray.number) and found.loose and bool(stray.contents))
