"""The weights of a pretend run, which drift a little at each step, and the ways in which a save of them is ruined."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

MATRIX = "layers.1.weight"


@functools.cache
def _drawn(seed, step):
    random = np.random.default_rng([seed, step])
    matrices = {f"layers.{n}.weight": random.normal(0, 0.02, (64, 64)) for n in range(4)}
    return matrices | {"norm.weight": random.normal(1, 0.02, 64)}


def weights(step, seed=0, prefix=""):
    """Those of one seed have a correlation of 0.99 from one step to the next."""
    drawn = [_drawn(seed, n) for n in range(step + 1)]
    return {
        prefix + name: (start + 0.1 * sum(later[name] - later[name].mean() for later in drawn[1:])).astype(np.float32)
        for name, start in drawn[0].items()
    }


def _with(value, where, name=MATRIX):
    def ruin(tensors):
        tensors[name][where] = value
        return tensors

    return ruin


def _each_matrix(change):
    return lambda tensors: {name: change(tensor) if tensor.ndim == 2 else tensor for name, tensor in tensors.items()}


zeroed_block = _with(0, np.s_[8:24])
huge_weight = _with(7e36, (3, 3))
nan = _with(np.nan, (3, 3))

SILENT = {
    "zeroed block": (zeroed_block, f"1,024 values of tensor {MATRIX} have become zeros"),
    "zeroed matrix": (_with(0, np.s_[:]), f"tensor {MATRIX} has become zeros"),
    "zeroed norm": (_with(0, np.s_[:], "norm.weight"), "tensor norm.weight has become zeros"),
    "denormals": (_with(1e-41, np.s_[:]), f"tensor {MATRIX} has become denormals"),
    "huge weight": (huge_weight, f"the largest value of tensor {MATRIX} is 7e+36"),
    "initialised anew": (lambda _: weights(0, seed=99), "its weights have a correlation of only"),
    "one matrix anew": (_with(weights(0, seed=99)[MATRIX], np.s_[:]), f"tensor {MATRIX} has a correlation of only"),
    "scaled up": (_each_matrix(lambda matrix: 6 * matrix), "times as large"),
    "scaled down": (_each_matrix(lambda matrix: matrix / 16), "times as small"),
    "missing tensor": (lambda tensors: {n: t for n, t in tensors.items() if n != MATRIX}, f"it lacks tensor {MATRIX}"),
}
"""By name, each that leaves every value finite, with words from its reason."""


def save(out, step, ruin=None, *, seed=0, prefix="", **metrics):
    """A checkpoint in Trainer's layout, without a config or an optimizer."""
    (folder := Path(out) / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    tensors = weights(step, seed, prefix)
    save_file(ruin(tensors) if ruin else tensors, folder / "model.safetensors")
    state = {"global_step": step, "log_history": [{"step": step, **metrics}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder
