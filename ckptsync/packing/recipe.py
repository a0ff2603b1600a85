"""How one file is to be packed: which of its tensors a base has too, and whether differences from that pay."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ckptsync.formats.file import File
from ckptsync.packing import codec
from ckptsync.packing.codec import Block, BlockKind
from ckptsync.packing.layout import WORTH_A_BASE, Layout, Span

_WINDOWS, _WINDOW = 48, 1 << 15


class Recipe(NamedTuple):
    """The stretches that make up a file, and the base that their differences are from."""

    stretches: Sequence[Block]
    base: Layout | None = None


def choose(layout: Layout, bases: Collection[Layout]) -> Recipe:
    """Differences from the base that has the most of its tensors, if a sample shows that they pay."""
    alone, keys = Recipe(_stretches(layout, None)), {span.key for span in layout.spans}
    # Each rank's file may have the same names for other values, and then only the file's own name tells.
    namesakes = [base for base in bases if base.name == layout.name and base.size == layout.size]
    related = (base for base in namesakes or bases if any(span.key in keys for span in base.spans))
    recipes = (Recipe(_stretches(layout, base), base) for base in related)
    best = max(recipes, key=lambda recipe: _rank(recipe, layout.name), default=None)
    return best if best and sampled_share(layout, best) < WORTH_A_BASE * sampled_share(layout, alone) else alone


def sampled_share(layout: Layout, recipe: Recipe) -> float:
    """Estimates the pack's size as a share of the file's, from windows that are spread evenly over it."""
    starts, shares = [0, *accumulate(stretch.length for stretch in recipe.stretches)], []
    windows = min(_WINDOWS, -(-layout.size // _WINDOW))
    with File(layout.path) as file, File((recipe.base or layout).path) as base:
        for position in (layout.size * (2 * number + 1) // (2 * windows) for number in range(windows)):
            index = bisect_right(starts, position) - 1
            kind, width, length, base_at = recipe.stretches[index]
            skipped = max(0, min(position - starts[index], length - _WINDOW)) // width * width
            block = Block(kind, width, min(_WINDOW, length - skipped))
            data = file.read(starts[index] + skipped, block.length, "a tensor")
            earlier = base.read(base_at + skipped, block.length, "a tensor") if kind == BlockKind.DIFFERENCES else b""
            shares.append(len(codec.encode(block, data, earlier)) / block.length)
    return sum(shares) / windows


def _rank(recipe: Recipe, name: str) -> tuple[int, bool]:
    matched = sum(stretch.length for stretch in recipe.stretches if stretch.kind == BlockKind.DIFFERENCES)
    return matched, recipe.base is not None and recipe.base.name == name


def _stretches(layout: Layout, base: Layout | None) -> list[Block]:
    by_key = defaultdict(list)
    for span in base.spans if base else ():
        by_key[span.key].append(span)
    stretches, at = [], 0
    for span in layout.spans:
        stretches += [Block(BlockKind.BYTES, 1, span.start - at), *_of_a_span(span, by_key[span.key])]
        at = span.start + span.length
    return [stretch for stretch in (*stretches, Block(BlockKind.BYTES, 1, layout.size - at)) if stretch.length]


def _of_a_span(span: Span, earlier: Iterable[Span]) -> Iterator[Block]:
    """The rows that the base has too become differences, so an embedding that has grown still gains."""
    at, end = span.before, span.before + span.length
    for other in sorted(earlier, key=lambda other: other.before):
        first, last = max(at, other.before), min(end, other.before + other.length)
        if first < last:
            yield Block(BlockKind.VALUES, span.width, first - at)
            yield Block(BlockKind.DIFFERENCES, span.width, last - first, other.start + first - other.before)
            at = last
    yield Block(BlockKind.VALUES, span.width, end - at)
