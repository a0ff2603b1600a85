"""Whether local files are a checkpoint that the Hub has had before, under other file times or with other company."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from ckptsync import state
from ckptsync.ledger import Entry
from ckptsync.manifest import Payload, Save, digest
from ckptsync.record import Damaged
from ckptsync.source import Candidate, Source
from ckptsync.sync.run import Run

Relation = Literal["same", "piece", "grown"]
"""Local files are the stored checkpoint, some of it, or all of it and files that came late."""


class Recogniser:
    """Remembers, by stamp, what local files were found to be, so that each is read for that only once."""

    def __init__(self, run: Run, source: Source, memory: Path) -> None:
        self._run, self._source, self._memory = run, source, memory
        self._kin = {stamp: row for stamp, row in state.load(memory).items() if isinstance(row, list) and len(row) == 3}
        """The relation, and the stored checkpoint's folder and digest."""
        self._strangers: set[tuple[str, str]] = set()
        self.lessons = 0

    def known(self) -> dict[str, Entry]:
        """A listed entry wins over a tombstone."""
        known = {stamp: entry for stamp in self._kin if (entry := self._relative(stamp, "same", "piece"))}
        known = {stamp: entry for stamp, entry in known.items() if not self._is_part_of_a_new_save(stamp, entry)}
        entries = sorted(self._run.ledger.checkpoints.values(), key=lambda entry: entry.removed_at is None)
        return known | {stamp: entry for entry in entries for stamp in entry.stamps}

    def is_whole_copy(self, stamp: str, entry: Entry) -> bool:
        return entry.stamps == (stamp,) or self._relative(stamp, "same") is not None

    def before_it_grew(self, stamp: str) -> Entry | None:
        return self._relative(stamp, "grown")

    def suspects(self, candidate: Candidate) -> list[Entry]:
        """The entries that it has yet to be compared with."""
        assert candidate.save
        entries = _alike(self._run.ledger.checkpoints.values(), candidate.save, candidate.one_file)
        return [entry for entry in entries if (candidate.stamp, entry.folder) not in self._strangers]

    def identify(self, candidate: Candidate) -> None:
        suspects = self.suspects(candidate)
        if found := _compare(self._run, candidate, suspects):
            self.remember(candidate.stamp, *found)
        still_here = {pair for pair in self._strangers if pair[0] in self._source.candidates}
        self._strangers = still_here | {(candidate.stamp, entry.folder) for entry in suspects}
        self.lessons += 1

    def remember(self, stamp: str, entry: Entry, relation: Relation) -> None:
        if stamp not in entry.stamps:
            present = {*self._source.found, *self._source.candidates}
            kept = {other: row for other, row in self._kin.items() if other in present}
            self._kin = kept | {stamp: [relation, entry.folder, entry.digest]}
            self.lessons += 1
            state.save(self._memory, self._kin)

    def _is_part_of_a_new_save(self, stamp: str, entry: Entry) -> bool:
        """When a step is saved again, one node's bytes may come out the same as before."""
        found = self._source.found.get(stamp)
        if (
            not (self._run.settings.node and found and self._relative(stamp, "piece"))
            or found.saved_at <= entry.found_at
        ):
            return False
        return self._source.is_named or any(part.name == found.name for part in self._run.ledger.parts.values())

    def _relative(self, stamp: str, *relations: Relation) -> Entry | None:
        relation, folder, identity = self._kin.get(stamp, ("", "", ""))
        entry = self._run.ledger.checkpoints.get(str(folder))
        return entry if relation in relations and entry and entry.digest == identity else None


def _alike(entries: Iterable[Entry], save: Save, one_file: bool) -> list[Entry]:
    """What it might be, judging by what is known without reading it."""

    def alike(entry: Entry) -> bool:
        if entry.sketch == save.sketch:
            return one_file or save.step in (entry.step, None)
        namesake = entry.name.rpartition("/")[2] == save.name.rpartition("/")[2] and save.step in (entry.step, None)
        # Left-out files count on one side only, and the parts of several nodes have no sketch in common.
        may_overlap = entry.files != save.files or entry.bytes == save.bytes or len(entry.stamps) > 1
        return namesake and may_overlap and not entry.removed_at

    return sorted(filter(alike, entries), key=lambda entry: (entry.removed_at is None, entry.order), reverse=True)


def _compare(run: Run, candidate: Candidate, entries: Iterable[Entry]) -> tuple[Entry, Relation] | None:
    hashes: dict[str, Payload] = {}

    def hashed(names: Iterable[str]) -> dict[str, Payload]:
        hashes.update(candidate.hashed(set(names) - hashes.keys()))
        return {name: hashes[name] for name in names}

    for entry in entries:
        if entry.removed_at:
            payloads = hashed(candidate.files)
            if candidate.one_file:
                payloads = dict.fromkeys([entry.name.rpartition("/")[2]], *payloads.values())
            if digest(payloads) == entry.digest:
                return entry, "same"
            continue
        with contextlib.suppress(Damaged):
            stored = run.store.manifest(entry).payloads
            if candidate.one_file and len(stored) == 1:
                renamed = stored.keys() != candidate.files.keys()
                if [p.sha256 for p in stored.values()] == [p.sha256 for p in hashed(candidate.files).values()]:
                    return entry, "piece" if renamed else "same"
            shared = stored.keys() & candidate.files.keys()
            nested = len(shared) == min(len(stored), len(candidate.files))
            same_sizes = all(stored[name].bytes == candidate.files[name].size for name in shared)
            if nested and same_sizes and all(stored[name].sha256 == p.sha256 for name, p in hashed(shared).items()):
                more = len(candidate.files) - len(stored)
                return entry, "grown" if more > 0 else "piece" if more else "same"
    return None
