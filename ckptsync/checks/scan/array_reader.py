"""A script for the checking Python, which may have h5py or tensorstore and lack ckptsync. It streams a file's arrays.

    array_reader.py hdf5 FILE [MEMBER OF THAT ZIP]
    array_reader.py orbax FOLDER

For each array it writes a JSON line with the name, the type and the shape, and then the bytes if they are floats.
"""

import json
import math
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK = 8_000_000
"""How many elements are in memory at once."""

Arrays = Iterator[tuple[str, str, Any]]


def hdf5(path: str, member: str | None = None) -> Arrays:
    import h5py

    with h5py.File(zipfile.ZipFile(path).open(member) if member else path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            array = file[name]
            # The last two kinds keep their data in other files.
            if isinstance(array, h5py.Dataset) and array.shape is not None and not (array.is_virtual or array.external):
                is_bfloat16 = array.dtype.kind == "V" and array.attrs.get("dtype") == "bfloat16"
                yield name, "bfloat16" if is_bfloat16 else array.dtype.name, array


def orbax(folder: str) -> Arrays:
    import tensorstore

    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    if Path(folder, "manifest.ocdbt").exists():
        store = {"driver": "ocdbt", "base": store}
    opened = tensorstore.KvStore.open(store).result()
    for key in sorted(key.decode() for key in opened.list().result()):
        name, _, file = key.rpartition("/")
        if driver := {".zarray": "zarr", "zarr.json": "zarr3"}.get(file):
            spec = {"driver": driver, "kvstore": opened.spec().to_json(), "path": name}
            array = tensorstore.open(spec, read=True, write=False).result()
            yield name, array.dtype.name, array


def _blocks(array: Any, index: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yields the array in row-major order, a bounded piece at a time."""
    shape = array.shape[len(index) :]
    if math.prod(shape) <= _BLOCK:
        yield array[index]
    elif rows := _BLOCK // math.prod(shape[1:]):
        yield from (array[(*index, slice(at, min(at + rows, shape[0])))] for at in range(0, shape[0], rows))
    else:
        for row in range(shape[0]):
            yield from _blocks(array, (*index, row))


def main(kind: str, *where: str) -> None:
    import numpy as np

    out = sys.stdout.buffer
    for name, dtype, array in {"hdf5": hdf5, "orbax": orbax}[kind](*where):  # type: ignore[operator]
        is_float = "float" in dtype or "complex" in dtype
        size = math.prod(array.shape) * getattr(array.dtype, "numpy_dtype", array.dtype).itemsize if is_float else 0
        out.write(json.dumps([name, dtype, list(array.shape), size]).encode() + b"\n")
        for block in map(np.asarray, _blocks(array) if size else ()):
            out.write((block.byteswap() if block.dtype.byteorder == ">" else block).tobytes())


if __name__ == "__main__":
    # The modules beside this one must not shadow those of the trainer's environment.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    main(*sys.argv[1:])
