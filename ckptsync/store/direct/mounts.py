"""Whether a folder that holds no run is new, or lies on a disk that is not mounted.

Both look the same from inside: a mount point is an ordinary folder while nothing is mounted on it. Taking the one for
the other would start a job from scratch, or fill the node's own disk with checkpoints that are said to be safe.
"""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from ckptsync.util import scratch, state

WAS_HERE = "it held a run when this machine last looked, and that has gone"

_USUAL_PARENTS = (Path("/"), Path("/mnt"), Path("/media"))
_TABLE = Path("/etc/fstab")


def remember(folder: Path) -> None:
    """Notes on this machine that the folder holds a run, and on which mount."""
    note = {"mount": str(_mount_of(folder))}
    if state.load(_note_on(folder)) != note:
        state.save(_note_on(folder), note)


def forget(folder: Path) -> None:
    _note_on(folder).unlink(missing_ok=True)


def held_a_run(folder: Path) -> bool:
    return bool(state.load(_note_on(folder)))


def why_it_seems_unmounted(folder: Path) -> str | None:
    """For a folder with no records. A run that was merely deleted leaves its parent in use, on the same mount."""
    real = folder.resolve()
    nearest = scratch.nearest_existing(real)
    if link := next((path for path in (folder, *folder.parents) if path.is_symlink() and not path.exists()), None):
        return f"{link} is a link to {link.resolve()}, which is missing"
    if point := next((p for p in _mount_points() if real.is_relative_to(p) and not p.is_mount()), None):
        return f"nothing is mounted on {point}"
    for point in (real, *real.parents):
        if point.parent in _USUAL_PARENTS and point != Path("/tmp") and not (point.is_dir() and _is_in_use(point)):
            return f"nothing seems to be mounted on {point}"
    mount = state.load(_note_on(folder)).get("mount")
    if mount and not (nearest == real.parent and _is_in_use(nearest) and str(_mount_of(nearest)) == mount):
        return WAS_HERE
    return None


def is_plainly_new(folder: Path) -> bool:
    """Whether it is there, or would lie in a folder that is plainly no bare mount point."""
    return folder.is_dir() or (folder.parent.is_dir() and _is_in_use(folder.parent))


def _is_in_use(folder: Path) -> bool:
    is_ours = folder.samefile(".")
    return is_ours or folder.is_mount() or not os.access(folder, os.R_OK) or any(folder.iterdir())


def _mount_of(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.is_mount())


def _mount_points() -> list[Path]:
    with contextlib.suppress(OSError):
        rows = (line.split() for line in _TABLE.read_text(errors="replace").splitlines())
        points = (row[1] for row in rows if len(row) > 2 and not row[0].startswith("#") and row[1].startswith("/"))
        return [Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)) for point in points]
    return []


def _note_on(folder: Path) -> Path:
    return state.home() / "folders" / f"{hashlib.sha256(bytes(folder)).hexdigest()[:20]}.{state.host()}"
