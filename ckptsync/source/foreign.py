"""Sorts the files that another tool has stored into groups that are worth fetching. Only their paths are known.

What a group holds is decided once it is on this disk, as for any source.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from ckptsync.source.discover import names, series

_LARGE = 1 << 20
_OF_THE_REPO = re.compile(r"README\.md|\.gitattributes|(.*/)?\.(ckptsync|cache)/.*")
_OF_A_PUBLISHED_MODEL = {"config.json", "adapter_config.json", "model_index.json"}


class Groups(NamedTuple):
    """By a name for each, in the order of the numbers in them."""

    paths: dict[str, list[str]]
    has_a_published_model: bool
    """One at the top, beside the checkpoints. People load it from there, so it is in no group."""


def may_be_weights(path: str, size: int) -> bool:
    return names.is_weights(path) or (size > _LARGE and names.could_be_weights(path))


def groups(sizes: Mapping[str, int]) -> Groups:
    sizes = {
        path: size
        for path, size in sizes.items()
        if not (_OF_THE_REPO.fullmatch(path) or names.is_log(PurePosixPath(path).name))
    }
    by_name = defaultdict(list)
    for path in sizes:
        by_name[_group_of(path, is_a_pipeline="model_index.json" in sizes)].append(path)
    found = {name: paths for name, paths in by_name.items() if any(may_be_weights(p, sizes[p]) for p in paths)}
    top = found.get("", [])
    is_published = (
        len(found) > 1 and not _OF_A_PUBLISHED_MODEL.isdisjoint(top) and not any(map(names.is_optimizer, top))
    )
    ordered = sorted(found.keys() - {""} if is_published else found, key=_in_order_of_saving)
    return Groups({name: sorted(found[name]) for name in ordered}, is_published)


def _group_of(path: str, *, is_a_pipeline: bool) -> str:
    """The outermost folder with a save's number, or the files that share one. Else the folder at the top."""
    *folders, file = path.split("/")
    for depth, folder in enumerate(folders, 1):
        if (number := series.place_of(folder).number) and number.is_deliberate:
            return "/".join(folders[:depth])
    if (number := series.place_of(file).number) and number.is_deliberate and not re.search(r"-of-\d", file):
        return "/".join([*folders, f"*{number.value}*"])
    return folders[0] if folders and not is_a_pipeline else ""


def _in_order_of_saving(name: str) -> tuple[bool, list[int], str]:
    numbers = [int(number) for number in re.findall(r"\d{1,18}", name)]
    return not numbers, numbers, name
