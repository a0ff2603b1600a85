"""A custom model whose weights are in two files."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn


# Import your own model instead. This file's folder is on sys.path.
class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.ngram = nn.Embedding(vocab_size, width)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        bigrams = (31 * tokens.roll(1, -1) + tokens) % self.ngram.num_embeddings
        return self.head(self.embed(tokens) + self.ngram(bigrams))


def load(path: Path, device: str) -> tuple[nn.Module, torch.Tensor]:
    config = json.loads((path / "config.json").read_text())
    model = LanguageModel(config["vocab_size"], config["width"])
    model.load_state_dict(load_file(path / "model.safetensors") | load_file(path / "ngram.safetensors"), strict=True)
    return model.to(device), torch.randint(config["vocab_size"], (1, 16))
