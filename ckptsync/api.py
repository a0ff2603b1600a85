"""The Python API. Each command calls the function of its name, and `**settings` are that command's flags."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from ckptsync import config
from ckptsync.commands import check as check_command
from ckptsync.commands import copy as copy_command
from ckptsync.commands import delete as delete_command
from ckptsync.commands import delete_losers, listing
from ckptsync.commands import diff as diff_command
from ckptsync.commands import export as export_command
from ckptsync.commands import mark as mark_command
from ckptsync.commands import prune as prune_command
from ckptsync.commands import pull as pull_command
from ckptsync.commands import push as push_command
from ckptsync.commands import receipt as receipt_command
from ckptsync.commands import resume as resume_command
from ckptsync.commands import runs as runs_command
from ckptsync.commands import status as status_command
from ckptsync.commands import verify as verify_command
from ckptsync.commands.adopt import Adoption
from ckptsync.commands.run_status import keeping_up_to_date
from ckptsync.commands.watch import Watching
from ckptsync.config import Settings, values
from ckptsync.errors import NoCheckpoint, UsageError
from ckptsync.publish.model import Wishes
from ckptsync.restore import selection, winners
from ckptsync.restore.selection import Choice
from ckptsync.results import (
    Adopted,
    Audited,
    Checked,
    Checkpoint,
    Copied,
    Deleted,
    Difference,
    Exported,
    Progress,
    Pruned,
    Pulled,
    Pushed,
    Resumed,
    StoredRun,
    Verified,
    Winnowed,
)
from ckptsync.run import Run, Task

StrPath = str | os.PathLike[str]


def push(
    source: StrPath, dest: str, *, dry_run: bool = False, progress: Progress | None = None, **settings: Any
) -> Pushed:
    """Sends one checkpoint, or what a run folder holds now, checks it, and applies the run's rules.

    Raises `BadCheckpoint` if the newest is incomplete, suspect or rejected, and `NoCheckpoint` if the source has none.
    """
    return push_command.push(config.settings(source=source, dest=dest, **settings), progress, dry_run=dry_run)


def watch(source: StrPath, dest: str, **settings: Any) -> Watching:
    """Starts a daemon that sends checkpoints as this process saves them, and returns at once.

    It sends the last save when its `with` block ends, at its `stop()`, or when this process ends. Trouble is logged.
    """
    loaded = config.load(None, settings | {"source": source, "dest": dest})
    if given := sorted(loaded.service.model_fields_set & {"resume", "restarts", "if_bad"}):
        raise UsageError(f"{given[0]} is for a trainer that `ckptsync watch` starts; see `ckptsync.resume` and on_bad.")
    if loaded.runs[0].dest.is_sweep:
        raise UsageError(f"{dest} stands for several runs; call watch for each.")
    return Watching(loaded)


def prune(dest: str, *, dry_run: bool = False, **settings: Any) -> Pruned:
    """Applies the run's stored rules, as changed by those given here. It needs no local files."""
    with keeping_up_to_date(selection.one_run(config.settings(dest=dest, **settings), sets_rules=True)) as run:
        return prune_command.prune(run, dry_run=dry_run)


def list_checkpoints(dest: str) -> list[Checkpoint]:
    """Newest first. It is empty only if an authenticated look found none. Runs below `dest` do not count."""
    with contextlib.suppress(NoCheckpoint, selection.IsParent):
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
    include: str | Sequence[str] = (),
    progress: Progress | None = None,
    **settings: Any,
) -> Pulled:
    """Puts the files of the newest good checkpoint, or of the one chosen, directly in `folder`.

    `include` and `weights_only=True` take only some of them. Raises `NoCheckpoint` if there is none at all, and
    `BadCheckpoint` if there are some and none will do.
    """
    choice, target = Choice(name, step, best, resumable), _path(folder)

    def job(run: Run, choice: Choice) -> Pulled:
        with task_for(progress) as task, keeping_up_to_date(run):
            return pull_command.pull(run, task, target, choice, [include] if isinstance(include, str) else include)

    return winners.with_the_chosen(config.settings(dest=dest, **settings), choice, job)


def resume(
    dest: str,
    folder: StrPath,
    *,
    in_place: bool = False,
    name: str | None = None,
    step: int | None = None,
    **settings: Any,
) -> str | None:
    """The path of the newest checkpoint that training can resume from, for `trainer.train(resume_from_checkpoint=…)`.

    `folder` is the trainer's output folder. A copy that is there already is used; otherwise one is pulled into a hidden
    folder inside it. With `in_place` it goes where the trainer had it, as with the command, for a trainer that finds
    its own checkpoint. `None` means that there is no checkpoint at all. Any other trouble raises. `name`
    or `step` goes back to an earlier checkpoint.
    """
    try:
        return resumed(dest, folder, in_place=in_place, name=name, step=step, **settings).path
    except NoCheckpoint:
        return None


def resumed(
    dest: str,
    folder: StrPath,
    *,
    in_place: bool,
    name: str | None = None,
    step: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Resumed:
    """As `resume`, with all that the command prints."""
    with task_for(progress) as task:
        return resume_command.resume(
            _run(dest, **settings), task, _path(folder), Choice(name, step, resumable=True), in_place=in_place
        )


def export(
    dest: str,
    target: str,
    *,
    name: str | None = None,
    step: int | None = None,
    best: bool = False,
    resumable: bool = False,
    dtype: str | None = None,
    base_model: str | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Exported:
    """Puts the model of the checkpoint that `pull` would take, with a card, in the repo or folder `target`.

    That must be new, empty or of an earlier export. Shards become safetensors, and so does any model with `dtype`.
    """
    there, wishes = config.settings(dest=target).dest, Wishes(dtype, base_model)

    def job(run: Run, choice: Choice) -> Exported:
        with task_for(progress) as task:
            return export_command.export(run, task, there, choice, wishes)

    return winners.with_the_chosen(config.settings(dest=dest, **settings), Choice(name, step, best, resumable), job)


def copy(
    origin: str,
    target: str,
    *,
    name: str | None = None,
    step: int | None = None,
    best: bool = False,
    resumable: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Copied:
    """Copies a run's good checkpoints, or the one chosen, with all their records. It sends only what `target` lacks.

    It removes nothing. Raises `BadCheckpoint`, with what was copied as its `result`, if one cannot be.
    """
    choice, there = Choice(name, step, best, resumable), Run(config.settings(dest=target, **settings))

    def job(run: Run, choice: Choice) -> Copied:
        with task_for(progress) as task, keeping_up_to_date(there):
            return copy_command.copy(run, there, task, choice, dry_run=dry_run)

    return winners.with_the_chosen(config.settings(dest=origin, **settings), choice, job)


def adopt(dest: str, *, dry_run: bool = False, progress: Progress | None = None, **settings: Any) -> Adopted:
    """Reads, checks and lists the checkpoints that another tool has put in `dest`. It does not ask.

    Raises `NoCheckpoint` if nothing there looks like one, and `BadCheckpoint` if none is good.
    """
    with keeping_up_to_date(selection.one_run(config.settings(dest=dest, **settings), sets_rules=True)) as run:
        adoption = Adoption(run)
        with task_for(progress) as task:
            return adoption.plan() if dry_run else adoption.carry_out(task)


def delete_except_best(dest: str, count: int, *, dry_run: bool = False, **settings: Any) -> Winnowed:
    """Removes all runs below `dest` but the `count` best by their metric, and any in doubt. It does not ask."""
    planned = delete_losers.plan(chosen := config.settings(dest=dest, **settings), count)
    return planned if dry_run else delete_losers.carry_out(chosen, planned)


def runs(where: str | None = None, *, metric: str | None = None, mode: str | None = None) -> list[StoredRun]:
    """The runs of an owner or below a destination, by default those of the token's own account. The best come first."""
    return runs_command.runs(None if where is None else str(where), config.local_settings(metric=metric, mode=mode))


def delete(dest: str, names: str | Sequence[str] | None = None, *, dry_run: bool = False, **settings: Any) -> Deleted:
    """Removes the checkpoints or lines of these names, or with none the whole run, and frees the storage.

    It does not ask. Files that ckptsync did not write stay.
    """
    with keeping_up_to_date(delete_command.run_for(config.settings(dest=dest, **settings))) as run:
        planned = delete_command.plan(run, [names] if isinstance(names, str) else names)
        return planned if dry_run else delete_command.delete(run, planned, whole_run=names is None)


def verify(dest: str, name: str | None = None, *, progress: Progress | None = None, **settings: Any) -> Verified:
    """Checks a stored checkpoint again from the stored bytes, by default the newest, and records the verdict.

    Raises `BadCheckpoint` unless it is good afterwards.
    """
    with task_for(progress) as task, keeping_up_to_date(_run(dest, **settings)) as run:
        return verify_command.verify(run, task, name)


def verify_all(dest: str, *, budget: str | None = None, progress: Progress | None = None, **settings: Any) -> Audited:
    """Checks all that is stored in or below `dest`, the longest unchecked first. `budget` is like `200GB` or `30m`.

    Raises `BadCheckpoint` if anything is damaged, or is no longer good.
    """
    return audit([config.settings(dest=dest, **settings)], budget, progress)


def audit(configured: Sequence[Settings], budget: str | None, progress: Progress | None) -> Audited:
    """As `verify_all`, with one budget for several runs."""
    try:
        limit = values.Budget() if budget is None else values.budget(budget)
    except ValueError as error:
        raise UsageError(f"--budget: {error}.") from None
    with task_for(progress) as task, contextlib.ExitStack() as stack:
        found = {run.dest: run for settings in configured for run in selection.all_runs(settings)}
        return verify_command.verify_all(
            [stack.enter_context(keeping_up_to_date(r)) for r in found.values()], task, limit
        )


def compare(dest: str, folder: StrPath, name: str | None = None) -> Pulled:
    """Checks a local folder against a stored manifest, by default the newest good one's, without downloading it."""
    return pull_command.compare(_run(dest), _path(folder), name)


def mark(dest: str, name: str, word: mark_command.Word) -> Checkpoint:
    """Puts a manual mark on a checkpoint, or with `ok` accepts a suspect or lets a fallback go.

    `last-good` marks all later saves of its line bad. It removes nothing until the next prune."""
    if word not in get_args(mark_command.Word):
        raise UsageError(f"{word!r} is not a mark; write ok, keep, bad, last-good or clear.")
    with keeping_up_to_date(_run(dest)) as run:
        return mark_command.mark(run, name, word)


def check(source: StrPath, *, progress: Progress | None = None, **settings: Any) -> Checked:
    """Goes through a run folder's saves in order, with no account and no upload. `device` asks for forward passes.

    Raises `BadCheckpoint`, with the findings as its `result`, if the newest is not good.
    """
    with task_for(progress) as task:
        return check_command.check(config.local_settings(source=source, **{"device": "none"} | settings), task)


def diff(*names: StrPath, **settings: Any) -> Difference:
    """How one checkpoint differs from another: `diff(dest, a, b)` for stored ones, or `diff(path, path)`."""
    with task_for(None) as task:
        if len(names) == 3:
            return diff_command.of_stored(_run(str(names[0]), **settings), str(names[1]), str(names[2]))
        if len(names) == 2:
            return diff_command.of_paths([config.local_settings(source=path, **settings) for path in names], task)
    raise UsageError("Two checkpoints are needed; give DEST and two names, or two paths.")


def status(dest: str | None = None) -> list[dict[str, Any]]:
    """How each run on this machine stands or, with a look at its destination, the runs in or below `dest`."""
    return [*map(status_command.as_json, status_command.statuses([config.settings(dest=dest)] if dest else None))]


def receipt(dest: str) -> dict[str, Any]:
    """The run's full record, as data that is ready for `json.dump`."""
    return receipt_command.receipt(_run(dest))


def _run(dest: str, **settings: Any) -> Run:
    return selection.one_run(config.settings(dest=dest, **settings))


@contextlib.contextmanager
def task_for(progress: Progress | None) -> Iterator[Task]:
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
