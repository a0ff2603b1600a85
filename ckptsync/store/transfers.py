"""Runs the mover for uploads and downloads, kills it when bytes stop moving, and tries again."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptsync.config import tuning
from ckptsync.errors import NeedsPerson, QuotaFull
from ckptsync.model.manifest import Payload
from ckptsync.store.failures import Forbidden, Transient
from ckptsync.store.movers import Allowance, Movers, processes
from ckptsync.store.retries import Retries
from ckptsync.util import text
from ckptsync.util.children import Child, ChildDied
from ckptsync.util.limit import Limit

Row = dict[str, Any]

_FAILURES = {kind.__name__: kind for kind in (Forbidden, NeedsPerson, QuotaFull, Transient)}
_MAY_BE_THE_QUOTA = "The Hub's storage refuses uploads with a fresh token too (403), so its quota may be full"
_HEADWAY = 1_000_000
_MEMORY_SETTINGS = {
    # Else the allocator keeps a freed block for each thread that ever used one.
    "MALLOC_ARENA_MAX": "2",
    "OPENBLAS_NUM_THREADS": "1",
    # Getting the memory for each piece from the kernel anew would take a quarter of a fast download.
    "MALLOC_MMAP_THRESHOLD_": "32000000",
    "MALLOC_TRIM_THRESHOLD_": "64000000",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Wanted:
    """A file to fetch and hash. With no `to`, nothing is written. What `to` holds already is taken as its start.

    A pack is unpacked on the way.
    """

    payload: Payload
    to: Path | None = None
    ranges: tuple[tuple[int, int], ...] = ()
    base: Path | None = None
    """The unpacked base, for a pack that has one."""
    pipe: Path | None = None
    """Takes the bytes in place of `to`. They cannot be taken back, so only one try is made."""

    @property
    def bytes(self) -> int:
        """How many are fetched."""
        return sum(end - start for start, end in self.ranges) or self.payload.stored.bytes

    def as_row(self) -> Row:
        stored = self.payload.stored
        row = {"xet_hash": stored.xet_hash, "size": stored.bytes, "bytes": self.bytes, "ranges": self.ranges}
        unpack = {"size": self.payload.bytes, "base": self.base and str(self.base), "pack": stored.sha256}
        places = {"to": self.to and str(self.to), "pipe": self.pipe and str(self.pipe)}
        return row | places | {"unpack": unpack if self.payload.pack else None}


@dataclass(frozen=True)
class ToPack:
    """A file that is packed on its way up."""

    path: Path
    stretches: Sequence[Sequence[int]]
    base: Path | None = None


@dataclass(frozen=True)
class Piped:
    """Bytes that come through a pipe. They can be read once, so only one try is made."""

    path: Path
    bytes: int


Source = Path | ToPack | Piped


@dataclass(frozen=True)
class Control:
    """A job's hold on its transfer: the token that cancels it, and where to report how many bytes have moved."""

    cancel: threading.Event
    meter: Callable[[int], None] = lambda _: None


class _GaveWay(Exception):
    """A transfer stood still while others waited for its memory."""


class Denied(Transient):
    """A 403 on an upload. A token that has expired gets one, and so does a full quota, whose text Xet drops."""


class _Rerouted(Exception):
    """--max-rate was set or lifted, and a mover cannot change its proxy."""


class Transfers:
    """Moves the bytes of one run. Several threads may use it at once."""

    def __init__(self, retries: Retries, movers: Movers) -> None:
        self._retries, self._movers = retries, movers

    def can_stream(self) -> bool:
        """Whether an upload can begin before its size and hash are known."""
        return True

    def warm_up(self) -> None:
        """Starts a mover, so that it is ready by the time that a command has read the ledger."""
        with contextlib.suppress(OSError), self._environment() as environment:
            processes.start_ahead(environment)

    def forget(self) -> None:
        """Drops what it remembers of the destination, which may be from before a purge."""

    def move(
        self,
        job: Callable[[], Row],
        rows: Mapping[str, Row],
        arrived: Callable[[str, Any], None],
        control: Control,
        *,
        patient: bool = True,
    ) -> None:
        """Has a mover carry out `job` for all the rows. Each new try takes only the files that have not arrived."""
        patient = patient and not any(row.get("pipe") for row in rows.values())
        left, furthest, denied_at = dict(rows), 0, None
        stall = tuning.seconds("timeout")
        stall_with_queue = stall / 6

        def follow(child: Child, order: Row, limit: Limit, proxy: str | None) -> None:
            nonlocal furthest
            before = sum(row["bytes"] for name, row in rows.items() if name not in left)
            state, moved_at = None, time.monotonic()
            while "end" not in (message := child.receive(max(stall, 10))):
                furthest = max(furthest, before + message.get("done", 0))
                if "error" in message:
                    raise self._failure(order, message)
                if "carry" in message:
                    self._movers.throttle.carry(message["carry"], is_upload=order["do"] == "put")
                    child.send("go on")
                for name, result in message.get("finished", {}).items():
                    del left[name]
                    arrived(name, result)
                if self._movers.throttle.url != proxy:
                    raise _Rerouted
                if message != state:
                    state, moved_at = message, time.monotonic()
                    if "done" in message:
                        control.meter(before + message["done"])
                elif time.monotonic() - moved_at > stall:
                    raise TimeoutError
                elif time.monotonic() - moved_at > stall_with_queue and limit.has_queue():
                    raise _GaveWay

        def take_turn() -> None:
            # The requests for this come before the turn, so that one which hangs holds no other run's memory.
            order: Row = job() | {"files": [row | {"name": name} for name, row in left.items()]}
            with self._turn_for(order, control.cancel) as (limit, allowance), self._environment() as environment:
                proxy, order = self._movers.throttle.url, self._within(allowance, order)
                with processes.child(environment, control.cancel) as child:
                    child.send(order)
                    follow(child, order, limit, proxy)

        def attempt() -> None:
            # Both limits double when they are hit: the Hub may really need longer, as it can for a very large file.
            nonlocal stall, stall_with_queue, denied_at
            while left:
                try:
                    take_turn()
                    return
                except _Rerouted:
                    pass
                except Denied:
                    if denied_at == len(left):
                        raise QuotaFull(_MAY_BE_THE_QUOTA, "free some storage, or check the token's rights") from None
                    denied_at = len(left)
                    raise
                except _GaveWay:
                    stall_with_queue *= 2
                except TimeoutError:
                    waited, stall = stall, stall * 2
                    raise Transient(f"A transfer stood still for {text.duration(waited)}", "try again later") from None
                except ChildDied as death:
                    raise Transient(f"The transfer process died ({death})", "try again") from None

        if patient:
            self._retries.retrying(attempt, cancel=control.cancel, headway=lambda: furthest // _HEADWAY)
        else:
            attempt()

    @contextlib.contextmanager
    def _turn_for(self, order: Row, cancel: threading.Event) -> Iterator[tuple[Limit, Allowance]]:
        movers, sizes = self._movers, [row["bytes"] for row in order["files"]]
        packs = any(row.get("pack") or row.get("unpack") for row in order["files"])
        if order["do"] in ("fetch", "get"):
            with movers.turn_to_download(sizes, cancel, packs=packs) as allowance:
                yield movers.downloads, allowance
            return
        limit, allowance = movers.uploads, movers.for_upload(sum(sizes), packs=packs)
        if all("text" in row for row in order["files"]):
            limit, allowance = movers.records, allowance._replace(memory=1)
        with limit.turn(cancel, allowance.memory):
            yield limit, allowance

    def _within(self, allowance: Allowance, order: Row) -> Row:
        return order | allowance._asdict() | {"rate": self._movers.throttle.rate}

    @contextlib.contextmanager
    def _environment(self) -> Iterator[dict[str, str]]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CKPTSYNC_")}
        yield self._movers.throttle.applied_to(inherited | _MEMORY_SETTINGS)

    def _failure(self, order: Row, message: Row) -> Exception:
        """The error that the mover has reported."""
        if kind := _FAILURES.get(message["kind"]):
            return kind(message["cause"], message["error"][len(message["cause"]) :].strip("; .") or None)
        if number := message["errno"]:
            return OSError(number, os.strerror(number))
        return Transient(f"A transfer failed ({message['kind']})", "try again later")


def row_for(file: Source | bytes) -> Row:
    """A file of an upload, as the mover takes it."""
    if isinstance(file, Piped):
        return {"path": str(file.path), "bytes": file.bytes, "pipe": True}
    if isinstance(file, ToPack):
        return row_for(file.path) | {"pack": {"stretches": file.stretches, "base": file.base and str(file.base)}}
    if isinstance(file, Path):
        return {"path": str(file), "bytes": file.stat().st_size}
    return {"text": file.decode("latin-1"), "bytes": len(file)}
