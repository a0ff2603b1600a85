"""What goes into a model and what comes out."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import torch

from .protocol import Failed, Skipped


def arguments(inputs: Any) -> dict[str, Any]:
    """Inputs by name. Positional ones are named `0`, `1` and so on."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = inputs if isinstance(inputs, (tuple, list)) else [inputs]
    return {str(position): value for position, value in enumerate(values)}


def call(model: Any, inputs: dict[str, Any], device: str) -> Any:
    keywords = _to(inputs, device)
    positional = [keywords.pop(name) for name in sorted(filter(str.isdigit, inputs), key=int)]
    return model(*positional, **keywords)


def _to(value: Any, device: str) -> Any:
    if type(value) is dict:
        return {name: _to(item, device) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_to(item, device) for item in value)
    return value.to(device) if torch.is_tensor(value) else value


def flatten(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    """The tensors in nested containers, by dotted name. Other objects, such as caches, are left out."""
    if torch.is_tensor(value):
        return {name or "output": value}
    if isinstance(value, (Mapping, tuple, list)):
        items = arguments(value)
    else:
        items = vars(value) if is_dataclass(value) else {}
    found: dict[str, torch.Tensor] = {}
    for key, item in items.items():
        found |= flatten(item, f"{name}.{key}" if name else str(key))
    return found


def principal(outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The logits if there are any, since a healthy model's other outputs may hold masks and placeholders."""
    if "logits" in outputs:
        return {"logits": outputs["logits"]}
    return {name: tensor for name, tensor in outputs.items() if tensor.numel()}


def require_sound(outputs: dict[str, torch.Tensor], model: Any) -> None:
    judged = principal(outputs)
    if not judged:
        raise Skipped("the model returned no tensor; give a --loader whose model returns one")
    varies = {}
    for name, tensor in judged.items():
        values = tensor.abs() if tensor.is_complex() else tensor.double()
        # Minus infinity is how a model rules out a token or a class.
        values = values[~values.isneginf()]
        if not values.numel() or not values.isfinite().all():
            raise Failed(f"the forward pass gave {'NaN' if values.isnan().any() else 'infinity'} in `{name}`")
        # One value cannot vary, and a healthy classifier may well choose the same class twice.
        if values.numel() > 1 and tensor.is_floating_point():
            varies[name] = bool(values.min() < values.max())
    if varies and not any(varies.values()):
        is_zero = {name: not weight.any() for name, weight in model.named_parameters() if weight.dim() > 1}
        if 0 < sum(is_zero.values()) <= len(is_zero) / 2:
            last = [name for name in is_zero if is_zero[name]][-1]
            raise Skipped(f"its output is constant since {last} is all zeros, as it may be before any training")
        raise Failed(f"the forward pass gave the same value throughout `{next(iter(varies))}`")
