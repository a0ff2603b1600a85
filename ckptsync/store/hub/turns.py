"""Lets the writers to one repo on this machine take turns, since each commit that is refused costs requests."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.config import tuning
from ckptsync.model.record import fingerprint
from ckptsync.store.hub.client import Client, endpoint
from ckptsync.util import scratch, state


@contextlib.contextmanager
def local_turn(repo: str, client: Client) -> Iterator[None]:
    """Nothing relies on it for safety. So a writer that is stuck is passed, and any fault means going ahead."""
    path = state.home() / "turns" / f"{fingerprint([endpoint(), repo])}.{state.host()}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.open("a").close()
            holder, since = None, 0.0
            while not _take(stack, path):
                if holder != (holder := path.stat().st_mtime_ns):
                    since = time.monotonic()
                if time.monotonic() - since > 4 * tuning.seconds("turn"):
                    break
                client.sleep(0.02)
        yield


def _take(stack: contextlib.ExitStack, path: Path) -> bool:
    try:
        stack.enter_context(scratch.locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    os.utime(path)
    return True
