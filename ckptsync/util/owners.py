"""Names for what one process keeps on a disk that other machines share, where no lock can be relied on."""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import socket
from pathlib import Path


def new_name() -> str:
    """One that nobody else has, and from which this machine can tell whether the process is still there."""
    return f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"


def is_mine(name: str) -> bool:
    return name.startswith(f"{_machine()}-{os.getpid()}-")


def has_died(name: str) -> bool:
    """True only if that is certain, which it never is for a process on another machine or in another container."""
    if not (match := re.search(rf"{_machine()}-(\d+)-\w+$", name)):
        return False
    try:
        os.kill(int(match[1]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@functools.cache
def _machine() -> str:
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:10]
