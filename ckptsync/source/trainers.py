"""How each trainer shows that a save is finished. To add a trainer, add an entry.

Every entry that fits a folder of a checkpoint applies to it, so Trainer over DeepSpeed needs no entry of its own.
Patterns are regular expressions for whole paths inside that folder.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptsync import formats
from ckptsync.formats import dcp
from ckptsync.formats.file import Unsupported

Facts = Mapping[str, int]


@dataclass(frozen=True)
class TrainerLayout:
    """How one trainer's checkpoints look, and what marks one as finished."""

    trainer: str
    signs: str
    """A file like this shows that the layout is in use…"""
    folder: str = ".*"
    """…in a folder with a name like this…"""
    unless: str | None = None
    """…and with no file like this."""
    guess: bool = False
    """Other programs leave the same signs, so a marker that never comes is not waited for for ever."""
    is_a_sign: bool = True
    """False if a hand-written loop leaves just the same. Its marker is then waited for only if other saves have it."""
    markers: tuple[str, ...] = ()
    """Files that must exist."""
    tracker: str | None = None
    """A file beside the folder that must have reached its step."""
    vouches_for: str | None = None
    """The files that are written before the tracker, or else before the first marker."""
    facts: Callable[[Path, Collection[str]], Facts] = lambda *_: {}
    """What `check` must know from inside the files. The node that joins a checkpoint's parts may have none of them."""
    check: Callable[[Facts, Collection[str]], str | None] = lambda *_: None
    is_last: bool = True
    """No weights follow its marker, so a short quiet time is enough."""
    is_format: bool = False
    """It applies even with --ready-when, and to a final model in the run folder."""

    def fits(self, name: str, paths: Collection[str]) -> bool:
        unlike = self.unless and matching(self.unless, paths)
        return bool(re.fullmatch(self.folder, name) and matching(self.signs, paths) and not unlike)


def matching(pattern: str, paths: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, paths))


def fitting(name: str, paths: Collection[str]) -> Iterator[tuple[TrainerLayout, str, list[str]]]:
    """Each layout that fits a folder of the checkpoint, with that folder as a prefix and the paths inside it."""
    shallow = {"/".join(path.split("/")[:-1][:depth]) for path in paths for depth in range(4)}
    for folder in sorted(shallow):
        prefix = f"{folder}/" if folder else ""
        inside = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        for layout in LAYOUTS:
            if layout.fits(folder.rpartition("/")[2] or name, inside):
                yield layout, prefix, inside


def plain(pattern: str) -> str:
    """A marker's pattern as a person would write it."""
    for regex, text in ((r"(__\d+)?", ""), (r"\d+", "N"), (r"index[^/]*", "index"), ("[^/]*", "*"), (".*", "*")):
        pattern = pattern.replace(regex, text)
    return pattern.replace("\\", "").replace("|", " or ")


def _dcp_facts(folder: Path, paths: Collection[str]) -> Facts:
    with contextlib.suppress(OSError, formats.Torn, Unsupported):
        if "__0.metadata" in paths:
            with formats.File(folder / "__0.metadata") as metadata:
                return {"ranks": dcp.ranks_needed(metadata)}
    return {}


def _each_rank_has_its_metadata(facts: Facts, paths: Collection[str]) -> str | None:
    """Ranks that save without talking to one another each end with a metadata file of their own."""
    ranks = {int(path.split("_")[2]) for path in matching(r"__\d+_\d+\.distcp", paths)}
    lacking = (f"__{rank}.metadata" for rank in range(max(max(ranks, default=0) + 1, facts.get("ranks", 0))))
    name = next((name for name in lacking if name not in paths), None)
    return f"DCP has not written {name} yet" if name and ".metadata" not in paths else None


def _deepspeed_facts(folder: Path, paths: Collection[str]) -> Facts:
    models = matching(DEEPSPEED_STATES, paths)
    state = formats.values(folder / models[0]) if models else {}
    found = {"ranks": state.get("dp_world_size"), "stage": state.get("ds_config.zero_optimization.stage")}
    return {name: value for name, value in found.items() if isinstance(value, int)}


def _all_deepspeed_ranks(facts: Facts, paths: Collection[str]) -> str | None:
    if not (models := matching(DEEPSPEED_STATES, paths)):
        return "it has no model_states file yet"
    sharded = matching(r".*zero_pp_rank.*optim_states\.pt", paths) or facts.get("stage")
    for model in sorted({path.split("_")[-3] for path in models}) if sharded else ():
        found = len(matching(rf".*zero_pp_rank_\d+_mp_rank_{model}_optim_states\.pt", paths))
        if found < (ranks := facts.get("ranks", 0)):
            return f"only {found} of {ranks} ranks have written their optim_states file"
    return None


def _all_components(_: Facts, paths: Collection[str]) -> str | None:
    for config in matching(r"[^/]+/config\.json", paths):
        folder = config.removesuffix("config.json")
        if not any(path.startswith(folder) and not path.endswith(".json") for path in paths):
            return f"{folder} has no weights yet"
    return None


_MODEL = r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)([-_]\d[^/]*)?\.(safetensors|bin)"
DEEPSPEED_STATES = r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt"
_FSDP = r"pytorch_model_fsdp(_\d+)?(\.bin|/.*)"
_OPTIMIZER = r"optimizer(_\d+)?(\.pt|\.bin|/.*)"
_WEIGHTS = rf"([^/]+/)?{_MODEL}|pytorch_lora_weights\..*|{_FSDP}"
_HOME_MADE = r"meta\.json|state\.json"
_TRAINER = r"trainer_state\.json"
# The other ranks have no weights to write first, so their files are there at once.
_ACCELERATE = r"random_states_0\.pkl"
MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_BRIDGE = r"train_state\.pt"
_VERL_SFT = r"model_world_size_[^/]*"
_SHARD = r"(?!shard-)[^/]*model-\d+-of-\d+\.(safetensors|bin)"
_COMPONENT = r"(unet|vae|transformer)/diffusion_pytorch_model[^/]*|(text_encoder(_\d)?|safety_checker)/[^/]*"
_MODULE = r"\d_(Transformer|Pooling|Dense|Normalize)/[^/]*|config_sentence_transformers\.json"

INTERMEDIATE = r"sharded/shard-\d+-model-[^/]*"
"""What torchtitan builds an export from."""

LAYOUTS = (
    TrainerLayout(
        "Trainer",
        rf"training_args\.bin|{_TRAINER}",
        r"checkpoint-\d+",
        unless=r"random_states_\d+\.pkl",
        markers=(_TRAINER,),
        vouches_for=rf"{_MODEL}|{_FSDP}|{_OPTIMIZER}",
    ),
    TrainerLayout(
        "Trainer", r"rng_state(_\d+)?\.pth", guess=True, markers=(_TRAINER,), vouches_for=rf"{_MODEL}|optimizer\.pt"
    ),
    TrainerLayout(
        "Trainer or diffusers",
        _WEIGHTS,
        r"checkpoint-\d+",
        unless=_HOME_MADE,
        guess=True,
        is_a_sign=False,
        markers=(f"{_TRAINER}|{_ACCELERATE}",),
    ),
    TrainerLayout(
        "Accelerate",
        r"(optimizer|scheduler)\.bin|random_states_\d+\.pkl",
        unless=rf"training_args\.bin|{_TRAINER}",
        markers=(_ACCELERATE,),
        vouches_for=f"{_WEIGHTS}|{_OPTIMIZER}",
    ),
    TrainerLayout(
        "Accelerate",
        rf"{_WEIGHTS}|pytorch_model/.*",
        r"checkpoint_\d+",
        unless=_HOME_MADE,
        guess=True,
        is_a_sign=False,
        markers=(_ACCELERATE,),
    ),
    TrainerLayout(
        "DCP",
        r"[^/]*\.distcp|(__\d+)?\.metadata",
        markers=(r"(__\d+)?\.metadata",),
        vouches_for=r"[^/]*\.distcp",
        facts=_dcp_facts,
        check=_each_rank_has_its_metadata,
        is_format=True,
    ),
    TrainerLayout(
        "a sharded export",
        f"{_SHARD}|{INTERMEDIATE}",
        markers=(r"[^/]*\.index[^/]*\.json",),
        vouches_for=_SHARD,
        is_last=False,
        is_format=True,
    ),
    TrainerLayout(
        "diffusers",
        _COMPONENT,
        unless=r"random_states_\d+\.pkl|optimizer\.\w+",
        guess=True,
        markers=(r"model_index\.json",),
        vouches_for=rf"[^/]+/{_MODEL}",
        check=_all_components,
        is_last=False,
        is_format=True,
    ),
    TrainerLayout(
        "diffusers", r"config\.json", "unet|vae|transformer", guess=True, markers=(r"diffusion_[^/]*",), is_last=False
    ),
    TrainerLayout(
        "PEFT", r"adapter_model\.\w+", guess=True, markers=(r"adapter_config\.json",), is_last=False, is_format=True
    ),
    TrainerLayout(
        "sentence-transformers", _MODULE, guess=True, markers=(r"modules\.json",), is_last=False, is_format=True
    ),
    TrainerLayout(
        "DeepSpeed",
        r"[^/]*mp_rank_\d+_(model|optim)_states\.pt",
        facts=_deepspeed_facts,
        check=_all_deepspeed_ranks,
        is_last=False,
    ),
    TrainerLayout(
        "DeepSpeed",
        r"[^/]*_(model|optim)_states\.pt",
        r"global_step\d+",
        tracker="latest",
        # Rank 0 writes the tracker without waiting for the others.
        vouches_for=r"((bf16_)?zero_pp_rank_0_)?mp_rank_00_.*",
    ),
    TrainerLayout(
        "Megatron-LM",
        r"mp_rank_.*|.*\.distcp|common\.pt",
        r"iter_\d+",
        unless=_BRIDGE,
        tracker=MEGATRON_TRACKER,
        vouches_for=".*",
    ),
    TrainerLayout("Megatron-Bridge", _BRIDGE, r"iter_\d+", guess=True, tracker=MEGATRON_TRACKER, vouches_for=".*"),
    TrainerLayout(
        "verl",
        r"(actor|critic)/.*|data\.pt",
        r"global_step_\d+",
        unless=_VERL_SFT,
        markers=("actor/.*",),
        tracker=MEGATRON_TRACKER,
        vouches_for=".*",
    ),
    TrainerLayout("verl SFT", _VERL_SFT, r"global_step_\d+", guess=True, tracker=MEGATRON_TRACKER, vouches_for=".*"),
    TrainerLayout(
        "Keras",
        r"[^/]*_00000\.weights\.h5",
        guess=True,
        markers=(r"[^/]*\.weights\.json",),
        is_format=True,
    ),
    TrainerLayout("NeMo", r"(model_)?weights/.*|context/.*", r".+--.*(step|epoch)=\d+.*"),
    TrainerLayout(
        "OLMo-core",
        r"model_and_optim/.*|train/rank\d+\.pt",
        markers=(r"\.metadata\.json", r"model_and_optim/\.metadata"),
    ),
    TrainerLayout("Orbax", "_CHECKPOINT_METADATA", markers=("_CHECKPOINT_METADATA",)),
)

STATE_FILES = ("meta.json", "state.json")
"""Home-made trainers often write one of these last."""

UNFINISHED = ("{folder}/checkpoint-is-incomplete.txt", "{stem}-unfinished")
"""While Trainer's or NeMo's flag exists, the save is not finished."""

_ENCLOSING = r"model_index\.json|modules\.json|random_states_\d+\.pkl|\.metadata\.json|saved_model\.pb"
_TENSORS = r"\.(pth?|bin|safetensors|distcp)"
_PIECES = rf"(model_and_optim|optim(izer)?(_\d)?|pytorch_model_fsdp_\d+|mp_rank_[\d_]+)/.*{_TENSORS}"

ENCLOSES = f"{_ENCLOSING}|{_PIECES}|{_COMPONENT}|{_MODULE}|{INTERMEDIATE}"
"""A folder with such a file is one checkpoint, subfolders and all."""

ONE_MODEL = (
    rf"{_ENCLOSING}|{_TRAINER}|(__\d+)?\.metadata|(.*-of-\d+|optim(izer)?){_TENSORS}"
    r"|(pytorch_|adapter_|diffusion_pytorch_)?model\.(safetensors|bin)"
)
"""Such a file shows that the files around it are the pieces of one save."""

ARRAY_STORE = r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|\.zgroup|\.zarray|zarr\.json"
"""Orbax and Zarr own all that is in a folder with such a file."""

INNER_FOLDER = r"(global_step|iter_)\d+"
"""DeepSpeed and Megatron put a numbered folder of their own inside a checkpoint."""

ROLES = r"_?(actor|critic|policy|value|generator|discriminator)"
"""Folders for the networks of one run."""

ANNEXES = r"tokenizer(_\d)?|processor|additional_chat_templates"
"""Folders that belong to a final model which lies beside them."""
