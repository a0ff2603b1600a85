"""The Python API. Each command calls the function of its name, and `**settings` are that command's flags."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ckptsync import config
from ckptsync.commands import listing, parents, status
from ckptsync.commands import mark as mark_command
from ckptsync.commands import prune as prune_command
from ckptsync.commands import pull as pull_command
from ckptsync.commands import push as push_command
from ckptsync.commands import receipt as receipt_command
from ckptsync.commands import verify as verify_command
from ckptsync.config import values
from ckptsync.errors import NoCheckpoint, UsageError
from ckptsync.results import Checkpoint, Progress, Pruned, Pulled, Pushed, Verified
from ckptsync.run import Run, Task

StrPath = str | os.PathLike[str]


def push(
    source: StrPath, dest: str, *, dry_run: bool = False, progress: Progress | None = None, **settings: Any
) -> Pushed:
    """Sends one checkpoint, or what a run folder holds now, checks it, and applies the run's rules.

    Raises `BadCheckpoint` if the newest is incomplete, suspect or rejected, and `NoCheckpoint` if the source has none.
    """
    return push_command.push(config.settings(source=source, dest=dest, **settings), progress, dry_run=dry_run)


def prune(dest: str, *, dry_run: bool = False, **settings: Any) -> Pruned:
    """Applies the run's stored rules, as changed by those given here. It needs no local files."""
    with status.keeping_up_to_date(parents.one_run(config.settings(dest=dest, **settings), sets_rules=True)) as run:
        return prune_command.prune(run, dry_run=dry_run)


def list_checkpoints(dest: str) -> list[Checkpoint]:
    """Newest first. It is empty only if an authenticated look found none. Runs below `dest` do not count."""
    with contextlib.suppress(NoCheckpoint, parents.IsParent):
        return listing.list_checkpoints(_run(dest))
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
    target = _path(folder)
    with _task(progress) as task, status.keeping_up_to_date(_run(dest, **settings)) as run:
        return pull_command.pull(run, task, lambda _: target, name=name, step=step, best=best, resumable=resumable)


def resume(dest: str, folder: StrPath, **settings: Any) -> str | None:
    """The path of the newest checkpoint that training can resume from, for `trainer.train(resume_from_checkpoint=…)`.

    `folder` is the trainer's output folder. A copy that is there already is used; otherwise one is pulled into a hidden
    folder inside it. `None` means that there is no checkpoint at all. Any other trouble raises.
    """
    with _task(None) as task:
        return pull_command.resume(_run(dest, **settings), task, _path(folder))


def verify(dest: str, name: str | None = None, *, progress: Progress | None = None, **settings: Any) -> Verified:
    """Checks a stored checkpoint again from the Hub's bytes, by default the newest, and records the verdict.

    Raises `BadCheckpoint` unless it is good afterwards.
    """
    with _task(progress) as task, status.keeping_up_to_date(_run(dest, **settings)) as run:
        return verify_command.verify(run, task, name)


def compare(dest: str, folder: StrPath, name: str | None = None) -> Pulled:
    """Checks a local folder against a stored manifest, by default the newest good one's, without downloading it."""
    return pull_command.compare(_run(dest), _path(folder), name)


def mark(dest: str, name: str, word: Literal["keep", "bad", "ok", "clear"]) -> Checkpoint:
    """Puts a manual mark on a checkpoint, or with `ok` accepts a suspect. It removes nothing until the next prune."""
    if word not in ("keep", "bad", "ok", "clear"):
        raise UsageError(f"{word!r} is not a mark; write ok, keep, bad or clear.")
    with status.keeping_up_to_date(_run(dest)) as run:
        return mark_command.mark(run, name, word)


def receipt(dest: str) -> dict[str, Any]:
    """The run's full record, as data that is ready for `json.dump`."""
    return receipt_command.receipt(_run(dest))


def _run(dest: str, **settings: Any) -> Run:
    return parents.one_run(config.settings(dest=dest, **settings))


@contextlib.contextmanager
def _task(progress: Progress | None) -> Iterator[Task]:
    """Its checks run on another thread, and must end when the call does, even by Ctrl-C."""
    task = Task(progress) if progress else Task()
    try:
        yield task
    finally:
        task.stop()


def _path(folder: StrPath) -> Path:
    try:
        return values.path(folder).resolve()
    except ValueError as error:
        raise UsageError(f"{error}.") from None
