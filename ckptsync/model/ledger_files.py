"""How a ledger is stored: a compressed base that is seldom written, and a small file of what has changed since.

So a write costs the same however long the run is. A short run has no base, and its one file is the whole ledger.
"""

import base64
import zlib
from typing import Any

from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged, Document

_MOST_CHANGES = {"checkpoints": 14, "segments": 6, "closed_parts": 200, "pending_deletes": 40}
"""The tables that grow with a run, and how many changed rows of each call for a new base."""
_MAX_UNPACKED = 200_000_000


class Base(Document):
    """The older rows of a ledger's tables."""

    ledger: str
    """Its JSON, compressed with zlib, in base64. A repo takes only text as a plain file."""


def encode_base(base: Ledger) -> bytes:
    return Base(ledger=base64.b64encode(zlib.compress(base.encode())).decode()).encode()


def decode_base(data: bytes, path: str) -> Ledger:
    try:
        packed = base64.b64decode(Base.decode(data, path).ledger)
        return Ledger.decode(zlib.decompressobj().decompress(packed, _MAX_UNPACKED), path)
    except (ValueError, zlib.error) as error:
        raise Damaged(f"{path} on the Hub is damaged; restore it from the repo's history.") from error


def split(ledger: Ledger, base: Ledger | None) -> tuple[Ledger, Ledger | None]:
    """Returns the changes since a base, and that base: the one given, for as long as it serves."""
    changes = _changes(ledger, base)
    # No other table loses rows, but for the oldest tombstones, which are dropped again when it is read.
    has_lost_rows = base is not None and not base.pending_deletes.keys() <= ledger.pending_deletes.keys()
    # The files of the checkpoints that were just removed are about to be deleted, which would call for another base.
    passing = _MOST_CHANGES["pending_deletes"] + 2 * max((entry.files for entry in ledger.listed()[:2]), default=0)
    limits = _MOST_CHANGES | {"pending_deletes": passing}
    if has_lost_rows or any(len(changes[table]) > most for table, most in limits.items()):
        tables = {table: getattr(ledger, table) for table in _MOST_CHANGES}
        if len(ledger.pending_deletes) <= passing:
            del tables["pending_deletes"]
        changes = _changes(ledger, base := Ledger(**tables))
    return ledger.replace(**changes, has_base=base is not None), base


def joined(changes: Ledger, base: Ledger) -> Ledger:
    tables = {table: getattr(base, table) | getattr(changes, table) for table in _MOST_CHANGES}
    return changes.replace(**tables).with_entries()


def _changes(ledger: Ledger, base: Ledger | None) -> dict[str, dict[str, Any]]:
    def changed(rows: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
        return {key: row for key, row in rows.items() if row is not before.get(key) and row != before.get(key)}

    return {table: changed(getattr(ledger, table), getattr(base, table, {})) for table in _MOST_CHANGES}
