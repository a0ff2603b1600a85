"""Looks at a source, and returns what is there as a snapshot."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from ckptsync.config import Settings
from ckptsync.source import attachments, metrics, pointers, takeovers, times
from ckptsync.source.discover import names
from ckptsync.source.discover.discovery import discover
from ckptsync.source.discover.found import Found
from ckptsync.source.discover.kinds import Known
from ckptsync.source.pointers import Pointers


@dataclass(frozen=True)
class Snapshot:
    """A source at one moment. It never changes, so any thread may keep one."""

    root: Path
    """The source, with links resolved."""
    taken_at: float = 0
    found: Mapping[str, Found] = field(default_factory=dict)
    """All that looks like a checkpoint, by stat hash."""
    changed_at: Mapping[str, float] = field(default_factory=dict)
    """For each, when its last change was seen or, for what was there from the start, made."""
    bursts: Mapping[str, float] = field(default_factory=dict)
    """For each, when the unbroken run of writes that made it began."""
    attached: tuple[Path, ...] = ()
    notes: frozenset[str] = frozenset()
    logs: Sequence[str] = ()
    """The paths of all that may be logs in it, attached or not."""
    log_problems: Mapping[str, str] = field(default_factory=dict)
    """By name, a note on each attached log that cannot be read in full."""
    pointers: Mapping[str, Pointers] = field(default_factory=dict)
    """By `Found.family`."""
    root_is_file: bool = False
    sources: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    """As in `Save`."""
    known: Known = field(default_factory=dict)
    """What its files were seen to hold, so that the next scan need not open them."""

    def is_root(self, found: Found) -> bool:
        """Whether the source itself is this checkpoint."""
        return self.root in (found.base, found.base / found.name) and (not found.loose or self.root_is_file)

    @property
    def is_one_checkpoint(self) -> bool:
        return len(self.found) == 1 and self.is_root(*self.found.values())

    @cached_property
    def folder(self) -> Path:
        """The folder that the trainer saves in. A source that is one of its saves lies in it."""
        only = next(iter(self.found.values())) if self.is_one_checkpoint else None
        is_a_save = only and (not only.is_a_run or only.counts_saves or names.says_model(only.name))
        return self.root.parent if is_a_save else self.root

    @cached_property
    def numbers(self) -> set[int]:
        """Those in its checkpoints' names."""
        return {found.number.value for found in self.found.values() if found.number}


def first_scan(settings: Settings) -> Snapshot:
    """A source that is missing has nothing in it."""
    assert settings.source
    empty = Snapshot(settings.source.resolve())
    return scan(settings, empty, time.time()) if settings.source.exists() else empty


def scan(settings: Settings, previous: Snapshot, now: float) -> Snapshot:
    """Lists the source. For the first look, `previous` is an empty snapshot."""
    assert settings.source
    attached_files, notes = attachments.find(settings.source, settings.attach)
    attached = tuple(attached_files.values())
    discovery = discover(settings, attached, previous.known)
    found = {found.stat_hash: found for found in discovery.checkpoints}
    for stat_hash in found.keys() & previous.found.keys():
        # Candidates hold on to the first listing of their files, and one in memory is enough.
        if found[stat_hash].files == previous.found[stat_hash].files:
            found[stat_hash].files = previous.found[stat_hash].files

    def first_seen(new: Found) -> float:
        # File times can come from another machine's clock, so a change that we saw counts from when we saw it.
        return now if previous.taken_at else min(now, new.changed_at)

    is_same = found.keys() == previous.found.keys()
    # Before the first save a log may well be missing, or have no row yet.
    if not found:
        notes = []
    to_look_at = attached_files.keys() & previous.log_problems.keys() if is_same or not found else attached_files
    log_problems = {name: f"{name} {why}" for name in to_look_at if (why := metrics.problem_in(attached_files[name]))}
    notes += log_problems.values()
    changed_at = {key: previous.changed_at.get(key, first_seen(one)) for key, one in found.items()}
    snapshot = Snapshot(
        root=settings.source.resolve(),
        taken_at=now,
        found=MappingProxyType(found),
        changed_at=MappingProxyType(changed_at),
        bursts=previous.bursts if is_same else MappingProxyType(times.bursts(found.values())),
        attached=attached,
        notes=frozenset({*discovery.notes, *notes}),
        logs=discovery.logs,
        log_problems=log_problems,
        root_is_file=settings.source.is_file(),
        known=discovery.known,
    )
    folder = snapshot.folder
    return dataclasses.replace(
        snapshot,
        sources=takeovers.source_ids(folder),
        sites=(takeovers.site_id(folder),),
        pointers=pointers.by_family(found.values(), folder),
    )
