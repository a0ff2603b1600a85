"""The transfer processes, and the memory that those of one command or daemon may take together."""

import sys
from pathlib import Path

from ckptsync.util.children import Pool
from ckptsync.util.limit import Limit

_UPLOADS_SHARE = 0.7
_SMALLEST = 125_000_000
"""What any transfer is counted as. Its process takes a third of that, and the rest allows for the daemon's own."""

processes = Pool([sys.executable, "-P", str(Path(__file__).with_name("mover.py"))], nice=10)


class Movers:
    """Each kind of transfer has a limit of its own, so that no read-back holds up an upload, and neither a commit."""

    def __init__(self, memory: int) -> None:
        self.uploads, self.downloads = Limit(0), Limit(0)
        self.records = Limit(2 * _SMALLEST)
        """For a bucket's ledger, manifests and verdicts. They fit into what the other transfers are rounded up by."""
        self.set_memory(memory)

    def set_memory(self, memory: int) -> None:
        self.uploads.capacity, self.downloads.capacity = memory * _UPLOADS_SHARE, memory * (1 - _UPLOADS_SHARE)


def memory_for(size: int, transfer_memory: int, *, upload: bool) -> float:
    """Estimates what a transfer of `size` bytes holds at its peak, with buffers that are sized by `transfer_memory`."""
    with_full_buffers = max(transfer_memory, 500_000_000) * (0.55 if upload else 0.25)
    return max(_SMALLEST, min(50_000_000 + 3 * size, with_full_buffers))
