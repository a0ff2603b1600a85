"""What a checkpoint's headers say that it holds. No tensor is read for this."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ckptsync.formats import contents, dcp
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.roles import Role, role_of
from ckptsync.model.record import fingerprint
from ckptsync.model.summary import plain_name

_MOST_FILES = 32
"""A pickle takes long to read, and further ranks' files only repeat the names."""


class Outline(NamedTuple):
    """Enough to plan with. The scan has the last word."""

    names_hash: str | None
    """Of the weights' names, if any could be read."""
    has_optimizer: bool


def outline(folder: Path, names: Collection[str]) -> Outline:
    weights, has_optimizer = set(), False
    for file in sorted(name for name in names if not name.endswith(dcp.SHARD_SUFFIX))[:_MOST_FILES]:
        with contextlib.suppress(Torn, Unsupported, OSError):
            for name, shape in _tensors(folder / file):
                role = role_of(file, name, shape)
                has_optimizer = has_optimizer or role is Role.OPTIMIZER
                if role is Role.WEIGHT:
                    weights.add(plain_name(name))
    return Outline(fingerprint(sorted(weights))[:12] if weights else None, has_optimizer)


def _tensors(path: Path) -> Iterator[tuple[str, tuple[int, ...]]]:
    with File(path) as file:
        if dcp.METADATA.fullmatch(path.name):
            yield from {(item.name, item.shape) for item in dcp.items(file) if item.dtype}
        else:
            yield from ((tensor.name, tensor.shape) for tensor in contents.tensors(file))
