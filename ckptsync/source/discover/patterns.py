"""`--checkpoints`: the user says which entries are checkpoints, and where their step is."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync.source.discover import names
from ckptsync.source.discover.found import Found
from ckptsync.source.discover.gathering import Gatherer, Scope
from ckptsync.source.discover.kinds import Kind
from ckptsync.source.discover.listing import Folder, Listing
from ckptsync.source.discover.series import NOWHERE, Number, Place


class _Match(NamedTuple):
    parent: Folder
    name: str
    step: int | None
    run: tuple[str, ...]
    """The folders before the step that a `*` has matched."""


def take(tree: Folder, patterns: Sequence[str], gatherer: Gatherer, listing: Listing) -> list[Found]:
    """Removes all that matches from the tree. Matches of the same step are one checkpoint, but not across runs."""
    if "." in patterns:
        found = gatherer.folder(tree, NOWHERE, Scope.ALL_BUT_LOGS)
        tree.files, tree.folders = {}, {}
        return [found]
    saves = defaultdict(list)
    for pattern in patterns:
        matches = list(_matches(tree, pattern.split("/"), None, ()))
        if not matches:
            listing.notes.add(f"--checkpoints {pattern} matches nothing in the source")
        for parent, name, step, run in matches:
            place = NOWHERE if step is None else Place(Number(step, is_step=True, is_deliberate=True))
            if name in parent.files:
                found = gatherer.files(parent, [name], place)
            else:
                scope = Scope.ALL_BUT_LOGS if step is None else Scope.EVERYTHING
                found = gatherer.folder(parent.folders[name], place, scope)
            if step is not None:
                found.given_series = "/".join([*run, patterns[0].replace("{step}", "#")])
            (parent.files if name in parent.files else parent.folders).pop(name)
            saves[(run, step) if step is not None else found.name].append(found)
    return [_as_one(founds) for founds in saves.values()]


def _as_one(founds: list[Found]) -> Found:
    if len(founds) == 1:
        return founds[0]
    main = max(founds, key=lambda found: max(map(found.kind_of, found.files), default=Kind.OTHER))
    base = Path(os.path.commonpath([found.base if found.loose else found.base.parent for found in founds]))
    return functools.reduce(
        Found.joined, founds, Found(main.name, base, {}, True, main.place, given_series=main.given_series)
    )


def _matches(folder: Folder, segments: Sequence[str], step: int | None, run: tuple[str, ...]) -> Iterator[_Match]:
    segment, *rest = segments
    regex = re.escape(segment).replace(r"\*", ".*?").replace(r"\{step\}", r"(?<!\d)(\d{1,18})(?!\d)")
    for name in [*folder.folders, *(() if rest else folder.files)]:
        is_staged = names.is_temporary(name) and "*" in segment
        if (match := re.fullmatch(regex, name, re.S)) and not is_staged:
            its_step = int(match[1]) if match.groups() else step
            if not rest:
                yield _Match(folder, name, its_step, run)
            else:
                its_run = (*run, name) if its_step is None and "*" in segment else run
                yield from _matches(folder.folders[name], rest, its_step, its_run)
