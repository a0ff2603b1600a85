"""Turns what was found in each tensor into the scan's outcome."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckptsync.checks.scan.floats import FLOATS, Found
from ckptsync.checks.scan.roles import MODEL_ROLES, Role, role_of, second_guess
from ckptsync.formats import dcp
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.model.verdict import Scan, Unnamed

_WORDS = {"nan": "NaN", "inf": "infinity"}
_WHOLE_MODEL = re.compile(r"(.*/)?(diffusion_)?(pytorch_)?model\.(safetensors|bin)")


class Entry(NamedTuple):
    """A tensor, or one shard's piece of it."""

    file: str
    name: str
    role: Role
    found: Found
    telling: bool
    """It can show whether the model is all zeros. Counters, masks and lone scalars cannot."""

    @classmethod
    def of(cls, file: str, name: str, dtype: str, shape: tuple[int, ...], found: Found) -> "Entry":
        telling = dtype in FLOATS and max(shape, default=0) > 1 and found != "mask"
        return cls(file, name, role_of(file, name, shape), found, telling)

    @property
    def damage(self) -> str | None:
        if self.found == "nan" or (self.found == "inf" and self.role is not Role.BOUND):
            return _storable(f"tensor {self.name or '(unnamed)'} in {self.file} holds {_WORDS[self.found]}")
        return None


class Tally:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.unnamed: list[Unnamed] = []
        self.unread: list[str] = []
        self.has_optimizer = False
        self._pieces: list[Entry] = []
        self._named: set[tuple[str, int]] = set()

    def name_pieces(self, metadata: File, name: str) -> None:
        """Gives names to what was found in DCP shards, all of which must have been scanned by now."""
        try:
            items = dcp.items(metadata)
        except Unsupported:
            self.unread.append(name)
            return
        found = {(mark.file, mark.offset): mark.found for mark in self.unnamed}
        for item in items:
            place = str(PurePosixPath(name).parent / item.shard), item.offset
            piece = Entry.of(place[0], item.name, item.dtype or "", item.shape, found.get(place, "finite"))
            self._named.add(place)
            self.has_optimizer |= piece.role is Role.OPTIMIZER
            if item.dtype:
                self._pieces.append(piece)

    def as_part(self) -> Scan:
        # DCP tensors are left for `merge` to count and to test for zeros, since it alone sees all their pieces.
        pieces = self._judge(self._pieces).replace(tensors=0, weights=0)
        tensors = Counter(entry.file for entry in self.entries)
        weights = Counter(entry.file for entry in self.entries if entry.role in MODEL_ROLES)
        counts = {file: (count, weights[file]) for file, count in tensors.items()}
        return _combine([self._judge(self.entries), pieces]).replace(unnamed=tuple(self.unnamed), counts=counts)

    def as_checkpoint(self, parts: Sequence[Scan] = ()) -> Scan:
        entries = self.entries + self._pieces
        if not any(part.weights for part in parts) and not any(entry.role in MODEL_ROLES for entry in entries):
            entries = [entry._replace(role=second_guess(entry.role, entry.name)) for entry in entries]
        scan = _combine([*parts, self._judge(entries)])
        for mark in self.unnamed:
            if mark.found != "zero" and (mark.file, mark.offset) not in self._named:
                # It may be in the weights or be harmless, so the checkpoint is neither rejected nor vouched for.
                doubt = _storable(f"a tensor in {mark.file} that no metadata names holds {_WORDS[mark.found]}")
                scan = _combine([scan, Scan(outcome="passed", bad_state=doubt, unread=(mark.file,))])
        if scan.outcome != "passed":
            return scan
        for file in sorted({entry.file for entry in entries if _WHOLE_MODEL.fullmatch(entry.file)}):
            if _all_zero(entry for entry in entries if entry.file == file):
                return scan.replace(
                    outcome="failed", reason=_storable(f"all weights in {file} are zero"), all_zero=True
                )
        return scan.replace(outcome="failed", reason="all weights are zero") if scan.all_zero else scan

    def _judge(self, entries: list[Entry]) -> Scan:
        weights = [entry for entry in entries if entry.role in MODEL_ROLES]
        reason = _first_damage(weights)
        return Scan(
            outcome="failed" if reason else "passed",
            reason=reason,
            tensors=_count(entries),
            weights=_count(weights),
            all_zero=_all_zero(weights),
            has_optimizer=self.has_optimizer or any(entry.role is Role.OPTIMIZER for entry in entries),
            bad_state=_first_damage([entry for entry in entries if entry.role in (Role.OPTIMIZER, Role.AVERAGE)]),
            unread=tuple(self.unread),
        )


def merge(parts: Sequence[Scan], folder: Path) -> Scan:
    """The outcome for a checkpoint whose parts were scanned apart. The folder holds its DCP metadata, if any."""
    tally, parts = Tally(), list(_counted_once(parts))
    tally.unnamed = [mark for part in parts for mark in part.unnamed]
    for path in sorted(folder.rglob("*.metadata")):
        if dcp.METADATA.fullmatch(path.name):
            name = path.relative_to(folder).as_posix()
            try:
                with File(path) as file:
                    tally.name_pieces(file, name)
            except (Torn, OSError) as error:
                return _combine([*parts, unreadable(name, error)])
    return tally.as_checkpoint(parts)


def _counted_once(parts: Iterable[Scan]) -> Iterator[Scan]:
    seen: set[str] = set()
    for part in parts:
        repeats = [counts for file, counts in (part.counts or {}).items() if file in seen]
        seen.update(part.counts or ())
        yield part.replace(
            tensors=part.tensors - sum(tensors for tensors, _ in repeats),
            weights=part.weights - sum(weights for _, weights in repeats),
        )


def unreadable(name: str, error: Torn | OSError) -> Scan:
    if isinstance(error, Torn):
        return Scan(outcome="failed", reason=_storable(f"{name} {error}"))
    return Scan(outcome="skipped", reason=_storable(f"the tensor scan could not read {name}: {error.strerror}"))


def _combine(scans: Sequence[Scan]) -> Scan:
    worst = min(scans, key=lambda scan: ("failed", "skipped", "passed").index(scan.outcome))
    weights = sum(scan.weights for scan in scans)
    return Scan(
        outcome=worst.outcome,
        reason=worst.reason,
        tensors=sum(scan.tensors for scan in scans),
        weights=weights,
        all_zero=weights > 0 and all(scan.all_zero for scan in scans if scan.weights),
        has_optimizer=any(scan.has_optimizer for scan in scans),
        bad_state=next((scan.bad_state for scan in scans if scan.bad_state), None),
        unread=tuple(sorted({name for scan in scans for name in scan.unread})),
    )


def _first_damage(entries: list[Entry]) -> str | None:
    damaged = [entry for entry in entries if entry.damage]
    if not damaged:
        return None
    count = _count(damaged)
    return damaged[0].damage if count == 1 else f"{damaged[0].damage} ({count} tensors are not finite)"


def _all_zero(entries: Iterable[Entry]) -> bool:
    return {entry.found for entry in entries if entry.telling and entry.role is Role.WEIGHT} == {"zero"}


def _count(entries: list[Entry]) -> int:
    """The pieces of a DCP tensor count once."""
    pieces = [entry for entry in entries if entry.file.endswith(dcp.SHARD_SUFFIX)]
    return len(entries) - len(pieces) + len({(piece.file.rpartition("/")[0], piece.name) for piece in pieces})


def _storable(text: str) -> str:
    """A name inside a file may hold control characters or half of a surrogate pair."""
    return "".join(character if character.isprintable() else "?" for character in text[:1000])
