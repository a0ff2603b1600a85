"""What the name of a file or folder says about it."""

import re
from typing import NamedTuple

_TENSORS = r"\.(safetensors|bin|pt|pth|ckpt|pth\.tar|distcp|keras|h5|hdf5|npz|nemo|msgpack|gguf|onnx|pdparams|eqx)"
_NOT_WEIGHTS = r"training_args|rng_state|random_states|scheduler|scaler|sampler|ckptsync-reference"


class Number(NamedTuple):
    value: int
    is_step: bool
    """False for an epoch or a bare suffix, which gives way to a step inside the checkpoint."""
    is_deliberate: bool
    """The name says that it is a checkpoint. `seed-1` does not."""


def number(name: str) -> Number | None:
    for words, is_step in (("step|iter|iteration|update", True), ("checkpoint|ckpt|chkpt", True), ("epoch", False)):
        if match := re.search(rf"(?<![a-z])(?:global_?)?(?:{words})s?[-_= ]?(\d{{1,18}})(?!\d*[kK]\b)", name, re.I):
            return Number(int(match[1]), is_step, True)
    if re.fullmatch(r"\d{1,18}", name):
        return Number(int(name), True, True)
    match = re.search(r"(?:[-_= ]|[^\x00-\x7f\d])(\d{1,18})$", name)
    if match and not re.search(rf"rank|shard|part|-of-|^__|{_NOT_WEIGHTS}|custom_checkpoint", name):
        return Number(int(match[1]), False, False)
    return None


def stem(name: str) -> str:
    return re.sub(rf"({_TENSORS}|\.json|\.pkl)$", "", name) or name


def is_weights(path: str) -> bool:
    """Tensors of the model or of its optimizer."""
    name = path.rpartition("/")[2]
    orbax = name in ("manifest.ocdbt", ".zarray", "zarr.json")
    return orbax or (bool(re.search(f"{_TENSORS}$", name)) and not re.match(_NOT_WEIGHTS, name))


def is_optimizer(path: str) -> bool:
    return bool(re.search(r"(^|[/_.-])(optim|optimizer|opt_state)s?([/_.-]|$)", path))


def stands_alone(name: str) -> bool:
    """Whether a file with no number in its name is a checkpoint all by itself."""
    whole_kinds = r".*\.(ckpt|pth\.tar|keras|weights\.h5|nemo)"
    return bool(re.fullmatch(rf"{whole_kinds}|.*(ckpt|checkpoint|snapshot|last|latest|best).*\.(pt|pth|h5)", name))


def is_temporary(name: str) -> bool:
    pattern = r"^\.?(tmp|temp)([-_.]|$)|^\.tmp|[-_.](tmp|temp|part|partial|incomplete)$|\.tmp[-_.]|orbax-checkpoint-tmp"
    return bool(re.search(rf"{pattern}|^\.nfs[0-9a-f]+$|{_TENSORS}\.[A-Za-z0-9]{{6}}$", name))


def is_log(name: str) -> bool:
    """Files that grow all through a run, and would keep a folder from ever lying still."""
    pattern = r".*\.(log|out|err)|events\.out\.tfevents.*|.*(log|metric|summary|history|progress).*\.(jsonl|csv|txt)"
    return bool(re.fullmatch(pattern, name))


def is_log_folder(name: str) -> bool:
    return name in ("runs", "logs", "wandb", "tensorboard", "tb", "mlruns")
