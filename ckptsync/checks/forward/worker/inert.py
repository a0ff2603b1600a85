"""Reads pickles and torch files without importing or running anything that they name."""

import collections
import pickle
import types
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch


class Placeholder:
    """Takes the place of any class or function, and keeps what it was given."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "Placeholder":
        made = super().__new__(cls)
        made.args = args
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Placeholder":
        return Placeholder(*args)

    append = extend = __setitem__


class StoragePiece(NamedTuple):
    """One rank's share of a DTensor."""

    tensor: torch.Tensor
    whole_shape: tuple[int, ...]


def _with_attributes(rebuild: Any, _: Any, args: Any, state: Any) -> Any:
    """How torch pickles a subclass of Tensor, or a tensor on which a trainer has set attributes."""
    attributes = state[-1] if isinstance(state, tuple) else state
    if "_local_tensor" in (attributes or ()):
        return StoragePiece(attributes["_local_tensor"], tuple(args[2]))
    return rebuild(*args)


_REAL = {
    ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch", "Size"): torch.Size,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): torch._utils._rebuild_tensor_v3,
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _REAL.get((module, name), Placeholder)


def unpickled(file: BinaryIO) -> Any:
    return _Unpickler(file).load()


def torch_file(path: Path) -> Any:
    """Its tensors stay mapped from the file."""
    module = types.SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=unpickled)
    return torch.load(path, map_location="cpu", mmap=True, weights_only=False, pickle_module=module)
