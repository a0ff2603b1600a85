"""Whether a save is finished: by the trainer's own markers, by the files' formats, and by its ranks' files."""

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ckptsync import formats
from ckptsync.model.manifest import MAX_FILES
from ckptsync.model.record import fingerprint
from ckptsync.source import times, trainers
from ckptsync.source.discover import names, series
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.kinds import Kind
from ckptsync.source.trainers import STATE_FILES, UNFINISHED, Facts, TrainerLayout, matching

_MAX_FILE_BYTES = 500 * 10**9
_REMEDY = "for another trainer, say what ends a save with --ready-when"
_STATED = re.compile(r"(?P<before>.*\D)(?P<rank>\d{1,6})(?P<after>-of-(?P<count>\d{1,6})(?!\d).*)")
_WORLD = re.compile(r"(?P<before>.*world_size_(?P<count>\d{1,6})_rank_)(?P<rank>\d{1,6})(?P<after>.*)")
_RANK = re.compile(r"(?P<before>.*rank[-_]?)(?P<rank>\d{1,6})(?P<after>\D*)")


class Incomplete(Exception):
    """The message is the reason, as a clause."""


class Vouch(NamedTuple):
    """A marker, and the files that it is written after."""

    marker: str
    data: list[str]
    sure: bool = True
    """False for a home-made trainer's state file, which may just as well be written first."""


@dataclass
class Evidence:
    """What shows that a save is complete."""

    trainers: list[str] = field(default_factory=list)
    marked: bool = False
    """A marker or a format vouches for all of it, so a short quiet time is enough."""
    doubt: str | None = None
    """A marker is missing or old, which may mean nothing, as the trainer is not known for sure."""
    may_be_mixed: bool = False
    """The doubt is about an old marker, which naming the checkpoint does not dispel."""
    marker_hash: str | None = None
    needs: dict[str, int | None] = field(default_factory=dict)
    """The files that its files name, with their sizes where those are known."""
    facts: dict[str, Facts] = field(default_factory=dict)
    """By folder."""
    vouches: list[Vouch] = field(default_factory=list)


@dataclass(frozen=True)
class CompletenessCheck:
    """Decides whether a save is complete, given what is known about the run's other saves."""

    ready_when: Sequence[str] = ()
    marker_hashes: Mapping[str, float] = field(default_factory=dict)
    """For each set of markers that has vouched for a save, when that was saved."""
    bursts: Mapping[str, float] = field(default_factory=dict)
    """For each stat hash, when the unbroken run of writes that made it began."""
    leads: bool = True
    """False on all but the first of several nodes. That one has rank 0, which writes the final marker."""

    def __call__(self, found: Found, *, part: bool = False) -> Evidence:
        """Raises `Incomplete`. With `part`, files that are missing may be on other nodes."""
        _check_plain_signs(found)
        evidence = Evidence()
        for layout, prefix, paths in trainers.fitting(found.base.name, found.all_files):
            is_its_folder = bool(prefix) or not found.loose
            if (layout.is_format and not (layout.guess and self.ready_when)) or (is_its_folder and not self.ready_when):
                self._apply(layout, found, prefix, paths, evidence, part)
        for condition in self.ready_when:
            if not (self.leads or _is_written_here(condition, found)):
                continue
            if marker := _satisfied(condition, found):
                evidence.vouches.append(Vouch(marker, found.at_least(Kind.OPTIMIZER)))
            evidence.marked = True
        self._check_weights(found, evidence, part)
        contents = {path: _inspect(found, path, evidence.needs) for path in found.files}
        if not part:
            unseen = tuple(f"{path}/" for path in found.left_out)
            needs = {path: size for path, size in evidence.needs.items() if not f"{path}/".startswith(unseen)}
            _check_needs(needs, {path: file.size for path, file in found.all_files.items()})
            if reason := missing(found.all_files, found.sibling.all_files if found.sibling else ()):
                raise Incomplete(reason)
        if found.is_one_file:
            evidence.marked = evidence.marked or all(content.proved for content in contents.values())
        elif not evidence.marked:
            _apply_state_file(found, contents, evidence, part)
        if not (part or evidence.vouches or evidence.trainers or self.ready_when):
            evidence.doubt = evidence.doubt or fewer_than_before(found)
        self._check_ages(found, evidence)
        return evidence

    def _apply(
        self, layout: TrainerLayout, found: Found, prefix: str, paths: Collection[str], evidence: Evidence, part: bool
    ) -> None:
        if missing := next((marker for marker in layout.markers if not matching(marker, paths)), None):
            reason = f"{layout.trainer} has not written {prefix}{trainers.plain(missing)} yet"
            if part:
                return
            have, lack = _siblings(found, missing)
            if have or not layout.guess:
                raise Incomplete(reason)
            if not lack and layout.is_a_sign:
                evidence.doubt = evidence.doubt or f"{reason} ({_REMEDY})"
            return
        if facts := layout.facts(found.base / prefix, paths):
            evidence.facts[prefix] = facts
        if not part and (reason_not := layout.check(facts, paths)):
            raise Incomplete(reason_not)
        data = [prefix + path for path in matching(layout.vouches_for or "", paths)]
        if layout.tracker:
            if part and not self.leads:
                return
            if not times.was_fetched(found):
                has_tracker = self._check_tracker(found, found.base / prefix, layout.tracker, data)
                if not (has_tracker or layout.guess):
                    evidence.doubt = f"there is no {layout.tracker} beside it"
        elif layout.vouches_for:
            markers = [prefix + path for path in matching(layout.markers[0], paths)]
            evidence.vouches.append(Vouch(max(markers, key=lambda path: found.all_files[path].mtime_ns), data))
        evidence.marked = evidence.marked or (layout.is_last and not prefix)
        if not layout.guess:
            evidence.trainers.append(layout.trainer)

    def _check_tracker(self, found: Found, folder: Path, name: str, data: Collection[str]) -> bool:
        """Returns whether there is one."""
        tracker, step = folder.parent / name, series.place_of(folder.name).number
        try:
            written_at = FileStat.of(tracker.stat()).modified_at
            with formats.File(tracker) as file:
                reached = re.search(rb"\d{1,18}", file.head(200))
        except (OSError, formats.Torn):
            return False
        if not tracker.is_file():
            return False
        if not step or not reached or int(reached[0]) < step.value:
            raise Incomplete(f"{name} has not reached its step")
        tensors = (path for path in data if found.kind_of(path) >= Kind.OPTIMIZER)
        newer = [path for path in tensors if times.is_after(path, found.all_files[path], written_at)]
        in_place = any((times.born_at(found.base / path) or written_at) < written_at for path in newer)
        if newer and (in_place or written_at < self.bursts.get(found.stat_hash, _began_at(found)) - times.PAUSE):
            raise Incomplete(f"{name} is left from an earlier save (if this one is complete, touch {name})")
        return True

    def _check_weights(self, found: Found, evidence: Evidence, part: bool) -> None:
        if found.files and (found.has_weights or found.is_one_file or part):
            return
        if found.has_optimizer:
            raise Incomplete("it holds the optimizer's state and no weights")
        if found.sibling or not any(map(names.could_be_weights, found.files)):
            raise Incomplete("it holds no weights")
        if not self.ready_when:
            evidence.doubt = f"it holds no weights in a known format ({_REMEDY})"

    def _check_ages(self, found: Found, evidence: Evidence) -> None:
        files = found.all_files
        marker_hash = fingerprint({vouch.marker: files[vouch.marker] for vouch in evidence.vouches})
        evidence.marker_hash = marker_hash if evidence.vouches else None
        for marker, data, sure in evidence.vouches:
            newer = [path for path in data if files[path].mtime_ns > files[marker].mtime_ns]
            if not newer:
                continue
            newest = max(newer, key=lambda path: files[path].mtime_ns)
            reason = f"{marker} is older than {newest}, so it vouches for an earlier save (if both are right, touch it)"
            # In a folder of its own, a state file that is written first does no harm.
            matters = sure or not found.is_numbered
            if matters and files[newest].modified_at > self.marker_hashes.get(marker_hash, float("inf")) + 1e-6:
                raise Incomplete(reason)
            is_surely_newer = any(times.is_after(path, files[path], files[marker].modified_at) for path in newer)
            if is_surely_newer and times.was_rewritten(found, files[marker], files[newest], pauses_count=matters):
                if times.was_fetched(found):
                    continue
                if sure or len(newer) < len(data):
                    raise Incomplete(reason)
                evidence.doubt, evidence.may_be_mixed = reason, True
            if not sure:
                evidence.marker_hash = None


def check_union(
    name: str, sizes: Mapping[str, int], needs: Mapping[str, int | None], facts: Mapping[str, Facts]
) -> None:
    """Whether several nodes' parts make a complete checkpoint. Raises `Incomplete`."""
    for layout, prefix, paths in trainers.fitting(name.rpartition("/")[2], sizes):
        for marker in () if layout.guess else layout.markers:
            if not matching(marker, paths):
                raise Incomplete(f"no node has {prefix}{trainers.plain(marker)}")
        if reason := layout.check(facts.get(prefix, {}), paths):
            raise Incomplete(reason)
    _check_needs(needs, sizes)
    if reason := missing(sizes, ()):
        raise Incomplete(reason)


def is_same_save(one: Path, other: Path) -> bool:
    """Whether two torch files hold the same tensors, as two saves of one moment do."""
    try:
        if one.samefile(other):
            return True
        first, second = (_contents(path, FileStat.of(path.stat())).tensors_id for path in (one, other))
    except (formats.Torn, OSError):
        return False
    return first is not None and first == second


def _check_plain_signs(found: Found) -> None:
    if found.problem:
        raise Incomplete(found.problem)
    if len(found.files) > MAX_FILES or any(file.size > _MAX_FILE_BYTES for file in found.files.values()):
        raise Incomplete(
            f"a checkpoint may have at most {MAX_FILES:,} files of 500 GB at once; --exclude some, or shard it anew"
        )
    path = found.base / found.basename if found.loose else found.base
    stem = path.parent / names.stem(path.name).removesuffix("-EMA")
    for flag in (Path(form.format(folder=path, stem=stem)) for form in UNFINISHED):
        if os.path.lexists(flag):
            raise Incomplete(f"{flag.name} says that it is unfinished")
    # A temporary file that is older than the weights was left by a crash, and a later save has finished since.
    for name, file in found.temporary.items():
        if file.modified_at >= found.saved_at or not found.has_weights:
            raise Incomplete(f"{name} is still being written")


def _apply_state_file(found: Found, contents: Mapping[str, formats.Contents], evidence: Evidence, part: bool) -> None:
    state = next((name for name in STATE_FILES if name in found.files), None)
    if not state:
        if not part and (name := next((name for name in STATE_FILES if _siblings(found, name)[0]), None)):
            evidence.doubt = f"it has no {name}, which the other checkpoints have"
        return
    evidence.marked = bool(contents[state].needs)
    if evidence.marked or "step" in formats.values(found.path(state)):
        weights = found.at_least(Kind.OPTIMIZER)
        came_after_some = any(found.files[path].mtime_ns <= found.files[state].mtime_ns for path in weights)
        evidence.vouches.append(Vouch(state, weights, sure=evidence.marked and came_after_some))


def _began_at(found: Found) -> float:
    return times.bursts([found]).get(found.stat_hash, found.saved_at)


def _is_written_here(condition: str, found: Found) -> bool:
    name = condition.partition(":")[0].removeprefix("./")
    return os.path.lexists(found.base / name) or _siblings(found, re.escape(name))[0]


def _satisfied(condition: str, found: Found) -> str | None:
    """The condition's file, if it is one of the checkpoint's own."""
    name, _, test = condition.partition(":")
    name = name.removeprefix("./")
    if not os.path.lexists(found.base / name):
        raise Incomplete(f"{name} does not exist yet")
    key, _, wanted = test.partition("=")
    if test:
        value = formats.values(found.base / name).get(key)
        if wanted.strip("\"'") not in (str(value), json.dumps(value)):
            raise Incomplete(f"{key} in {name} is {'missing' if value is None else repr(value)}, not {wanted!r}")
    return name if name in found.all_files else None


def _siblings(found: Found, marker: str) -> tuple[bool, bool]:
    """Whether some like-named folder beside this one has the marker, and whether some lacks it."""
    has: list[bool] = []
    try:
        # They are not among the founds when the source is this checkpoint alone.
        for sibling in found.base.parent.iterdir() if found.number and not found.loose else ():
            if sibling != found.base and names.pattern(sibling.name) == names.pattern(found.base.name):
                has.append(bool(matching(marker, [path.name for path in sibling.iterdir()])))
                if len(has) == 20:
                    break
    except OSError:
        pass
    return any(has), not all(has)


def _inspect(found: Found, path: str, needs: dict[str, int | None]) -> formats.Contents:
    try:
        contents = _contents(found.path(path), found.files[path])
    except formats.Torn as torn:
        raise Incomplete(f"{path} {torn}") from None
    except PermissionError:
        raise Incomplete(f"{path} cannot be read; run ckptsync as the trainer's user") from None
    except OSError as error:
        raise Incomplete(f"{path} cannot be read ({error.strerror})") from None
    folder = path.rpartition("/")[0]
    needs.update({f"{folder}/{name}".lstrip("/"): size for name, size in contents.needs.items()})
    return contents


@functools.lru_cache(maxsize=512)
def _contents(path: Path, _state: FileStat) -> formats.Contents:
    return formats.inspect(path)


def _check_needs(needs: Mapping[str, int | None], sizes: Mapping[str, int]) -> None:
    for path, size in needs.items():
        if path not in sizes and not any(other.startswith(f"{path}/") for other in sizes):
            raise Incomplete(f"{path} is missing")
        if size is not None and sizes.get(path) != size:
            raise Incomplete(f"{path} has {sizes.get(path, 0):,} bytes where {size:,} are expected")


def missing(paths: Collection[str], earlier: Collection[str]) -> str | None:
    """Says which file the names of the others call for. A gap in the ranks is none if the `earlier` save has it too."""
    for (before, after, count), ranks in _by_kind(paths).items():
        if count and len(ranks) < count:
            return f"only {len(ranks)} of the {count} files like {before}*{after} are there"
        has_gap = len(ranks) > 1 and min(ranks) <= 1 and len(ranks) <= max(ranks) - min(ranks)
        if has_gap and not count and ranks not in _by_kind(earlier).values():
            return f"{before}*{after} is missing for rank {min(set(range(min(ranks), max(ranks))) - ranks)}"
    return None


def fewer_than_before(found: Found) -> str | None:
    """Says so if it has fewer files of weights or of optimizer state than the saves before it, and less in them."""
    before = [found.sibling, found.sibling.sibling or found.sibling] if found.sibling else []
    for kind, what in ((Kind.WEIGHTS, "weights"), (Kind.OPTIMIZER, "optimizer state")):
        ours, theirs = _sizes(found, kind), [_sizes(other, kind) for other in before]
        # Saved by fewer ranks or in larger shards, it would be as large as they are.
        if ours and theirs and all(len(ours) < len(s) and sum(ours) < sum(s) - min(s) / 2 for s in theirs):
            return f"it has {len(ours)} of the {len(theirs[0])} files of {what} that {before[0].name} has"
    return None


def _sizes(found: Found, kind: Kind) -> list[int]:
    # A file that is too ruined to be read is there all the same.
    kinds = (kind, Kind.PRESUMED) if kind is Kind.WEIGHTS else (kind,)
    return [file.size for name, file in found.own_files.items() if found.kind_of(name) in kinds]


def _by_kind(paths: Collection[str]) -> dict[tuple[str, str, int], set[int]]:
    """By what a path has before and after its rank, and by the number of ranks if it states that."""
    by_kind = defaultdict(set)
    for path in paths:
        if ("rank" in path or "-of-" in path) and not names.is_document(path.rpartition("/")[2]):
            match = _WORLD.fullmatch(path) or _STATED.fullmatch(path) or _RANK.fullmatch(path)
            if match and not re.fullmatch(trainers.INTERMEDIATE, path):
                count = int(match.groupdict().get("count", 0))
                by_kind[match["before"], match["after"], count].add(int(match["rank"]))
    return by_kind
