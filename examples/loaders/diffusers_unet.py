"""The `unet/` that diffusers' text-to-image training scripts save in each checkpoint.

ckptsync watch runs/sd user/sd --loader examples/loaders/diffusers_unet.py:load
"""

from pathlib import Path

import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file


def load(path: Path, device: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    folder = path / "unet"
    # from_pretrained only warns about a missing tensor.
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(folder))
    weights = {}
    for shard in folder.glob("diffusion_pytorch_model*.safetensors"):
        weights |= load_file(shard)
    unet.load_state_dict(weights, strict=True, assign=True)

    config = unet.config
    return unet.to(device), {
        "sample": torch.randn(1, config.in_channels, config.sample_size, config.sample_size, dtype=unet.dtype),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 8, config.cross_attention_dim, dtype=unet.dtype),
    }
