"""What tells one source from another, and which stored checkpoints a source holds or was given.

Those show that it has taken over their line. The notes are local state, so losing them costs one more line.
"""

import contextlib
import functools
import hashlib
import socket
from collections.abc import Collection, Mapping
from pathlib import Path

from ckptsync.model.record import fingerprint
from ckptsync.source import times
from ckptsync.util import state

_MOST_NOTES, _MOST_DIGESTS = 2_000, 200


def source_ids(folder: Path) -> tuple[str, ...]:
    """Tells a folder from any other, but not from itself on another node of a shared disk. A missing one has none."""
    try:
        inode = folder.stat().st_ino
    except OSError:
        return ()
    # Machines that were made from one image give out the same inodes.
    return (fingerprint([inode, times.born_at(folder) or site_id(folder)])[:8],)


def site_id(folder: Path) -> str:
    return fingerprint([socket.gethostname(), _machine_id(), str(folder)])[:8]


def note(folder: Path, digest: str) -> None:
    """Records that a checkpoint was put into this folder, and so into each that lies above it."""
    for above in (folder, *folder.parents[:-1]):
        remember(source_ids(above), {digest: None})


def remember(sources: Collection[str], held: Mapping[str, str | None]) -> None:
    """`held` has digests, each with the series of the local copy if that is known."""
    for source in sources:
        latest = [*(held_by([source]) | dict(held)).items()][-_MOST_DIGESTS:]
        state.save(_path(source), dict(latest))
        state.keep_latest(_path(source).parent, _MOST_NOTES)


def held_by(sources: Collection[str]) -> dict[str, str | None]:
    return {digest: series for source in sources for digest, series in state.load(_path(source)).items()}


def _path(source: str) -> Path:
    return state.home() / "takeovers" / f"{source}.json"


@functools.cache
def _machine_id() -> str:
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path("/etc/machine-id").read_bytes()).hexdigest()
    return ""
