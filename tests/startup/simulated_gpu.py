"""A pretend GPU for torch's CPU build, on which the unmodified forward pass runs.

It marks storages as being on the device, computes real numbers, raises on mixed devices, and keeps to the allocator's
cap. It knows nothing of kernels or the driver, so a pass here does not show that one on a real GPU works.
"""

import contextlib
import os
import types
import weakref
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOTAL = 80 << 30
_aten = torch.ops.aten
_MAY_MIX = {_aten.copy_, _aten._has_compatible_shallow_copy_type}
_TAKE_CPU_INDICES = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_MAKE_TENSORS_IN_CPP = {torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.one_hot}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided and not tensor.is_meta else None


def _is_on_gpu(tensor):
    return getattr(_storage(tensor), "is_on_gpu", False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _require_all_on_gpu(tensors, function):
    if any(tensor.dim() and not _is_on_gpu(tensor) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({function})")


class Card:
    """The allocator."""

    def __init__(self):
        self.cap, self.used, self.peak = TOTAL, 0, 0
        self.is_watching, self.must_be_claimed = True, bool(os.environ.get("SIMULATED_GPU"))

    def take(self, tensor):
        storage = _storage(tensor)
        if storage is not None and not _is_on_gpu(tensor):
            assert not self.must_be_claimed, "the GPU was used before it was claimed"
            if self.used + storage.nbytes() > self.cap:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            storage.is_on_gpu = True
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, storage.nbytes())
        return tensor

    def moved(self, tensor, to_gpu):
        if _is_on_gpu(tensor) == to_gpu:
            return tensor
        copy = self.unwatched(tensor.clone)
        return self.take(copy) if to_gpu else copy

    def unwatched(self, function, *args, **kwargs):
        with mock.patch.object(self, "is_watching", False):
            return function(*args, **kwargs)

    def limit(self, fraction, device):
        assert isinstance(fraction, float) and 0 <= fraction <= 1 and device == 0
        self.cap, self.must_be_claimed = fraction * TOTAL, False

    def _free(self, size):
        self.used -= size


class _Operators(TorchDispatchMode):
    """What an operator makes of tensors on the GPU is on the GPU."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        operands, operator = _tensors(args, kwargs), function.overloadpacket
        if not (self._card.is_watching and operator not in _MAY_MIX and any(map(_is_on_gpu, operands))):
            return function(*args, **kwargs or {})
        _require_all_on_gpu(operands[:1] if operator in _TAKE_CPU_INDICES else operands, function)
        result = function(*args, **kwargs or {})
        for tensor in _tensors(result):
            self._card.take(tensor)
        return result


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and carries out the calls that name a device."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, function, _, args=(), kwargs=None):
        card, kwargs, attribute = self._card, dict(kwargs or {}), getattr(function, "__self__", None)
        is_on_gpu = bool(args) and isinstance(args[0], Tensor) and _is_on_gpu(args[0])
        if is_on_gpu and attribute in (Tensor.device, Tensor.is_cuda, Tensor.is_cpu):
            return torch.device("cuda", 0) if attribute is Tensor.device else attribute is Tensor.is_cuda
        if is_on_gpu and function is Tensor.numpy:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if is_on_gpu and function in _MAKE_TENSORS_IN_CPP:
            _require_all_on_gpu(_tensors(args, kwargs), function)
            return card.take(card.unwatched(function, *args, **kwargs))
        if function in (Tensor.cpu, Tensor.cuda):
            return card.moved(args[0], function is Tensor.cuda)
        if function in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        device = kwargs.get("device")
        if device is not None and str(device) != "meta" and function not in (torch._C._nn._parse_to, torch.device):
            result = function(*args, **kwargs | {"device": "cpu"})
            return card.moved(result, torch.device(device).type == "cuda") if isinstance(result, Tensor) else result
        result = function(*args, **kwargs)
        return card.take(result) if is_on_gpu and function is Tensor.new_tensor else result

    def _to(self, tensor, *args, copy=False, **kwargs):
        if like := _tensors(args, kwargs):
            return self._card.moved(tensor.to(like[0].dtype, copy=copy), _is_on_gpu(like[0]))
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or device.type == "meta":
            return tensor.to(*args, copy=copy, **kwargs)
        return self._card.moved(tensor.to(dtype or tensor.dtype, copy=copy), device.type == "cuda")


@contextlib.contextmanager
def simulated_gpu():
    """Gives its `Card`."""
    card = Card()
    properties = types.SimpleNamespace(
        total_memory=TOTAL, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
    )
    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: properties,
        "set_per_process_memory_fraction": card.limit,
        "max_memory_reserved": lambda _: card.peak,
    }
    with mock.patch.multiple(torch.cuda, **cuda), _Calls(card), _Operators(card):
        yield card
