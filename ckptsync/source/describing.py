"""Makes a `Save` of what was found, first from its names and times and then from what it holds."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from ckptsync import formats
from ckptsync.model import naming
from ckptsync.model.destination import storable
from ckptsync.model.manifest import Order, Save
from ckptsync.model.record import fingerprint
from ckptsync.results import Series
from ckptsync.source import metrics, times
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.discover import names
from ckptsync.source.discover.found import Found
from ckptsync.source.log_owners import LogOwners
from ckptsync.source.scanner import Snapshot
from ckptsync.util import text


def candidate_of(found: Found, snapshot: Snapshot) -> Candidate:
    """No file is opened for this."""
    now, step, files = snapshot.taken_at, found.number.value if found.number else None, Files.of(found)
    save = Save(
        name=found.name,
        step=step,
        series=series_in_source(found, snapshot, step),
        sources=snapshot.sources,
        sites=snapshot.sites,
        bytes=files.bytes,
        files=len(files.stats),
        file_kinds=found.file_kinds,
        has_optimizer=found.has_optimizer,
        saved_at=min(found.saved_at, now),
        found_at=now,
        written_at=min(found.saved_at, now + times.MOST_SKEW * 2) if found.saved_at > now else None,
        stat_hashes=(found.stat_hash,),
    )
    return Candidate(save, files, found.roles, found.number, found.is_one_file)


def series_in_source(found: Found, snapshot: Snapshot, step: int | None, epoch: float | None = None) -> str:
    """A run folder's own model is of the series `.`, since the folder may have another name on the next machine."""
    if found.base == snapshot.folder and found.is_a_run:
        return "."
    if found.is_a_run and not found.counts_saves:
        return found.name
    return found.given_series or naming.series_of(found.name, step, epoch)


def describe(
    candidates: Sequence[Candidate], snapshot: Snapshot, metric: str | None, *, named: bool, is_part: bool
) -> dict[str, Save]:
    """Returns a full `Save` for each that can be read, by stat hash."""
    owners = LogOwners(snapshot, [candidate.name for candidate in candidates])
    stated = metrics.of(
        candidates,
        lambda c: owners.logs_of(c.name, c.save.file_time),
        metric,
        snapshot.numbers,
        alone=len(snapshot.found) == 1,
    )
    now, saves = snapshot.taken_at, {}
    horizon = max((f.changed_at for f in snapshot.found.values() if f.changed_at < now + times.MOST_SKEW), default=0)
    for candidate in candidates:
        try:
            sample_hash = candidate.files.sample_hash(with_names=not candidate.one_file)
        except OSError:
            continue
        save, (step, counts, scores, run_id, loss_noise) = candidate.save, stated[candidate.stat_hash]
        # The disk's clock may be behind ours. One checkpoint or one node's part shows too little to go by it.
        seen_until = horizon if horizon > (save.found_at if named or is_part else 0) else None
        # What a person pushes by name is the newest, however old its files are.
        placed_at = (seen_until or save.found_at) if named else save.file_time
        headers = formats.outline(candidate.files.folder, candidate.weights)
        found = snapshot.found.get(candidate.stat_hash)
        saves[candidate.stat_hash] = save.replace(
            step=step,
            counts=counts,
            last_step=_last_step(candidate.files),
            loader=formats.loader_in(candidate.files.folder, candidate.files.stats),
            metrics=scores,
            loss_noise=loss_noise,
            series=series_in_source(found, snapshot, step, scores.get("epoch")) if found else save.series,
            run_id=None if is_part else run_id,
            tag=naming.tag_of(save.name, step),
            has_optimizer=save.has_optimizer or headers.has_optimizer,
            names_hash=None if is_part else headers.names_hash or _file_types(candidate.weights),
            weights_id=None if is_part else headers.weights_id,
            sample_hash=sample_hash,
            seen_until=seen_until,
            order=Order(0, 0, int(placed_at * 1000)),
            **_places(found, snapshot) if found else {},
        )
    return saves


def _last_step(files: Files) -> int | None:
    stated = formats.values(files.path("trainer_state.json")) if "trainer_state.json" in files.stats else {}
    return steps if isinstance(steps := stated.get("max_steps"), int) and steps > 0 else None


def _places(found: Found, snapshot: Snapshot) -> dict[str, object]:
    """What `resume` must know in order to put it back. A source that is one plain checkpoint keeps its name."""
    root = snapshot.root.parent if snapshot.root_is_file else snapshot.root

    def inside(path: Path) -> str | None:
        is_sound = path.is_relative_to(root) and all(map(storable, path.relative_to(root).parts))
        return path.relative_to(root).as_posix() if is_sound else None

    apart = {name: place for name, path in found.elsewhere.items() if name in found.files and (place := inside(path))}
    is_loose = found.loose or (found.base == root and found.is_a_run and not found.number)
    return {
        "source_folder": inside(found.base) if is_loose else None,
        "source_paths": apart or None,
        "also_named": found.also_named,
        "pointers": snapshot.pointers.get(found.family),
    }


def _file_types(paths: Collection[str]) -> str:
    return fingerprint(sorted({names.pattern(PurePosixPath(path).suffix) for path in paths}))[:12]


def series_in(snapshot: Snapshot) -> list[Series]:
    by_series = defaultdict(list)
    for found in sorted(snapshot.found.values(), key=lambda found: (found.saved_at, found.number or ())):
        step, _, scores, *_ = metrics.inside(candidate_of(found, snapshot), None)
        by_series[series_in_source(found, snapshot, step, scores.get("epoch"))].append((found, step))
    return [_series(*zip(*members, strict=True)) for _, members in sorted(by_series.items())]


def in_words(series: Series) -> str:
    steps = [str(step) for step in series.steps]
    shown = ", ".join(steps if len(steps) <= 6 else [*steps[:3], "…", *steps[-2:]])
    counted = f"{'step' if len(steps) == 1 else 'steps'} {shown}" if steps else "no step"
    count = text.count(series.checkpoints, "checkpoint")
    return f"{series.name}: {count}, {counted}; the newest has {text.some_of(series.files, 6) or 'no files'}"


def _series(members: Sequence[Found], steps: Sequence[int | None]) -> Series:
    tokens = zip(*(re.split(r"(\d+)", found.name) for found in members), strict=False)
    name = "".join(column[0] if len(set(column)) == 1 else "*" for column in tokens)
    return Series(name, len(members), sorted(step for step in steps if step is not None), sorted(members[-1].files))
