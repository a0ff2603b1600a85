"""What a trainer needs beside the checkpoint in order to resume: pointers, other names, and the attached files."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from ckptsync.model import lines
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Pointer
from ckptsync.restore import placement
from ckptsync.restore.placement import files_in, set_aside_and_say
from ckptsync.restore.staging import staging_for
from ckptsync.run import Run, Task, download
from ckptsync.source import pointers
from ckptsync.source.discover import names
from ckptsync.source.ready.completeness import is_same_save


def bring_back(run: Run, task: Task, entry: Entry, path: Path, root: Path, here: Mapping[str, Pointer]) -> list[str]:
    """`path` is where the checkpoint now lies, and `here` has the folder's own pointers. Returns notes."""
    source = placement.source_of(entry, run.ledger.listed(), root)
    notes = _attached_files(run, task, entry, source)
    line = [other for other in run.ledger.checkpoints.values() if other.line == entry.line]
    stored = {name: pointer for save in (*line, entry) for name, pointer in (save.pointers or {}).items()}
    for name, pointer in [*((source / n, p) for n, p in stored.items()), *((root / n, p) for n, p in here.items())]:
        text = pointers.written_for(pointer, path, entry.step)
        # Files are written through a link later on, so none may lead anywhere else.
        if name.parent in (path.parent, path.parent.parent) and (not pointer.is_link or name.parent / text == path):
            is_a_pointer = name.is_symlink() or (name.is_file() and name.stat().st_size <= pointers.LARGEST)
            notes += [] if is_a_pointer else set_aside_and_say(run, [name], root, "a pointer to the save belongs there")
            placement.write_pointer(name, os.fsencode(text), is_link=pointer.is_link)
    if path.is_dir():
        placement.write_trackers(path, files_in(path))
        return notes
    return notes + _other_names(run, entry, line, path, source, root)


def _attached_files(run: Run, task: Task, entry: Entry, source: Path) -> list[str]:
    """Those that the folder lacks. They are of the run that was saved last, and another line does without."""
    latest = next(iter(run.ledger.listed()), entry)
    if not (entry.line == latest.line or entry.sources == latest.sources or lines.are_one_run(entry, latest)):
        return []
    # A folder of another save would look like that save, half written.
    wanted = {
        name: file
        for name, file in run.ledger.attached.items()
        if not (file.is_from_outside or os.path.lexists(source / name))
        and (name.startswith(f"{entry.name}/") or not names.pattern(name).startswith(f"{names.pattern(entry.name)}/"))
        and (source / name).parent.resolve().is_relative_to(source.resolve())
    }
    notes = []
    for name, file in wanted.items():
        with staging_for(source / ".attached", name) as staging:
            try:
                if not os.path.lexists(source / name):
                    download.fetch(run, task, entry.replace(lies_in=""), {name: file}, staging)
                    (source / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(staging / name, source / name)
            except download.BadCopy:
                notes.append(f"the attached {name} is not restored, as its stored copy is missing or damaged")
                run.log.warning("passed over", reason=notes[-1])
    return notes


def _other_names(run: Run, entry: Entry, line: Iterable[Entry], path: Path, source: Path, root: Path) -> list[str]:
    """A trainer may resume from `latest.pth` or `last.ckpt`, start at step 0 without it, and take a wrong one."""
    # Any of a line's saves was its `last` once, but not its `best`.
    of_its_line = (name for save in line for name in save.also_named if placement.says_last(name))
    # So was `best.pt`, which may be what a job goes back to.
    alike = (e for e in run.ledger.listed() if (e.files, e.names_hash) == (1, entry.names_hash) and e.has_optimizer)
    of_its_run = (e.name for e in alike if placement.says_last(e.name) and lines.are_one_run(e, entry))
    with staging_for(path.with_name(".names"), "") as staging:
        lasts = placement.lasts_beside(path)
        wanted = {
            source / name for name in (*entry.also_named, *of_its_line, *(of_its_run if entry.files == 1 else ()))
        }
        wanted |= {path.with_name("last.ckpt")} if lasts else set()
        others = [o for o in {*wanted, *lasts} - {path} if os.path.lexists(o) and not is_same_save(o, path)]
        notes = set_aside_and_say(run, sorted(others), root, f"it is not the same save as {path.name}")
        for other in sorted(other for other in wanted if not other.exists()):
            # Through a link, the trainer's next save could overwrite the checkpoint itself.
            other.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(shutil.copy2(path, staging), other)
    return notes
