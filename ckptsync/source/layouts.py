"""How each trainer shows that a save is finished. To add a trainer, add an entry.

Every entry that fits a folder of a checkpoint applies to it, so Trainer over DeepSpeed needs no entry of its own.
Patterns are regular expressions for whole paths inside that folder.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ckptsync import formats


@dataclass(frozen=True)
class Layout:
    trainer: str
    signs: str
    """A file like this shows that the layout is in use…"""
    folder: str = ".*"
    """…in a folder with a name like this…"""
    unless: str | None = None
    """…and with no file like this."""
    guess: bool = False
    """Other programs leave the same signs, so a marker that never comes is not waited for for ever."""
    markers: tuple[str, ...] = ()
    """Files that must exist. The first is written after those that it `vouches_for`."""
    vouches_for: str | None = None
    tracker: str | None = None
    """A file beside the folder that must have reached its step."""
    check: Callable[[Path, Collection[str]], str | None] | None = None
    is_format: bool = False
    """It applies even with --ready-when."""

    def fits(self, name: str, paths: Collection[str]) -> bool:
        unlike = self.unless and matching(self.unless, paths)
        return bool(re.fullmatch(self.folder, name) and matching(self.signs, paths) and not unlike)


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, paths))


def _all_deepspeed_ranks(folder: Path, paths: Collection[str]) -> str | None:
    models = matching(r".*model_states\.pt", paths)
    if not models:
        return "it has no model_states file yet"
    state = formats.values(folder / models[0])
    found = {match[1] for path in paths if (match := re.search(r"zero_pp_rank_(\d+)_.*optim_states", path))}
    ranks = state.get("dp_world_size")
    sharded = found or state.get("ds_config.zero_optimization.stage")
    if sharded and isinstance(ranks, int) and len(found) < ranks:
        return f"only {len(found)} of {ranks} ranks have written their optim_states file"
    return None


_MODEL = r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)([-_]\d[^/]*)?\.(safetensors|bin)"
_STATE = rf"{_MODEL}|optimizer(_\d+)?\.(pt|bin)"
_TRAINER = (r"trainer_state\.json",)
_ACCELERATE = (r"random_states_\d+\.pkl",)
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"

LAYOUTS = (
    Layout(
        "Trainer", r"training_args\.bin|trainer_state\.json", r"checkpoint-\d+", markers=_TRAINER, vouches_for=_STATE
    ),
    Layout("Trainer", r"rng_state(_\d+)?\.pth", guess=True, markers=_TRAINER, vouches_for=_STATE),
    Layout(
        "Trainer or diffusers",
        rf"([^/]+/)?{_MODEL}|pytorch_lora_weights\..*",
        r"checkpoint-\d+",
        unless=r"meta\.json|state\.json",
        guess=True,
        markers=(r"trainer_state\.json|random_states_\d+\.pkl",),
    ),
    Layout(
        "Accelerate",
        r"(optimizer|scheduler)\.bin|random_states_\d+\.pkl",
        unless=r"training_args\.bin|trainer_state\.json",
        markers=_ACCELERATE,
        vouches_for=rf"([^/]+/)?{_STATE}",
    ),
    Layout("Accelerate", _MODEL, r"checkpoint_\d+", unless=r"meta\.json|state\.json", guess=True, markers=_ACCELERATE),
    Layout(
        "DCP",
        r"[^/]*\.distcp|(__\d+)?\.metadata",
        markers=(r"(__\d+)?\.metadata",),
        vouches_for=r"[^/]*\.distcp",
        is_format=True,
    ),
    Layout(
        "a sharded export",
        r"[^/]*model-\d+-of-\d+\.(safetensors|bin)|sharded/.*\.safetensors",
        markers=(r"[^/]*\.index[^/]*\.json",),
        is_format=True,
    ),
    Layout(
        "DeepSpeed", r"[^/]*_(model|optim)_states\.pt", r"global_step\d+", tracker="latest", check=_all_deepspeed_ranks
    ),
    Layout("Megatron-LM", r"mp_rank_.*|.*\.distcp|common\.pt", r"iter_\d+", tracker=_MEGATRON_TRACKER),
    Layout("verl", r"(actor|critic)/.*|data\.pt", r"global_step_\d+", markers=("actor/.*",), tracker=_MEGATRON_TRACKER),
    Layout(
        "OLMo-core",
        r"model_and_optim/.*|train/rank\d+\.pt",
        markers=(r"\.metadata\.json", r"model_and_optim/\.metadata"),
    ),
    Layout("Orbax", "_CHECKPOINT_METADATA", markers=("_CHECKPOINT_METADATA",)),
)

STATE_FILES = ("meta.json", "state.json")
"""Home-made trainers often write one of these last."""

UNFINISHED = ("{folder}/checkpoint-is-incomplete.txt", "{stem}-unfinished")
"""While Trainer's or NeMo's flag exists, the save is not finished."""

ENCLOSES = r"model_index\.json|modules\.json|random_states_\d+\.pkl|\.metadata\.json|_CHECKPOINT_METADATA"
"""A folder with such a file is one checkpoint, subfolders and all."""

ONE_MODEL = rf"{ENCLOSES}|{_MODEL}(\.index\.json)?|\.metadata"
"""Beside such a file, `optimizer_1.bin` is part of the same save and not the checkpoint of step 1."""
