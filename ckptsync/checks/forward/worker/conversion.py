"""Writes a model as safetensors for `from_pretrained`. It holds one file's tensors in memory at a time."""

import contextlib
import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from . import inert, sharded, shards
from .pretrained import from_pretrained, model_class, read_config, require_all_tensors
from .protocol import Request, Skipped, Target

_LARGEST_FILE = 2_000_000_000
_DTYPE_KEYS = ("dtype", "torch_dtype")


def convert(request: Request, target: Target) -> None:
    """Raises unless `from_pretrained` finds every tensor of the model in what was written."""
    assert request.converts_to
    folder, is_whole = Path(request.converts_to), target.kind == "pretrained"
    source = target.config or str(request.path(target))
    _, cls, weights, others = _whole(request, target) if is_whole else sharded.assembly(request, target)
    fields = transformers.PretrainedConfig.get_config_dict(source)[0]
    if fields.get("quantization_config"):
        raise Skipped("its weights are quantised")
    # Writing a file takes its size once more.
    dtype = _write_weights(weights, folder, request.dtype, min(_LARGEST_FILE, request.memory // 4))
    fields = _with_dtype(fields, dtype) | dict.fromkeys(
        [key for key in _DTYPE_KEYS if key in fields] or _DTYPE_KEYS, dtype
    )
    fields |= {} if is_whole else {"architectures": [cls.__name__]}
    (folder / "config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n")
    config, _ = read_config(str(folder), request.trust_remote_code, has_code=True)
    _, info = from_pretrained(model_class(config), str(folder), config)
    require_all_tensors(info) if is_whole else sharded.require_a_fit(info, others)
    if not (is_whole or any(folder.glob("tokenizer*"))):
        _take_the_tokenizer(source, folder)


def _whole(request: Request, target: Target) -> sharded.Assembly:
    folder, names, makers = request.path(target), request.names_in(target), shards.Makers()
    is_safe = any(name.startswith("model.safetensors") for name in names)
    main = "model.safetensors" if is_safe else "pytorch_model.bin"
    index = folder / f"{main}.index.json"
    for file in [main] if main in names else sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        if is_safe:
            opened = safetensors.safe_open(folder / file, "pt")
            makers |= {name: partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118 (it is no dict)
        else:
            makers |= {name: tensor.detach for name, tensor in inert.torch_file(folder / file).items()}
    return sharded.Assembly(None, None, makers, {})


def _write_weights(weights: shards.Makers, folder: Path, dtype: str | None, largest_file: int) -> str:
    """Returns the type that most of the floats have."""
    files: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    floats, total = Counter[str](), 0

    def write() -> None:
        safetensors.torch.save_file(held, folder / f"{len(files)}.part", {"format": "pt"})
        files.append([*held])
        held.clear()

    for name in (name for name in weights if not name.endswith("_extra_state")):
        tensor = _cast(name, weights[name](), dtype)
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > largest_file:
            write()
        held[name], total = tensor, total + tensor.nbytes
        floats[str(tensor.dtype).removeprefix("torch.")] += tensor.numel() * tensor.is_floating_point()
    write()
    names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for number, file in enumerate(names if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / file)
    if len(files) > 1:
        places = {name: file for file, inside in zip(names, files, strict=True) for name in inside}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return floats.most_common(1)[0][0]


def _cast(name: str, tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    """Always a copy, since tied weights share their memory and safetensors refuses that."""
    wanted = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
    cast = tensor.to(wanted, copy=True, memory_format=torch.contiguous_format)
    if wanted is torch.float16 and cast.isinf().any() and not tensor.isinf().any():
        raise Skipped(f"{name} has values that are too large for float16; give --dtype bfloat16")
    return cast


def _with_dtype(fields: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Each part of a model may state its own. The path that it was once loaded from is left out."""
    return {
        key: dtype if key in _DTYPE_KEYS else _with_dtype(value, dtype) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in ("_name_or_path", "_commit_hash")
    }


def _take_the_tokenizer(config: str, folder: Path) -> None:
    """From where the config is. Not every model has one, and transformers makes up an empty one for those."""
    source = str(Path(config).parent) if Path(config).is_file() else config
    with contextlib.suppress(Exception):
        transformers.utils.cached_file(source, "tokenizer_config.json")
        transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(folder)
