"""Prepares the trainer's folder for each start. No trainer and no worker uses it meanwhile."""

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from concurrent.futures import wait
from pathlib import Path

from ckptsync.commands.resume import resume
from ckptsync.config import Settings
from ckptsync.engine.situation import Situation
from ckptsync.errors import NeedsPerson, NoCheckpoint, Unreachable
from ckptsync.model import restarts
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.restarts import Point
from ckptsync.restore import placement
from ckptsync.restore.local_saves import LocalSaves, own_paths
from ckptsync.restore.selection import Choice, Restart
from ckptsync.results import Resumed
from ckptsync.run import Run, Task
from ckptsync.source.discover.found import Found
from ckptsync.source.scanner import first_scan
from ckptsync.store.failures import MayBeHidden
from ckptsync.store.journal import Change
from ckptsync.store.movers import Movers
from ckptsync.util.threads import in_background

_PATIENCE = 8


class Restorer:
    """Its methods return the checkpoint that they have put in place, or `None` if training starts from scratch."""

    def __init__(self, settings: Settings, movers: Movers) -> None:
        assert settings.source
        self.task, self._store_is_down_until = Task(), 0.0
        self._settings, self._movers, self._root = settings, movers, settings.source.resolve()

    def saves_here(self) -> dict[str, Found]:
        """By stat hash, complete or not."""
        return dict(first_scan(self._settings).found)

    def for_the_first_start(self) -> Resumed | None:
        """Does what `resume` does."""
        run = self._run()
        try:
            return self._resume(run, None)
        except MayBeHidden:
            # The repo is about to be made anyway, and that tells whether it was missing.
            run.backend.create(self._settings.public)
            return self._resume(run, None)

    def after_a_crash(self, last_seen: Situation | None) -> Resumed | None:
        if last_seen:
            self._put_back_from_the_spool(last_seen, before=None)
        return self._newest(Restart(), last_seen)

    def after_a_bad_save(self, bad: Entry, last_seen: Situation, older: Collection[str]) -> Resumed | None:
        """Goes back to the last good checkpoint before `bad`, the first save of a bad stretch.

        `older` has the stat hashes of the saves from before this start.
        """
        good = {key for key, entry in last_seen.stored_as.items() if entry.good}
        since = [f for key, f in self.saves_here().items() if key not in (*older, *good) and _is_since(f, bad)]
        self._set_aside(since, f"the run had gone bad by {bad.name}")
        self._put_back_from_the_spool(last_seen, before=bad)
        resumed = self._newest(Restart(before=Point.of(bad), is_a_rollback=True), last_seen)
        with contextlib.suppress(Unreachable, NeedsPerson):
            if (run := self._with_its_ledger()).ledger.checkpoints:
                run.update(lambda ledger: _condemning(ledger, bad, resumed))
        return resumed

    def one_further_back(self, than: Point, last_seen: Situation) -> Resumed | None:
        """`None` if no good checkpoint is older. The good ones that it passes stay stored."""
        return self._newest(Restart(before=than, is_a_rollback=True, is_strict=True), last_seen)

    def clear_for_a_first_start(self, older: Collection[str]) -> None:
        """Moves this job's torn and bad saves away. Raises as `resume` would if those that are left may be sound."""
        saves = LocalSaves(run := self._run(), self.task, self._root)
        useless = [found for key, found in saves.found.items() if key not in older and saves.proof_against(found)]
        self._set_aside(useless, "training cannot go on from it")
        LocalSaves(run, self.task, self._root).in_the_way_of_a_first_start()

    def _set_aside(self, saves: Collection[Found], why: str) -> None:
        """With no save left to name, the pointers go too."""
        snapshot, paths = first_scan(self._settings), [path for found in saves for path in own_paths(found)]
        paths += [self._root / name for found in saves for name in found.also_named]
        left = {found.family for key, found in snapshot.found.items() if all(key != s.stat_hash for s in saves)}
        paths += [
            self._root / name for family, found in snapshot.pointers.items() if family not in left for name in found
        ]
        # A trainer may save straight into the source, and a folder cannot be moved into itself.
        paths += [found.path(name) for found in saves if self._root in own_paths(found) for name in found.files]
        placement.set_aside_and_say(self._run(), sorted(set(paths) - {self._root}), self._root, why)

    def _newest(self, restart: Restart, last_seen: Situation | None) -> Resumed | None:
        try:
            return self._resume(self._with_its_ledger(), restart)
        except (Unreachable, NeedsPerson):
            # The store's trouble must not keep a job from going on with what is on this disk.
            resumed = self._resume(self._run(), restart._replace(is_offline=True))
            if not resumed and last_seen and any(entry.may_be_good for entry in last_seen.stored_as.values()):
                raise
            return resumed

    def _resume(self, run: Run, restart: Restart | None) -> Resumed | None:
        with contextlib.suppress(NoCheckpoint):
            return resume(run, self.task, self._root, Choice(resumable=True, restart=restart), in_place=True)
        return None

    def _put_back_from_the_spool(self, last_seen: Situation, before: Entry | None) -> None:
        """The trainer's rotation may have taken a good save that is not stored yet."""
        here = self.saves_here()
        pinned = [x for key, x in last_seen.local.items() if key not in here and not x.is_held_back]
        pinned = [x for x in pinned if x.files.is_unchanged() and not x.files.folder.is_relative_to(self._root)]
        wanted = [x for x in pinned if not before or x.save.saved_at < before.saved_at]
        for local in sorted(wanted, key=lambda local: local.save.saved_at)[:-3:-1]:
            places = placement.place_of(local.save, local.files.stats, self._root).files
            if not any(map(os.path.lexists, places.values())):
                for name, place in places.items():
                    _link_or_copy(local.files.path(name), place, may_link=bool(local.candidate.number))

    def _with_its_ledger(self) -> Run:
        """Gives the store less time than usual, since the GPUs are waiting."""
        if time.monotonic() > self._store_is_down_until:
            reading = in_background((run := self._run()).refresh)
            if wait([reading], _PATIENCE).done:
                reading.result()
                return run
            run.close()
            self._store_is_down_until = time.monotonic() + _PATIENCE
        raise Unreachable(f"{self._settings.dest} does not answer", "try again later")

    def _run(self) -> Run:
        return Run(self._settings, movers=self._movers)


def _is_since(found: Found, bad: Entry) -> bool:
    return found.stat_hash in bad.stat_hashes or found.name == bad.name or found.saved_at > bad.file_time


def _condemning(ledger: Ledger, bad: Entry, resumed: Resumed | None) -> Change | None:
    """Marks what is stored of the bad stretch, so that the next saves continue the line and take its place."""

    def is_of_it(entry: Entry) -> bool:
        if resumed and not Point(resumed.step, resumed.saved_at).is_before(Point.of(entry)):
            return False
        has_diverged = entry.good and restarts.loss_had_left_its_range(entry.troubles)
        return has_diverged or entry.status == "rejected" or (not entry.good and entry.order >= bad.order)

    later = [entry for entry in ledger.listed() if entry.line == bad.line and not entry.mark and is_of_it(entry)]
    marked = [entry.replace(mark="bad", marked_at=time.time(), rolled_back=True) for entry in later]
    return Change(f"Roll back from {bad.name[-80:]}", ledger.with_entries(*marked)) if marked else None


def _link_or_copy(origin: Path, target: Path, *, may_link: bool) -> None:
    """Through a link, a trainer that saves over this name would change the pin."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        if may_link:
            return os.link(origin, target)
    shutil.copy2(origin, target)
    return None
