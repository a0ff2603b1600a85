"""Loads one diffusers model, and makes inputs for it from its config."""

import inspect
import json
from typing import Any

import diffusers
import torch

from . import keys
from .protocol import USE_LOADER, Request, Skipped, Target, variant_of

SIDE, TOKENS = 8, 8


def load(request: Request, target: Target) -> Any:
    folder = request.path(target)
    config = json.loads((folder / "config.json").read_bytes())
    name = config["_class_name"]
    cls: Any = getattr(diffusers, name, None)
    if diffusers.ModelMixin not in getattr(cls, "__mro__", ()):
        raise Skipped(f"diffusers {diffusers.__version__} has no model {name}; upgrade it, or {USE_LOADER}")
    weights = min(name for name in request.names_in(target) if name.startswith("diffusion_pytorch_model"))
    model, info = cls.from_pretrained(
        folder,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        variant=variant_of(weights),
        torch_dtype=_dtype(folder, weights),
        # Left to itself, a quantiser puts the weights straight onto the trainer's GPU.
        device_map={"": "cpu"} if config.get("quantization_config") else None,
    )
    keys.require_present(info["missing_keys"], info["unexpected_keys"])
    if mismatched := min(info["mismatched_keys"], default=None):
        raise keys.misshapen(*mismatched)
    return model


def _dtype(folder: Any, weights: str) -> torch.dtype | None:
    """diffusers would widen all to float32, and so copy it into memory."""
    from safetensors import safe_open

    if not weights.endswith(".safetensors"):
        return None
    with safe_open(folder / weights, "pt") as file:
        stored = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    # Some healthy autoencoders overflow in float16.
    return torch.bfloat16 if "BF16" in stored else None


def invent_inputs(model: Any, seed: int) -> dict[str, Any]:
    """Each argument of `forward` that it needs gets a small tensor, by its name."""
    config, generator = model.config, torch.Generator().manual_seed(seed)
    accepted = inspect.signature(model.forward).parameters

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=generator).to(model.dtype)

    def setting(*names: str) -> Any:
        value = next((config[name] for name in names if config.get(name)), None)
        return value[0] if isinstance(value, (list, tuple)) else value

    channels, patch = setting("in_channels") or 3, config.get("patch_size") or 1
    side = SIDE * 2 ** max(0, len(config.get("block_out_channels") or config.get("dim_mult") or ()) - 3)
    is_video = any(isinstance(module, torch.nn.Conv3d) for module in model.modules())
    image = noise(channels, *[patch[0] if isinstance(patch, (list, tuple)) else 1] * is_video, side, side)
    text_width = setting(
        "encoder_hid_dim",
        "joint_attention_dim",
        "caption_channels",
        "text_dim",
        "text_embed_dim",
        "cross_attention_dim",
    )
    inputs: dict[str, Any] = {"sample": image, "hidden_states": image, "timestep": torch.tensor([500])}
    if text_width:
        inputs["encoder_hidden_states"] = noise(TOKENS, text_width)
    if width := setting("pooled_projection_dim"):
        inputs["pooled_projections"] = noise(width)
    if "img_ids" in accepted:
        # Flux takes patches in a row, with their places beside them.
        inputs |= {"hidden_states": noise(TOKENS, channels), "timestep": torch.tensor([0.5]).to(model.dtype)}
        inputs |= {"img_ids": torch.zeros(TOKENS, 3), "txt_ids": torch.zeros(TOKENS, 3)}
        inputs |= {"guidance": torch.ones(1).to(model.dtype)} if config.get("guidance_embeds") else {}
    if setting("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        inputs["class_labels"] = torch.tensor([0])
    if config.get("addition_embed_type") == "text_time":
        rest = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": noise(rest), "time_ids": noise(1)}
    elif config.get("norm_type") == "ada_norm_single":
        inputs["added_cond_kwargs"] = {"resolution": noise(2), "aspect_ratio": noise(1)}
    if sizes := config.get("conditioning_embedding_out_channels"):
        inputs["controlnet_cond"] = noise(setting("conditioning_channels") or 3, *[side * 2 ** (len(sizes) - 1)] * 2)
    return {name: value for name, value in inputs.items() if name in accepted}
