"""What the name of a file or folder hints at. `kinds.py` looks inside files, and `series.py` compares siblings."""

import functools
import re

_TENSORS = (
    r"\.(safetensors|bin|pth?(\.tar)?|ckpt|distcp|keras|(weights\.)?h5|hdf5|npz|nemo|msgpack|gguf|onnx|pdparams|eqx"
    r"|data-\d+-of-\d+)"
)
_ANYTHING = r"\.(pkl|pickle|npy|joblib|tar|zip)"
"""These hold weights only when the rest of the name says so."""
_SAVE = "checkpoint|ckpt|chkpt|snapshot"
_MODEL = rf"(?<![a-z])(model|weights|params|policy|network|{_SAVE})(?![a-z]|_args|_config)"
_SMALL_STATE = (
    r"training_args|rng_state|random_states|scheduler|scaler|sampler|dl_state|custom_checkpoint|ckptsync-reference"
)
_DATA = (
    r"(.*_)?(train|val|valid|test)(_\d+)?\.(bin|npz)$"
    r"|(eval_|val_|test_)?(preds?|predictions|logits|samples|generations|latents|activations|rollouts)([-_.]|\d)"
)
_DOCUMENTS = r"\.(jsonl?|ya?ml|toml|txt|md|[ct]sv|log|html|py|jinja|png|jpe?g|gif|webp|svg|pdf|wav|mp[34]|sha256|md5)$"


def is_plain(name: str) -> bool:
    """`checkpoint-500`, as opposed to `sft-from-checkpoint-500`, which may be a run."""
    return bool(re.fullmatch(rf"(global_?)?(step|iter|iteration|update|epoch|{_SAVE})[-_= ]?\d+", name, re.I))


def pattern(path: str) -> str:
    """What a path has in common with those that differ from it only in their digits."""
    return re.sub(r"\d+", "#", path)


def stem(name: str) -> str:
    return re.sub(rf"({_TENSORS}|{_ANYTHING}|\.json)$", "", name) or name


def says_model(name: str) -> bool:
    return bool(re.search(_MODEL, stem(name), re.I)) and "token" not in name


def says_save(name: str) -> bool:
    """Whether the name is that of a save by itself, as `ckpt.pt` is, and not of the weights among a model's files."""
    return bool(re.search(rf"{_SAVE}|\.(pth\.tar|keras|h5|nemo)$", name, re.I))


def says_another_model(path: str) -> bool:
    """What a run starts from or learns from. A folder `base/` that has saves in it may well be the run itself."""
    ending = r"([-_](model|checkpoint|ckpt)s?)?"
    return bool(re.search(rf"(^|/)((teachers?|pretrained){ending}(/|$)|base{ending}$)", stem(path), re.I))


@functools.lru_cache(maxsize=4096)
def is_weights(path: str) -> bool:
    """Tensors of the model or of its optimizer, for where the file is not at hand or cannot be read."""
    name = path.rpartition("/")[2]
    tensors = re.search(rf"{_TENSORS}$|({_MODEL}|train_state).*{_ANYTHING}$", name) or is_piece_of_a_format(name)
    return bool(tensors) and not is_small_state(name) and not is_data(name)


def is_piece_of_a_format(name: str) -> bool:
    """Such a file cannot be read by itself, and no other kind of file has its name."""
    return bool(re.fullmatch(r"manifest\.ocdbt|\.zarray|zarr\.json|.*\.(distcp|data-\d+-of-\d+)", name))


def is_optimizer(path: str) -> bool:
    return bool(re.search(r"(^|[/_.-])(optim|optimizer|opt_state)s?([/_.-]|$)", path))


def is_only_optimizer(path: str) -> bool:
    """Megatron's `model_optim_rng.pt` and OLMo's `model_and_optim/` hold the weights as well."""
    is_more = re.compile(r"(?<![a-z])(with|without|and|no)[-_]opt").search
    return any(is_optimizer(part) and not (says_model(part) or is_more(part)) for part in path.split("/"))


def is_small_state(name: str) -> bool:
    return bool(re.match(_SMALL_STATE, name))


def is_data(name: str) -> bool:
    """Tensors that go into a model or come out of it."""
    return bool(re.match(_DATA, name) and re.search(rf"({_TENSORS}|\.npy)$", name))


def is_document(name: str) -> bool:
    """Text, a picture or a recording, which is not opened to look for tensors."""
    return bool(re.search(rf"{_DOCUMENTS}|^\.", name, re.I)) or is_log(name)


def could_be_weights(path: str) -> bool:
    """In a format that is not known here."""
    name = path.rpartition("/")[2]
    return not (is_document(name) or is_small_state(name) or re.search("token|vocab", name))


def is_temporary(name: str) -> bool:
    before = r"^\.?(tmp([-_.]|$|[a-z0-9_]{8}$)|temp([-_.](?!\d)|$))|^\.tmp"
    after = rf"[-_.](part|partial|incomplete)$|[-_.](tmp|temp)({_TENSORS})?$|\.tmp[-_.]|orbax-checkpoint-tmp"
    # The last two are what NFS and rsync make.
    return bool(re.search(rf"{before}|{after}|^\.nfs[0-9a-f]+$|^\..*{_TENSORS}\.[A-Za-z0-9]{{6}}$", name))


def is_log(name: str) -> bool:
    """Files that grow all through a run, and would keep a folder from ever staying unchanged."""
    tables = r".*(log|metric|summary|history|progress|results).*\.(csv|txt)"
    return bool(re.fullmatch(rf".*\.(log|out|err|jsonl)|std(out|err)(\.txt)?|events\.out\.tfevents.*|{tables}", name))


@functools.lru_cache(maxsize=4096)
def may_have_metrics(name: str) -> bool:
    """Whether it is a log, a table, or JSON that is named as a log is."""
    return is_log(name) or bool(
        re.fullmatch(r"(?i).*\.[ct]sv|.*\.tfevents\..*|(.*[-_.])?(log|scalars|history|metrics)\.json", name)
    )


@functools.lru_cache(maxsize=4096)
def is_occasional(path: str) -> bool:
    """Whether a trainer may write such a file with some saves only, and resumes as well without it."""
    words = r"eval|result|metric|sample(?!r)|pred|best|report|score|\.index\.json$|(^|/)\."
    return bool(re.search(rf"{words}|\.(md|log|html|png|jpe?g|gif|webp|svg|pdf|wav|mp[34])$", path, re.I)) or is_log(
        path
    )


def is_log_folder(name: str) -> bool:
    """It grows all through a run. Checkpoints may lie in it all the same."""
    return is_side_folder(name) or bool(re.fullmatch(r"runs|(\w+_)?logs?|tensorboard|tb", name))


def is_side_folder(name: str) -> bool:
    """Tensors in it are more likely data, outputs or a tracker's copies than the run's checkpoints."""
    return bool(re.fullmatch(r"wandb|mlruns|data(sets?)?|cache|blobs|eval(s|_\w+)?|samples|predictions", name))
