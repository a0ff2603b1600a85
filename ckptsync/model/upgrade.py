"""Gives lines to the checkpoints that formats 1 and 2 stored, which had groups by folder and model instead."""

import posixpath
import re
from collections import defaultdict
from typing import TypeVar

from ckptsync.model import naming
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Save
from ckptsync.model.placing import goes_back, line_name

_REPLACED = ("is_own_folder", "is_in_a_series", "is_export", "model_id", "writer", "lay_beside_last")
_REMEDY = re.compile(r"; (to accept it, run `.*`|push it again, or mark it bad)$")
S = TypeVar("S", bound=Save)


def upgraded(ledger: Ledger) -> Ledger:
    """It gives the same lines each time, so that it does not matter which reader stores them."""
    old = sorted((entry for entry in ledger.checkpoints.values() if not entry.line), key=lambda entry: entry.order)
    if not old and all(part.line for part in ledger.parts.values()):
        return ledger
    lines: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    entries = []
    for stored in old:
        entry = with_series(stored).replace(reason=stored.reason and _REMEDY.sub("", stored.reason))
        line = lines[entry.series, model := (stored.model_extra or {}).get("model_id", "")]
        # A job may have moved to another source with nothing to show for it, so only going back ends a line here.
        if line and entry.order.generation > line[-1].order.generation:
            passed = [other for other in line if other.good and goes_back(entry.replace(counts="steps"), other)]
            line[:] = [] if passed else line
        name = line[0].line if line else line_name(entry.replace(sources=(model,)), entry.order.generation)
        line.append(entry.replace(line=name))
        entries.append(line[-1])
    names = {entry.series: entry.line for entry in entries}
    parts = {key: with_series(part) for key, part in ledger.parts.items() if not part.line}
    parts = {key: p.replace(line=names.get(p.series) or line_name(p, p.order.generation)) for key, p in parts.items()}
    return ledger.replace(parts=ledger.parts | parts).with_entries(*entries)


def with_series(save: S) -> S:
    extra = save.model_extra or {}
    series = naming.series_of(save.name, save.step, save.metrics.get("epoch"))
    if extra.get("is_own_folder") and not extra.get("is_in_a_series"):
        series = save.name
    last = posixpath.join(posixpath.dirname(save.name), "last.ckpt")
    facts = {
        "series": "." if save.source_folder == "." and save.files > 1 and "." not in save.name else series,
        "sources": list(filter(None, [extra.get("writer")])),
        "also_named": [last] if extra.get("lay_beside_last") else [],
    }
    return save.model_validate(vars(save) | {k: v for k, v in extra.items() if k not in _REPLACED} | facts)
