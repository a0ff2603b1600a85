"""Tells a file's format, and asks that format's reader."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from ckptsync.formats import dcp, hdf5, json_file, pickles, safetensors, torch_file, tree, zips
from ckptsync.formats.file import File, Tensor, Torn, Unsupported, in_bytes
from ckptsync.formats.roles import weights_likeness

Scalar = float | int | str | bool
Format = Literal["json", "metadata", "shard", "safetensors", "zip", "legacy", "pickle", "hdf5"]

VALUE_LIMIT = 10_000
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
TENSOR_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".bin", ".pkl", ".pickle", ".h5", ".hdf5", ".keras", ".npz")

PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_OPTIMIZER_STEP = re.compile(r"(^|\.)(state\.[\w.]+|param_groups\.\d+)\.step$")
_SHORTEST = 10
"""Fewer bytes than this cannot show which format they begin."""


@dataclass(frozen=True)
class Contents:
    proved: bool
    """The format shows that the file is complete."""
    needs: dict[str, int | None] = field(default_factory=dict)
    """The other files that it names, relative to its folder, with their exact sizes where known."""
    tensors_id: str | None = field(default=None, compare=False)
    """Equal for two torch zips whose tensors have the same checksums."""


def inspect(path: Path) -> Contents:
    """Raises `Torn`, or `OSError` if the file cannot be read."""
    with File(path) as file:
        try:
            return _inspect(file)
        except Unsupported:
            return Contents(proved=False)


def values(path: Path) -> dict[str, Scalar]:
    """The scalars in a JSON or torch file by dotted name, shallowest first. Empty if it cannot be read."""
    try:
        with File(path) as file:
            kind = format_of(file)
            if kind == "json" or (kind is None and file.head(1) == b"{"):
                return _scalars(tree.leaves(json_file.parse(file)))
            found = _scalars(saved.scalars()) if (saved := _torch_file(file, kind)) else {}
    except (Torn, Unsupported, OSError):
        return {}
    return _monitored(found, path.name) | found


def optimizer_step(values: Mapping[str, Scalar]) -> int | None:
    """How many steps an optimizer has made, from the `values` of the torch file that has its state."""
    counts = (value for key, value in values.items() if isinstance(value, int | float) and _OPTIMIZER_STEP.search(key))
    return max((int(count) for count in counts if 0 <= count < 1 << 62), default=None)


def tensors(file: File) -> list[Tensor]:
    """Raises `Unsupported` unless safetensors or torch wrote the file."""
    kind = format_of(file)
    if kind == "safetensors":
        return safetensors.tensors(file)
    if saved := _torch_file(file, kind):
        return saved.tensors()
    raise Unsupported


def is_text(head: bytes) -> bool:
    """Some trainers give a counter or a note the suffix of their weights. `head` may end inside a character."""
    is_binary = re.search(rb"[\0-\6\x0e-\x1a]", head) or head.decode(errors="replace").count("\ufffd") > 1
    return not (is_binary or any(start.startswith(head) for start in (zips.MAGIC, hdf5.MAGIC, *PICKLE_STARTS)))


def format_of(file: File) -> Format | None:
    name, head = file.path.name, file.head(32)
    if name.endswith(".json"):
        return "json"
    if name.endswith(dcp.SHARD_SUFFIX):
        return "shard"
    if head.startswith(zips.MAGIC):
        return "zip"
    if name.endswith(".safetensors") or head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if head.startswith(hdf5.MAGIC):
        return "hdf5"
    is_metadata = dcp.METADATA.fullmatch(name)
    if head.startswith(PICKLE_STARTS):
        if torch_file.LEGACY_MAGIC in head:
            return "legacy"
        # Two bytes are too weak a sign to hold a file of another name against.
        return "metadata" if is_metadata else "pickle" if name.endswith(TENSOR_SUFFIXES) else None
    # Anything may be called `.bin`, and spaCy's empty table is one byte.
    is_a_table = name.endswith(".bin") and not weights_likeness(name) and not zips.MAGIC.startswith(head[:4])
    must_be_longer = name.endswith(TENSOR_SUFFIXES) and not is_a_table
    if file.size < _SHORTEST and (is_metadata or (must_be_longer and not is_text(head))):
        raise Torn(f"has only {in_bytes(file.size)}" if file.size else "is empty")
    if name.endswith(TORCH_SUFFIXES) and not any(head):
        raise Torn("begins with zeros")
    return None


def _inspect(file: File) -> Contents:
    match format_of(file):
        case "json":
            return _needing(dict.fromkeys(json_file.named_files(file.path.name, json_file.parse(file))))
        case "metadata":
            sizes: dict[str, int | None] = {}
            for item in (items := dcp.items(file)):
                sizes[item.shard] = max(sizes.get(item.shard) or 0, item.offset + item.length)
            return _needing(sizes | {item.shard: None for item in items if item.is_named})
        case "shard":
            # It can be shown torn, but only the metadata knows whether more items are to come.
            dcp.named_tensors(file)
        case "safetensors":
            safetensors.tensors(file)
            return Contents(proved=True)
        case "zip":
            archive = zips.complete(file)
            # Python's zipfile writes a directory even when an exception ends the save.
            if file.path.suffix == ".keras" and archive.members.keys() == {"metadata.json", "config.json"}:
                raise Torn("lacks its weights")
            return Contents(True, tensors_id=_tensors_id(archive) if torch_file.from_zip(file, archive) else None)
        case "legacy":
            torch_file.from_legacy(file)
            return Contents(proved=True)
        case "pickle":
            try:
                first = pickles.load(file, 0, file.size)
            except pickles.Garbled:
                # joblib, for one, puts raw arrays between the opcodes.
                return Contents(proved=False)
            return Contents(proved=first.end == file.size)
        case "hdf5":
            return Contents(proved=hdf5.is_complete(file))
    return Contents(proved=False)


def _torch_file(file: File, kind: Format | None) -> torch_file.TorchFile | None:
    if kind == "zip":
        return torch_file.from_zip(file, zips.complete(file))
    return torch_file.from_legacy(file) if kind == "legacy" else None


def _tensors_id(archive: zips.Zip) -> str | None:
    # Scalars are left out, as a trainer's scores are among them.
    storages = sorted((m.length, m.crc) for name, m in archive.members.items() if "/data/" in name and m.length > 8)
    # torch can be told to write no checksums.
    return hashlib.sha256(repr(storages).encode()).hexdigest() if storages and all(crc for _, crc in storages) else None


def _needing(sizes: dict[str, int | None]) -> Contents:
    """A name that leads out of the folder is nothing that a checkpoint could be made to wait for."""
    inside = {name: size for name, size in sizes.items() if _is_inside(name)}
    return Contents(len(inside) == len(sizes), {str(PurePosixPath(name)): size for name, size in inside.items()})


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and name.isprintable()


def _scalars(leaves: Iterable[tuple[str, Any]]) -> dict[str, Scalar]:
    return dict(islice(((name, leaf) for name, leaf in leaves if name and isinstance(leaf, Scalar)), VALUE_LIMIT))


def _monitored(found: dict[str, Scalar], file_name: str) -> dict[str, Scalar]:
    """Lightning keeps a metric's name and its value side by side, in the state of each ModelCheckpoint.

    The value is that of the last file which this callback ranked, so in `last.ckpt` it is an earlier step's.
    """
    callbacks = {name: value for name, value in found.items() if name.startswith("callbacks.")}
    mentions = [name for name, value in callbacks.items() if f"/{file_name}" in f"{name}{value}"]
    return {
        monitor: found[f"{owner}current_score"]
        for name, monitor in callbacks.items()
        if name.endswith(".monitor") and isinstance(monitor, str)
        if f"{(owner := name.removesuffix('monitor'))}current_score" in found
        if not mentions or any(mention.startswith(f"{owner}best_") for mention in mentions)
    }
