"""The child process: scans the files of each request, and answers."""

import contextlib
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from queue import SimpleQueue

from ckptsync.checks.scan import bits, containers, figures
from ckptsync.checks.scan.containers import FoundTensor, Unreadable
from ckptsync.checks.scan.floats import FLOATS
from ckptsync.checks.scan.scanned import ScannedTensor
from ckptsync.checks.scan.tally import Tally, unreadable
from ckptsync.formats import contents, dcp
from ckptsync.formats.file import File, Tensor, Torn, Unsupported
from ckptsync.formats.roles import MODEL_ROLES, is_second_moment, role_of, second_guess, weights_likeness
from ckptsync.model.summary import file_pattern
from ckptsync.model.verdict import Piece, Scan, Unnamed
from ckptsync.util.children import leave_sigterm_to_the_parent

_OTHER_FORMATS = re.compile(r"\.(npy|msgpack|gguf|onnx|pdparams|nemo|eqx|joblib|distcp|data-00000-of-\d+)$")
_ORBAX = re.compile(r"(?!.*ocdbt\.process_)(?:(.*)/)?(?:manifest\.ocdbt|[^/]+/(?:\.zarray|zarr\.json))")
_OPTIMIZER_KEYS = (b"opt_state", b"exp_avg", b"optimizer_weights", b"optimizer_state", b"momentum_buffer")
_MAY_HOLD_STATE = re.compile(r"(\.pkl|\.pickle|_METADATA|checkpoint_\d+)$")
"""The last two are Orbax's and Flax's."""
_SMALL_PICKLE = 1 << 20
_SAMPLED_SHARDS = re.compile(r"(?!__([89]|\d\d+)_)")
"""Those of the first eight ranks. Every node's samples together would be too many for whoever joins the parts."""


def scan_here(folder: Path, names: Sequence[str], part: bool, python: str = sys.executable) -> Scan:
    tally = Tally()
    # Metadata and indexes come last, since they speak of what was found in the shards.
    for name in sorted(names, key=lambda name: (name.endswith((".metadata", ".index.json")), name)):
        if Path(name).name.startswith("ckptsync-reference"):
            continue
        try:
            with File(folder / name) as file, _noting_unread(tally, name, _seems_to_hold_tensors(file, len(names))):
                _scan_file(file, name, tally, python)
            if not tally.has_optimizer and (name in tally.unread or _MAY_HOLD_STATE.search(name)):
                tally.has_optimizer = _names_optimizer_state(folder / name)
        except (Torn, OSError) as error:
            return unreadable(name, error)
    for root in sorted({match[1] or "" for name in names if (match := _ORBAX.fullmatch(name))}):
        label = str(PurePosixPath(root, "arrays"))
        with _noting_unread(tally, label, True):
            if part:
                raise Unreadable("its chunks may be on other nodes")
            _scan_tensors(containers.in_orbax(folder / root, label, python), tally)
    return tally.as_part() if part else tally.as_checkpoint()


@contextlib.contextmanager
def _noting_unread(tally: Tally, name: str, matters: bool) -> Iterator[None]:
    try:
        yield
    except Unreadable as why:
        if matters:
            tally.unread[name] = str(why)
    except Unsupported:
        if matters:
            tally.unread[name] = "no tensors in a known format were found in it"
            tally.garbled.append(name)


def _scan_file(file: File, name: str, tally: Tally, python: str) -> None:
    # The pages are not dropped afterwards, since the upload wants them too. They are only kept from counting as
    # recently used, which would push out the trainer's data.
    with contextlib.suppress(OSError):
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_NOREUSE)
    if name.endswith(dcp.SHARD_SUFFIX):
        _scan_shard(file, name, tally)
    elif dcp.METADATA.fullmatch(file.path.name):
        tally.name_pieces(file, name)
    elif name.endswith(".index.json"):
        tally.check_index(file, name)
    else:
        # Where a pipeline has several configs or tokenizers, the last in order stands for them.
        tally.figures |= figures.settings(file)
        if not _scan_tensors(containers.in_file(file, name, python), tally):
            tally.without_tensors.append(name)
        # A pickle takes long to read, and the ranks' files all have the same counters.
        if not tally.has_optimizer or file_pattern(name) not in tally.counted:
            values = contents.values(file.path)
            tally.counted.add(file_pattern(name))
            tally.figures = figures.counters(values) | tally.figures
            # SGD without momentum has no tensors to be known by.
            tally.has_optimizer |= any("param_groups." in key for key in values)


def _scan_tensors(found: Iterable[FoundTensor], tally: Tally) -> int:
    """Returns how many there were."""
    measured: dict[tuple[str, Tensor, bool], bits.Measured] = {}
    count = 0
    for file, tensor, read, may_be_data in found:
        role = role_of(file, tensor.name, tensor.shape)
        measure = second_guess(role, tensor.name) in MODEL_ROLES or is_second_moment(tensor.name, tensor.dtype)
        # Tied weights are the same bytes under two names. Those in a stream have no place, and are each read.
        place = file, tensor._replace(name="") if tensor.start else tensor, measure
        if place not in measured or not tensor.start:
            measured[place] = bits.examine(read, tensor, measure=measure)
        shape = tensor.shape if tensor.length or tensor.dtype not in FLOATS or 0 in tensor.shape else (0,)
        tally.entries.append(ScannedTensor(file, tensor.name, role, tensor.dtype, shape, *measured[place], may_be_data))
        count += 1
    return count


def _scan_shard(shard: File, name: str, tally: Tally) -> None:
    for file, offset, tensors in _items_of(shard):
        floats = [tensor for tensor in tensors if tensor.dtype in FLOATS and tensor.length]
        measured = [bits.examine(file.read_into, tensor, measure=True) for tensor in floats]
        found = {one.found for one in measured}
        if "nan" in found or "inf" in found:
            tally.unnamed.append(Unnamed(file=name, offset=offset, found="nan" if "nan" in found else "inf"))
        elif found == {"zero"}:
            tally.unnamed.append(Unnamed(file=name, offset=offset, found="zero"))
        if len(floats) == 1:
            values = (
                measured[0].values
                if _SAMPLED_SHARDS.match(shard.path.name)
                else measured[0].values._replace(samples="")
            )
            tally.pieces.append(Piece(name, offset, floats[0].shape, values))
    named = [] if dcp.is_compressed(shard) else sorted(dcp.named_tensors(shard), key=lambda tensor: tensor.start)
    _scan_tensors((FoundTensor(name, tensor, shard.read_into) for tensor in named), tally)
    tally.named_in_shards[name] = {tensor.name for tensor in named}


def _items_of(shard: File) -> Iterator[tuple[File, int, list[Tensor]]]:
    """Each item's offset in the shard, and its tensors with the file that they are in."""
    if dcp.is_compressed(shard):
        yield from (
            (item, at, tensors) for at, item in dcp.decompressed(shard) for _, tensors in dcp.shard_tensors(item)
        )
    else:
        # The items are found from the end, and read from the start so that read-ahead works.
        yield from ((shard, offset, tensors) for offset, tensors in reversed(list(dcp.shard_tensors(shard))))


def _names_optimizer_state(path: Path) -> bool:
    """For a format that cannot be read here. Nearly all of them keep their keys as plain text."""
    with path.open("rb") as stream:
        window = b""
        while block := stream.read(1 << 22):
            window = window[-32:] + block
            if any(key in window for key in _OPTIMIZER_KEYS):
                return True
    return False


def _seems_to_hold_tensors(file: File, files: int) -> bool:
    name = file.path.name
    if name.endswith((".pkl", ".pickle")):
        return file.size > _SMALL_PICKLE
    # Text in place of the model is ruin, and SpeechBrain's `counter.ckpt` beside it is not.
    if files > 1 and not weights_likeness(file.path.stem) and contents.is_text(file.head(4096)):
        return False
    return name.endswith(contents.TENSOR_SUFFIXES) or bool(_OTHER_FORMATS.search(name))


def _read_until_orphaned(requests: SimpleQueue[bytes]) -> None:
    # Not `sys.stdin`, whose lock this thread would hold while the interpreter shuts down.
    for line in os.fdopen(os.dup(0), "rb"):
        requests.put(line)
    os._exit(1)


def main() -> None:
    leave_sigterm_to_the_parent()
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=[requests], daemon=True).start()
    while request := json.loads(requests.get()):
        result = scan_here(Path(request["folder"]), request["names"], request["part"], request["python"])
        print(json.dumps(result.model_dump()), flush=True)


if __name__ == "__main__":
    main()
