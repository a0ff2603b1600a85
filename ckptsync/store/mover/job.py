"""One order from the parent, and how far it has come."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hf_xet

from ckptsync.store.mover.ramp import Ramp

Row = dict[str, Any]


class Job:
    """`say` sends a message to the parent. Each of `meters` says how many bytes of some files are done."""

    def __init__(self, order: Row, say: Callable[..., None]) -> None:
        self.order, self._say = order, say
        self.turns = threading.Semaphore(0)
        self.meters: list[Callable[[], int]] = []
        self.ramp = Ramp(order["connections"])
        self._by_socket: dict[str, int] = {}

    def finished(self, results: Row) -> None:
        """Reports results by the files' names."""
        self._say(finished=results)

    def wait_for_turn(self, count: int) -> None:
        """Returns once the parent lets so many bytes go."""
        self._say(carry=count)
        self.turns.acquire()

    def session(self, **changes: object) -> Any:
        config = hf_xet.XetConfig()
        known = dict(config.items())
        wanted = self.order["config"] | changes
        return hf_xet.XetSession(config.with_config({key: value for key, value in wanted.items() if key in known}))

    def done(self) -> int:
        return sum(meter() for meter in self.meters)

    def take_measure(self) -> int:
        """Feeds the ramp. Returns a number that changes for as long as a slow link or a slow disk moves."""
        read = 0
        for entry in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := str(entry.readlink())).startswith("socket:"):
                    self._by_socket[target] = _carried(int(entry.name))
                elif int(entry.name) > 2:
                    read += os.lseek(int(entry.name), 0, os.SEEK_CUR)
        if carried := sum(self._by_socket.values()):
            self.ramp.observe(carried, time.monotonic())
        elif self._by_socket:
            # Linux counts even a handshake. gVisor counts nothing, so there is nothing to go by.
            self.ramp.connections = self.order["connections"]
        return (carried or (_on_all_interfaces() if self._by_socket else 0)) + read


def _carried(descriptor: int) -> int:
    """The bytes that the peer has taken or sent. Raises `OSError` unless it is a TCP connection."""
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        connection.getpeername()
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136).ljust(136, b"\0")
        return int(sum(struct.unpack_from("QQ", info, 120)))  # tcpi_bytes_acked, tcpi_bytes_received


def _on_all_interfaces() -> int:
    """The megabytes that this machine or container has received. Without them, a slow piece would seem to hang."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        rows = Path("/proc/net/dev").read_text().splitlines()[2:]
        return sum(int(row.partition(":")[2].split()[0]) for row in rows) // 1_000_000
    return 0
