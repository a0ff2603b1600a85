"""Reads what a complete checkpoint says about itself: its step, its metrics and a sample of its bytes."""

from collections.abc import Collection, Sequence

from ckptsync.model.manifest import Order, Save
from ckptsync.source import metrics
from ckptsync.source.candidate import Candidate
from ckptsync.source.scanner import Snapshot


def describe(
    candidates: Sequence[Candidate], numbered: Collection[Save], snapshot: Snapshot, metric: str | None, *, named: bool
) -> dict[str, Save]:
    """Returns a `Save` for each that can be read, by stat hash. `numbered` has those that were described before."""
    logs = snapshot.logs_of({candidate.name for candidate in candidates})
    stated = metrics.of(candidates, logs, metric, alone=len(snapshot.found) == 1)
    originals, saves = list(numbered), {}
    for candidate in sorted(candidates, key=lambda candidate: not candidate.number):
        try:
            sample_hash = candidate.files.sample_hash(with_names=not candidate.one_file)
        except OSError:
            continue
        (step, scores), saved_at = stated[candidate.stat_hash], candidate.saved_at
        alike = (save for save in originals if save.sample_hash == sample_hash and step in (save.step, None))
        if not candidate.number and (original := next(alike, None)):
            # A copy named `best` goes behind its original, which is then sent first, and is no sign of a rollback.
            step, saved_at = original.step, original.saved_at - 0.002
        # What a person pushes by name is the newest, however old its files are.
        placed_at = candidate.found_at if named else saved_at
        saves[candidate.stat_hash] = candidate.outline().replace(
            step=step,
            saved_at=saved_at,
            order=Order(0, 0, int(placed_at * 1000)),
            sample_hash=sample_hash,
            metrics=scores,
        )
        if candidate.number:
            originals.append(saves[candidate.stat_hash])
    return saves
