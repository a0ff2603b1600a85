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
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .protocol import Skipped

MADV_PAGEOUT = 21
SMALL = 1 << 16
"""Bytes below which a tensor is not worth a mapping of its own."""


def fits(weights: int, memory: int) -> bool:
    """Leaves a share for activations."""
    return weights <= 0.8 * memory


def size(module: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(module))


def stream(model: Any, device: str, memory: int) -> None:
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


def _needs(module: Any, limit: int) -> list[torch.Tensor]:
    """A module may read its children's weights without calling them, so it takes along as many as it can."""
    if size(module) <= limit:
        return _tensors(module)
    small = [child for child in module.children() if size(child) <= limit // 16]
    return _tensors(module, recurse=False) + [tensor for child in small for tensor in _tensors(child)]


def _tensors(module: Any, recurse: bool = True) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


@contextlib.contextmanager
def spilling(beyond: int) -> Iterator[None]:
    """Moves new parameters to temporary files once those in memory come to `beyond` bytes.

    These are the ones that cannot be mapped from the checkpoint: cast, fused, or built by a loader.
    """
    held = spilled = 0

    def registered(module: Any, name: str, parameter: Any) -> None:
        nonlocal held, spilled
        if type(parameter) is not torch.nn.Parameter or not parameter.is_cpu or parameter.is_sparse:
            return
        if parameter.nbytes < SMALL or _in_file(parameter):
            return
        if held + parameter.nbytes <= beyond:
            held += parameter.nbytes
            return
        spilled += parameter.nbytes
        # The trainer may save to the same disk, so at least as much is left as is taken.
        if shutil.disk_usage(tempfile.gettempdir()).free < spilled + parameter.nbytes:
            raise Skipped("its weights fit neither in memory nor on disk; raise --check-memory, or set TMPDIR")
        parameter.data = _spill(parameter.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(registered):
        yield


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
