"""Puts fetched files where they belong, complete or not at all, and as their trainer left them. Nothing is deleted."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ckptsync import formats
from ckptsync.errors import BadCheckpoint
from ckptsync.model import naming
from ckptsync.model.destination import storable
from ckptsync.model.manifest import Save
from ckptsync.restore.staging import STAGING
from ckptsync.run import Run
from ckptsync.source import takeovers, trainers
from ckptsync.util import owners

_SET_ASIDE = ".ckptsync-set-aside"


def files_in(folder: Path) -> set[str]:
    """A link counts as a file, whatever it leads to, so that nothing is ever written through one."""
    paths = (
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()
    )
    return {path for path in paths if not path.startswith((STAGING, ".cache/"))}


def move_in(staging: Path, folder: Path, names: Collection[str]) -> None:
    # With one time for all, no trainer's marker looks older than the files that it vouches for.
    now = time.time_ns()
    for name in names:
        os.utime(staging / name, ns=(now, now))
    if not staging.is_relative_to(folder):
        # It fails if the folder holds anything, as when another node's part came first.
        with contextlib.suppress(OSError):
            staging.rename(folder)
            return
    shutil.copytree(staging, folder, copy_function=os.rename, dirs_exist_ok=True)


class Location(NamedTuple):
    """Where one checkpoint belongs in a run folder."""

    folder: Path
    """Its files' paths start here."""
    path: Path
    """What the trainer is given: that folder, or the main one of some loose files."""
    is_its_own: bool
    """The folder holds nothing else."""
    files: dict[str, Path]


def source_of(save: Save, others: Iterable[Save], root: Path) -> Path:
    """The folder that its name starts from. That is the one above `root`, if `root` is for one of a source's runs."""
    tops = {other.series.partition("/")[0] for other in others if other.sources == save.sources and "/" in other.series}
    if not save.series.startswith(f"{root.name}/") or set(takeovers.source_ids(root)).intersection(save.sources):
        return root
    return root.parent if len(tops) > 1 or set(takeovers.source_ids(root.parent)).intersection(save.sources) else root


def place_of(save: Save, files: Collection[str], root: Path) -> Location:
    if not all(map(storable, save.name.split("/"))):
        raise BadCheckpoint(f"{save.name!r} could lead outside {root}; fetch it with `ckptsync pull`.")
    above, _, last = save.name.rpartition("/")
    is_among_them = any(name.partition("/")[0] == last for name in files)
    # Format 1 does not say where the files lay.
    lay_in = save.source_folder or (above or "." if is_among_them else "." if save.name == root.name else None)
    folder = root / (lay_in or save.name)
    apart = {name: root / place for name, place in (save.source_paths or {}).items()}
    path = folder / last if lay_in and is_among_them else folder
    return Location(folder, path, not lay_in, {name: apart.get(name, folder / name) for name in files})


def later_saves(path: Path) -> Iterator[Path]:
    """Those beside it with a higher number, which a trainer that looks for its latest would take."""
    if numbered := re.fullmatch(r"(\D*)(\d+)(\D*)", path.name):
        alike = re.compile(rf"{re.escape(numbered[1])}(\d+){re.escape(numbered[3])}")
        for other in sorted(path.parent.iterdir()):
            if (match := alike.fullmatch(other.name)) and int(match[1]) > int(numbered[2]):
                yield other


def says_last(path: str) -> bool:
    return bool(re.match("last|latest", naming.parse(path.rpartition("/")[2]).label))


def lasts_beside(path: Path) -> list[Path]:
    """Lightning's `last.ckpt` and its versions, other than this file. It resumes from whichever was written last."""
    found = path.parent.glob("last*.ckpt") if path.suffix == ".ckpt" else ()
    return sorted(other for other in found if re.fullmatch(r"last(-v\d+)?\.ckpt", other.name) and other != path)


def _set_aside(paths: Iterable[Path], root: Path) -> Iterator[tuple[Path, Path]]:
    """Moves them into a hidden folder, and yields where each was and is."""
    # Accelerate takes every entry of its `checkpoints` for a save.
    home = (root.parent if root.name == "checkpoints" else root) / _SET_ASIDE / time.strftime("%Y%m%d-%H%M%S")
    for path in filter(os.path.lexists, paths):
        target = home / path.relative_to(root)
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}+")
        target.parent.mkdir(parents=True, exist_ok=True)
        # Every rank of a job may be doing the same.
        with contextlib.suppress(FileNotFoundError):
            shutil.move(path, target)
            yield path, target


def set_aside_and_say(run: Run, paths: Iterable[Path], root: Path, why: str) -> list[str]:
    """Logs each that it has moved, and returns a note on each."""
    notes = []
    for path, target in _set_aside(paths, root):
        run.log.warning("set aside", checkpoint=str(path.relative_to(root)), reason=why, folder=str(target))
        notes.append(f"{path.relative_to(root)} is now {target}, as {why}")
    return notes


def write_trackers(folder: Path, files: Collection[str]) -> None:
    """DeepSpeed, Megatron and verl resume from the save that a file beside it names, and else from step 0."""
    trackers = {layout.tracker for layout, prefix, _ in trainers.fitting(folder.name, files) if not prefix}
    if trainers.matching(trainers.DEEPSPEED_STATES, files):
        write_pointer(folder.parent / "latest", folder.name.encode())
    if trainers.MEGATRON_TRACKER in trackers:
        write_pointer(folder.parent / trainers.MEGATRON_TRACKER, str(int(folder.name.rpartition("_")[2])).encode())
        if "train_state.pt" in files:
            write_pointer(folder.parent / "latest_train_state.pt", (folder / "train_state.pt").read_bytes())


def trainers_best(folder: Path) -> Path | None:
    """The checkpoint that Trainer's `load_best_model_at_end` will load, by the path that it had."""
    with contextlib.suppress(OSError, formats.Torn):
        if isinstance(best := formats.values(folder / "trainer_state.json").get("best_model_checkpoint"), str):
            return Path(best) if storable(Path(best).name) else None
    return None


def write_pointer(path: Path, content: bytes, *, is_link: bool = False) -> None:
    """It is written even if it says the same, since it must be no older than the files that it vouches for."""
    draft = path.with_name(f".{path.name}.{owners.new_name()}.tmp")
    if is_link:
        draft.symlink_to(os.fsdecode(content))
    else:
        draft.write_bytes(content)
    draft.replace(path)
