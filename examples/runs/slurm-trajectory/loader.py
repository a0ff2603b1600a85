"""Builds the model from the code that each checkpoint carries, which proves that code along with the weights.

It runs whatever those files hold, so use it only on checkpoints that you trust.
"""

import json
import sys
from pathlib import Path

import torch


def load(path: Path, device: str) -> tuple[torch.nn.Module, torch.Tensor]:
    sys.path.insert(0, str(path))
    from configuration_lm import Config
    from modeling_lm import LanguageModel

    config = Config(**json.loads((path / "config.json").read_text()))
    with torch.device("meta"):
        model = LanguageModel(config)
    weights = torch.load(path / "pytorch_model.bin", map_location="cpu", mmap=True, weights_only=True)
    model.load_state_dict(weights, strict=True, assign=True)
    return model.to(device), torch.randint(config.vocab_size, (1, 16))
