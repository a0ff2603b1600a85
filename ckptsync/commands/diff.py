"""`diff`: how two checkpoints differ, going by their summaries and their configs. It only reads."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptsync.checks.scan import scan
from ckptsync.commands.check import look_at
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.formats import tree
from ckptsync.formats.file import Unsupported
from ckptsync.model.comparison import Comparison, Pair, Summarised
from ckptsync.model.entry import Unsent
from ckptsync.model.signs.state import CONFIG, TOKENIZER
from ckptsync.model.summary import Row, Summary
from ckptsync.restore import selection
from ckptsync.results import Difference, TensorChange
from ckptsync.run import Run, Task
from ckptsync.source.candidate import Files
from ckptsync.source.describing import candidate_of

_CONFIG_FILE = re.compile(r"([^/]*/)?[^/]*(config|args|hparams)[^/]*\.json")
_LARGEST_CONFIG, _MOST_CONFIGS = 1_000_000, 20


class _Side(NamedTuple):
    """One of the two checkpoints."""

    point: Summarised
    config: Mapping[str, Any]


def of_stored(run: Run, a: str, b: str) -> Difference:
    def side(name: str) -> _Side:
        entry = selection.named(run, name)[0]
        if not entry.weights_hash:
            why = f"it is {entry.status}" + f" ({entry.reason})" * bool(entry.reason and not entry.good)
            raise BadCheckpoint(f"{entry.name} has no summary, and {why}", "run `ckptsync verify` on it, or pull it")
        files = run.store.manifest(entry).payloads
        sizes = {path: file.bytes for path, file in files.items() if not file.pack}
        config = _config(sizes, lambda path: run.store.fetch(entry.path_of(path), files[path].sha256))
        return _Side(Summarised(entry, run.store.document(Summary, entry.summary_path)), config)

    run.refresh()
    return _difference(side(a), side(b))


def of_paths(paths: Sequence[Settings], task: Task) -> Difference:
    def side(settings: Settings) -> _Side:
        snapshot = look_at(settings)
        if len(snapshot.found) > 1:
            raise UsageError(f"{settings.source} holds {len(snapshot.found):,} checkpoints; give one of them.")
        [found] = snapshot.found.values()
        files = Files.of(found).in_its_folder()
        scanned = scan(files.folder, list(files.stats), task.cancel, python=settings.check_python)
        if not scanned.summary:
            raise BadCheckpoint(f"{settings.source} cannot be compared, as {scanned.reason}", "choose another")
        config = _config({path: file.size for path, file in files.stats.items()}, lambda p: files.path(p).read_bytes())
        return _Side(Summarised(Unsent.of_save(candidate_of(found, snapshot).save), scanned.summary), config)

    return _difference(*map(side, paths))


def _config(sizes: Mapping[str, int], read: Callable[[str], bytes]) -> dict[str, Any]:
    """The values in its JSON configs, by file and dotted key."""
    values: dict[str, Any] = {}
    for path in [p for p, size in sorted(sizes.items()) if _CONFIG_FILE.fullmatch(p) and size < _LARGEST_CONFIG][
        :_MOST_CONFIGS
    ]:
        with contextlib.suppress(ValueError, RecursionError, Unsupported):
            values |= {f"{path} {key}": value for key, value in tree.leaves(json.loads(read(path), parse_constant=str))}
    return values


def _difference(a: _Side, b: _Side) -> Difference:
    for entry, summary in (a.point, b.point):
        if not summary.rows:
            raise BadCheckpoint(f"{entry.name} has no weights in a format that the scan reads", "choose another")
    c = Comparison(a.point, b.point)
    before, after = c.rows
    changed = sorted((pair for pair in c.pairs if not _is_the_same(pair)), key=_how_much, reverse=True)
    return Difference(
        a=a.point.entry.name,
        b=b.point.entry.name,
        correlation=None if c.correlation is None else round(c.correlation, 4),
        changed=list(map(_change, changed)),
        new=[row.name for key, row in after.items() if key not in before],
        gone=[row.name for key, row in before.items() if key not in after],
        unchanged=[pair.new.name for pair in c.pairs if _is_the_same(pair)],
        config={
            key: both
            for key in {**a.config, **b.config}
            if len({*map(repr, both := (a.config.get(key), b.config.get(key)))}) > 1
        },
        notes=_notes(c),
    )


def _is_the_same(pair: Pair) -> bool:
    """Format 2 has no checksums, and integers have none in any format."""
    is_exact = pair.old.values.checksum and pair.new.values.checksum
    return pair.old.layout == pair.new.layout and (
        pair.is_unchanged if is_exact else pair.old.values[:6] == pair.new.values[:6]
    )


def _how_much(pair: Pair) -> float:
    """The most that its direction, its size, its largest value or its zeros changed, each about 1 when that is much."""
    old, new = pair.old.values, pair.new.values
    turn = pair.turn if pair.turn is not None else float(pair.old.layout != pair.new.layout)
    scales = (
        abs(math.log(pair.scaling)),
        math.log(max(1, pair.peak_growth)) / 2,
        4 * abs(_zeros(pair.new) - _zeros(pair.old)),
    )
    # A counter or a running mean is seldom what anyone is looking for.
    return max(turn, *scales, float(new.zeros > 2 * old.zeros)) / (1 if pair.new.kind != "other" else 10)


def _zeros(row: Row) -> float:
    return max(row.values.zero_share, row.values.zeros / (row.elements or 1))


def _change(pair: Pair) -> TensorChange:
    old, new = pair.old, pair.new
    return TensorChange(
        name=new.name,
        correlation=None if pair.correlation is None else round(pair.correlation, 4),
        size=(old.values.rms, new.values.rms),
        largest=(old.values.peak, new.values.peak),
        zeros=(_zeros(old), _zeros(new)),
        shapes=(list(old.shape), list(new.shape)),
    )


def _notes(c: Comparison) -> list[str]:
    before, after = c.good.summary, c.new.summary
    changed = [name for name in before.figures if c.change_in(name) and not name.startswith(CONFIG)]
    notes = [f"the {name} differs" for name in changed if name.startswith(TOKENIZER)]
    notes += [
        f"the {n} went from {before.figures[n]:,.0f} to {after.figures[n]:,.0f}" for n in changed if n.endswith(" step")
    ]
    if before.buckets or after.buckets:
        notes.append("there are too many tensors for a row each, so each row stands for several, and names the largest")
    return notes
