"""Sorts the files that another tool has stored into groups that are worth fetching.

At first only their paths are known. What a group holds is decided once it is on this disk, as for any source.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckptsync.formats import contents
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.roles import is_a_layers
from ckptsync.model.manifest import Save
from ckptsync.source.candidate import Candidate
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


def doubt_about(candidate: Candidate, save: Save, *, is_beside_a_model: bool) -> str | None:
    """Why these fetched files may be no checkpoint. What is adopted may be pruned, so that takes more than a guess."""
    if save.has_optimizer or re.search("checkpoint|ckpt", save.name, re.I):
        return None
    if is_beside_a_model and not save.counts:
        return "it may be a part of the model at the top, and no checkpoint"
    paths = candidate.files.paths()
    if save.loader or any(_is_a_network(paths[name]) for name in candidate.weights):
        return None
    return "its tensors may be data, and no checkpoint"


def _is_a_network(path: Path) -> bool:
    with contextlib.suppress(Torn, Unsupported), File(path) as file:
        if any(is_a_layers(tensor.name) for tensor in contents.tensors(file)):
            return True
    return names.says_model(path.name)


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
