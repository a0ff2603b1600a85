"""Finds the tensors in any file that the scan can read, each with the way to read its bytes."""

import json
import os
import shutil
import subprocess
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ckptsync.checks.scan.bits import Read
from ckptsync.checks.scan.floats import FLOATS
from ckptsync.formats import contents, hdf5, zips
from ckptsync.formats.file import File, Tensor, Torn, Unsupported
from ckptsync.model.summary import file_pattern

_ARRAY_READER = Path(__file__).with_name("array_reader.py")
_NPY_MAGIC = b"\x93NUMPY"


class Unreadable(Unsupported):
    """The format is known, and this machine or this scan cannot read it."""


class FoundTensor(NamedTuple):
    """One tensor. If it comes from a stream, it must be read before the next is asked for."""

    file: str
    """With the member's name after it, for a file inside a zip."""
    tensor: Tensor
    read: Read
    may_be_data: bool = False
    """Its format is as much used for predictions and replay buffers as for weights."""


def in_file(file: File, name: str, python: str) -> Iterator[FoundTensor]:
    """Raises `Unsupported` for a format that is not known, and `Torn` for a damaged file."""
    head = file.head(8)
    if head.startswith(_NPY_MAGIC):
        with file.path.open("rb") as stream:
            yield _npy(stream, name, file_pattern(file.path.stem))
    elif head.startswith(hdf5.MAGIC):
        yield from _through(python, name, "hdf5", str(file.path))
    else:
        try:
            tensors = contents.tensors(file)
        except Unsupported:
            if not head.startswith(zips.MAGIC):
                raise
            yield from _in_zip(file, name, python)
        else:
            yield from (FoundTensor(name, tensor, file.read_into) for tensor in sorted(tensors, key=lambda t: t.start))


def in_orbax(folder: Path, name: str, python: str) -> Iterator[FoundTensor]:
    return (stored._replace(may_be_data=False) for stored in _through(python, name, "orbax", str(folder)))


def _in_zip(file: File, name: str, python: str) -> Iterator[FoundTensor]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            for member in archive.infolist():
                if member.filename.endswith("/data.pkl"):
                    raise Unreadable("it is a torch file that is compressed, big-endian or past the limits")
                with archive.open(member) as stream:
                    if member.filename.endswith(".npy"):
                        yield _npy(stream, name, member.filename.removesuffix(".npy"))
                    elif member.filename.endswith((".h5", ".hdf5")):
                        yield from _through(python, name, "hdf5", str(file.path), member.filename)
                    elif member.filename.endswith((*contents.TORCH_SUFFIXES, ".bin", ".safetensors")):
                        yield from _in_member(stream, member, f"{name}/{member.filename}")
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise Unreadable("its zip cannot be opened") from error


def _in_member(stream: IO[bytes], member: zipfile.ZipInfo, name: str) -> Iterator[FoundTensor]:
    """A torch file is read out of order, so it is unpacked first."""
    if member.file_size > shutil.disk_usage(tempfile.gettempdir()).free / 2:
        raise Unreadable("TMPDIR has no room to unpack it")
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        with File(Path(f"/proc/self/fd/{copy.fileno()}")) as file:
            yield from (FoundTensor(name, tensor, file.read_into) for tensor in contents.tensors(file))


def _npy(stream: IO[bytes], file: str, name: str) -> FoundTensor:
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except (ValueError, tokenize.TokenError) as error:
        raise Unsupported from error
    # bfloat16 is stored as two bytes of no type, and a dict of arrays as a pickle.
    if dtype.kind in "OV" or dtype.byteorder == ">" or (dtype.kind in "fc" and dtype.name not in FLOATS):
        raise Unreadable(f"it has arrays of type {dtype.str}")
    strides = tuple(np.cumprod([1, *shape[:-1]]).tolist()) if is_fortran and shape else None
    tensor = Tensor(name, dtype.name, shape, 0, int(np.prod(shape)) * dtype.itemsize, strides)
    return FoundTensor(
        file, tensor, _reader(stream, Torn(f"is damaged or cut short in array {name}")), may_be_data=True
    )


def _through(python: str, name: str, kind: str, *where: str) -> Iterator[FoundTensor]:
    """Has the checking Python read the arrays."""
    library = {"hdf5": "h5py", "orbax": "tensorstore"}[kind]
    failure = Unreadable(f"{library} cannot read it, or must be installed in the checking Python (--check-python)")
    # A lock would make the trainer's next save to that file fail.
    env = os.environ | {"HDF5_USE_FILE_LOCKING": "FALSE", "PYTHONDONTWRITEBYTECODE": "1"}
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        with subprocess.Popen([python, _ARRAY_READER, kind, *where], stdout=subprocess.PIPE, env=env, **quiet) as child:  # type: ignore[call-overload]
            for line in child.stdout:
                key, dtype, shape, length = json.loads(line)
                tensor = Tensor(key.replace("/", "."), dtype, tuple(shape), 0, length)
                yield FoundTensor(name, tensor, _reader(child.stdout, failure), may_be_data=True)
                for done in range(0, 0 if dtype in FLOATS else length, 1 << 20):
                    child.stdout.read(min(1 << 20, length - done))
    except (OSError, ValueError) as error:
        raise failure from error
    if child.returncode:
        raise failure


def _reader(stream: IO[bytes], cut_short: Exception) -> Read:
    def read(buffer: memoryview, _: int) -> None:
        try:
            buffer[:] = stream.read(len(buffer))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise cut_short from None

    return read
