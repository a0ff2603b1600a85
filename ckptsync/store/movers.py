"""The transfer processes, and the memory and the rate that those of one command or daemon may take together."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptsync.store.failures import Transient
from ckptsync.store.throttle import Throttle
from ckptsync.util import memory, text
from ckptsync.util.children import Pool
from ckptsync.util.limit import Limit
from ckptsync.util.log import log

LEAST_MEMORY = 500_000_000
"""One upload and one read-back need this much, with one connection each."""

_OWN = 140_000_000
"""The daemon itself, and a scan."""
_PROCESS = 50_000_000
_DOWNLOADS_SHARE = 0.2
_BLOCK = 67_000_000
_PIECE, _SMALL_PIECE = 64 << 20, 8 << 20
"""Each piece of a download takes a request that the Hub limits, so small ones are only for little memory."""
_LENT_SHARE = 0.27
"""Of all the memory, what a download gets beyond its own share while nothing is being uploaded."""
_HELD = 1.4
"""The memory that a piece on its way takes, for each of its bytes."""
_SLOWEST_CONNECTION, _USUAL_CONNECTION = 10_000_000, 20_000_000
_NUMPY, _CORE = 15_000_000, 12_000_000
"""What packing and unpacking take: once, and for each core."""

processes = Pool([sys.executable, "-P", "-m", "ckptsync.store.mover"], nice=10)


class Allowance(NamedTuple):
    """What one transfer may use."""

    memory: float
    """At its peak. It takes less where fewer connections fill the link."""
    connections: int
    feeders: int = 1
    """The files that an upload may read at once."""
    piece: int = _SMALL_PIECE
    """The bytes that a download asks for at a time."""
    block: int = _SMALL_PIECE
    """What one connection fetches of those."""
    cores: int = 0
    """For packing or unpacking."""


def _within_what_is_free(most: float, at_once: int) -> float:
    """Raises if not even one connection fits, which holds `at_once` bytes in three forms."""
    if (spare := memory.spare()) < (least := _PROCESS + 3 * at_once):
        cause = f"A transfer needs {text.size(least)} of memory, and this machine has {text.size(spare)} to spare"
        raise Transient(cause, "give the job more")
    # An upload and a download may be sized at the same moment.
    return min(most, max(least, spare / 2))


class Movers:
    """Each kind of transfer has a limit of its own, so that no read-back holds up an upload, and neither a commit."""

    def __init__(self, memory: int, rate: int | None = None) -> None:
        self.uploads, self.downloads = Limit(0), Limit(0)
        self.records = Limit(2)
        """For a bucket's ledger, manifests and verdicts. They fit into what the other transfers are rounded up by."""
        self.throttle = Throttle()
        self._loans: list[float] = []
        self.set_limits(memory, rate)

    def set_limits(self, memory: int, rate: int | None) -> None:
        if memory < LEAST_MEMORY:
            log.warning("--transfer-memory is too low to be held", least=text.size(LEAST_MEMORY))
        self._memory = max(memory, LEAST_MEMORY)
        self.downloads.capacity = self._memory * _DOWNLOADS_SHARE
        self.uploads.capacity = self._memory - self.downloads.capacity - _OWN
        self.throttle.set_rate(rate)

    @contextlib.contextmanager
    def turn_to_download(self, sizes: Sequence[int], cancel: threading.Event, *, packs: bool) -> Iterator[Allowance]:
        """Waits for memory. A large download borrows from the uploads while they are idle."""
        own = self._cost(sum(sizes), self.downloads.capacity)
        with self.downloads.turn(cancel, own), contextlib.ExitStack() as stack:
            is_large, loan = own >= self.downloads.capacity, 0.0
            if is_large and self._memory >= 2 * LEAST_MEMORY and not self.uploads.is_in_use():
                stack.enter_context(self.uploads.turn(cancel, loan := self._memory * _LENT_SHARE))
                self._loans.append(loan)
                stack.callback(self._loans.remove, loan)
            yield self._for_download(sizes, self.downloads.capacity + loan, packs=packs)

    def for_upload(self, size: int, *, packs: bool = False) -> Allowance:
        # Where there is room, a large upload leaves enough for another run's small one.
        most = self.uploads.capacity - max(sum(self._loans), self._smallest if self._memory >= 2 * LEAST_MEMORY else 0)
        most = _within_what_is_free(most, min(size, _BLOCK))
        feeders = max(1, int(most // 500_000_000))
        cores, packing = self._for_packing(most / feeders) if packs else (0, 0)
        # A feeder holds one block as it was read and one compressed.
        connections = int((most - _PROCESS - feeders * packing) // _BLOCK) - 2 * feeders
        return Allowance(self._cost(size, most), self._within_the_rate(connections), feeders, cores=cores)

    def _for_download(self, sizes: Sequence[int], most: float, *, packs: bool) -> Allowance:
        most = _within_what_is_free(most, min(sum(sizes), _SMALL_PIECE))
        cores, packing = self._for_packing(most) if packs else (0, 0)
        room, piece = (most - _PROCESS - packing) / _HELD, min(_PIECE, max(_SMALL_PIECE, *sizes))
        piece = piece if room >= 3 * piece else _SMALL_PIECE
        block = min(piece, _PIECE // 2)
        connections = self._within_the_rate(min(int(room // block), 32))
        if piece > _SMALL_PIECE and self.throttle.rate:
            # Each large block fills the sender's buffer at the link's own speed.
            connections = min(connections, math.ceil(self.throttle.rate / _USUAL_CONNECTION))
        return Allowance(most, connections, piece=piece, block=block, cores=cores)

    @staticmethod
    def _for_packing(memory: float) -> tuple[int, int]:
        """The cores, and the memory that they take. More than six would wait for the one that hashes the file."""
        cores = max(1, min(len(os.sched_getaffinity(0)), 6, int(memory / 5 // _CORE)))
        return cores, _NUMPY + cores * _CORE

    @property
    def _smallest(self) -> float:
        """What any transfer is counted as, so that a few processes serve many small runs."""
        return max(100_000_000, self._memory / 10)

    def _cost(self, size: int, most: float) -> float:
        return min(max(self._smallest, _PROCESS + 3 * size), most)

    def _within_the_rate(self, connections: int) -> int:
        """More would only fill more buffers on the way, from which bytes then come in a burst."""
        rate = self.throttle.rate
        return max(1, min(connections, 1 + math.ceil(rate / _SLOWEST_CONNECTION) if rate else connections))
