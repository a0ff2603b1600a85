"""Repos and buckets, behind one interface."""

import threading

from ckptsync.model.destination import Destination
from ckptsync.model.record import fingerprint
from ckptsync.store.hub.bucket import BucketStore
from ckptsync.store.hub.client import Client, Forbidden, Missing, Vanished, endpoint, is_offline
from ckptsync.store.hub.login import current_token, why_it_will_expire
from ckptsync.store.hub.movers import Movers
from ckptsync.store.hub.repo import RepoStore
from ckptsync.store.hub.store import Change, Edit, Store
from ckptsync.store.hub.transfers import Control, ToPack, Wanted
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.util import state

__all__ = [
    "Change",
    "Control",
    "Edit",
    "Forbidden",
    "Missing",
    "Movers",
    "Store",
    "ToPack",
    "Vanished",
    "Wanted",
    "current_token",
    "endpoint",
    "is_offline",
    "open_store",
    "why_it_will_expire",
]


def open_store(dest: Destination, movers: Movers, cancel: threading.Event) -> Store:
    """Makes no request yet."""
    cache = XetCache(f"{fingerprint([endpoint(), dest.id])}.{state.host()}")
    return (BucketStore if dest.bucket else RepoStore)(dest, Client(str(dest), cancel, movers.throttle), cache, movers)
