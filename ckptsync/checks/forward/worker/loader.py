"""Loads a model through the user's own function."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

import torch

from . import keys, layers
from .protocol import REFERENCE, Failed, Request, Skipped


def load(request: Request, memory: int) -> tuple[Any, Any]:
    assert request.loader
    function = _import(request.loader)
    folder = Path(request.folder)
    files = [folder / name for name in request.names if name != REFERENCE]
    # A model that may not fit is built on the CPU, and moved or streamed from there once its size is known.
    fits = layers.fits(sum(file.stat().st_size for file in files), memory)
    try:
        result = function(files[0] if len(files) == 1 else folder, request.device if fits else "cpu")
    except BaseException as error:
        _blame(str(error), files)
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], torch.nn.Module)):
        raise Skipped("the loader must return a torch.nn.Module and its inputs; check --loader")
    unfilled = [name for name, parameter in result[0].named_parameters() if parameter.is_meta]
    if unfilled:
        raise Skipped(f"the loader left {unfilled[0]} on the meta device; load it with strict=True and assign=True")
    return result


def _import(loader: str) -> Any:
    file, _, name = loader.rpartition(":")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise Skipped(f"the loader's file {path.name} does not exist; check --loader")
    # As for a script, so that it can import the model's code from beside it.
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("ckptsync_loader", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise Skipped(f"{path.name} has no function {name}; check --loader")
    return getattr(module, name)


def _blame(message: str, files: list[Path]) -> None:
    """Recognises the complaints of `load_state_dict` and `dcp.load`, which have no exception types of their own."""

    def listed(kind: str) -> list[str]:
        line = re.search(rf"{kind} key\(s\) in state_dict: (.*)", message)
        return re.findall(r'"([^"]+)"', line[1]) if line else []

    keys.require_present(listed("Missing"), listed("Unexpected"))
    if missing := re.search(r"Error: Missing key in checkpoint state_dict: (\S+?)\.?$", message, re.MULTILINE):
        # DCP does not say what it has instead.
        if any(file.name.endswith(".metadata") and b"_orig_mod." in file.read_bytes() for file in files):
            raise keys.wrapped("_orig_mod.")
        raise Failed(f"tensor {missing[1]} is missing")
    shape = r"torch\.Size\(\[(?P<{}>[\d, ]*)\]\)"
    stored, wanted = shape.format("stored"), shape.format("wanted")
    for pattern in (
        rf"size mismatch for (?P<name>\S+): copying a param with shape {stored}.*?{wanted}",
        rf"Size mismatch between saved {stored} and current: {wanted} for (?P<name>\S+)",
    ):
        if found := re.search(pattern, message):
            shapes = ([int(size) for size in re.findall(r"\d+", found[side])] for side in ("stored", "wanted"))
            raise keys.misshapen(found["name"], *shapes)
