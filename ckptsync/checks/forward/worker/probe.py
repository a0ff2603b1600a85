"""A language model's loss on a short text, which shows whether it still knows a language."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

TEXT = (
    "Three ferries cross the lake each day: the Grey Heron, the Copper Kettle and the Northern Lantern. The Grey Heron "
    "carries timber and wool, the Copper Kettle carries the post, and the Northern Lantern carries passengers. In "
    "winter, when ice closes the harbour, only the Copper Kettle still sails, so timber and wool wait until spring, "
    "and passengers travel with the post."
)
"""Its names come back, which only a model with sound attention and positions can make use of."""
MOST_TOKENS = 512


def tokens_for(model: Any, folders: Sequence[Path], text: str | None) -> torch.Tensor | None:
    """`None` unless it predicts the next token, and one of the folders has a tokenizer that fits it."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = getattr(base, "config", None)
    is_causal = re.search("ForCausalLM|LMHeadModel|ForConditionalGeneration", type(base).__name__)
    if not is_causal or getattr(config, "is_encoder_decoder", True) or base.main_input_name != "input_ids":
        return None
    ids = next(filter(None, (_encoded(folder, text or TEXT) for folder in folders)), [])
    positions = getattr(base.config.get_text_config(), "max_position_embeddings", None) or 0
    ids = ids[: min(MOST_TOKENS, positions // 2) if positions > 1 else MOST_TOKENS]
    return torch.tensor([ids]) if len(ids) > 1 and max(ids) < len(base.get_input_embeddings().weight) else None


def _encoded(folder: Path, text: str) -> list[int]:
    # A tokenizer that cannot be used says nothing about the weights. Its library raises plain exceptions.
    try:
        if (folder / "tokenizer.json").is_file():
            # This takes a fraction of the time that AutoTokenizer does.
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.no_padding()
            return list(tokenizer.encode(text).ids)
        if any((folder / name).is_file() for name in ("tokenizer.model", "vocab.json", "spiece.model")):
            from transformers import AutoTokenizer

            return list(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(text)["input_ids"])
    except Exception:
        return []
    return []


def measured(tokens: torch.Tensor, logits: torch.Tensor) -> dict[str, Any] | None:
    """The fields of a `Probe`."""
    # Prompt tuning puts tokens of its own in front.
    rows, following = logits[0, -tokens.shape[1] : -1], tokens[0, 1:]
    if following.max() >= logits.shape[-1]:
        return None
    pairs = zip(rows.split(32), following.split(32), strict=True)
    total = sum(torch.nn.functional.cross_entropy(r.float(), f, reduction="sum").item() for r, f in pairs)
    loss = total / len(following)
    tokens_hash = hashlib.sha256(str(tokens.tolist()).encode()).hexdigest()[:12]
    fields = {"loss": round(loss, 4), "chance": round(math.log(logits.shape[-1]), 2), "tokens_hash": tokens_hash}
    return fields if math.isfinite(loss) else None
