"""The Python API. Each command calls the function of its name, and `**settings` are that command's flags."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

from ckptsync import config
from ckptsync.config import values
from ckptsync.errors import BadCheckpoint, Error, NoCheckpoint, UsageError
from ckptsync.hub import Change
from ckptsync.model.ledger import Entry, Ledger
from ckptsync.results import Checkpoint, Progress, Pruned, Pulled, Pushed, Verified
from ckptsync.sync import fetching, judging, pruning, pulling, pushing, receipts
from ckptsync.sync.run import Run
from ckptsync.util import state

StrPath = str | os.PathLike[str]


def push(
    source: StrPath, dest: str, *, dry_run: bool = False, progress: Progress | None = None, **settings: Any
) -> Pushed:
    """Sends one checkpoint, or what a run folder holds now, checks it, and applies the run's rules.

    Raises `BadCheckpoint` if the newest is incomplete or rejected, and `NoCheckpoint` if the source has none.
    """
    return pushing.push(
        Run(config.settings(source=source, dest=dest, **settings), progress, sets_rules=True), dry_run=dry_run
    )


def prune(dest: str, *, dry_run: bool = False, **settings: Any) -> Pruned:
    """Applies the run's stored rules, as changed by those given here. It needs no local files."""
    run = Run(config.settings(dest=dest, **settings), sets_rules=True)
    try:
        listed = run.listed()
    except NoCheckpoint:
        # An upload or some nodes' parts may have been abandoned before the first checkpoint was whole.
        if run.store.exists and not dry_run:
            pruning.prune(run)
        raise
    if run.settings.metric or run.settings.keep_best:
        pruning.check_metric(listed, run.rules.metric)
    return pruning.prune(run, dry_run=dry_run)


def list_checkpoints(dest: str) -> list[Checkpoint]:
    """Newest first. It is empty only if an authenticated look found none."""
    run = _run(dest, None)
    try:
        return [run.checkpoint(entry) for entry in run.listed()]
    except NoCheckpoint:
        return []


def pull(
    dest: str,
    folder: StrPath,
    *,
    name: str | None = None,
    step: int | None = None,
    best: bool = False,
    resumable: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Pulled:
    """Puts the files of the newest good checkpoint, or of the one chosen, directly in `folder`.

    Raises `NoCheckpoint` if there is none at all, and `BadCheckpoint` if there are some and none will do.
    """
    if (name is not None) + (step is not None) + best > 1:
        raise UsageError("--name, --step and --best each choose a checkpoint; give only one of them.")
    run, target = _run(dest, progress, **settings), _path(folder)
    return pulling.pull(run, lambda _: target, name=name, step=step, best=best, resumable=resumable)


def resume(dest: str, folder: StrPath, **settings: Any) -> str | None:
    """The path of the newest checkpoint that training can resume from, for `trainer.train(resume_from_checkpoint=…)`.

    `folder` is the trainer's output folder. A copy that is there already is used; otherwise one is pulled into a hidden
    folder inside it. `None` means that there is no checkpoint at all. Any other trouble raises.
    """
    run, root = _run(dest, None, **settings), _path(folder)
    hidden = root / ".ckptsync-resume"

    def place(entry: Entry) -> Path:
        local = root / entry.name.rpartition("/")[2]
        return local if pulling.holds(local, run.store.manifest(entry).payloads) else hidden / entry.folder

    try:
        pulled = pulling.pull(run, place, resumable=True)
    except NoCheckpoint:
        return None
    for earlier in hidden.glob("[!.]*"):
        if str(earlier) != pulled.folder:
            shutil.rmtree(earlier, ignore_errors=True)
    return pulled.folder


def verify(dest: str, name: str | None = None, *, progress: Progress | None = None, **settings: Any) -> Verified:
    """Checks a stored checkpoint again from the Hub's bytes, by default the newest, and records the verdict.

    Raises `BadCheckpoint` unless it is good afterwards.
    """
    run = _run(dest, progress, **settings)
    entry = (run.listed() if name is None else run.named(name))[0]
    (home := run.settings.spool or state.home()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="verify-", dir=home) as scratch:
        try:
            verdict = fetching.examine(run, entry, Path(scratch))
        except fetching.BadCopy as bad:
            judging.demote(run, entry, bad.reason)
            raise
    if verdict.status == "pending":
        raise Error(f"{entry.name} could not be checked, as {verdict.reason}; try again.")
    entry = judging.record(run, entry, verdict, anew=True)
    result = Verified(run.checkpoint(entry), json.loads(verdict.encode()))
    if entry.status not in ("verified", run.settings.require):
        error = BadCheckpoint(f"{entry.name} is {entry.status}: {(entry.reason or verdict.reason or '').rstrip('.')}.")
        error.result = result
        raise error
    return result


def compare(dest: str, folder: StrPath, name: str | None = None) -> Pulled:
    """Checks a local folder against a stored manifest, by default the newest good one's, without downloading it."""
    run = _run(dest, None)
    entries = run.listed() if name is None else run.named(name)
    return pulling.compare(run, next((entry for entry in entries if entry.good), entries[0]), _path(folder))


def mark(dest: str, name: str, word: Literal["keep", "bad", "clear"]) -> Checkpoint:
    """Records a person's word on a checkpoint. It removes nothing until the next prune."""
    if word not in ("keep", "bad", "clear"):
        raise UsageError(f"{word!r} is not a mark; write keep, bad or clear.")
    run = _run(dest, None)
    folder, wanted = run.named(name)[0].folder, None if word == "clear" else word

    def edit(ledger: Ledger) -> Change | None:
        entry = ledger.checkpoints.get(folder)
        if not entry or entry.removed_at:
            raise BadCheckpoint(f"{name} was pruned just now; `ckptsync list` shows what is left.")
        if entry.mark == wanted:
            return None
        return Change(f"Mark {folder[:80]} {word}", ledger.with_entries(entry.replace(mark=wanted, marked_at=time.time())))

    return run.checkpoint(run.update(edit, tidy=True).checkpoints[folder])


def receipt(dest: str) -> dict[str, Any]:
    """The run's whole record, as data that is ready for `json.dump`."""
    return receipts.receipt(_run(dest, None))


def _run(dest: str, progress: Progress | None, **settings: Any) -> Run:
    return Run(config.settings(dest=dest, **settings), progress)


def _path(folder: StrPath) -> Path:
    try:
        return values.path(folder).resolve()
    except ValueError as error:
        raise UsageError(f"{error}.") from None
