"""`resume`: the newest checkpoint that training can go on from, and the best one that Trainer will want at its end."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ckptsync.commands import pull
from ckptsync.errors import BadCheckpoint, NoCheckpoint, UsageError
from ckptsync.model import lines
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.record import iso
from ckptsync.multinode import parts
from ckptsync.report import rows, status
from ckptsync.restore import companions, placement, selection
from ckptsync.restore.local_saves import LocalSaves, path_of
from ckptsync.restore.placement import files_in, move_in, set_aside_and_say
from ckptsync.restore.selection import Choice
from ckptsync.restore.staging import staging_for
from ckptsync.results import Resumed
from ckptsync.run import Run, Task, download
from ckptsync.source import takeovers
from ckptsync.store import hub

Chosen = tuple[Entry, Path, list[str]]
"""A checkpoint, where it now lies, and notes."""


def resume(run: Run, task: Task, root: Path, choice: Choice, *, in_place: bool) -> Resumed:
    """Raises `NoCheckpoint` if training must start from scratch."""
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file; give the folder that the trainer saves to.")
    selection.check_is_apart(run, root)
    is_offline = hub.is_offline(run.dest) or (choice.restart and choice.restart.is_offline)
    find = _offline if is_offline else _in_place if in_place else _apart
    try:
        entry, path, notes = find(run, task, root, choice)
    except NoCheckpoint as none:
        if choice.name or choice.step is not None:
            raise BadCheckpoint(str(none)) from None
        if in_place and not choice.restart:
            for path, why in LocalSaves(run, task, root).in_the_way_of_a_first_start().items():
                set_aside_and_say(run, [path], root, why)
        raise NoCheckpoint(f"Training starts from scratch, as {none}") from None
    if in_place and path != root:
        saves = LocalSaves(run, task, root)
        for later, is_complete in saves.later_than(path).items():
            why = "it is complete, but not known to be a good save of this run" if is_complete else "it is not complete"
            why = "it comes after the one that was asked for" if choice.name or choice.step is not None else why
            notes += set_aside_and_say(
                run, [later], root, f"{why}, and the trainer would take it in place of {entry.name}"
            )
        notes += companions.bring_back(run, task, entry, path, root, saves.pointers_to(path))
    checkpoint = None if isinstance(entry, Unsent) else rows.checkpoint(run.dest, entry, run.rules)
    if not ((checkpoint.resumable if checkpoint else entry.has_optimizer) or _is_whole_here(run, entry, path)):
        notes.append(_without_optimizer(run, entry.name))
    resumed = Resumed(str(path), entry.name, checkpoint, notes, step=entry.step, saved_at=iso(entry.saved_at))
    notes += _with_no_optimizer_since(run, resumed) if choice == Choice(resumable=True) else []
    for trouble in _with_the_best(run, task, resumed, root):
        run.log.warning("the best checkpoint may be missed", cause=trouble)
        notes.append(trouble)
    return resumed


def _apart(run: Run, task: Task, root: Path, choice: Choice) -> Chosen:
    """Uses a copy that is there, and otherwise pulls into a hidden folder."""
    hidden = root / ".ckptsync-resume"

    def use(entry: Entry, notes: list[str]) -> Chosen:
        if any(path.is_symlink() for path in (hidden, hidden / entry.folder)):
            raise UsageError(f"{hidden} is or holds a link where ckptsync keeps what it pulls; delete that.")
        manifest, folder = run.store.manifest(entry), root / entry.name.rpartition("/")[2]
        is_there = files_in(folder) == manifest.payloads.keys()
        if not (is_there and all(download.matches(folder / name, file) for name, file in manifest.payloads.items())):
            folder = hidden / entry.folder
        return (
            pull.deliver(run, task, choice, entry, parts.files_for(manifest, run.settings.node), folder),
            folder,
            notes,
        )

    saves = LocalSaves(run, task, root)
    chosen = choice.use_first_good(run, task, use, lambda: saves.choices(with_unsent=False))
    for earlier in hidden.glob("[!.]*"):
        if earlier != chosen[1]:
            shutil.rmtree(earlier, ignore_errors=True)
    return chosen


def _in_place(run: Run, task: Task, root: Path, choice: Choice) -> Chosen:
    """A job that was killed may have saved once more than was sent, and must not be set back."""
    saves, restart = LocalSaves(run, task, root), choice.restart

    def among() -> list[Entry]:
        if not (run.ledger.listed() or restart):
            selection.check_is_empty(run)
        entries = saves.choices(with_unsent=True)
        if restart and not (entries := list(filter(restart.allows, entries))):
            raise NoCheckpoint(f"{root} has no good checkpoint.")
        return entries

    def use(entry: Entry, notes: list[str]) -> Chosen:
        # The daemon will finish the checks of one that is pending, and the trainer need not wait for that.
        local = saves.copy_of(entry) if restart and entry.status == "pending" else None
        if local or isinstance(entry, Unsent):
            why = f"it is not {'checked' if entry.digest else 'stored'} yet, and has had no forward pass"
            return _use_local(run, saves, choice, local or entry, why, notes)
        return _restore(run, task, choice, entry, root, notes)

    try:
        return choice.use_first_good(run, task, use, among)
    except BadCheckpoint:
        # With nothing stored, a first save that is bad is no reason to fail.
        if not restart:
            selection.listed(run)
        elif not any(entry.is_trusted for entry in among()):
            raise NoCheckpoint(f"{root} has no good checkpoint.") from None
        raise


def _use_local(run: Run, saves: LocalSaves, choice: Choice, entry: Entry, why: str, notes: list[str]) -> Chosen:
    if damage := saves.damage_in(entry, is_a_rollback=bool(choice.restart and choice.restart.is_a_rollback)):
        raise BadCheckpoint(f"{entry.name} is passed over ({damage})")
    run.log.warning("using a local checkpoint", checkpoint=entry.name, reason=why)
    return entry, path_of(saves.found[entry.folder]), [*notes, f"{entry.name} is used from this disk: {why}"]


def _restore(run: Run, task: Task, choice: Choice, entry: Entry, root: Path, notes: list[str]) -> Chosen:
    """Puts it where its trainer had it. Whatever else lies there is set aside, once the files have arrived."""
    manifest = run.store.manifest(entry)
    payloads = parts.files_for(manifest, run.settings.node)
    place = placement.place_of(entry, payloads, placement.source_of(entry, run.ledger.listed(), root))
    is_shared = len(payloads) < len(manifest.payloads)
    beside = place.folder if place.is_its_own else root / entry.folder
    with staging_for(beside, str(run.settings.node) if is_shared else "") as staging:
        entry = choice.checked(run, task, entry, staging)
        missing = {name: file for name, file in payloads.items() if not download.matches(place.files[name], file)}
        in_the_way = {place.files[name] for name in missing}
        if place.is_its_own and not is_shared and any(path.is_relative_to(place.folder) for path in in_the_way):
            # The folder is another save or a torn one, and none of it may stay among the right files.
            inside = {name: file for name, file in payloads.items() if place.files[name] == place.folder / name}
            missing |= inside
            in_the_way = {place.folder, *in_the_way} - {place.folder / name for name in inside}
        if missing:
            download.fetch(run, task, entry, missing, staging)
        # Another rank may have put the same files there meanwhile, and be reading them.
        if missing and all(download.matches(place.files[name], file) for name, file in missing.items()):
            missing = {}
        if missing:
            notes = [
                *notes,
                *set_aside_and_say(
                    run, sorted(filter(os.path.lexists, in_the_way)), root, "it differs from the stored one"
                ),
            ]
            for name in [name for name in missing if place.files[name] != place.folder / name]:
                place.files[name].parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staging / name, place.files[name])
                del missing[name]
        if missing:
            move_in(staging, place.folder, missing)
            run.log.info("pulled", checkpoint=entry.name, folder=str(place.folder))
    takeovers.note(root, entry.digest)
    return entry, place.path, notes


def _with_no_optimizer_since(run: Run, resumed: Resumed) -> list[str]:
    """Returns a note if later checkpoints were passed over for that."""
    listed = run.ledger.listed()
    chosen = next((e for e in listed if resumed.checkpoint and e.digest == resumed.checkpoint.digest), None)
    later = (
        e
        for e in listed
        if chosen and chosen.has_optimizer and e.line == chosen.line and e.order > chosen.order and not e.is_alias
    )
    if not (newest := next((entry for entry in later if entry.good and not entry.has_optimizer), None)):
        return []
    note = f"{newest.name} has no optimizer state, so training goes on from {resumed.name}"
    run.log.warning("passed over", checkpoint=newest.name, reason=note)
    return [note]


def _is_whole_here(run: Run, entry: Entry, folder: Path) -> bool:
    """Whether the trainer's own copy still has the optimizer's files that slimming took from the stored one."""
    slimmed = run.store.manifest(entry).slimmed if entry.slimmed_files else None
    return bool(slimmed and all(download.matches(folder / name, file) for name, file in slimmed.items()))


def _without_optimizer(run: Run, name: str) -> str:
    note = f"no optimizer state was found in {name}, so training would go on from its weights alone"
    run.log.warning("weights only", checkpoint=name, reason=note)
    return note


def _offline(run: Run, task: Task, root: Path, choice: Choice) -> Chosen:
    """A daemon that shares this home folder may have noted that the newest saves are not to be trusted."""
    here = (one for one in status.read_all() if one.dest == str(run.dest))
    doubtful = {
        p.name: one.newest_good_at or 0 for one in here for p in one.of_kind("suspect", "rejected", "marked bad")
    }
    cause = (
        "HF_HUB_OFFLINE is set, so the Hub was not asked" if hub.is_offline(run.dest) else f"{run.dest} cannot be asked"
    )
    why = f"{cause}, and this is the newest complete one here"
    saves, notes = LocalSaves(run, task, root), list[str]()
    for entry in (complete := lines.of_one_run(saves.choices(with_unsent=True))):
        is_meant = choice.name in (None, entry.name) and choice.step in (None, entry.step)
        is_meant = is_meant and (not choice.restart or choice.restart.allows(entry))
        if is_meant and entry.name not in doubtful and entry.saved_at <= min(doubtful.values(), default=math.inf) + 1:
            try:
                return _use_local(run, saves, choice, entry, why, notes)
            except BadCheckpoint as error:
                run.log.warning("passed over", checkpoint=entry.name, reason=error.cause)
                notes.append(error.cause)
    if complete and not choice.restart:
        raise BadCheckpoint(f"No checkpoint in {root} is sound; run `ckptsync resume` where {run.dest} can be reached.")
    raise NoCheckpoint(
        f"HF_HUB_OFFLINE is set and {root} has no complete checkpoint; "
        "if the Hub has one, run `ckptsync resume` first where that can be reached."
    )


def _with_the_best(run: Run, task: Task, resumed: Resumed, root: Path) -> Iterator[str]:
    """Yields what is amiss. Without its best checkpoint, Trainer only warns, and ends with the last weights."""
    if not (best := placement.trainers_best(path := Path(resumed.path))):
        return
    target = (root if path.parent.name == ".ckptsync-resume" else path.parent) / best.name
    name = target.relative_to(root).as_posix() if target.is_relative_to(root) else best.name
    stored = [e for e in run.ledger.listed() if e.name.rpartition("/")[2] == best.name and not e.bad]
    if resumed.checkpoint:
        # A fork's best may be of the line that it left, but never of another source's.
        chosen = next(e for e in run.ledger.checkpoints.values() if e.digest == resumed.checkpoint.digest)
        stored = [e for e in stored if e.line == chosen.line] or [e for e in stored if e.sources == chosen.sources]
    entry = min(stored, key=lambda entry: entry.name != name, default=None)
    # The best of a save that was never sent may be newer than the store's of that name.
    is_to_be_the_stored_one = entry and resumed.checkpoint
    if target != path and (is_to_be_the_stored_one or not LocalSaves(run, task, root).is_complete(target)):
        try:
            if not entry:
                raise BadCheckpoint(
                    "it is not complete on this disk"
                    if hub.is_offline(run.dest)
                    else "it is not stored; see --keep-best"
                )
            _restore(run, task, Choice(), entry.replace(name=name, series=""), root, [])
        except BadCheckpoint as error:
            yield f"{best.name}, which load_best_model_at_end would load, is not restored: {str(error).rstrip('.')}"
            return
    if best.is_absolute() and best.resolve() != target.resolve():
        yield f"Trainer knows its best checkpoint as {best}, and finds it in {target.parent} only after its next save"
