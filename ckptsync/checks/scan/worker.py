"""The child process: scans the files of each request, and answers."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

from ckptsync.checks.scan import bits
from ckptsync.checks.scan.floats import FLOATS, Found
from ckptsync.checks.scan.tally import Entry, Tally, unreadable
from ckptsync.formats import contents, dcp
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.tensor import Tensor
from ckptsync.model.verdict import Scan, Unnamed

# Orbax and TensorFlow are known by one file each, so that a thousand chunks are not listed.
_OTHER_FORMATS = re.compile(
    r"(\.(npy|msgpack|gguf|onnx|pdparams|nemo|distcp|data-00000-of-\d+)|(^|/)(manifest\.ocdbt|\.zarray|zarr\.json))$"
)
_SMALL_PICKLE = 1 << 20


def scan_here(folder: Path, names: Sequence[str], part: bool) -> Scan:
    tally = Tally()
    # Metadata comes last, to name what was found in the shards.
    for name in sorted(names, key=lambda name: (name.endswith(".metadata"), name)):
        if Path(name).name.startswith("ckptsync-reference"):
            continue
        try:
            with File(folder / name) as file:
                _scan_file(file, name, tally)
        except (Torn, OSError) as error:
            return unreadable(name, error)
    return tally.as_part() if part else tally.as_checkpoint()


def _scan_file(file: File, name: str, tally: Tally) -> None:
    # The pages are not dropped afterwards, since the upload wants them too. They are only kept from counting as
    # recently used, which would push out the trainer's data.
    with contextlib.suppress(OSError):
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_NOREUSE)
    try:
        if name.endswith(dcp.SHARD_SUFFIX):
            _scan_shard(file, name, tally)
        elif dcp.METADATA.fullmatch(file.path.name):
            tally.name_pieces(file, name)
        else:
            _scan_named(file, name, tally)
    except Unsupported:
        if _seems_to_hold_tensors(name, file.size):
            tally.unread.append(name)


def _scan_named(file: File, name: str, tally: Tally) -> None:
    found: dict[Tensor, Found] = {}
    for tensor in sorted(contents.tensors(file), key=lambda tensor: tensor.start):
        # Tied weights are the same bytes under two names.
        if (place := tensor._replace(name="")) not in found:
            found[place] = bits.examine(file, tensor)
        tally.entries.append(Entry.of(name, tensor.name, tensor.dtype, tensor.shape, found[place]))
    # SGD without momentum has no tensors to be known by.
    if not tally.has_optimizer:
        tally.has_optimizer = any("param_groups." in key for key in contents.values(file.path))


def _scan_shard(file: File, name: str, tally: Tally) -> None:
    # The items are found from the end, and read from the start so that read-ahead works.
    for offset, tensors in reversed(list(dcp.shard_tensors(file))):
        found = {bits.examine(file, tensor) for tensor in tensors if tensor.dtype in FLOATS}
        if "nan" in found or "inf" in found:
            tally.unnamed.append(Unnamed(file=name, offset=offset, found="nan" if "nan" in found else "inf"))
        elif found == {"zero"}:
            tally.unnamed.append(Unnamed(file=name, offset=offset, found="zero"))


def _seems_to_hold_tensors(name: str, size: int) -> bool:
    if name.endswith((".pkl", ".pickle")):
        return size > _SMALL_PICKLE
    return name.endswith(contents.TENSOR_SUFFIXES) or bool(_OTHER_FORMATS.search(name))


def _read_until_orphaned(requests: SimpleQueue[bytes]) -> None:
    # Not `sys.stdin`, whose lock this thread would hold while the interpreter shuts down.
    for line in os.fdopen(os.dup(0), "rb"):
        requests.put(line)
    os._exit(1)


def main() -> None:
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=[requests], daemon=True).start()
    while request := json.loads(requests.get()):
        result = scan_here(Path(request["folder"]), request["names"], request["part"])
        print(json.dumps(result.model_dump()), flush=True)


if __name__ == "__main__":
    main()
