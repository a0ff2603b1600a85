"""A checkpoint of one file, so `path` is that file and not its folder."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


# Import your own model instead. This file's folder is on sys.path.
class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.head = nn.Linear(32, 8)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.embed(tokens))


def load(path: Path, device: str) -> tuple[nn.Module, torch.Tensor]:
    model = Tagger()
    model.load_state_dict(load_file(path), strict=True)
    return model.to(device), torch.randint(256, (1, 16))
