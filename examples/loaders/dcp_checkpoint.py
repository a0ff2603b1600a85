"""A distributed checkpoint, saved by any number of ranks with `dcp.save({"model": ..., "optimizer": ...})`.

ckptsync watch runs/lm user/lm --loader examples/loaders/dcp_checkpoint.py:load

`dcp.load` unpickles `.metadata`, so use this only on checkpoints that you trust.
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn


# Import your own model instead. This file's folder is on sys.path.
class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.block = nn.TransformerEncoderLayer(32, nhead=2, dim_feedforward=64, batch_first=True)
        self.head = nn.Linear(32, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.block(self.embed(tokens)))


def load(path: Path, device: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    model = LanguageModel()
    # DCP fills in place the tensors that it is asked for, and leaves the optimizer's on disk.
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)
    return model.to(device), {"tokens": torch.randint(256, (2, 16))}
