"""Whether another source is sending its checkpoints to the same run."""

from ckptsync.engine.situation import Situation

SHARED = "another source is sending checkpoints to this destination too, and they may displace these; give each its own"

_A_DAY = 86400


def shares_its_destination(situation: Situation, began_at: float) -> bool:
    """A job that has moved to another folder or machine is no second writer: its earlier self has stopped."""
    entries, writer = situation.ledger.checkpoints.values(), situation.snapshot.writer
    our_last = max((entry.found_at for entry in entries if entry.writer == writer), default=began_at)
    since = max(min(our_last, began_at), began_at - _A_DAY)
    ours = {match.entry.folder for key, match in situation.matches.items() if key in situation.snapshot.found}
    others = (entry for entry in entries if entry.writer not in (None, writer) and entry.folder not in ours)
    return writer is not None and any(entry.found_at > since for entry in others)
