"""Loads a transformers model as `from_pretrained` would, and refuses what that lets through."""

import inspect
import re
import traceback
from typing import Any

import transformers

from . import keys
from .protocol import USE_LOADER, Failed, Request, Skipped

TRAINING_ONLY = ("masked_spec_embed", "num_batches_tracked")
"""Published models leave these out, and no forward pass in eval mode reads them."""


def load(request: Request) -> Any:
    trust = request.trust_remote_code
    config = transformers.AutoConfig.from_pretrained(request.folder, trust_remote_code=trust)
    # The folder may hold files that are no part of the checkpoint.
    safe = any(name.startswith("model.safetensors") for name in request.names)
    try:
        model, info = from_pretrained(model_class(config), request.folder, trust, use_safetensors=safe)
    except RuntimeError as error:
        _blame_conversion(error)
        raise
    try:
        _require_all_tensors(model, info)
    except Failed as failed:
        # In both cases the model that was built may not be the one that was saved.
        if getattr(config, "quantization_config", None):
            raise Skipped(f"its quantised weights did not load ({failed}); {USE_LOADER}") from None
        if not config.architectures and not getattr(config, "auto_map", None):
            raise Skipped(f"config.json names no architecture, and AutoModel does not fit; {USE_LOADER}") from None
        raise
    return model


def model_class(config: Any, name: str | None = None) -> Any:
    """The class that saved the model. A more general one would ignore its head."""
    name = name or (config.architectures or [None])[0]
    auto_map = getattr(config, "auto_map", None) or {}
    if own := [auto for auto in auto_map if auto.startswith("AutoModel") and hasattr(transformers, auto)]:
        return getattr(transformers, max(own, key=lambda auto: (auto_map[auto].endswith(f".{name}"), len(auto))))
    if name is None:
        return transformers.AutoModel
    # FSDP2 renames the class of the model that it shards.
    if found := getattr(transformers, name, None) or getattr(transformers, name.removeprefix("FSDP"), None):
        return found
    raise Skipped(f"transformers {transformers.__version__} has no {name}; upgrade it, or {USE_LOADER}")


def from_pretrained(cls: Any, source: str, trust: bool, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """The model stays on the CPU, where its weights are mapped from their files and not read."""
    if transformers.__version__.startswith("4."):
        settings["torch_dtype"] = "auto"
    model, info = cls.from_pretrained(
        source, trust_remote_code=trust, output_loading_info=True, ignore_mismatched_sizes=True, **settings
    )
    missing = {name for name in info["missing_keys"] if not name.endswith(TRAINING_ONLY)}
    pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
    if pooler and pooler <= missing and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        # The config does not record that a model was built with add_pooling_layer=False.
        model.pooler = None
        missing -= pooler
    return model, info | {"missing_keys": missing}


def _require_all_tensors(model: Any, info: dict[str, Any]) -> None:
    missing = info["missing_keys"]
    nothing_loaded = all(name in missing for name, _ in model.named_parameters())
    keys.require_present(missing, info["unexpected_keys"], renamed=nothing_loaded)
    if mismatched := min(info["mismatched_keys"], default=None):
        # Some releases of transformers 4 give only the name.
        if isinstance(mismatched, str):
            raise Failed(f"tensor {mismatched} has the wrong shape")
        raise keys.misshapen(*mismatched)


def _blame_conversion(error: RuntimeError) -> None:
    """Experts are fused as they load, which fails if one is absent. The error does not say why; its frames do."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for name, cause in getattr(frame.f_locals.get("loading_info"), "conversion_errors", {}).items():
            if re.search(r"Sizes of tensors must match|stack expects each tensor to be equal size", cause):
                raise Failed(f"a tensor that is part of {name} is missing or has the wrong shape") from None
