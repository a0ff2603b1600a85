"""Tells from a checkpoint's file names and config how it can be loaded."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import USE_LOADER, Failed, Kind, Skipped

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `from_pretrained` looks for them."""
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def detect(folder: Path, names: Sequence[str], options: Options) -> Kind:
    """Raises `Skipped` or `Failed` where no child process is needed to see that a pass cannot succeed."""
    if options.loader:
        return "loader"
    weights = next((name for name in WEIGHTS if name in names), None)
    config = _read(folder / "config.json") if weights and "config.json" in names else {}
    is_model = "model_type" in config or "auto_map" in config
    if "adapter_config.json" in names and any(name in names for name in ADAPTER_WEIGHTS):
        if is_model:
            # from_pretrained would load both, and report only the adapter's missing tensors.
            raise Skipped(f"it holds both a whole model and an adapter; {USE_LOADER}")
        return "adapter"
    if not (weights and is_model):
        raise Skipped(f"it is not a transformers model or a PEFT adapter; {USE_LOADER}")
    if weights.endswith(".json"):
        shards = _read(folder / weights).get("weight_map")
        if isinstance(shards, dict) and (absent := set(map(str, shards.values())) - set(names)):
            raise Failed(f"{weights} lists {Path(min(absent)).name}, which is missing")
    if config.get("auto_map") and not options.trust_remote_code:
        raise Skipped("the model brings its own code (auto_map); give --trust-remote-code to run it")
    return "pretrained"


def _read(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        raise Skipped(f"{path.name} cannot be read as JSON; {USE_LOADER}") from None
    return fields if isinstance(fields, dict) else {}
