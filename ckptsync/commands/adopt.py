"""`adopt`: lists the checkpoints that another tool has stored, where they lie. It uploads and removes nothing."""

import dataclasses
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ckptsync import formats
from ckptsync.errors import BadCheckpoint, NoCheckpoint
from ckptsync.model import placing
from ckptsync.model.destination import storable
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload, Save, digest
from ckptsync.model.record import fingerprint
from ckptsync.model.verdict import ReadBack
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Adopted, Foreign
from ckptsync.run import Run, Task, download, pruning, upload, verdicts
from ckptsync.run.verdicts import Checks, Subject
from ckptsync.source import foreign
from ckptsync.source.candidate import Candidate
from ckptsync.source.describing import describe
from ckptsync.source.ready.readiness import Complete, Readiness, Training, Unfinished
from ckptsync.source.scanner import first_scan
from ckptsync.store.backend import Stored
from ckptsync.store.journal import RUN_RECORD, Change

_TRAINERS_LAST = "last-checkpoint"


class Adoption:
    """Making one looks at DEST. `plan` says what it has found, and `carry_out` fetches, checks and lists that."""

    def __init__(self, run: Run) -> None:
        run.refresh()
        self._run, self._listing = run, _not_ours(run)
        self._groups, self._has_a_model = foreign.groups({path: file.bytes for path, file in self._listing.items()})
        self._notes = ["the model at the top is left alone, since people load it from there"] * self._has_a_model
        if not (self._groups or run.ledger.listed()):
            selection.check_is_empty(run)
            raise NoCheckpoint(f"{run.dest} holds nothing that looks like a checkpoint", "check its spelling")

    def plan(self) -> Adopted:
        found = [
            Foreign(
                paths[0] if len(paths) == 1 else name or ".", len(paths), sum(self._listing[p].bytes for p in paths)
            )
            for name, paths in self._groups.items()
        ]
        return Adopted(str(self._run.dest), found, [], dry_run=True, notes=[*self._notes])

    def carry_out(self, task: Task) -> Adopted:
        """Raises `BadCheckpoint` if the run is left with no good checkpoint."""
        run, adopted = self._run, list[Entry]()
        run.backend.create(run.settings.public)
        with run.scratch_folder() as home:
            own_name = (run.dest.path("").rstrip("/") or run.dest.id).rpartition("/")[2]
            for name, paths in self._groups.items():
                # A checkpoint at the top gets DEST's name. Above any other, a name such as `final` would be its own.
                (root := home / ("adopting" if name else own_name)).mkdir()
                try:
                    adopted += self._adopt_group(task, name, paths, root)
                except BadCheckpoint as error:
                    self._notes.append(f"{name or 'the top'} is not adopted: {error.cause}")
                shutil.rmtree(root)
        task.progress(None)
        if not pruning.is_done(run.ledger):
            self._notes.append("the rules do not keep all of them, and `ckptsync prune` removes the rest")
        if adopted and (why := run.journal.why_history_stays(run.rules)):
            self._notes.append(f"removing them will free no storage, since {why}")
        folders = {entry.folder for entry in adopted}
        listed = rows.checkpoints(run.dest, run.ledger, [e for e in run.ledger.listed() if e.folder in folders])
        result = dataclasses.replace(self.plan(), checkpoints=listed, dry_run=False)
        if not run.ledger.newest_good():
            raise BadCheckpoint(f"{run.dest} has no good checkpoint", "see the notes and `ckptsync list`").with_result(
                result
            )
        return result

    def _adopt_group(self, task: Task, name: str, paths: Sequence[str], root: Path) -> Iterator[Entry]:
        payloads = download.fetch_unlisted(self._run, task, name, {path: self._listing[path] for path in paths}, root)
        stored_at = _as_the_trainer_had_it(root, name, paths)
        # With one time for all, no marker looks older than the files that it vouches for.
        now = time.time_ns()
        for path in stored_at:
            os.utime(root / path, ns=(now, now))
        settings = self._run.settings.model_copy(update={"source": root, "attach": ()})
        snapshot = first_scan(settings)
        sightings = list(Readiness(settings).assess(snapshot, (), (), Training.FAILED, named=False))
        self._notes += [
            f"{s.candidate.name} is not adopted: {s.reason}" for s in sightings if isinstance(s, Unfinished)
        ]
        if not sightings:
            raise BadCheckpoint("it does not look like a model")
        complete = [seen.candidate for seen in sightings if isinstance(seen, Complete)]
        saves = describe(complete, snapshot, self._run.rules.metric, named=False, is_part=False)
        self._notes += sorted(snapshot.notes)
        for candidate in sorted(complete, key=lambda candidate: saves[candidate.stat_hash].step or 0):
            doubt = foreign.doubt_about(candidate, saves[candidate.stat_hash], is_beside_a_model=self._has_a_model)
            if doubt and not settings.checkpoints:
                self._notes.append(f"{candidate.name} is not adopted: {doubt}; name it with --checkpoints if it is one")
                continue
            files = candidate.files.in_its_folder()
            its_own = {
                name: stored_at[path.relative_to(snapshot.root).as_posix()] for name, path in files.paths().items()
            }
            yield self._adopt(task, candidate, saves[candidate.stat_hash], its_own, payloads)

    def _adopt(
        self, task: Task, candidate: Candidate, save: Save, paths: Mapping[str, str], known: Mapping[str, Payload]
    ) -> Entry:
        """`paths` has where each of its files is stored."""
        run, payloads = self._run, {name: known[path] for name, path in paths.items()}
        place = next(path.removesuffix(name).rstrip("/") for name, path in paths.items())
        manifest = upload.new_manifest(run, run.ledger, _placed(run, save, payloads), payloads, candidate.roles, "new")
        has_it_alone = not save.source_folder and place and "/" not in place and place not in run.ledger.checkpoints
        folder = place if has_it_alone else upload.numbered_folder(run.ledger, save, manifest.digest)
        manifest = manifest.replace(folder=folder, lies_in=None if has_it_alone else place)
        entry, subject = Entry.of(manifest, None), Subject(candidate.files.folder, payloads, payloads)
        findings = Checks(entry.name, subject, run, task).result()
        verdict = verdicts.verdict_on(run, task, entry, ReadBack(method="full", bytes=entry.bytes), findings)

        def edit(ledger: Ledger) -> Change | None:
            if folder in ledger.checkpoints:
                return None
            objects = manifest.objects
            if changed := objects.keys() - run.store.holding(objects, run.journal.stat_as_read(objects)):
                raise BadCheckpoint(f"{min(changed)} has changed since it was read")
            change = dataclasses.replace(upload.listing(run, ledger, manifest, {}, ()), title=f"Adopt {folder[:80]}")
            return verdicts.with_verdict(run, change, change.ledger.checkpoints[folder], verdict)

        return run.update(edit, tidy=True).checkpoints[folder]


def _not_ours(run: Run) -> dict[str, Stored]:
    """The files that belong to no checkpoint of this run or of one below it."""
    if not run.backend.exists:
        return {}
    listing, ledger = run.backend.list(""), run.ledger
    below = tuple(path.partition(RUN_RECORD)[0] for path in listing if f"/{RUN_RECORD}" in path)
    # A packed base, or a file whose removal is under way, lies in a folder that a checkpoint has had.
    begun = run.journal.folders_in_the_making()
    had = tuple(f"{e.folder}/" for e in ledger.checkpoints.values() if e.lies_in is None)
    free = run.store.not_in_use(ledger, listing)
    return {
        path: file
        for path, file in free.items()
        if not path.startswith((*below, *had, *(f"{folder}/" for folder in begun)))
        and all(map(storable, path.split("/")))
    }


def _as_the_trainer_had_it(root: Path, name: str, paths: Sequence[str]) -> dict[str, str]:
    """Trainer stores its latest save under another name than its own. Returns the stored path of each local one."""
    state_file = root / name / "trainer_state.json"
    step = formats.values(state_file).get("global_step") if name == _TRAINERS_LAST and state_file.exists() else None
    if not isinstance(step, int):
        return {path: path for path in paths}
    (root / name).rename(root / f"checkpoint-{step}")
    return {f"checkpoint-{step}{path.removeprefix(name)}": path for path in paths}


def _placed(run: Run, save: Save, payloads: Mapping[str, Payload]) -> Save:
    """All that is adopted in one place counts as of one source. A second copy of a listed save shares its line."""
    stored = run.ledger.checkpoints.values()
    # Someone may load a copy that has another name, so that one must not give way to this.
    if (twin := upload.find_twin(run.ledger, save, digest(payloads))) and twin.name == save.name:
        return save.replace(**{key: getattr(twin, key) for key in ("line", "order", "generation_began_at", "is_alias")})
    save = save.replace(sources=(fingerprint(["adopted", str(run.dest)])[:8],), sites=())
    [placed] = placing.place(stored, [Unsent.of_save(save)], placing.Claims(), as_one=run.rules.group_by == "none")
    return placed
