"""What a tensor is for, judged by its name and its file's. One that nothing marks as something else is a weight."""

import math
import re
from enum import Enum, auto
from functools import lru_cache


class TensorRole(Enum):
    WEIGHT = auto()
    STATISTIC = auto()
    """Part of the model but not learned, so it does not show that the weights are more than zeros."""
    BOUND = auto()
    """Part of the model, and rightly infinite: a mask, or the range of an observer that has seen nothing."""
    OPTIMIZER = auto()
    AVERAGE = auto()
    OTHER = auto()
    """Callbacks, schedulers, random generators and scores."""


MODEL_ROLES = (TensorRole.WEIGHT, TensorRole.STATISTIC, TensorRole.BOUND)


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# Each of these must match the whole of one key, folder name or file stem.
_MODEL = _any_of("model", "module", "net", "network", "(model_)?state_dict", "model_state", "params", "weights")
_OPTIMIZER = _any_of(
    r"optim(izer)?s?([_\d-].*)?",
    r"(?!(.*[_-])?(and|with|without|no|plus)[_-]optim).*[_-]optim(izer)?(_states?|_state_dict)?",
    "opt_state(_dict)?|adamw?|muon",
    "param_groups",
)
_STATE_KEY = _any_of(_OPTIMIZER.pattern, "opt|state|[mv]|[mn]u|.*moment.*|velocity|trace|grads?")
_AVERAGE = _any_of(r"(?!non?[_-]ema)(.*[_-])?(ema|swa)([_\d-].*)?", "shadow(_params)?", "ema(callback|model)")
_OTHER_KEY = _any_of(
    "callbacks?|loops|hyper_parameters|hparams|args|config|metrics|history|losses|early_stop(ping|per)?",
    r"(.*_)?(schedulers?|scaler|rng|random|dataloader|sampler)(_states?|_state_dict)?",
)
_OTHER_FILE = _any_of(
    r"(rng|random_states?|(lr_)?scheduler|scaler|sampler|dataloader|dl_state_dict|extra_state)([_\d-].*)?",
    r"training_args|custom_checkpoint_\d+|state_rank_?\d+|data|metrics|history|losses",
)

_WEIGHTS_FILE = _any_of(r"model|weights|params|policy|network|ckpt|checkpoint|\.keras$")
_ONLY_WEIGHTS_FILE = _any_of(r"(model|weights|params|policy|network)[-_.\d]*\.\w+", r".*\.(keras|weights\.h5)")
_LAYER_KEYS = ("weight", "bias")

# These are looked for in a tensor's whole name.
_ZERO_3_WEIGHTS = _any_of(r"\bfp32_flat_groups\b")
_MOMENT = _any_of(r"\b(exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)\b", r"\bopt\w*\.state\.")
_SECOND_MOMENT = _any_of(r"\b(exp_avg_sq|square_avg|opt_state\.(.*\.)?nu)\b(?!.*(qmap|codes|absmax|\.scale$))")
_SCORE = _any_of(
    r"(?<![a-z])(best|worst|lowest|eval|loss(es)?|metrics?|scores?|acc(uracy)?|err(or)?|ppl|epoch|step|lr)(?![a-z])"
)
_BOUND = _any_of(r"(\b|_)(masks?|masked_bias|mask_(bias|value)|alibi|tri[lu]|(min|max)_val(ue)?s?|neg_inf)$")
_ATTENTION_BIAS = _any_of(r"\b(attn|attention|causal)[._]bias$")
_STATISTIC = _any_of(r"(\b|_)(running_(mean|var)|inv_freq|freqs(_cis)?|(cos|sin)_cached|pe)$")


def role_of(file: str, name: str, shape: tuple[int, ...]) -> TensorRole:
    if _ZERO_3_WEIGHTS.search(name):
        return TensorRole.WEIGHT
    keys = re.split("[./]", name)
    if _MOMENT.search(name):
        return TensorRole.OPTIMIZER
    is_loose = math.prod(shape) == 1 or (len(keys) == 1 and len(shape) < 2)
    if is_loose and keys[-1] not in _LAYER_KEYS and _SCORE.search(name):
        return TensorRole.OTHER
    by_file, by_keys = role_of_file(file), _role_of_keys(keys)
    # A file of moments or averages repeats the model's own names, so they say nothing there.
    mirrors_model = by_file in (TensorRole.OPTIMIZER, TensorRole.AVERAGE) and by_keys is not TensorRole.OTHER
    role = by_file if mirrors_model else by_keys or by_file
    # No scheduler or generator has layers, but a model may be called `sampler`.
    if by_file is TensorRole.OTHER and not by_keys and keys[-1] in _LAYER_KEYS:
        role = TensorRole.WEIGHT
    if role not in (TensorRole.WEIGHT, TensorRole.AVERAGE):
        return role
    if _BOUND.search(name) or (len(shape) > 1 and _ATTENTION_BIAS.search(name)):
        return TensorRole.BOUND if role is TensorRole.WEIGHT else TensorRole.OTHER
    return TensorRole.STATISTIC if role is TensorRole.WEIGHT and _STATISTIC.search(name) else role


def is_moment(name: str) -> bool:
    """Whether the name by itself shows that the tensor is an optimizer's."""
    return bool(_MOMENT.search(name))


def is_second_moment(name: str, dtype: str) -> bool:
    """Whether it is an average of squared gradients, and not the codes or scales of a quantised one."""
    return dtype in ("float32", "bfloat16", "float64") and bool(_SECOND_MOMENT.search(name))


def second_guess(role: TensorRole, name: str) -> TensorRole:
    """A tensor's role in a checkpoint that seems to have no weights, as `ema.pt` or `with_optimizer.pt` alone does."""
    is_model = role is TensorRole.OPTIMIZER and _MODEL.fullmatch(name.partition(".")[0]) and not is_moment(name)
    return TensorRole.WEIGHT if is_model or role is TensorRole.AVERAGE else role


def is_a_layers(name: str) -> bool:
    """Whether it is named as a layer's own tensor is, with nothing to say that it is an optimizer's for that layer."""
    keys = re.split("[./]", name)
    return keys[-1] in _LAYER_KEYS and not (is_moment(name) or any(map(_STATE_KEY.fullmatch, keys)))


@lru_cache(maxsize=64)
def weights_likeness(file: str) -> int:
    """2 if its name says that it holds the weights, 1 if it only has such a word as `class_weights.npy` has, or 0."""
    name = file.rpartition("/")[2]
    return 2 if _ONLY_WEIGHTS_FILE.fullmatch(name) else int(bool(_WEIGHTS_FILE.search(name)))


@lru_cache(maxsize=64)
def role_of_file(file: str) -> TensorRole:
    for part in file.split("/"):
        stem = part.partition(".")[0]
        for pattern, role in (
            (_OPTIMIZER, TensorRole.OPTIMIZER),
            (_AVERAGE, TensorRole.AVERAGE),
            (_OTHER_FILE, TensorRole.OTHER),
        ):
            if pattern.fullmatch(stem):
                return role
    return TensorRole.WEIGHT


def _role_of_keys(keys: list[str]) -> TensorRole | None:
    """Only the outer keys count. Further in are a model's own layers, which may be called anything."""
    outer = keys[:2]
    if any(map(_AVERAGE.fullmatch, outer)):
        return TensorRole.AVERAGE
    for key in outer:
        if _MODEL.fullmatch(key):
            return TensorRole.WEIGHT
        if _OPTIMIZER.fullmatch(key):
            return TensorRole.OPTIMIZER
        # A layer may be called `up_sampler`.
        if _OTHER_KEY.fullmatch(key) and keys[-1] not in _LAYER_KEYS:
            return TensorRole.OTHER
    return None
