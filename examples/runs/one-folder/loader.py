"""A diffusion transformer, which takes noisy patches and a time."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


# Import your own model instead. This file's folder is on sys.path.
class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Linear(1, 32)
        self.block = nn.TransformerEncoderLayer(32, nhead=2, dim_feedforward=64, batch_first=True)

    def forward(self, patches: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.block(patches + self.time(time)[:, None])


def load(path: Path, device: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    model = Denoiser()
    # Loading both shows that each has every tensor. The one loaded last is the one that runs.
    for name in ("ema.safetensors", "model.safetensors"):
        model.load_state_dict(load_file(path / name), strict=True)
    return model.to(device), {"patches": torch.randn(1, 16, 32), "time": torch.tensor([[0.5]])}
