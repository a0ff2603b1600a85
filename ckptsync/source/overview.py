"""How a source was understood, for `doctor` and a dry run."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ckptsync.results import Series
from ckptsync.source import metrics
from ckptsync.source.describing import candidate_of, series_in_source
from ckptsync.source.found import Found
from ckptsync.source.scanner import Snapshot
from ckptsync.util import text


def series_in(snapshot: Snapshot) -> list[Series]:
    by_series = defaultdict(list)
    for found in sorted(snapshot.found.values(), key=lambda found: (found.saved_at, found.number or ())):
        step, _, scores = metrics.inside(candidate_of(found, snapshot), None)
        by_series[series_in_source(found, snapshot, step, scores.get("epoch"))].append((found, step))
    return [_series(*zip(*members, strict=True)) for _, members in sorted(by_series.items())]


def in_words(series: Series) -> str:
    steps = [str(step) for step in series.steps]
    shown = ", ".join(steps if len(steps) <= 6 else [*steps[:3], "…", *steps[-2:]])
    counted = f"{'step' if len(steps) == 1 else 'steps'} {shown}" if steps else "no step"
    files = ", ".join(series.files[:6]) + (f" and {len(series.files) - 6:,} more" if len(series.files) > 6 else "")
    count = text.count(series.checkpoints, "checkpoint")
    return f"{series.name}: {count}, {counted}; the newest has {files or 'no files'}"


def _series(members: Sequence[Found], steps: Sequence[int | None]) -> Series:
    tokens = zip(*(re.split(r"(\d+)", found.name) for found in members), strict=False)
    name = "".join(column[0] if len(set(column)) == 1 else "*" for column in tokens)
    return Series(name, len(members), sorted(step for step in steps if step is not None), sorted(members[-1].files))
