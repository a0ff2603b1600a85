"""The transfer processes, and the memory and the rate that those of one command or daemon may take together."""

import math
import os
import sys
from typing import NamedTuple

from ckptsync.store.hub.throttle import Throttle
from ckptsync.util import text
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
_PIECE = 8 << 20
_SLOWEST_CONNECTION = 10_000_000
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
    piece: int = _PIECE
    """The bytes that a download asks for at a time."""
    cores: int = 0
    """For packing or unpacking."""


class Movers:
    """Each kind of transfer has a limit of its own, so that no read-back holds up an upload, and neither a commit."""

    def __init__(self, memory: int, rate: int | None = None) -> None:
        self.uploads, self.downloads = Limit(0), Limit(0)
        self.records = Limit(2)
        """For a bucket's ledger, manifests and verdicts. They fit into what the other transfers are rounded up by."""
        self.throttle = Throttle()
        self.set_limits(memory, rate)

    def set_limits(self, memory: int, rate: int | None) -> None:
        if memory < LEAST_MEMORY:
            log.warning("--transfer-memory is too low to be held", least=text.size(LEAST_MEMORY))
        self._memory = max(memory, LEAST_MEMORY)
        self.downloads.capacity = self._memory * _DOWNLOADS_SHARE
        self.uploads.capacity = self._memory - self.downloads.capacity - _OWN
        self.throttle.set_rate(rate)

    def for_upload(self, size: int, *, packs: bool = False) -> Allowance:
        # Where there is room, a large upload leaves enough for another run's small one.
        most = self.uploads.capacity - (self._smallest if self._memory >= 2 * LEAST_MEMORY else 0)
        feeders = max(1, int(most // 500_000_000))
        cores, packing = self._for_packing(most / feeders) if packs else (0, 0)
        # A feeder holds one block as it was read and one compressed.
        connections = int((most - _PROCESS - feeders * packing) // _BLOCK) - 2 * feeders
        return Allowance(self._cost(size, most), self._within_the_rate(connections), feeders, cores=cores)

    def for_download(self, size: int, *, packs: bool = False) -> Allowance:
        most = self.downloads.capacity
        cores, packing = self._for_packing(most) if packs else (0, 0)
        # A piece is held compressed and plain.
        pieces = int((most - _PROCESS - packing) // (2.5 * _PIECE))
        piece = _PIECE * max(1, pieces // 32)
        if rate := self.throttle.rate:
            # What has been asked for leaves the server at the link's own speed, as far as the buffers go.
            piece = min(piece, max(rate // 12, 250_000))
        return Allowance(self._cost(size, most), self._within_the_rate(min(pieces, 32)), piece=piece, cores=cores)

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
