"""Whether a save lacks the file of one of its ranks or shards."""

import re
from collections import defaultdict
from collections.abc import Collection

from ckptsync.source import layouts, names
from ckptsync.source.found import Found
from ckptsync.source.kinds import Kind

_STATED = re.compile(r"(?P<before>.*\D)(?P<rank>\d{1,6})(?P<after>-of-(?P<count>\d{1,6})(?!\d).*)")
_WORLD = re.compile(r"(?P<before>.*world_size_(?P<count>\d{1,6})_rank_)(?P<rank>\d{1,6})(?P<after>.*)")
_RANK = re.compile(r"(?P<before>.*rank[-_]?)(?P<rank>\d{1,6})(?P<after>\D*)")


def missing(paths: Collection[str], earlier: Collection[str]) -> str | None:
    """Says which file the names of the others call for. A gap in the ranks is none if the `earlier` save has it too."""
    for (before, after, count), ranks in _by_kind(paths).items():
        if count and len(ranks) < count:
            return f"only {len(ranks)} of the {count} files like {before}*{after} are there"
        has_gap = len(ranks) > 1 and min(ranks) <= 1 and len(ranks) <= max(ranks) - min(ranks)
        if has_gap and not count and ranks not in _by_kind(earlier).values():
            return f"{before}*{after} is missing for rank {min(set(range(min(ranks), max(ranks))) - ranks)}"
    return None


def fewer_than_before(found: Found) -> str | None:
    """Says so if it has fewer files of weights or of optimizer state than the saves before it, and less in them."""
    before = [found.sibling, found.sibling.sibling or found.sibling] if found.sibling else []
    for kind, what in ((Kind.WEIGHTS, "weights"), (Kind.OPTIMIZER, "optimizer state")):
        ours, theirs = _sizes(found, kind), [_sizes(other, kind) for other in before]
        # Saved by fewer ranks or in larger shards, it would be as large as they are.
        if ours and theirs and all(len(ours) < len(s) and sum(ours) < sum(s) - min(s) / 2 for s in theirs):
            return f"it has {len(ours)} of the {len(theirs[0])} files of {what} that {before[0].name} has"
    return None


def _sizes(found: Found, kind: Kind) -> list[int]:
    # A file that is too ruined to be read is there all the same.
    kinds = (kind, Kind.PRESUMED) if kind is Kind.WEIGHTS else (kind,)
    return [file.size for name, file in found.own_files.items() if found.kind_of(name) in kinds]


def _by_kind(paths: Collection[str]) -> dict[tuple[str, str, int], set[int]]:
    """By what a path has before and after its rank, and by the number of ranks if it states that."""
    by_kind = defaultdict(set)
    for path in paths:
        if ("rank" in path or "-of-" in path) and not names.is_document(path.rpartition("/")[2]):
            match = _WORLD.fullmatch(path) or _STATED.fullmatch(path) or _RANK.fullmatch(path)
            if match and not re.fullmatch(layouts.INTERMEDIATE, path):
                count = int(match.groupdict().get("count", 0))
                by_kind[match["before"], match["after"], count].add(int(match["rank"]))
    return by_kind
