"""Looks at a source, and returns what is there as a snapshot."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from ckptsync.config import Settings
from ckptsync.model.record import fingerprint
from ckptsync.source import aliases, attachments, times
from ckptsync.source.discovery import Discovery
from ckptsync.source.found import Found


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
    root_is_file: bool = False
    writer: str | None = None
    """Tells this run folder from any other, though not from itself on another node of a shared disk."""

    def is_root(self, found: Found) -> bool:
        """Whether the source itself is this checkpoint."""
        return self.root in (found.base, found.base / found.name) and (not found.loose or self.root_is_file)

    @property
    def is_one_checkpoint(self) -> bool:
        return len(self.found) == 1 and self.is_root(*self.found.values())

    def logs_of(self, checkpoints: Collection[str]) -> dict[str, tuple[Path, ...]]:
        """The attached files of each of these names. Where runs are nested, a log belongs to the nearest."""
        everyone = {*checkpoints, *(found.name for found in self.found.values())}
        near = {log: attachments.nearest(log, self.root, everyone) for log in self.attached if checkpoints}
        return {name: tuple(log for log in self.attached if name in near[log]) for name in checkpoints}


def scan(settings: Settings, previous: Snapshot, now: float) -> Snapshot:
    """Lists the source. For the first look, `previous` is an empty snapshot."""
    assert settings.source
    attached = tuple(attachments.find(settings.source, settings.attach).values())
    discovery = Discovery(settings.source, settings.exclude, attached, settings.weights_only)
    found = {found.stat_hash: found for found in aliases.without_repeats(discovery.run())}
    for stat_hash in found.keys() & previous.found.keys():
        # Candidates hold on to the first listing of their files, and one in memory is enough.
        if found[stat_hash].files == previous.found[stat_hash].files:
            found[stat_hash].files = previous.found[stat_hash].files

    def first_seen(new: Found) -> float:
        # File times can come from another machine's clock, so a change that we saw counts from when we saw it.
        return now if previous.taken_at else min(now, new.changed_at)

    changed_at = {key: previous.changed_at.get(key, first_seen(one)) for key, one in found.items()}
    is_same = found.keys() == previous.found.keys()
    snapshot = Snapshot(
        root=settings.source.resolve(),
        taken_at=now,
        found=MappingProxyType(found),
        changed_at=MappingProxyType(changed_at),
        bursts=previous.bursts if is_same else MappingProxyType(times.bursts(found.values())),
        attached=attached,
        notes=frozenset(discovery.notes),
        root_is_file=settings.source.is_file(),
    )
    return dataclasses.replace(snapshot, writer=_writer(snapshot))


def _writer(snapshot: Snapshot) -> str | None:
    folder = snapshot.root.parent if snapshot.is_one_checkpoint else snapshot.root
    try:
        return fingerprint([folder.stat().st_ino, times.born_at(folder)])[:8]
    except OSError:
        return None
