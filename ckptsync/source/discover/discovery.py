"""Tells which folders and files under a source are checkpoints.

1. Content says what a file is (`kinds.py`), and siblings say which number is the step (`series.py`).
2. A folder in a series is one checkpoint, whatever it holds (`folders.py`).
3. What was written together is one save (`loose_files.py`), and state joins the save that it is of (`one_save.py`).
4. Every file with tensors that is in no checkpoint is named in a note.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync.config import Settings
from ckptsync.model import naming
from ckptsync.model.destination import storable
from ckptsync.source import times
from ckptsync.source.discover import names, one_save, patterns, series
from ckptsync.source.discover.folders import Walk
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.gathering import Gatherer
from ckptsync.source.discover.kinds import Kind, Kinds, Known
from ckptsync.source.discover.listing import Listing


class Discovery(NamedTuple):
    """What one look at a source has found."""

    checkpoints: list[Found]
    notes: set[str]
    """What was passed over, and why."""
    known: Known
    logs: list[str]


def discover(settings: Settings, attached: Collection[Path], known: Known) -> Discovery:
    assert settings.source
    root, kinds = settings.source.resolve(), Kinds(known)
    listing = Listing(root, settings.exclude)
    if root.is_file():
        files, contents = {root.name: FileStat.of(root.stat())}, {root.name: kinds.of(str(root))}
        checkpoints = [Found(root.name, root.parent, files, True, series.place_of(root.name), contents)]
    else:
        checkpoints = _in_folder(listing, Gatherer(listing, kinds, settings, attached), kinds, settings.checkpoints)
    for found in checkpoints:
        if not all(map(storable, found.name.split("/"))):
            found.problem = "its name cannot be stored; rename it, or --exclude it"
    return Discovery(checkpoints, listing.notes, kinds.known, listing.logs)


def _in_folder(listing: Listing, gatherer: Gatherer, kinds: Kinds, chosen: Sequence[str]) -> list[Found]:
    tree, walk = listing.read(listing.root), Walk(gatherer, kinds)
    if chosen:
        checkpoints = patterns.take(tree, chosen, gatherer, listing)
        others = [*walk.inside(tree, series.NOWHERE), *walk.strays] if tree.files or tree.folders else []
        _note(listing, others, "is not matched by --checkpoints")
        _link_siblings(checkpoints)
        return one_save.without_links(checkpoints)
    founds = walk.source(tree, is_snapshot=bool(listing.blobs and listing.blobs.is_dir()))
    _link_siblings(founds)
    checkpoints, others = _plausible(founds, listing)
    taken = {file for found in checkpoints for file in found.files.values()} if others or walk.strays else set()
    others = [found for found in (*others, *walk.strays) if not taken.issuperset(found.files.values())]
    checkpoints = one_save.without_repeats(one_save.without_links(checkpoints))
    aside = [found for found in others if _side_folder(found, listing)]
    checkpoints, left = one_save.join(checkpoints, [found for found in others if not _side_folder(found, listing)])
    _link_siblings(checkpoints)
    is_state = {id(found): not found.has_weights and bool(found.at_least(Kind.STATE)) for found in left}
    _note(listing, [f for f in left if is_state[id(f)]], "holds training state, but no weights that it belongs with")
    rest = [*aside, *(found for found in left if not is_state[id(found)])]
    _note(listing, rest, "does not look like a model; if it is one, give it as the source")
    return checkpoints


def _plausible(founds: Sequence[Found], listing: Listing) -> tuple[list[Found], list[Found]]:
    """Returns the checkpoints and the others. Outputs are numbered by step too, and would hold up a push."""
    has_others = any(found.has_weights and not _side_folder(found, listing) for found in founds)
    data = [found for found in founds if _looks_like_data(found)]
    has_networks = sum(found.has_weights for found in founds) > len(data)
    # One bare tensor may be a learned embedding. Several that were written together are a dataset.
    tensors = [found.files[name] for found in data for name in found.at_least(Kind.PRESUMED)]
    is_a_heap = len(tensors) > 2 and times.in_one_burst(tensors, times.SHORT_PAUSE)
    checkpoints: list[Found] = []
    others: list[Found] = []
    for found in founds:
        is_aside = bool(_side_folder(found, listing))
        weights = [name for name in found.excluded if found.kind_of(name) >= Kind.PRESUMED]
        is_excluded = any(listing.is_excluded(name, listing.relative(found.base / name)) for name in weights)
        if is_excluded and not (found.has_weights if found.loose else found.files):
            continue
        if found.has_weights or found.problem or found.loose:
            is_plausible = not ((is_aside and has_others) or ((has_networks or is_a_heap) and _looks_like_data(found)))
        else:
            has_begun = found.sibling or found.temporary or not has_others
            is_plausible = bool(has_begun) and not is_aside
        (checkpoints if is_plausible else others).append(found)
    return checkpoints, others


def _looks_like_data(found: Found) -> bool:
    weights = found.at_least(Kind.PRESUMED)
    is_named = found.is_numbered or any(map(names.says_model, [found.basename, *weights]))
    return bool(weights) and not is_named and all(found.contents[name].is_like_data for name in weights)


def _side_folder(found: Found, listing: Listing) -> str | None:
    if re.search("checkpoint|ckpt", found.name) and found.has_weights:
        return None
    segments = listing.relative(found.base).split("/")
    depth = next((depth for depth, name in enumerate(segments, 1) if names.is_side_folder(name)), 0)
    return "/".join(segments[:depth]) or None


def _note(listing: Listing, founds: Sequence[Found], why: str) -> None:
    """One note for each series of files, so that a long run does not repeat it."""
    alike = defaultdict(list)
    for found in founds:
        for name in found.at_least(Kind.DATA):
            path = _side_folder(found, listing) or listing.relative(found.path(name))
            alike[names.pattern(path)].append(path)
    for pattern, paths in alike.items():
        listing.notes.add(f"{paths[0] if len(set(paths)) == 1 else pattern.replace('#', '*')} {why}")


def _link_siblings(founds: Sequence[Found]) -> None:
    by_series = defaultdict(list)
    for found in founds:
        found.family = found.given_series or naming.series_of(found.name, found.number.value if found.number else None)
        if found.number or found.place.tag:
            by_series[found.family].append(found)
    for members in by_series.values():
        members.sort(key=lambda found: (found.number or (), found.name))
        sibling = next((found for found in members if found.has_weights), None)
        for found in members:
            found.sibling = None if found is sibling else sibling
            sibling = found if found.has_weights else sibling
