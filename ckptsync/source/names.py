"""What the name of a file or folder says about it."""

import functools
import re
from typing import NamedTuple

_TENSORS = (
    r"\.(safetensors|bin|pth?(\.tar)?|ckpt|distcp|keras|(weights\.)?h5|hdf5|npz|nemo|msgpack|gguf|onnx|pdparams|eqx"
    r"|data-\d+-of-\d+)"
)
_ANYTHING = r"\.(pkl|pickle|npy|joblib|tar|zip)"
"""These hold weights only when the rest of the name says so."""
_MODEL = r"(?<![a-z])(model|weights|params|policy|network|snapshot|ckpt|checkpoint|train_state)(?![a-z]|_args|_config)"
_SMALL_STATE = (
    r"training_args|rng_state|random_states|scheduler|scaler|sampler|dl_state|custom_checkpoint|ckptsync-reference"
)
_DATA = (
    r"(.*_)?(train|val|valid|test)(_\d+)?\.(bin|npz)$"
    r"|(eval_|val_|test_)?(preds?|predictions|logits|samples|generations|latents|activations|rollouts)([-_.]|\d)"
)
_DOCUMENTS = r"\.(jsonl?|ya?ml|toml|txt|md|[ct]sv|log|html|py|jinja|png|jpe?g|gif|webp|svg|pdf|wav|mp[34])$"

_STEP, _CHECKPOINT = "step|iter|iteration|update", "checkpoint|ckpt|chkpt"
_DATE = (
    r"(?<!\d)(20[2-9]\d[-_]?(0[1-9]|1[0-2])[-_]?(0[1-9]|[12]\d|3[01])([-_T ]?[0-2]\d([-_:]?[0-5]\d){1,2})?"
    r"|[0-2]\d([-:][0-5]\d){2}|1[5-9]\d{8})(?!\d)"
)
_OTHER_NUMBERS = (
    r"rank|shard|part|-of-|^__|\de-\d+$|(?<![a-z])(seed|version|fold|run|exp|trial|job|layer|expert|bs|lr|sweep).?\d+$"
)


class Number(NamedTuple):
    """The number in a checkpoint's name."""

    value: int
    is_step: bool
    """False for an epoch or a bare suffix, which gives way to a step inside the checkpoint."""
    is_deliberate: bool
    """The name says that it is a checkpoint. `model-1` does not."""


@functools.lru_cache(maxsize=16384)
def number(name: str) -> Number | None:
    if re.match(_SMALL_STATE, name):
        return None
    undated = re.sub(_DATE, "~", name)
    for words, text, is_step in ((_STEP, name, True), (_CHECKPOINT, undated, True), ("epoch", undated, False)):
        if match := re.search(rf"(?<![a-z])(?:global_?)?(?:{words})s?[-_= ]?(\d{{1,15}})(k(?![a-z]))?", text, re.I):
            return Number(int(match[1]) * (1000 if match[2] else 1), is_step, True)
    if re.fullmatch(r"\d{1,18}", undated):
        return Number(int(name), True, True)
    match = re.search(r"(?:[-_= ]|[^\x00-\x7f\d]|[a-z](?=\d{5}))(\d{1,18})(?:[-_]?steps)?$", undated)
    return Number(int(match[1]), False, False) if match and not re.search(_OTHER_NUMBERS, name) else None


def is_plain(name: str) -> bool:
    """`checkpoint-500`, as opposed to `sft-from-checkpoint-500`, which may be a run."""
    return bool(re.fullmatch(rf"(global_?)?({_STEP}|{_CHECKPOINT}|epoch)[-_= ]?\d+", name, re.I))


def is_label(name: str) -> bool:
    """Whether a name with no number still says that it is one of a run's saves, as `best_model` or a date does."""
    kind = rf"(?:{_CHECKPOINT}|model)"
    return bool(re.fullmatch(rf"({kind}[-_])?(last|latest|best|final)([-_]{kind})?|({kind}[-_])?{_DATE}", name))


def pattern(name: str) -> str:
    """What the names of one series have in common."""
    return re.sub(r"\d+", "#", name)


def stem(name: str) -> str:
    return re.sub(rf"({_TENSORS}|{_ANYTHING}|\.json)$", "", name) or name


@functools.lru_cache(maxsize=16384)
def is_weights(path: str) -> bool:
    """Tensors of the model or of its optimizer."""
    name = path.rpartition("/")[2]
    tensors = re.search(rf"{_TENSORS}$|{_MODEL}.*{_ANYTHING}$|^(manifest\.ocdbt|\.zarray|zarr\.json)$", name)
    return bool(tensors) and not re.match(_SMALL_STATE, name) and not is_data(name)


def is_model(path: str) -> bool:
    return is_weights(path) and not is_only_optimizer(path)


def is_optimizer(path: str) -> bool:
    return bool(re.search(r"(^|[/_.-])(optim|optimizer|opt_state)s?([/_.-]|$)", path))


def is_only_optimizer(path: str) -> bool:
    """Megatron's `model_optim_rng.pt` and OLMo's `model_and_optim/` hold the weights as well."""
    return any(is_optimizer(segment) and not re.search(_MODEL, stem(segment)) for segment in path.split("/"))


def is_data(name: str) -> bool:
    """Tensors that go into a model or come out of it."""
    return bool(re.match(_DATA, name) and re.search(f"{_TENSORS}$", name))


def could_be_weights(path: str) -> bool:
    """In a format that is not known here."""
    name = path.rpartition("/")[2]
    return not (re.search(rf"{_DOCUMENTS}|^\.|token|vocab|^({_SMALL_STATE})", name) or is_log(name))


def is_self_contained(name: str) -> bool:
    """Whether it is a kind of file that never has companions."""
    return name.endswith((".ckpt", ".pth.tar", ".keras", ".h5", ".nemo"))


def stands_alone(name: str) -> bool:
    """Whether a file with no number in its name is a checkpoint all by itself."""
    labelled = re.fullmatch(r".*(ckpt|checkpoint|snapshot|last|latest|best).*\.(pt|pth|tar|pkl)", name)
    return is_self_contained(name) or bool(labelled or re.search(_DATE, name))


def is_temporary(name: str) -> bool:
    before = r"^\.?(tmp([-_.]|$|[a-z0-9_]{8}$)|temp([-_.](?!\d)|$))|^\.tmp"
    after = rf"[-_.](part|partial|incomplete)$|[-_.](tmp|temp)({_TENSORS})?$|\.tmp[-_.]|orbax-checkpoint-tmp"
    # The last two are what NFS and rsync make.
    return bool(re.search(rf"{before}|{after}|^\.nfs[0-9a-f]+$|^\..*{_TENSORS}\.[A-Za-z0-9]{{6}}$", name))


def is_log(name: str) -> bool:
    """Files that grow all through a run, and would keep a folder from ever staying unchanged."""
    tables = r".*(log|metric|summary|history|progress|results).*\.(csv|txt)"
    return bool(re.fullmatch(rf".*\.(log|out|err|jsonl)|std(out|err)(\.txt)?|events\.out\.tfevents.*|{tables}", name))


def is_log_folder(name: str) -> bool:
    """It grows all through a run. Checkpoints may lie in it all the same."""
    return is_side_folder(name) or bool(re.fullmatch(r"runs|(\w+_)?logs?|tensorboard|tb", name))


def is_side_folder(name: str) -> bool:
    """Tensors in it are more likely data, outputs or a tracker's copies than the run's checkpoints."""
    return bool(re.fullmatch(r"wandb|mlruns|data(sets?)?|cache|eval(s|_\w+)?|samples|predictions", name))
