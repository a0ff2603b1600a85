"""Readiness, a status line and the watchdog, for a `Type=notify` service."""

import contextlib
import os
import socket
import time


class Notifier:
    """Tells systemd how the daemon is doing, if systemd started it."""

    def __init__(self) -> None:
        # The variables are taken out, so that no child speaks for the service.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self.interval = int(microseconds) / 4e6 if microseconds.isdigit() and pid == str(os.getpid()) else None
        self._fed_at = float("-inf")
        self._status = ""

    def send(self, message: str) -> None:
        if self._address:
            address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
                connection.sendto(message.encode(), socket.MSG_DONTWAIT, address)

    def status(self, line: str) -> None:
        if line != self._status:
            self._status = line
            self.send(f"STATUS={line}")

    def feed_watchdog(self) -> None:
        if self.interval and time.monotonic() - self._fed_at >= self.interval:
            self._fed_at = time.monotonic()
            self.send("WATCHDOG=1")
