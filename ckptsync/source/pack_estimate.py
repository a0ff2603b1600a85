"""For `push --dry-run`: what `--pack` would gain, from a sample of the source's newest checkpoints."""

import re
from collections import Counter
from collections.abc import Collection

from ckptsync.formats import Torn
from ckptsync.packing import recipe
from ckptsync.packing.layout import Layout, layouts
from ckptsync.results import PackEstimate
from ckptsync.source.discover.found import Found

_FEW = 32


def pack_estimate(found: Collection[Found]) -> PackEstimate | None:
    """`None` if nothing could be packed."""
    if not found:
        return None
    *older, newest = sorted(found, key=lambda one: one.saved_at)
    earlier = next((one for one in reversed(older) if one.base.parent == newest.base.parent), None)
    files = _sample(newest)
    bases = [layout for layout in _sample(earlier).values() if layout and layout.can_be_a_base] if earlier else []
    size = sum(file.size for file in newest.files.values())

    def packed_size(bases: Collection[Layout]) -> int:
        shares = {name: recipe.sampled_share(x, recipe.choose(x, bases)) if x else 1 for name, x in files.items()}
        return round(sum(shares[name] * weight for name, weight in _weights(newest).items()))

    try:
        if not any(files.values()):
            return None
        against = packed_size(bases) if earlier and bases else None
        return PackEstimate(newest.name, size, packed_size(()), earlier.name if earlier and bases else None, against)
    except (Torn, OSError):
        return None


def _sample(found: Found) -> dict[str, Layout | None]:
    names = _weights(found)
    return dict.fromkeys(names) | layouts(found.base, names, found.files)


def _weights(found: Found) -> dict[str, int]:
    """The files to look at, each with the bytes that it stands for: its own, or those of all with a name like it."""
    weights: Counter[str] = Counter()
    firsts: dict[str, str] = {}
    for name, file in sorted(found.files.items()):
        weights[firsts.setdefault(re.sub(r"\d+", "", name), name) if len(found.files) > _FEW else name] += file.size
    return weights
