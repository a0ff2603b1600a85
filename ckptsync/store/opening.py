"""From a destination to the backend, the store and the journal that serve it."""

import threading

from ckptsync.config import Settings
from ckptsync.model.record import fingerprint
from ckptsync.store.backend import WritableBackend
from ckptsync.store.direct.backend import DirectBackend
from ckptsync.store.hub.bucket import BucketBackend
from ckptsync.store.hub.client import Client, endpoint
from ckptsync.store.hub.commits import CommitJournal
from ckptsync.store.hub.repo import RepoBackend
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.store.journal import Journal
from ckptsync.store.movers import Movers
from ckptsync.store.retries import Retries
from ckptsync.store.snapshots import SnapshotJournal
from ckptsync.store.store import Store
from ckptsync.util import state


def open_store(settings: Settings, movers: Movers, cancel: threading.Event) -> tuple[Store, Journal]:
    """Makes no request yet."""
    dest = settings.dest
    backend: WritableBackend
    if dest.is_on_the_hub:
        client = Client(str(dest), cancel, movers.throttle)
        cache = XetCache(f"{fingerprint([endpoint(), dest.id])}.{state.host()}")
        if dest.kind == "repo":
            store = Store(repo := RepoBackend(dest, client, cache, movers))
            return store, CommitJournal(store, repo)
        backend = BucketBackend(dest, client, cache, movers)
    else:
        backend = DirectBackend(dest, Retries(str(dest), cancel), movers, is_public=settings.public)
    store = Store(backend)
    return store, SnapshotJournal(store, backend)
