"""Nodes commit their parts in the order of their numbers. If all tried at once, each commit would refuse all others."""

import random
import time
from collections.abc import Sequence

from ckptsync.config import tuning
from ckptsync.errors import Cancelled
from ckptsync.model.part import Part
from ckptsync.multinode.parts import is_namesake
from ckptsync.run import Run, Task

_MOST_TURNS = 8
"""So many nodes that show no sign of life are waited for."""


def nodes_ahead(node: int, nodes: int, stored: Sequence[int]) -> int:
    """How many should commit first. `stored` has those that did, in order. One that missed its turn goes last."""
    latest = stored[-1] if stored else -1
    between = ((latest + step) % nodes for step in range(1, (node - latest - 1) % nodes + 1))
    return sum(other not in stored for other in between)


def wait_for_turn(run: Run, task: Task, part: Part) -> None:
    """Returns once no node is ahead, or those ahead have let their turns pass. A bucket has no commits.

    Raises `Cancelled` for a share of a disk that turns out not to be shared. The next job then sends all at once.
    """
    began_at = moved_at = time.monotonic()
    first: int | None = None
    stored: list[int] = []
    most = _MOST_TURNS * random.uniform(1, 2)
    while not (run.dest.bucket or task.hurry.is_set() or part.nodes == 1):
        others = [other for other in run.refresh().parts.values() if is_namesake(other, part)]
        before, stored, now = stored, [other.node for other in others], time.monotonic()
        first, moved_at = len(stored) if first is None else first, now if stored != before else moved_at
        peers = [other for other in others if other.node != part.node]
        if peers and not part.sent_all and all(peer.stat_hash != part.stat_hash for peer in peers):
            raise Cancelled
        ahead = 0 if part.id in run.ledger.parts else nodes_ahead(part.node, part.nodes, stored)
        left = moved_at + min(ahead, most) * tuning.seconds("turn") - now
        if left <= 0:
            return
        pace = (moved_at - began_at) / (len(stored) - first) if len(stored) > first else 0.25
        run.store.client.sleep(min(left, max(0.15, 0.5 * ahead * min(pace, 2))), task.cancel)
