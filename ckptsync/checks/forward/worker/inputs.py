"""Seeded random inputs for a transformers model, shaped by its config."""

import inspect
from typing import Any

import torch

from .protocol import Skipped

TOKENS = 16
SAMPLES = 16_000
FRAMES = 128


def invent_inputs(model: Any, seed: int) -> dict[str, torch.Tensor]:
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    config, main, name = model.config, model.main_input_name, type(model).__name__
    accepted = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(seed)
    # Two rows let a head with one output show that it is not constant. Decoders need a pad token to classify two.
    lone = "SequenceClassification" in name and main == "input_ids" and _setting(config, "pad_token_id") is None
    batch = [1 if lone else 2] + [2] * ("MultipleChoice" in name)

    def noise(shape: list[int]) -> torch.Tensor:
        return torch.randn(batch + shape, generator=generator).to(model.dtype)

    inputs = {}
    # CLIP and its kin need both towers. A model that generates text runs without an image.
    paired = {"input_ids", "pixel_values"} <= accepted.keys() and hasattr(model, "get_text_features")
    if main == "input_ids" or paired:
        inputs["input_ids"] = _tokens(_part(config, "text_config", "encoder"), batch, generator)
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if main == "pixel_values" or paired:
        inputs["pixel_values"] = noise(_image(_part(config, "vision_config", "encoder")))
    if main in ("input_values", "input_features", "inputs"):
        inputs[main] = noise(_audio(_part(config, "encoder_config", "encoder"), main))
    if not inputs:
        raise Skipped(f"no inputs are known for {name}; leave some with ckptsync.save_reference, or give a --loader")
    if "decoder_input_ids" in accepted and _setting(config, "is_encoder_decoder"):
        inputs["decoder_input_ids"] = _tokens(_part(config, "decoder", "text_config"), batch, generator)
    return inputs


def _tokens(config: Any, batch: list[int], generator: torch.Generator) -> torch.Tensor:
    # Special tokens gather at both ends of a vocabulary, and some promise an image or a sound that is not there.
    vocabulary = _setting(config, "vocab_size") or 256
    positions = _setting(config, "max_position_embeddings", "max_target_positions") or 0
    length = min(TOKENS, positions // 2) if positions > 1 else TOKENS
    tokens = torch.randint(vocabulary // 4, vocabulary // 2 + 1, [*batch, length], generator=generator)
    # BART, T5 and CLIP read their summary of a row at its one end-of-sequence token.
    end = _setting(config, "eos_token_id")
    if isinstance(end, int) and 0 <= end < vocabulary:
        tokens[tokens == end] = (end + 1) % vocabulary
        tokens[..., -1] = end
    return tokens


def _image(config: Any) -> list[int]:
    size = _setting(config, "image_size") or 224
    frames = _setting(config, "num_frames")
    sides = [size, size] if isinstance(size, int) else list(size)
    return [*([frames] if frames else []), _setting(config, "num_channels") or 3, *sides]


def _audio(config: Any, main: str) -> list[int]:
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    if config.model_type == "whisper":
        return [bins, 2 * config.max_source_positions]
    if config.model_type == "audio-spectrogram-transformer":
        return [config.max_length, bins]
    if main == "input_features":
        return [FRAMES, bins or 80]
    channels = _setting(config, "audio_channels")
    return [channels, SAMPLES] if channels else [SAMPLES]


def _part(config: Any, *names: str) -> Any:
    return _setting(config, *names) or config


def _setting(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)
