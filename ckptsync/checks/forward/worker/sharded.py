"""Loads sharded training state into the model that a transformers config describes.

The config may be another model's, so a tensor that does not fit is never held against the checkpoint.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import transformers

from . import layers, shards
from .pretrained import from_pretrained, model_class, read_config, require_all_tensors
from .protocol import LARGEST_HEAD, USE_LOADER, WRAPPER, Failed, Request, Skipped, Target

READERS = {"dcp": shards.in_dcp, "zero": shards.in_zero, "ranks": shards.in_rank_files}
_STATE = re.compile(r"(^|[._])(opt|optim\w*|ema\w*|swa|shadow\w*|exp_avg\w*|fp32_param|master\w*)([._]|$)")
REMEDY = f"name another with --model-config, or {USE_LOADER}"


class Assembly(NamedTuple):
    """A model's tensors among its shards, by the model's own names."""

    config: Any
    cls: Any
    weights: shards.Makers
    others: shards.Makers


def assembly(request: Request, target: Target) -> Assembly:
    assert target.config
    stored = READERS[target.kind](request.path(target), request.names_in(target))
    makers = {WRAPPER.sub("", name): maker for name, maker in stored.items()}
    try:
        config, _ = read_config(target.config, request.trust_remote_code, has_code=True)
    except OSError:
        raise Skipped("the model that --model-config names is neither here nor public; check it") from None
    cls, expected = _class_and_names(config, makers)
    prefix, tops = _prefix(makers, expected), {name.partition(".")[0] for name in expected}
    weights = {name[len(prefix) :]: maker for name, maker in makers.items() if name.startswith(prefix)}
    weights = {name: maker for name, maker in weights.items() if name.partition(".")[0] in tops}
    taken = {prefix + name for name in weights}
    return Assembly(config, cls, weights, {name: maker for name, maker in makers.items() if name not in taken})


def load(request: Request, target: Target, keeper: layers.Keeper) -> Any:
    config, cls, weights, others = assembly(request, target)
    dtype = _dtype(config, weights)
    state: dict[str, torch.Tensor] = {}
    for name, maker in weights.items():
        tensor = maker()
        state[name] = keeper.kept(tensor.to(dtype) if tensor.dtype is torch.float32 else tensor)
    config.update({"dtype": dtype} if hasattr(config, "dtype") else {"torch_dtype": dtype})
    model, info = from_pretrained(cls, None, config, state_dict=state)
    require_a_fit(info, others)
    return model


def require_a_fit(info: dict[str, Any], others: shards.Makers) -> None:
    """`info` is what `from_pretrained` says about the tensors that it was given."""
    try:
        if left_over := [name for name in info["unexpected_keys"] if not name.endswith("_extra_state")]:
            raise Failed(f"the model has no place for {min(left_over)}")
        require_all_tensors(info)
    except Failed as failed:
        raise Skipped(f"its shards do not fit the config, as {failed}; {REMEDY}") from None
    if other := _another_model(others):
        raise Skipped(f"its shards hold a second model, with tensors such as {other}; {USE_LOADER}")


def _another_model(makers: shards.Makers) -> str | None:
    """One of its tensors, if the shards have more weights than the model's own and a head's."""
    layers_left = (name for name in makers if name.endswith(".weight"))
    left = [name for name in layers_left if not _STATE.search(name) and makers[name]().dim() > 1]
    return left[0] if len(left) > LARGEST_HEAD else None


def _dtype(config: Any, weights: shards.Makers) -> torch.dtype:
    """That of the stored weights. Master weights become bfloat16 if the config says so; float16 could overflow."""
    tensors = (maker() for maker in weights.values())
    stored = next((t.dtype for t in tensors if t.dim() > 1 and t.is_floating_point()), torch.float32)
    asked = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    return torch.bfloat16 if stored is torch.float32 and asked is torch.bfloat16 else stored


def _class_and_names(config: Any, stored: Collection[str]) -> tuple[Any, set[str]]:
    """A config that was never saved with a model names no class."""
    cls = model_class(config)
    if not config.architectures and any("lm_head" in name for name in stored):
        cls = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        is_auto = hasattr(cls, "from_config")
        empty = (
            cls.from_config(config, trust_remote_code=bool(getattr(config, "auto_map", None)))
            if is_auto
            else cls(config)
        )
    return type(empty), set(empty.state_dict())


def _prefix(stored: Collection[str], expected: Collection[str]) -> str:
    """What the trainer has put before the model's own names, such as `model.` or `app.model.`."""
    votes: Counter[str] = Counter()
    for name in stored:
        starts = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
        votes.update(name[:start] for start in starts if name[start:] in expected)
    if not votes:
        raise Skipped(f"its tensors' names are not those of the model in its config; {REMEDY}")
    return max(votes, key=lambda prefix: (votes[prefix], "ema" not in prefix, -len(prefix)))
