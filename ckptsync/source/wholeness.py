"""Whether a save is finished: first by the trainer's own markers, then by the files' formats."""

import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ckptsync import formats
from ckptsync.manifest import MAX_FILES
from ckptsync.record import fingerprint
from ckptsync.source import names, times
from ckptsync.source.discovery import File, Found
from ckptsync.source.layouts import LAYOUTS, STATE_FILES, UNFINISHED, Layout, matching

_MAX_FILE_BYTES = 500 * 10**9


class NotWhole(Exception):
    """The message is the reason, as a clause."""


@dataclass
class Whole:
    trainers: list[str] = field(default_factory=list)
    marked: bool = False
    """A marker or a format vouches for all of it, so a short quiet time is enough."""
    doubt: str | None = None
    """A marker is missing or old, which may mean nothing, as the trainer is not known for sure."""
    seal: str | None = None
    needs: dict[str, int | None] = field(default_factory=dict)
    """The files that its files name, with their sizes where those are known."""


@dataclass(frozen=True)
class Judge:
    ready_when: Sequence[str] = ()
    seals: Mapping[str, float] = field(default_factory=dict)
    """For each set of markers that has vouched for a save, when that was saved."""
    bursts: Mapping[str, float] = field(default_factory=dict)
    """For each stamp, when the unbroken run of writes that made it began."""

    def __call__(self, found: Found, *, part: bool = False) -> Whole:
        """Raises `NotWhole`. With `part`, files that are missing may be on other nodes."""
        _check_plain_signs(found, part)
        whole, sizes = Whole(), {path: file.size for path, file in (found.files | found.excluded).items()}
        vouching: dict[str, list[str]] = {}
        for layout, prefix, paths in _fitting(found.base.name, sizes, bool(self.ready_when)):
            if not found.loose or layout.is_format:
                self._apply(layout, found, prefix, paths, whole, vouching, part)
        weights = list(filter(names.is_weights, found.files))
        for condition in self.ready_when:
            if marker := _satisfied(condition, found, part):
                vouching[marker] = weights
            whole.marked = True
        state = next((name for name in STATE_FILES if name in found.files), None)
        if not whole.marked and not found.is_one_file:
            if state and "step" in formats.values(found.base / state):
                vouching[state] = weights
            elif not part and (name := next((n for n in STATE_FILES if not state and _siblings(found, n)[0]), None)):
                whole.doubt = f"it has no {name}, which the other checkpoints have"
        self._check_markers(found, vouching, whole)
        proved = [_inspect(found, path, whole.needs) for path in found.files]
        if not part:
            _check_needs(whole.needs, sizes)
        if found.is_one_file or (state and whole.needs):
            whole.marked = whole.marked or (all(proved) if found.is_one_file else state == "meta.json")
        return whole

    def _apply(
        self,
        layout: Layout,
        found: Found,
        prefix: str,
        paths: Collection[str],
        whole: Whole,
        vouching: dict[str, list[str]],
        part: bool,
    ) -> None:
        folder = found.base / prefix
        if missing := next((marker for marker in layout.markers if not matching(marker, paths)), None):
            reason = f"{layout.trainer} has not written {prefix}{_plain(missing)} yet"
            if part:
                return
            have, lack = _siblings(found, missing)
            if have or not layout.guess:
                raise NotWhole(reason)
            if not lack:
                whole.doubt = f"{reason} (for another trainer, say what ends a save with --ready-when)"
            return
        if layout.tracker and not part:
            self._check_tracker(found, folder, layout.tracker, whole)
        if layout.check and not part and (reason_not := layout.check(folder, paths)):
            raise NotWhole(reason_not)
        if layout.vouches_for:
            files = found.files | found.excluded
            marker = max(matching(layout.markers[0], paths), key=lambda path: files[prefix + path].mtime_ns)
            vouching[prefix + marker] = [prefix + path for path in matching(layout.vouches_for, paths)]
        whole.marked = whole.marked or not prefix
        if not layout.guess:
            whole.trainers.append(layout.trainer)

    def _check_tracker(self, found: Found, folder: Path, name: str, whole: Whole) -> None:
        tracker, step = folder.parent / name, names.number(folder.name)
        try:
            written_at = tracker.stat().st_mtime
            with tracker.open(errors="replace") as stream:
                reached = re.search(r"\d{1,18}", stream.read(200))
        except OSError:
            whole.doubt = f"there is no {name} beside it"
            return
        if not step or not reached or int(reached[0]) < step.value:
            raise NotWhole(f"{name} has not reached its step")
        before_barrier = name == "latest" and int(reached[0]) == step.value
        copied = written_at >= self.bursts.get(found.stamp, found.saved_at) - times.PAUSE
        if written_at < found.saved_at and not (before_barrier or copied):
            raise NotWhole(f"{name} is left from an earlier save (if this one is whole, touch {name})")

    def _check_markers(self, found: Found, vouching: Mapping[str, list[str]], whole: Whole) -> None:
        files = found.files | found.excluded
        whole.seal = fingerprint({marker: files[marker] for marker in vouching}) if vouching else None
        for marker, data in vouching.items():
            newest = max(data, key=lambda path: files[path].mtime_ns, default=marker)
            if files[newest].mtime_ns <= files[marker].mtime_ns:
                continue
            reason = f"{marker} is older than {newest}, so it vouches for an earlier save (if both are right, touch it)"
            if files[newest].modified_at > self.seals.get(whole.seal or "", float("inf")) + 1e-6:
                raise NotWhole(reason)
            # A home-made trainer may write its state first, and into a folder of its own that does no harm.
            numbered = found.number and found.number.is_deliberate
            if _was_rewritten(found, files[marker], pauses_count=bool(whole.trainers) or not numbered):
                if whole.marked:
                    raise NotWhole(reason)
                whole.doubt = reason


def check_union(name: str, sizes: Mapping[str, int], needs: Mapping[str, int | None]) -> None:
    """Whether several nodes' parts make a whole checkpoint. Raises `NotWhole`."""
    for layout, prefix, paths in _fitting(name.rpartition("/")[2], sizes, formats_only=False):
        for marker in () if layout.guess else layout.markers:
            if not matching(marker, paths):
                raise NotWhole(f"no node has {prefix}{_plain(marker)}")
    _check_needs(needs, sizes)


def _check_plain_signs(found: Found, part: bool) -> None:
    if found.problem:
        raise NotWhole(found.problem)
    if len(found.files) > MAX_FILES or any(file.size > _MAX_FILE_BYTES for file in found.files.values()):
        raise NotWhole(f"the Hub takes at most {MAX_FILES:,} files of 500 GB at once; --exclude some, or shard it anew")
    path = found.base / found.name.rpartition("/")[2] if found.loose else found.base
    for flag in (Path(form.format(folder=path, stem=path.with_name(names.stem(path.name)))) for form in UNFINISHED):
        if os.path.lexists(flag):
            raise NotWhole(f"{flag.name} says that it is unfinished")
    # A temporary file that is older than the weights was left by a crash, and a later save has finished since.
    for name, file in found.temporary.items():
        if file.modified_at >= found.saved_at:
            raise NotWhole(f"{name} is still being written")
    if not (found.files if part else any(map(names.is_weights, found.files)) or found.is_one_file):
        raise NotWhole("it holds no weights")


def _fitting(name: str, paths: Collection[str], formats_only: bool) -> Iterator[tuple[Layout, str, list[str]]]:
    shallow = {"/".join(path.split("/")[:-1][:depth]) for path in paths for depth in range(4)}
    for folder in sorted(shallow):
        prefix = f"{folder}/" if folder else ""
        inside = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        for layout in LAYOUTS:
            applies = folder != "sharded" and (layout.is_format or not formats_only)
            if applies and layout.fits(folder.rpartition("/")[2] or name, inside):
                yield layout, prefix, inside


def _was_rewritten(found: Found, marker: File, *, pauses_count: bool) -> bool:
    """Whether the files that are newer than the marker come from a later save, and not from a copy's own order."""
    if any((folder / ".cache/huggingface/download").is_dir() for folder in (found.base, *found.base.parents[:2])):
        return False
    last_write = marker.modified_at
    for path, file in sorted((found.files | found.excluded).items(), key=lambda item: item[1].mtime_ns):
        if file.mtime_ns > marker.mtime_ns and names.is_weights(path):
            born = times.born_at(found.base / path)
            began = born or file.modified_at - file.size / 20e6
            if (born and born < marker.modified_at) or (pauses_count and began > last_write + times.PAUSE):
                return True
        last_write = max(last_write, file.modified_at)
    return False


def _satisfied(condition: str, found: Found, part: bool) -> str | None:
    """The condition's file, if it is one of the checkpoint's own."""
    name, _, test = condition.partition(":")
    if not os.path.lexists(found.base / name):
        if part:
            return None
        raise NotWhole(f"{name} does not exist yet")
    key, _, wanted = test.partition("=")
    if test:
        value = formats.values(found.base / name).get(key)
        if wanted.strip("\"'") not in (str(value), json.dumps(value)):
            raise NotWhole(f"{key} in {name} is {'missing' if value is None else repr(value)}, not {wanted!r}")
    return name if name in found.files or name in found.excluded else None


def _siblings(found: Found, marker: str) -> tuple[bool, bool]:
    """Whether some like-named folder beside this one has the marker, and whether some lacks it."""
    kind = re.sub(r"\d+", "", found.base.name)
    has: list[bool] = []
    try:
        for sibling in found.base.parent.iterdir() if found.number and not found.loose else ():
            if sibling != found.base and re.sub(r"\d+", "", sibling.name) == kind and len(has) < 20:
                has.append(bool(matching(marker, [path.name for path in sibling.iterdir()])))
    except OSError:
        pass
    return any(has), not all(has)


def _inspect(found: Found, path: str, needs: dict[str, int | None]) -> bool:
    try:
        contents = _contents(found.base / path, found.files[path])
    except formats.Torn as torn:
        raise NotWhole(f"{path} {torn}") from None
    except PermissionError:
        raise NotWhole(f"{path} cannot be read; run ckptsync as the trainer's user") from None
    except OSError as error:
        raise NotWhole(f"{path} cannot be read ({error.strerror})") from None
    folder = path.rpartition("/")[0]
    needs.update({f"{folder}/{name}".lstrip("/"): size for name, size in contents.needs.items()})
    return contents.proved


@functools.lru_cache(maxsize=512)
def _contents(path: Path, _state: File) -> formats.Contents:
    return formats.inspect(path)


def _check_needs(needs: Mapping[str, int | None], sizes: Mapping[str, int]) -> None:
    for path, size in needs.items():
        if path not in sizes:
            raise NotWhole(f"{path} is missing")
        if size is not None and sizes[path] != size:
            raise NotWhole(f"{path} has {sizes[path]:,} bytes where {size:,} are expected")


def _plain(pattern: str) -> str:
    """A marker's pattern as a person would write it."""
    for regex, plain in ((r"(__\d+)?", ""), (r"\d+", "N"), (r"index[^/]*", "index"), ("[^/]*", "*"), (".*", "*")):
        pattern = pattern.replace(regex, plain)
    return pattern.replace("\\", "").replace("|", " or ")
