"""What `resume` knows about the saves in the trainer's folder. They get their lines as they would in a push."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ckptsync.checks.scan import scan as scan_tensors
from ckptsync.engine.plan import copied
from ckptsync.errors import BadCheckpoint, Error
from ckptsync.model import placing, restarts
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.health import COMPARISON
from ckptsync.restore import placement
from ckptsync.run.comparing import NO_BACKLOG, Backlog, Predecessors
from ckptsync.run.run import Run, Task
from ckptsync.source import takeovers
from ckptsync.source.candidate import Files
from ckptsync.source.describing import candidate_of, describe
from ckptsync.source.discover import model_files, names
from ckptsync.source.discover.found import Found
from ckptsync.source.pointers import Pointers
from ckptsync.source.ready.completeness import CompletenessCheck, Incomplete
from ckptsync.source.scanner import first_scan

_TRAINERS_FOLDER = re.compile(r"checkpoint[-_]\d+")
"""Trainer and Accelerate resume from the last folder with such a name, whatever it holds."""
_CLOCK_SKEW = 3600
"""Seconds. A line that was never sent, and is older than the Hub's latest by more than this, is an earlier attempt."""


class LocalSaves:
    """One look at the folder."""

    def __init__(self, run: Run, task: Task, root: Path) -> None:
        self._run, self._settings, self._task, self._root = run, run.settings, task, root
        settings = run.settings.model_copy(update={"source": root, "weights_only": False, "attach": ()})
        self._snapshot = snapshot = first_scan(settings)
        self._check = CompletenessCheck(settings.ready_when, bursts=snapshot.bursts, leads=settings.leads)
        self.found = snapshot.found

    def choices(self, *, with_unsent: bool) -> list[Entry]:
        """The checkpoints of the folder's own lines, stored or not. With none, the latest stored line will do."""
        known, listed = list(self._run.ledger.checkpoints.values()), self._run.ledger.listed()
        own, unsent = self._placed(known)
        needless = restarts.past_the_end(unsent, known)
        unsent = [entry for entry in unsent if entry.folder not in needless]
        sizes, names = Counter(entry.line for entry in unsent), {entry.name for entry in listed}

        def is_of_the_run(entry: Entry) -> bool:
            # One save by itself that has a stored one's name is more likely a damaged copy than another run.
            is_a_copy = sizes[entry.line] == 1 and entry.name in names
            has_forked = entry.order.generation > 0
            return entry.line in own or (not is_a_copy and (has_forked or self._may_be_the_run(entry, listed)))

        usable = [
            e for e in filter(is_of_the_run, unsent) if not _follows_doubt(e, known) and self._is_whole(e, listed)
        ]
        stored = [entry for entry in listed if entry.line in own]
        if not with_unsent and usable and listed and not stored:
            raise BadCheckpoint(f"{usable[-1].name} in {self._root} is of no line that is stored", "push it first")
        deleted = (save for save in self._saves if (entry := _stored_as(save, known)) and entry.deleted)
        if listed and not (stored or usable) and (left := next(deleted, None)):
            cause = f"{left.name} in {self._root} was deleted from {self._run.dest}, which now has only other lines"
            raise BadCheckpoint(cause, "push it by name to go on from it, or move it away")
        return [*stored, *usable] if with_unsent else stored

    def _placed(self, known: Sequence[Entry]) -> tuple[set[str], list[Entry]]:
        """The stored lines that this folder wrote or took over, and its other saves with their lines."""
        stored_as = {save.folder: entry for save in self._saves if (entry := _stored_as(save, known))}
        held, sources = takeovers.held_by(self._snapshot.sources), set(self._snapshot.sources)
        held |= {stored_as[save.folder].digest: save.series for save in self._saves if save.folder in stored_as}
        fresh = [save for save in self._saves if save.folder not in stored_as]
        claims = placing.Claims(held, copied(fresh, self._snapshot, stored_as))
        own = {entry.line for entry in known if entry.digest in held or sources.intersection(entry.sources)}
        listed = [entry for entry in known if not entry.removed_at]
        heads = {entry.line: entry for entry in listed}.values()
        named_after_it = {head.line for head in heads if placement.source_of(head, listed, self._root) != self._root}
        return own or named_after_it, placing.place(known, fresh, claims, as_one=self._run.rules.group_by == "none")

    def damage_in(self, entry: Entry, *, is_a_rollback: bool = False) -> str | None:
        """What the tensor scan, and the comparison with the last good one, have against one that was not sent."""
        run, found = self._run, self.found[entry.folder]
        self._task.begin("checking", found.name)
        files, python = list(Files.of(found).in_its_folder().stats), self._settings.check_python
        scanned = scan_tensors(found.base, files, self._task.cancel, python=python)
        if scanned.outcome == "skipped":
            raise Error(f"{found.name} could not be scanned ({scanned.reason}); try again.")
        if (damage := scanned.reason if scanned.outcome == "failed" else scanned.bad_state) or not scanned.summary:
            return damage
        backlog = self._backlog() if is_a_rollback else NO_BACKLOG
        health = Predecessors(run, self._task, entry, run.ledger.listed(), backlog).assess(scanned.summary).health
        is_unproved = any(trouble.is_fresh and COMPARISON in trouble.awaits for trouble in health.troubles)
        has_diverged = is_a_rollback and restarts.loss_had_left_its_range(health.troubles)
        return (
            health.reason if is_unproved or has_diverged or (health.outcome == "ruined" and run.rules.holds) else None
        )

    def _backlog(self) -> Backlog:
        """The saves here, so that one is compared with the one before it, even if that is not stored yet."""

        def files_of(entry: Entry) -> Files | None:
            found = next((self.found[key] for key in entry.stat_hashes if key in self.found), None)
            return Files.of(found).in_its_folder() if found else None

        return Backlog(self._placed(list(self._run.ledger.checkpoints.values()))[1], files_of)

    def copy_of(self, entry: Entry) -> Entry | None:
        """The save in the folder that a stored checkpoint was made from, with that one's line."""
        same = (save for save in self._saves if save.folder in entry.stat_hashes)
        return next((save.replace(line=entry.line, order=entry.order) for save in same), None)

    def pointers_to(self, path: Path) -> Pointers:
        """Those in the folder that name a save like this one."""
        families = (found.family for found in self.found.values() if path_of(found) == path)
        return self._snapshot.pointers.get(next(families, ""), {}) if self._snapshot.folder == self._root else {}

    def is_complete(self, folder: Path) -> bool:
        return any(path_of(found).is_relative_to(folder) and not self._lack(found) for found in self.found.values())

    def later_than(self, path: Path) -> dict[Path, bool]:
        """What a trainer that looks for its latest save would take in place of this one, and whether it is complete."""
        later = {other: self.is_complete(other) for other in placement.later_saves(path) if _is_the_trainers(other)}
        chosen = next((found for found in self.found.values() if path_of(found) == path), None)
        for found in self.found.values() if chosen and chosen.number else ():
            if chosen and found.family == chosen.family and (found.number or ()) > (chosen.number or ()):
                later |= {path: not self._lack(found) for path in own_paths(found) if _is_the_trainers(path)}
        return dict(sorted(later.items()))

    def in_the_way_of_a_first_start(self) -> dict[Path, str]:
        """What the trainer must not go on from, and why. Raises if that is more than a kill explains."""
        saves = list(self._likeliest.values())
        numbered = [found for found in saves if found.is_numbered] or saves
        # With parts on the Hub, DEST is known to be right, and a lone save to be one that the nodes did not finish.
        is_first = len(numbered) == 1 and (not self._settings.node or self._run.ledger.parts or self._lack(numbered[0]))
        if numbered and not is_first:
            newest = max(numbered, key=lambda found: (found.number or (), found.saved_at))
            if self._settings.node and not self._lack(newest):
                raise BadCheckpoint(
                    f"{self._root} has this node's part of {newest.name}, and {self._run.dest} has no checkpoint",
                    "check DEST and push it from every node, or move it away to start from scratch",
                )
            raise BadCheckpoint(
                f"No checkpoint in {self._root} can be used ({newest.name}: {self._objection(newest)})",
                "repair one, or move them away to start from scratch",
            )
        paths = {path: why for f in numbered if (why := self.proof_against(f)) for path in own_paths(f)}
        for path in () if self._settings.checkpoints else self._root.glob("checkpoint*"):
            is_a_save = _TRAINERS_FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
            if is_a_save and _is_the_trainers(path) and not self.is_complete(path):
                paths.setdefault(path, "it is not complete")
        for found in (found for found in numbered if path_of(found) in paths):
            paths |= {self._root / name: "it names that save" for name in self.pointers_to(path_of(found))}
        return {path: why for path, why in paths.items() if path != self._root}

    @cached_property
    def _saves(self) -> list[Entry]:
        """The complete ones, each with its stat hash for a folder."""
        complete = [candidate_of(found, self._snapshot) for found in self.found.values() if not self._lack(found)]
        saves = describe(complete, self._snapshot, None, named=False, is_part=False).values()
        return [Unsent.of_save(save) for save in saves]

    def _is_a_save(self, found: Found) -> bool:
        """The folder may also hold a teacher or a base model."""
        is_named = found.has_optimizer or found.is_numbered or names.says_save(found.basename)
        is_another = names.says_another_model(path_of(found).relative_to(self._root).as_posix())
        return is_named and not is_another and all(map(_is_the_trainers, own_paths(found)))

    @cached_property
    def _likeliest(self) -> dict[str, Found]:
        """While nothing is stored: the likeliest to be a save of the run, its series, and its model's other names."""
        saves = {key: found for key, found in self.found.items() if self._is_a_save(found)}
        latest = max((found.saved_at for found in saves.values()), default=0)

        def likelihood(found: Found) -> tuple[bool, bool, int, float]:
            may_be_torn = found.saved_at == latest and bool(_TRAINERS_FOLDER.fullmatch(found.basename))
            return found.has_optimizer or may_be_torn, found.is_numbered, -found.name.count("/"), found.saved_at

        def goes_with(found: Found, lead: Found) -> bool:
            is_beside = Path(found.name).parent == Path(lead.name).parent and found.tensor_names == lead.tensor_names
            return found.family == lead.family or (is_beside and found.saved_at >= lead.saved_at - _CLOCK_SKEW)

        lead = max(saves.values(), key=likelihood, default=None)
        return {key: found for key, found in saves.items() if lead and goes_with(found, lead)}

    def _may_be_the_run(self, entry: Entry, listed: Sequence[Entry]) -> bool:
        """For a save that continues no stored line."""

        def is_alike(other: Entry) -> bool:
            is_beside = Path(other.series).parent == Path(entry.series).parent and other.names_hash == entry.names_hash
            return (is_beside or other.series == entry.series) and entry.has_optimizer >= other.has_optimizer

        is_recent = all(entry.saved_at >= other.saved_at - _CLOCK_SKEW for other in listed)
        if not listed:
            return entry.folder in self._likeliest
        return self._is_a_save(self.found[entry.folder]) and is_recent and any(map(is_alike, listed))

    def _is_whole(self, entry: Entry, listed: Sequence[Entry]) -> bool:
        """Nodes agree on a save that was not sent only if each sees all of it."""
        if not self._settings.node or self._settings.node.of == 1:
            return True
        with contextlib.suppress(Incomplete):
            evidence = self._check(self.found[entry.folder])
            return not evidence.doubt and (len(listed[0].stat_hashes) == 1 if listed else evidence.marked)
        return False

    def _objection(self, found: Found) -> str | None:
        entry = next((save for save in self._saves if save.folder == found.stat_hash), None)
        return self._lack(found) or (entry and self.damage_in(entry)) or None

    def proof_against(self, found: Found) -> str | None:
        """A mere doubt, as about a format that is not known here, is none."""
        try:
            self._check(found)
        except Incomplete as reason:
            return str(reason)
        if self._settings.node:
            return "not every node has sent its part"
        return None if self._lack(found) else self._objection(found)

    def _lack(self, found: Found) -> str | None:
        """Why it may not be complete."""
        try:
            evidence = self._check(found, part=bool(self._settings.node))
        except Incomplete as reason:
            return str(reason)
        # Trainer writes the weights first, and its first save has no other to be compared with.
        is_bare = _TRAINERS_FOLDER.fullmatch(found.basename) and not (found.has_optimizer or found.sibling)
        if not evidence.marked and (found.lacks_usual_files or (is_bare and not self._settings.node)):
            return "it lacks some of a save's usual files"
        return evidence.doubt


def path_of(found: Found) -> Path:
    """What the trainer is given: its folder, or the main one of its loose files."""
    main = found.base / found.basename
    return main if found.loose and main.exists() else found.base


def _stored_as(save: Entry, known: Sequence[Entry]) -> Entry | None:
    """Samples do here, since a stored checkpoint's files are hashed before they are used."""

    def is_it(entry: Entry) -> bool:
        return save.folder in entry.stat_hashes or (save.sample_hash, save.step) == (entry.sample_hash, entry.step)

    return max(filter(is_it, known), key=lambda entry: not entry.removed_at, default=None)


def _follows_doubt(entry: Entry, known: Sequence[Entry]) -> bool:
    """Whether the last stored save before it is bad or suspect, with no rollback in between."""
    before = (e for e in known if e.line == entry.line and e.order < entry.order and not e.is_alias)
    last = max(before, key=lambda other: other.order, default=None)
    return bool(last and last.order.generation == entry.order.generation and (last.bad or last.suspect))


def _is_the_trainers(path: Path) -> bool:
    """Whether it could be the beginning of a save, as a folder with only a person's notes in it could not."""
    files = [file.name for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path.name]
    return not files or any(not names.is_document(name) or model_files.is_a_models(name) for name in files)


def own_paths(found: Found) -> list[Path]:
    return list(map(found.path, found.own_files)) if found.loose else [found.base]
