"""What a checkpoint's headers, and a few bytes of each tensor, say that it holds."""

import contextlib
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ckptsync.formats import contents, dcp
from ckptsync.formats.file import File, Tensor, Torn, Unsupported
from ckptsync.formats.roles import TensorRole, role_of
from ckptsync.model.record import fingerprint
from ckptsync.model.summary import plain_name

_MOST_FILES = 32
"""A pickle takes long to read, and further ranks' files only repeat the names."""
_SAMPLE = 256


class Outline(NamedTuple):
    """Enough to plan with. The scan has the last word."""

    names_hash: str | None
    """Of the weights' names, if any could be read."""
    weights_id: str | None
    """Of a sample of each of the weights. Their names play no part, and tied ones count once."""
    has_optimizer: bool


def outline(folder: Path, names: Collection[str]) -> Outline:
    weights, samples, has_optimizer = set(), set(), False
    for path in sorted(name for name in names if not name.endswith(dcp.SHARD_SUFFIX))[:_MOST_FILES]:
        with contextlib.suppress(Torn, Unsupported, OSError), File(folder / path) as file:
            for tensor in _tensors(file):
                role = role_of(path, tensor.name, tensor.shape)
                has_optimizer = has_optimizer or role is TensorRole.OPTIMIZER
                if role is TensorRole.WEIGHT:
                    weights.add(plain_name(tensor.name))
                if role is TensorRole.WEIGHT and tensor.length and tensor.elements > 1:
                    size = min(_SAMPLE, tensor.length)
                    samples.add(zlib.crc32(file.read(tensor.start + (tensor.length - size) // 2, size, "a tensor")))
    names_hash = fingerprint(sorted(weights))[:12] if weights else None
    return Outline(names_hash, fingerprint(sorted(samples))[:12] if samples else None, has_optimizer)


def _tensors(file: File) -> Iterable[Tensor]:
    if dcp.METADATA.fullmatch(file.path.name):
        return {Tensor(item.name, item.dtype, item.shape, 0, 0) for item in dcp.items(file) if item.dtype}
    return contents.tensors(file)
