"""Whether local files are a checkpoint that the store has had before, under other file times or with other company."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from ckptsync.engine.lifecycle import LocalCheckpoint
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload
from ckptsync.model.record import Damaged
from ckptsync.run.download import is_copy_of
from ckptsync.source.candidate import Files
from ckptsync.store.store import Store
from ckptsync.util import state

Relation = Literal["same", "piece", "grown"]
"""Local files are the stored checkpoint, some of it, or all of it and files that came late."""


class Match(NamedTuple):
    """The entry or tombstone that local files belong to, and how."""

    entry: Entry
    relation: Relation


class _Finding(NamedTuple):
    """The stored checkpoint that a comparison found, as it is written to disk."""

    relation: Relation
    folder: str
    digest: str


@dataclass(frozen=True)
class Identities:
    """What comparisons have shown, by stat hash, so that no files are read for that twice."""

    findings: Mapping[str, _Finding] = field(default_factory=dict)
    different: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a stat hash and the digest of a checkpoint that it is not."""

    @classmethod
    def load(cls, path: Path) -> Self:
        rows = state.load(path).items()
        return cls({key: _Finding(row[0], *map(str, row[1:])) for key, row in rows if _is_finding(row)})

    def save(self, path: Path) -> None:
        state.save(path, dict(self.findings))

    def matches(self, ledger: Ledger) -> dict[str, Match]:
        """By stat hash: what the ledger says, and otherwise what was found. A listed entry wins over a tombstone."""
        matches = {
            key: Match(entry, finding.relation)
            for key, finding in self.findings.items()
            if (entry := ledger.checkpoints.get(finding.folder)) and entry.digest == finding.digest
        }
        for entry in sorted(ledger.checkpoints.values(), key=lambda entry: entry.removed_at is None):
            for key in entry.stat_hashes:
                matches[key] = Match(entry, "same" if len(entry.stat_hashes) == 1 else "piece")
        return matches

    def lookalikes(self, local: LocalCheckpoint, ledger: Ledger) -> list[Entry]:
        """The entries that it might be, judging by what is known without reading it. The likeliest come first."""
        save = local.save

        def looks_alike(entry: Entry) -> bool:
            if entry.sample_hash == save.sample_hash:
                return local.candidate.one_file or save.step in (entry.step, None)
            same_name = entry.name.rpartition("/")[2] == save.name.rpartition("/")[2]
            # Left-out files count on one side only, and the parts of several nodes have no sample hash in common.
            may_overlap = (
                entry.files != save.files
                or entry.slimmed_files
                or entry.bytes == save.bytes
                or len(entry.stat_hashes) > 1
            )
            return same_name and bool(may_overlap) and not entry.removed_at

        step, sample_hash = save.step, save.sample_hash
        near = [
            e for e in ledger.checkpoints.values() if e.step == step or step is None or e.sample_hash == sample_hash
        ]
        alike = filter(looks_alike, near)
        untried = (entry for entry in alike if (local.stat_hash, entry.digest) not in self.different)
        return sorted(untried, key=lambda entry: (entry.removed_at is None, entry.order), reverse=True)

    def with_match(self, stat_hash: str, match: Match, present: Collection[str]) -> "Identities":
        """Returns these with one more finding, and without those about files that are no longer `present`."""
        kept = {key: finding for key, finding in self.findings.items() if key in present}
        finding = _Finding(match.relation, match.entry.folder, match.entry.digest)
        return Identities(kept | {stat_hash: finding}, self.different)

    def with_compared(self, stat_hash: str, entries: Iterable[Entry], present: Collection[str]) -> "Identities":
        kept = {pair for pair in self.different if pair[0] in present}
        return Identities(self.findings, frozenset(kept | {(stat_hash, entry.digest) for entry in entries}))


def _is_finding(row: object) -> bool:
    return isinstance(row, list) and len(row) == 3 and row[0] in ("same", "piece", "grown")


def compare(store: Store, files: Files, entries: Iterable[Entry], *, one_file: bool) -> Match | None:
    """Hashes as many of the files as it takes to find the first entry that they belong to."""
    hashes: dict[str, Payload] = {}

    def hashed(names: Iterable[str]) -> dict[str, Payload]:
        hashes.update(files.hashed(set(names) - hashes.keys()))
        return {name: hashes[name] for name in names}

    for entry in entries:
        if entry.removed_at:
            if is_copy_of(hashed(files.stats), entry, one_file=one_file):
                return Match(entry, "same")
            continue
        with contextlib.suppress(Damaged):
            stored = store.manifest(entry).as_saved
            if one_file and len(stored) == 1:
                renamed = stored.keys() != files.stats.keys()
                if [p.sha256 for p in stored.values()] == [p.sha256 for p in hashed(files.stats).values()]:
                    return Match(entry, "piece" if renamed else "same")
            shared = stored.keys() & files.stats.keys()
            nested = len(shared) == min(len(stored), len(files.stats))
            same_sizes = all(stored[name].bytes == files.stats[name].size for name in shared)
            if nested and same_sizes and all(stored[name].sha256 == p.sha256 for name, p in hashed(shared).items()):
                more = len(files.stats) - len(stored)
                return Match(entry, "grown" if more > 0 else "piece" if more else "same")
    return None
