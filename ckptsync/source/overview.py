"""How a source was understood, for `doctor` and a dry run."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ckptsync.results import Series
from ckptsync.source import fields, metrics
from ckptsync.source.candidate import Files
from ckptsync.source.found import Found
from ckptsync.source.kinds import Kind
from ckptsync.util import text


def series_in(founds: Iterable[Found]) -> list[Series]:
    by_name = defaultdict(list)
    for found in sorted(founds, key=lambda found: (found.saved_at, found.number or ())):
        by_name[found.name.removesuffix(found.basename), fields.parse(found.basename).pattern].append(found)
    return [_series(members) for _, members in sorted(by_name.items())]


def in_words(series: Series) -> str:
    steps = [str(step) for step in series.steps]
    shown = ", ".join(steps if len(steps) <= 6 else [*steps[:3], "…", *steps[-2:]])
    counted = f"{'step' if len(steps) == 1 else 'steps'} {shown}" if steps else "no step"
    files = ", ".join(series.files[:6]) + (f" and {len(series.files) - 6:,} more" if len(series.files) > 6 else "")
    count = text.count(series.checkpoints, "checkpoint")
    return f"{series.name}: {count}, {counted}; the newest has {files or 'no files'}"


def _series(members: list[Found]) -> Series:
    steps = (metrics.inside(Files.of(f), f.at_least(Kind.PRESUMED), f.number, None)[0] for f in members)
    tokens = zip(*(re.split(r"(\d+)", found.name) for found in members), strict=False)
    name = "".join(column[0] if len(set(column)) == 1 else "*" for column in tokens)
    return Series(name, len(members), sorted(step for step in steps if step is not None), sorted(members[-1].files))
