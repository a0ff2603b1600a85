"""`runs`: the runs of an owner, or below a destination. It only reads."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptsync import config
from ckptsync.config import Settings
from ckptsync.errors import Error, NeedsPerson, Unreachable
from ckptsync.model import packs, retention
from ckptsync.model.destination import Destination
from ckptsync.model.standing import standing
from ckptsync.report import card, rows, status
from ckptsync.report.status import RunStatus
from ckptsync.results import StoredRun
from ckptsync.run import Run, rules
from ckptsync.store.backend import chunks
from ckptsync.store.failures import Missing
from ckptsync.store.hub import account, current_token
from ckptsync.store.hub.backend import HubBackend
from ckptsync.store.journal import Journal

_AT_ONCE = 400
"""Runs. What is known of a repo's paths is kept for no more than these."""

Found = list[tuple[Journal, Sequence[Destination]]]
"""Each place that was searched, with its runs."""


def runs(where: str | None, ranking: Settings) -> list[StoredRun]:
    """With no `where`, those of the token's own account. Of `ranking`, only the metric and its mode count."""
    owner = re.fullmatch(r"(?:hf://|https://huggingface\.co/)?(\w[\w.-]*)/?", where or "")
    found = _of_owner(owner[1]) if owner else _below(config.settings(dest=where)) if where else _of_owner(None)
    here = status.read_all()

    def described(journal: Journal, dests: Sequence[Destination]) -> Iterator[tuple[StoredRun, float]]:
        for some in chunks(dests, _AT_ONCE):
            opened = list(map(_run, some))
            journal.share_with([run.journal for run in opened])
            yield from readers.map(_described, opened, itertools.repeat(here), itertools.repeat(ranking))

    with ThreadPoolExecutor(4) as places, ThreadPoolExecutor(4) as readers:
        by_place = places.map(lambda place: list(described(*place)), found)
        return _best_first([*itertools.chain(*by_place)])


def _best_first(scored: Sequence[tuple[StoredRun, float]]) -> list[StoredRun]:
    """Each comes with its badness. Those of the most common metric come first, and those with no value last."""
    counts = Counter(run.metric for run, _ in scored if run.best is not None)

    def key(run: StoredRun, badness: float) -> tuple[object, ...]:
        return (0, -counts[run.metric], run.metric, badness, run.dest) if run.best is not None else (1, run.dest)

    return [run for run, _ in sorted(scored, key=lambda pair: key(*pair))]


def _of_owner(owner: str | None) -> Found:
    if not (owner or current_token()):
        raise NeedsPerson("There is no token to tell whose runs are meant; run `hf auth login`, or name an OWNER.")

    def runs_in(place: Destination) -> tuple[Journal, Sequence[Destination]]:
        run = _run(place)
        assert isinstance(run.backend, HubBackend)
        try:
            return run.journal, run.journal.runs() if run.backend.may_hold_runs() else []
        except (Missing, NeedsPerson):
            # It is gated, or was deleted just now.
            return run.journal, []

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(runs_in, account.places_of(owner)))


def _below(settings: Settings) -> Found:
    dest = settings.dest
    if not dest.parent:
        return [(journal, list(filter(dest.covers, found))) for journal, found in _of_owner(dest.id.partition("/")[0])]
    (run := _run(dest.parent)).refresh()
    if not (below := run.journal.runs() if run.backend.exists else ()):
        run.backend.check_visible()
        return []
    return [(run.journal, [found for found in below if not dest.is_sweep or dest.covers(found)])]


def _described(run: Run, here: Sequence[RunStatus], ranking: Settings) -> tuple[StoredRun, float]:
    dest = run.dest
    try:
        ledger = run.refresh()
    except Unreachable:
        raise
    except Error as error:
        return StoredRun(str(dest), None, 0, 0, str(error)), 0
    newest = rows.checkpoint(dest, good, ledger.rules) if (good := ledger.newest_good()) else None
    # A source on this machine may have a later save that is torn or unsent.
    views = (one.view for one in here if one.dest == str(dest) and (not good or good.found_at <= one.updated_at))
    problems = (problem for view in (None, *views) for problem in standing(ledger, view))
    trouble = next((problem.headline for problem in problems), None)
    row = StoredRun(str(dest), newest, len(ledger.listed()), packs.storage_of(ledger), trouble=trouble)
    if not (ranking.metric or ledger.rules.metric):
        ranking = ranking.model_copy(update={"metric": card.shown_metric(ledger)})
    by = rules.with_flags(ledger, ranking)
    if not (by.metric and by.mode and (best := retention.ranked((e for e in ledger.listed() if e.good), by))):
        return dataclasses.replace(row, metric=by.metric), 0
    row = dataclasses.replace(row, metric=by.metric, best=best[0].metrics[by.metric])
    return row, retention.badness(best[0], by) or 0


def _run(dest: Destination) -> Run:
    return Run(config.settings(dest=dest))
