"""Repos and buckets, behind one interface."""

import threading
from pathlib import Path

from ckptsync.destination import Destination
from ckptsync.hub.bucket import BucketStore
from ckptsync.hub.client import Client, Missing, Vanished, current_token, endpoint
from ckptsync.hub.repo import RepoStore
from ckptsync.hub.store import Change, Store
from ckptsync.hub.transfers import Wanted

__all__ = ["Change", "Missing", "Store", "Vanished", "Wanted", "current_token", "endpoint", "open_store"]


def open_store(dest: Destination, cache: Path, memory: int, cancel: threading.Event) -> Store:
    """Makes no request yet."""
    return (BucketStore if dest.bucket else RepoStore)(dest, Client(str(dest), cancel), cache, memory)
