"""Where new checkpoints fall in a run's order.

File times alone mislead after `cp -r`, and steps alone after a rollback. So a new generation begins only with new
bytes, at a step no higher than the latest, that were saved after the latest had been found.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import TypeVar

from ckptsync.model.manifest import Order, Save

S = TypeVar("S", bound=Save)

_found_at = attrgetter("found_at")


def place(known: Iterable[Save], new: Iterable[S], copied: Collection[str] = ()) -> list[S]:
    """Gives each new save its order. `copied` has the stat hashes of those whose file times come from a copy."""
    everything = list(known)
    by_found = sorted(everything, key=_found_at)
    began = {save.order.generation: save.generation_began_at for save in everything}
    placed = []
    for save in sorted(new, key=lambda save: (save.saved_at, save.step or 0)):
        before = by_found[: bisect_left(by_found, save.saved_at, key=_found_at)]
        latest = max(before, key=attrgetter("order"), default=None)
        generation = max((g for g, time in began.items() if time <= save.saved_at), default=min(began, default=0))
        if not set(save.stat_hashes).isdisjoint(copied):
            generation = min(began, default=0) if latest is None else latest.order.generation
        elif latest:
            rolled_back = save.step is not None and latest.step is not None and save.step <= latest.step
            generation = max(generation, latest.order.generation + rolled_back)
        step = save.step
        if step is None:
            earlier = (s for s in everything if s.order.generation == generation and s.order[2] <= save.order[2])
            step = max((s.order.step for s in earlier), default=0)
        began.setdefault(generation, save.saved_at)
        order = Order(generation, step, save.order.sequence)
        placed.append(save.replace(order=order, generation_began_at=began[generation]))
        everything.append(placed[-1])
        by_found.insert(bisect_left(by_found, save.found_at, key=_found_at), placed[-1])
    return placed
