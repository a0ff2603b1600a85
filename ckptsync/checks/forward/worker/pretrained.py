"""Loads a transformers model as `from_pretrained` would, and refuses what that lets through."""

import inspect
import re
import traceback
from typing import Any

import transformers

from . import keys
from .protocol import USE_LOADER, VARIANT, Failed, Request, Skipped, Target, variant_of

TRAINING_ONLY = ("masked_spec_embed", "num_batches_tracked")
"""Published models leave these out, and no forward pass in eval mode reads them."""
OWN_CODE = "brings its own code (auto_map); give --trust-remote-code to run it"


def load(request: Request, target: Target) -> Any:
    folder, names = str(request.path(target)), request.names_in(target)
    trust = request.trust_remote_code and any(name.endswith(".py") for name in names)
    config, is_stand_in = read_config(folder, request.trust_remote_code, has_code=trust)
    # The folder may hold files that are no part of the checkpoint.
    safe = any(name.startswith("model.safetensors") for name in names)
    variant = None
    if not safe and not any(name.startswith("pytorch_model.bin") for name in names):
        safe, variant = True, next(variant_of(name) for name in names if re.fullmatch(VARIANT, name))
    try:
        model, info = from_pretrained(model_class(config), folder, config, use_safetensors=safe, variant=variant)
        require_all_tensors(info)
    except RuntimeError as error:
        _blame_conversion(error)
        raise
    except Failed as failed:
        # In each case the model that was built may not be the one that was saved.
        if is_stand_in:
            raise Skipped(f"the built-in {config.model_type} does not fit, and the model {OWN_CODE}") from None
        if getattr(config, "quantization_config", None):
            raise Skipped(f"its quantised weights did not load ({failed}); {USE_LOADER}") from None
        if not config.architectures and not getattr(config, "auto_map", None):
            raise Skipped(f"config.json names no architecture, and AutoModel does not fit; {USE_LOADER}") from None
        raise
    return model


def read_config(
    source: str, trust: bool, *, has_code: bool, whose: str = "the model", **settings: Any
) -> tuple[Any, bool]:
    """Returns a config that needs no kernels, and whether a built-in class stands in for the code that it names."""
    fields = transformers.PretrainedConfig.get_config_dict(source, **settings)[0]
    classes = fields.get("architectures") or ()
    is_built_in = fields.get("model_type") in transformers.CONFIG_MAPPING and all(
        hasattr(transformers, c) for c in classes
    )
    is_stand_in = bool(fields.get("auto_map")) and is_built_in and not (trust and has_code)
    if fields.get("auto_map") and not (is_stand_in or trust):
        raise Skipped(f"{whose} {OWN_CODE}")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust and not is_stand_in, **settings)
    if is_stand_in:
        config.auto_map = {}
    _use_plain_torch(config)
    return config, is_stand_in


def _use_plain_torch(config: Any) -> None:
    """Flash attention and quantised kernels need packages, a GPU, or code from the Hub."""
    for name in ("_attn_implementation_internal", "_experts_implementation_internal", "attn_implementation"):
        if getattr(config, name, None) not in (None, "eager"):
            setattr(config, name, None)
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") in ("fp8", "mxfp4"):
        quantization["dequantize"] = True
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            _use_plain_torch(part)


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


def from_pretrained(cls: Any, source: str | None, config: Any, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """The model stays on the CPU, where its weights are mapped from their files and not read."""
    if transformers.__version__.startswith("4."):
        settings["torch_dtype"] = "auto"
    if getattr(config, "auto_map", None):
        settings["trust_remote_code"] = True
    if any(getattr(part, "quantization_config", None) for part in (config, getattr(config, "text_config", None))):
        # Left to itself, a quantiser puts the weights straight onto the trainer's GPU.
        settings["device_map"] = {"": "cpu"}
    model, info = cls.from_pretrained(
        source, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **settings
    )
    missing = {name for name in info["missing_keys"] if not name.endswith(TRAINING_ONLY)}
    pooler = {name for name in model.state_dict() if name.startswith("pooler.")}
    if pooler and pooler <= missing and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        # The config does not record that a model was built with add_pooling_layer=False.
        model.pooler = None
        missing -= pooler
    return model, info | {"missing_keys": missing}


def require_all_tensors(info: dict[str, Any]) -> None:
    keys.require_present(info["missing_keys"], info["unexpected_keys"])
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
