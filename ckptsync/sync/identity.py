"""Whether local files are a checkpoint that the Hub has had before, under other file times or with other company."""

import contextlib
from collections.abc import Iterable

from ckptsync.ledger import Entry
from ckptsync.manifest import Payload, Save, digest
from ckptsync.record import Damaged
from ckptsync.source import Candidate
from ckptsync.sync.run import Run


def suspects(entries: Iterable[Entry], save: Save, one_file: bool) -> list[Entry]:
    """What it might be, judging by what is known without reading it."""

    def alike(entry: Entry) -> bool:
        if entry.sketch == save.sketch:
            return one_file or save.step in (entry.step, None)
        namesake = entry.name.rpartition("/")[2] == save.name.rpartition("/")[2] and save.step in (entry.step, None)
        # Left-out files count on one side only, and the parts of several nodes have no sketch in common.
        may_overlap = entry.files != save.files or entry.bytes == save.bytes or len(entry.stamps) > 1
        return namesake and may_overlap and not entry.removed_at

    return sorted(filter(alike, entries), key=lambda entry: (entry.removed_at is None, entry.order), reverse=True)


def identify(run: Run, candidate: Candidate, entries: Iterable[Entry]) -> tuple[Entry, str] | None:
    """The entry, and whether the candidate is the "same" as it, a "piece" of it, or it "grown" by late files."""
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
