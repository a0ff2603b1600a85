"""`runs`: the runs of an owner, or below a destination. It only reads."""

import itertools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptsync import config
from ckptsync.config import Settings
from ckptsync.errors import Error, NeedsPerson, Unreachable
from ckptsync.model import packs
from ckptsync.model.destination import Destination
from ckptsync.model.standing import standing
from ckptsync.report import rows, status
from ckptsync.report.status import RunStatus
from ckptsync.results import StoredRun
from ckptsync.run import Run
from ckptsync.store.hub import Missing, account, current_token


def runs(where: str | None) -> list[StoredRun]:
    """With no `where`, those of the token's own account."""
    owner = re.fullmatch(r"(?:hf://|https://huggingface\.co/)?([\w.-]+)/?", where or "")
    found = _of_owner(owner[1]) if owner else _below(config.settings(dest=where)) if where else _of_owner(None)
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(_described, sorted(found, key=str), itertools.repeat(status.read_all())))


def _of_owner(owner: str | None) -> list[Destination]:
    if not (owner or current_token()):
        raise NeedsPerson("There is no token to tell whose runs are meant; run `hf auth login`, or name an OWNER.")
    store = _run(Destination(f"{owner or 'me'}/runs")).store
    store.client.subject = owner or "your account"

    def runs_in(place: Destination) -> list[Destination]:
        store = _run(place).store
        try:
            return list(store.runs()) if store.may_hold_runs() else []
        except (Missing, NeedsPerson):
            # It is gated, or was deleted just now.
            return []

    with ThreadPoolExecutor(4) as pool:
        places = account.places_of(store.client, owner or store.whoami()["name"])
        return [dest for found in pool.map(runs_in, places) for dest in found]


def _below(settings: Settings) -> list[Destination]:
    dest = settings.dest
    if not dest.parent:
        return [run for run in _of_owner(dest.id.partition("/")[0]) if dest.covers(run)]
    (run := _run(dest.parent)).refresh()
    if not run.store.exists:
        run.store.check_visible()
        return []
    return [found for found in run.store.runs() if not dest.is_sweep or dest.covers(found)]


def _described(dest: Destination, here: Sequence[RunStatus]) -> StoredRun:
    try:
        ledger = _run(dest).refresh()
    except Unreachable:
        raise
    except Error as error:
        return StoredRun(str(dest), None, 0, 0, str(error))
    newest = rows.checkpoint(dest, good, ledger.rules) if (good := ledger.newest_good()) else None
    # A source on this machine may have a later save that is torn or unsent.
    views = (one.view for one in here if one.dest == str(dest) and (not good or good.found_at <= one.updated_at))
    problems = (problem for view in (None, *views) for problem in standing(ledger, view))
    trouble = next((problem.headline for problem in problems), None)
    return StoredRun(str(dest), newest, len(ledger.listed()), packs.storage_of(ledger), trouble=trouble)


def _run(dest: Destination) -> Run:
    return Run(config.settings(dest=dest))
