"""`pull`: chooses a checkpoint, and makes it appear in a folder complete or not at all."""

import contextlib
import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from ckptsync.commands import selection
from ckptsync.errors import BadCheckpoint, NeedsPerson, NoCheckpoint, Unreachable, UsageError
from ckptsync.model import retention
from ckptsync.model.groups import groups
from ckptsync.model.ledger import Entry
from ckptsync.model.manifest import Payload
from ckptsync.model.record import fingerprint
from ckptsync.multinode import parts
from ckptsync.report import rows
from ckptsync.results import Pulled
from ckptsync.run import Run, Task, auditing, fetching, provenance, rules, verdicts

_STAGING = ".ckptsync-pull-"


def _choices(run: Run, name: str | None, step: int | None, best: bool, resumable: bool) -> list[Entry]:
    """The checkpoints in question, good or not, in order of preference."""
    entries = selection.named(run, name)
    if step is not None and not (entries := [entry for entry in entries if entry.step == step]):
        raise BadCheckpoint(f"{run.dest} has no checkpoint of step {step}; `ckptsync list` shows those that it has.")
    if best:
        ranking = rules.with_flags(run.rules, run.settings)
        rules.check_metric(entries, ranking.metric)
        if not (ranking.metric and ranking.mode):
            raise UsageError("--best needs a metric; add --metric NAME --mode min|max.")
        if not (entries := retention.ranked(entries, ranking)):
            raise BadCheckpoint(f"No checkpoint in {run.dest} has a finite {ranking.metric}; choose one by --step.")
    if resumable and any(entry.has_optimizer for entry in entries):
        entries = [entry for entry in entries if entry.has_optimizer]
    return entries


def pull(
    run: Run,
    task: Task,
    folder_for: Callable[[Entry], Path],
    *,
    name: str | None = None,
    step: int | None = None,
    best: bool = False,
    resumable: bool = False,
) -> Pulled:
    """Delivers the first of the choices that turns out to be good, into the folder that `folder_for` gives."""
    run.store.transfers.warm_up()
    run.refresh()
    notes = selection.join_parts(run, task)
    if name is None and (count := len(groups(run.ledger.listed(), run.rules))) > 1:
        notes.append(f"the run has {count} groups, from different folders or models; --name chooses among them")
    passed_over: dict[str, str] = {}
    while left := [entry for entry in _choices(run, name, step, best, resumable) if entry.folder not in passed_over]:
        entry = left[0]
        try:
            # One who asks for a suspect by name or step may want to see whether to accept it.
            named = (name is not None or step is not None) and not (entry.suspect and any(e.good for e in left))
            if objection := _objection(run, entry, resumable, named=named):
                raise BadCheckpoint(objection)
            return _deliver(run, task, entry, folder_for(entry), resumable, [*notes, *passed_over.values()])
        except BadCheckpoint as error:
            passed_over[entry.folder] = str(error).split(";")[0].rstrip(".")
            run.log.warning("passed over", checkpoint=entry.name, reason=passed_over[entry.folder])
            # A prune may have replaced what was being fetched.
            if run.refresh().still_listed(entry) and isinstance(error, fetching.BadCopy):
                with contextlib.suppress(NeedsPerson, Unreachable):
                    auditing.record_bad_copy(run, entry, error)
    raise BadCheckpoint(f"{next(iter(passed_over.values()))}, and no good one can take its place; see `ckptsync list`.")


def resume(run: Run, task: Task, root: Path) -> str | None:
    """Returns the path of the newest checkpoint to resume from: a copy in `root`, or one pulled to a hidden folder."""
    hidden = root / ".ckptsync-resume"

    def folder_for(entry: Entry) -> Path:
        if any(path.is_symlink() for path in (hidden, hidden / entry.folder)):
            raise UsageError(f"{hidden} is or holds a link where ckptsync keeps what it pulls; delete that.")
        local = root / entry.name.rpartition("/")[2]
        return local if _holds(local, run.store.manifest(entry).payloads) else hidden / entry.folder

    try:
        pulled = pull(run, task, folder_for, resumable=True)
    except NoCheckpoint:
        return None
    for earlier in hidden.glob("[!.]*"):
        if str(earlier) != pulled.folder:
            shutil.rmtree(earlier, ignore_errors=True)
    return pulled.folder


def _objection(run: Run, entry: Entry, resumable: bool, *, named: bool = False) -> str | None:
    """Why this checkpoint will not do, if it will not."""
    if entry.bad and not (named and entry.mark == "keep"):
        return f"{entry.name} is marked bad" if entry.mark == "bad" else f"{entry.name} is rejected ({entry.reason})"
    if entry.suspect and not (named and run.settings.require == "intact"):
        return f"{entry.name} is suspect ({(entry.reason or '').rpartition(';')[0]})"
    if entry.status == "intact" and run.settings.require == "verified":
        return f"{entry.name} is only intact"
    if entry.good and resumable and entry.has_optimizer and not entry.resumable:
        return f"Training cannot resume from {entry.name} ({entry.reason})"
    return None


def _deliver(run: Run, task: Task, entry: Entry, folder: Path, resumable: bool, notes: list[str]) -> Pulled:
    manifest = run.store.manifest(entry)
    payloads = parts.files_for(manifest, run.settings.node)
    others = {name: payload for name, payload in manifest.payloads.items() if name not in payloads}
    with _staging(folder, str(run.settings.node) if others else "") as staging:
        # Nodes may pull their parts into one shared folder.
        present = {n for n in _names(folder) if not (n in others and fetching.matches(folder / n, others[n]))}
        # Some of the files are there already only if a kill came while they were being moved in.
        moved = {name for name in payloads if not (staging / name).exists()}
        fits = present <= payloads.keys() if others else present in (set(), set(payloads), moved)
        if not (fits and all(fetching.matches(folder / name, payloads[name]) for name in present)):
            raise UsageError(f"{folder} is not empty; choose an empty folder.")
        if in_the_way := next((name for name in payloads if (folder / name).is_dir()), None):
            raise UsageError(f"{folder / in_the_way} is a folder where a file must go; choose an empty folder.")
        if entry.status == "pending":
            entry = _finish_checks(run, task, entry, staging)
            if objection := _objection(run, entry, resumable) or (not entry.good and f"{entry.name} cannot be checked"):
                shutil.rmtree(staging)
                raise BadCheckpoint(objection)
        if missing := {name: payload for name, payload in payloads.items() if name not in present}:
            fetching.fetch(run, task, entry, missing, staging)
            _move_in(staging, folder, missing)
        folder.mkdir(exist_ok=True)
    provenance.note_pull(run, entry, folder)
    run.log.info("pulled", checkpoint=entry.name, folder=str(folder))
    return _tally(run, entry, payloads, folder, notes, others)


def _finish_checks(run: Run, task: Task, entry: Entry, staging: Path) -> Entry:
    verdict = verdicts.download_and_check(run, task, entry, staging)
    try:
        return verdicts.record(run, entry, verdict)
    except (NeedsPerson, Unreachable):
        # The files are here and checked. A token that can only read, or a limit on commits, does not change that.
        return entry.with_verdict(verdict)


def compare(run: Run, folder: Path, name: str | None) -> Pulled:
    """Checks a local folder against the stored manifest, fetching nothing else."""
    run.refresh()
    entries = selection.named(run, name)
    entry = next((entry for entry in entries if entry.good), entries[0])
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; give the one that holds the checkpoint's files.")
    payloads, present = run.store.manifest(entry).payloads, _names(folder)
    problems = [f"{name} is missing" for name in payloads if name not in present]
    problems += [f"{n} differs" for n in payloads if n in present and not fetching.matches(folder / n, payloads[n])]
    extra = [f"{name} is not in the manifest" for name in sorted(present - payloads.keys())]
    result = _tally(run, entry, payloads, folder, problems + extra)
    if problems:
        error = BadCheckpoint(f"{folder} is not a copy of {entry.name} ({problems[0]}); pull it again.")
        error.result = result
        raise error
    return result


def _holds(folder: Path, payloads: Mapping[str, Payload]) -> bool:
    return _names(folder) == payloads.keys() and all(fetching.matches(folder / n, p) for n, p in payloads.items())


def _tally(
    run: Run,
    entry: Entry,
    payloads: Mapping[str, Payload],
    folder: Path,
    notes: list[str],
    others: Collection[str] = (),
) -> Pulled:
    """Counts what is in the folder. `others` has the files of other nodes, which do not count."""
    sizes = [(folder / name).stat().st_size for name in _names(folder).difference(others) if (folder / name).exists()]
    return Pulled(
        checkpoint=rows.checkpoint(run.dest, entry, run.rules),
        folder=str(folder),
        expected_files=len(payloads),
        found_files=len(sizes),
        expected_bytes=sum(payload.bytes for payload in payloads.values()),
        found_bytes=sum(sizes),
        notes=notes,
    )


def _names(folder: Path) -> set[str]:
    """A link counts as a file, whatever it leads to, so that nothing is ever written through one."""
    paths = (
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()
    )
    return {path for path in paths if not path.startswith((_STAGING, ".cache/"))}


@contextlib.contextmanager
def _staging(folder: Path, part: str) -> Iterator[Path]:
    """A folder that survives an interruption. All the ranks of a job may ask for it at once, and take turns."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; choose an empty or a new folder.")
    fixed = folder.is_dir() and (folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK))
    home = (folder if fixed else folder.parent) / f"{_STAGING}{fingerprint(folder.name + part)}"
    if link := next((path for path in (home, home / "lock", home / "files") if path.is_symlink()), None):
        raise UsageError(f"{link} is a link where ckptsync keeps unfinished files; delete it.")
    for tries in itertools.count():
        with contextlib.ExitStack() as stack:
            try:
                home.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((home / "lock").open("a"))
            except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
                # The rank before us may be clearing it away just now.
                if tries < 100:
                    continue
                raise UsageError(f"{folder} cannot be made ({error.strerror}); choose another folder.") from None
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.fstat(lock.fileno()).st_nlink:
                continue
            (files := home / "files").mkdir(exist_ok=True)
            finished = False
            try:
                yield files
                finished = True
            finally:
                if finished or not any(files.glob("*")):
                    shutil.rmtree(home, ignore_errors=True)
            return


def _move_in(staging: Path, folder: Path, payloads: Mapping[str, Payload]) -> None:
    # With one time for all, no trainer's marker looks older than the files that it vouches for.
    now = time.time_ns()
    for name in payloads:
        os.utime(staging / name, ns=(now, now))
    if not staging.is_relative_to(folder):
        # It fails if the folder holds anything, as when another node's part came first.
        with contextlib.suppress(OSError):
            staging.rename(folder)
            return
    shutil.copytree(staging, folder, copy_function=os.rename, dirs_exist_ok=True)
