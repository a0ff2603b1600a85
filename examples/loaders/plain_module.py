"""A plain `nn.Module`, saved with `torch.save(model.state_dict(), "model.pt")`.

ckptsync watch runs/mlp user/mlp --loader examples/loaders/plain_module.py:load
"""

from pathlib import Path

import torch
from torch import nn


# Import your own model instead. This file's folder is on sys.path.
class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.layers(features)


def load(path: Path, device: str) -> tuple[nn.Module, torch.Tensor]:
    file = path / "model.pt" if path.is_dir() else path
    # On the meta device nothing is allocated, and `assign` then takes the mapped weights as they are.
    with torch.device("meta"):
        model = Classifier()
    model.load_state_dict(torch.load(file, map_location="cpu", mmap=True, weights_only=True), strict=True, assign=True)
    return model.to(device), torch.randn(2, 32)
