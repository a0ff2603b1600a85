"""`last` and `best`: other names for a checkpoint that the source has already. It is sent once, and remembers them."""

import bisect
import re
from collections.abc import Sequence

from ckptsync.model.destination import storable
from ckptsync.source.completeness import is_same_save
from ckptsync.source.found import File, Found


def without_links(founds: Sequence[Found]) -> list[Found]:
    """Of several names for the same files, the one with a number speaks for all."""
    ranked = sorted(founds, key=lambda found: (not found.is_numbered, not found.number, found.loose))
    paths = {found.name for found in founds}
    taken: set[File] = set()
    kept: dict[str, Found] = {}
    for found in ranked:
        linked = found.files and not found.is_numbered and taken.issuperset(found.files.values())
        # NeMo saves a step that is among its best for a second time.
        repeated = (first := re.sub(r"-last(?=(\.ckpt)?$)", "", found.name)) != found.name and first in paths
        if not (linked or (repeated and found.is_numbered)):
            kept.setdefault(found.stat_hash, found)
            taken.update(found.files.values())
        if (original := kept.get(found.stat_hash, found)) is not found:
            _add_name(original, found)
    return list(kept.values())


def without_repeats(founds: Sequence[Found]) -> list[Found]:
    """A file with no number may be a second save of another's tensors, with other bytes around them."""
    lone = sorted((found for found in founds if found.is_one_file), key=lambda found: found.saved_at)
    numbered, originals, repeats = [found for found in lone if found.number], list[Found](), set()
    for found in sorted((found for found in lone if not found.number), key=lambda found: found.place.label == "best"):
        # Only the nearest in time are opened, so that the cost of a scan does not grow with the run.
        at = bisect.bisect(numbered, found.saved_at, key=lambda other: other.saved_at)
        near = [
            *numbered[max(0, at - 1) : at + 1],
            *(o for o in originals if o.base == found.base and found.place.label),
        ]
        if original := next((o for o in near if is_same_save(found.path(*found.files), o.path(*o.files))), None):
            _add_name(original, found)
            repeats.add(found.name)
        else:
            originals.append(found)
    return [found for found in founds if found.name not in repeats]


def _add_name(original: Found, other: Found) -> None:
    if other.is_one_file and not other.number and all(map(storable, other.name.split("/"))):
        original.also_named += (other.name, *other.also_named)
