"""Runs a model that is larger than the memory it may use.

Its weights stay mapped from files, which the kernel reads in and drops as it needs. Each layer's are brought
to the device for the length of its call. Unlike offloading to the meta device, this keeps every tensor real,
so shapes are checked as usual and a model that reads a weight out of turn cannot get garbage.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .protocol import Skipped

MADV_PAGEOUT = 21
_MIXES_DEVICES = ("__set__", "copy_", "to", "type_as", "_has_compatible_shallow_copy_type")
SMALL = 1 << 16
"""Bytes below which a tensor is not worth a mapping of its own."""


def fits(weights: int, memory: int) -> bool:
    """Leaves a share for activations."""
    return weights <= 0.8 * memory


def size(module: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(module))


def least_memory(model: Any) -> int:
    """What its largest layer needs, with as much again for copies and activations."""
    return 2 * max(sum(tensor.nbytes for tensor in _tensors(module, recurse=False)) for module in model.modules())


@contextlib.contextmanager
def streaming(model: Any, device: str, memory: int) -> Iterator[None]:
    """Makes each of the model's layers visit `device` when it is called."""
    present: set[int] = set()

    def visiting(forward: Any, tensors: list[torch.Tensor]) -> Any:
        @functools.wraps(forward)
        def visit(*args: Any, **kwargs: Any) -> Any:
            homes = {id(tensor): (tensor, tensor.data) for tensor in tensors if id(tensor) not in present}
            present.update(homes)
            for tensor, home in homes.values():
                tensor.data = home.to(device)
            result = forward(*args, **kwargs)
            for tensor, home in homes.values():
                tensor.data = home
                _page_out(home)
            present.difference_update(homes)
            return result

        return visit

    for module in model.modules():
        # Hooks would miss a wrapper that calls `forward` directly, as PEFT's does.
        module.forward = visiting(module.forward, _needs(module, memory // 4))
    with _FetchingStrays(device) if device != "cpu" else contextlib.nullcontext():
        yield


class _FetchingStrays(TorchFunctionMode):  # type: ignore[misc]
    """Brings an operand to the device when it meets one that is there.

    A layer may read another's weights, or move its input to where it last saw them, as Llama 4 and DoRA do.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = getattr(function, "__name__", ""), (args, kwargs or {})
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
        if len(tensors) > 1 and name not in _MIXES_DEVICES and len({tensor.is_cpu for tensor in tensors}) > 1:
            is_in_place = name in ("__setitem__", "__iadd__", "__imul__") or re.fullmatch(r"[a-z]\w*_", name)
            device = tensors[0].device if is_in_place else self._device
            operands = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), operands)
        return function(*operands[0], **operands[1])


def _needs(module: Any, limit: int) -> list[torch.Tensor]:
    """A module may read its children's weights without calling them, so it takes along as many as it can."""
    if size(module) <= limit:
        return _tensors(module)
    small = [child for child in module.children() if size(child) <= limit // 16]
    return _tensors(module, recurse=False) + [tensor for child in small for tensor in _tensors(child)]


def _tensors(module: Any, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


class Keeper:
    """Keeps tensors in memory until they come to `beyond` bytes, and further ones in temporary files.

    These are the ones that cannot be mapped from the checkpoint: cast, fused, joined from shards, or built by a loader.
    """

    def __init__(self, beyond: int) -> None:
        self._room, self._spilled = beyond, 0
        self._held: set[int] = set()

    def kept(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < SMALL or tensor.data_ptr() in self._held or _in_file(tensor):
            return tensor
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            self._held.add(tensor.data_ptr())
            return tensor
        self._spilled += tensor.nbytes
        # The trainer may save to the same disk, so at least as much is left as is taken.
        if shutil.disk_usage(tempfile.gettempdir()).free < self._spilled + tensor.nbytes:
            raise Skipped("its weights fit neither in memory nor on disk; raise --check-memory, or set TMPDIR")
        return _spill(tensor)

    def for_new_parameters(self) -> Any:
        """A context in which it gets each parameter that a module registers."""

        def registered(module: Any, name: str, parameter: Any) -> None:
            if type(parameter) is torch.nn.Parameter and parameter.is_cpu and not parameter.is_sparse:
                parameter.data = self.kept(parameter.data)

        return torch.nn.modules.module.register_module_parameter_registration_hook(registered)


def _spill(tensor: torch.Tensor) -> torch.Tensor:
    # The file has no name, so its space comes back however this process ends.
    with tempfile.TemporaryFile() as file:
        # Writing to a hole in a mapping is a SIGBUS when the disk is full.
        os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        mapped = torch.from_file(f"/proc/self/fd/{file.fileno()}", shared=True, size=tensor.nbytes, dtype=torch.uint8)
    mapped = mapped.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    _page_out(mapped)
    return mapped


def _in_file(tensor: torch.Tensor) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode = line.split()[:5]
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= tensor.data_ptr() < end:
            return inode != b"0"
    return False


def _page_out(tensor: torch.Tensor) -> None:
    """Only advice: it loses no data, and a kernel that ignores it still drops the pages when memory is short."""
    if tensor.is_cpu and tensor.nbytes >= SMALL:
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_size_t(tensor.nbytes + offset)
        ctypes.CDLL(None).madvise(start, length, MADV_PAGEOUT)
