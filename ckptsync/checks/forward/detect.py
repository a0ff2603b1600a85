"""Tells from a checkpoint's file names and configs which models it holds, and how each can be loaded."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptsync.checks.forward import advice
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import (
    LARGEST_HEAD,
    REFERENCE,
    USE_LOADER,
    VARIANT,
    Failed,
    Kind,
    Skipped,
    Target,
)
from ckptsync.formats import contents
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.roles import TensorRole, role_of, role_of_file

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `from_pretrained` looks for them."""
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_SHARDS: dict[Kind, str] = {
    "dcp": r"(__0)?\.metadata",
    "zero": r"(zero_pp_rank_0_)?mp_rank_00_model_states\.pt",
    "ranks": r"model_world_size_\d+_rank_0\.pt|pytorch_model_fsdp(_0)?\.bin",
}
_LIBRARY_FILE = re.compile(r"((diffusion_)?pytorch_|adapter_)?model([-.].*|_fsdp.*)|consolidated.*")
_NOT_TRAINED = ("safety_checker/",)


class Models(NamedTuple):
    """The models in a checkpoint."""

    targets: list[Target]
    left_out: Sequence[str] = ()
    """The folders or files of those that nothing here can build."""


def detect(folder: Path, names: Sequence[str], options: Options, beside: Path | None = None) -> Models:
    """Raises `Skipped` or `Failed` where no child process is needed to see that a pass cannot succeed.

    `beside` is the trainer's folder, which may have the config of sharded weights.
    """
    if options.loader:
        return Models([Target("loader")])
    files = defaultdict(list)
    for name in sorted(names, key=lambda name: (name.count("/"), name)):
        files[name.removesuffix(name.rpartition("/")[2])].append(name.rpartition("/")[2])
    kinds = {
        prefix: _kind(folder / prefix, inside, options)
        for prefix, inside in files.items()
        if prefix not in _NOT_TRAINED
    }
    saved = [Target(kind, prefix) for prefix, kind in kinds.items() if kind]
    others = [prefix for prefix, kind in kinds.items() if not kind and _has_weights(prefix, files[prefix])]
    sharded = [Target(kind, p) for p in others for kind, shard in _SHARDS.items() if _any_match(shard, files[p])]
    # Plain weights below a whole model are its heads.
    plain = [] if kinds.get("") else [p for p in others if all(p != target.folder for target in sharded)]
    sharded = [replace(target, config=_own_config(target, folder, names)) for target in sharded]
    if sharded and not kinds.get(""):
        # A config that lies elsewhere can be trusted for one model only.
        config = options.model_config or sharded[0].config or _shared_config(folder, names, beside)
        sharded[0] = replace(sharded[0], config=config)
    if not any(target.config for target in sharded) and (plain or not saved):
        raise Skipped(advice.for_a_loader(folder, names, next(iter(sharded), None)))
    beside_them = [t.folder + name for t in saved for name in files[t.folder] if _is_a_model(folder, t.folder + name)]
    return _models(saved, sharded, [*plain, *beside_them])


def _models(saved: Sequence[Target], sharded: Sequence[Target], plain: Sequence[str]) -> Models:
    """Each whole model may have one set of shards with no config as its training state."""
    built = [target for target in sharded if target.config]
    without_state = [whole for whole in saved if not any(whole.folder.startswith(target.folder) for target in built)]
    unbuilt = [target.folder for target in sharded if not target.config]
    return Models([*built, *saved], [*unbuilt[len(without_state) :], *plain])


def _kind(folder: Path, names: Collection[str], options: Options) -> Kind | None:
    """That of a model which a library's own `save_pretrained` has left in this folder."""
    weights = next((name for name in WEIGHTS if name in names), None)
    weights = weights or next((name for name in names if re.fullmatch(VARIANT, name)), None)
    is_diffusion = _any_match(r"diffusion_pytorch_model.*", names)
    config = _read(folder / "config.json") if (weights or is_diffusion) and "config.json" in names else {}
    is_model = bool(weights) and ("model_type" in config or "auto_map" in config)
    if "adapter_config.json" in names and any(name in names for name in ADAPTER_WEIGHTS):
        if is_model:
            # from_pretrained would load both, and report only the adapter's missing tensors.
            raise Skipped(f"it holds both a whole model and an adapter; {USE_LOADER}")
        return "adapter"
    if not (weights and is_model):
        return "diffusers" if is_diffusion and "_class_name" in config else None
    if weights.endswith(".json"):
        shards = _read(folder / weights).get("weight_map")
        if isinstance(shards, dict) and (absent := set(map(str, shards.values())) - set(names)):
            raise Failed(f"{weights} lists {Path(min(absent)).name}, which is missing")
    if config.get("auto_map") and _any_match(r"(?!zero_to_).*\.py", names) and not options.trust_remote_code:
        raise Skipped("the model brings its own code (auto_map); give --trust-remote-code to run it")
    return "pretrained"


def _has_weights(prefix: str, names: Collection[str]) -> bool:
    tensors = (
        name for name in names if re.search(r"\.(safetensors|bin|pth?|ckpt|distcp)$", name) and name != REFERENCE
    )
    return any(role_of_file(prefix + name) is TensorRole.WEIGHT for name in tensors)


def _is_a_model(folder: Path, path: str) -> bool:
    """Whether a file beside a library's own holds another model, and not only a head or the same one in other form."""
    if not _has_weights("", [path]) or _LIBRARY_FILE.fullmatch(path.rpartition("/")[2]):
        return False
    with contextlib.suppress(Torn, Unsupported, OSError), File(folder / path) as file:
        weights = (t for t in contents.tensors(file) if role_of(path, t.name, t.shape) is TensorRole.WEIGHT)
        return sum(len(tensor.shape) > 1 for tensor in weights) > LARGEST_HEAD
    return False


def _own_config(target: Target, folder: Path, names: Collection[str]) -> str | None:
    near = (f"{target.folder}config.json", f"{target.folder}huggingface/config.json")
    return _first_config(folder / name for name in near if name in names)


def _shared_config(folder: Path, names: Collection[str], beside: Path | None) -> str | None:
    at_the_top = _own_config(Target("dcp"), folder, names)
    return at_the_top or _first_config([beside / "config.json"] if beside else ())


def _first_config(paths: Iterable[Path]) -> str | None:
    return next((str(path) for path in paths if path.is_file() and _describes_a_model(path)), None)


def _describes_a_model(config: Path) -> bool:
    try:
        return "model_type" in _read(config)
    except Skipped:
        return False


def _any_match(pattern: str, names: Collection[str]) -> bool:
    return any(re.fullmatch(pattern, name) for name in names)


def _read(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        raise Skipped(f"{path.name} cannot be read as JSON; {USE_LOADER}") from None
    return fields if isinstance(fields, dict) else {}
