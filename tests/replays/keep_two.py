"""`keep_two.py OUT LAST [crash]`: resumes from OUT, saves every 877 steps up to LAST, and keeps two folders.

With `crash`, it is killed halfway through the optimizer's file. Each save follows from the whole of the one before.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

GROUPS = {
    "model": ["embed.weight", "head.weight"],
    "ngram": ["ngram.weight"],
    "optim_rank0": ["embed.exp_avg", "head.exp_avg", "ngram.exp_avg"],
}
SHAPE = (512, 64)


def finished(out):
    return sorted(meta.parent for meta in out.glob("step_*/meta.json"))


def resume(out):
    if not finished(out):
        return 0, {name: np.zeros(SHAPE, np.float32) for names in GROUPS.values() for name in names}, 0
    folder = finished(out)[-1]
    tensors = {k: v for group in GROUPS for k, v in load_file(folder / f"{group}.safetensors").items()}
    seed = load_file(folder / "state_rank0.safetensors")["seed"].item()
    return json.loads((folder / "meta.json").read_text())["step"], tensors, seed


def write(folder, step, tensors, seed, crash):
    folder.mkdir(parents=True, exist_ok=True)
    for group, names in GROUPS.items():
        data = save({name: tensors[name] for name in names})
        if crash and group == "optim_rank0":
            (folder / f"{group}.safetensors").write_bytes(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / f"{group}.safetensors").write_bytes(data)
    (folder / "state_rank0.safetensors").write_bytes(save({"seed": np.array([seed])}))
    files = {
        "model": ["model.safetensors", "ngram.safetensors"],
        "optim": ["optim_rank0.safetensors", "optim_rank0.json"],
        "state": ["state_rank0.safetensors", "state_rank0.json"],
    }
    for name, fields in {
        "optim_rank0.json": {"lr": 0.01},
        "state_rank0.json": {"batches": step},
        "tokenizer.json": {"model": {"vocab": {"a": 0}}},
        "tokenizer_config.json": {"model_max_length": 16},
        "config.json": {"vocab_size": SHAPE[0], "width": SHAPE[1]},
        "meta.json": {"step": step, "tokens_seen": step * 4096, "files": files},
    }.items():
        (folder / name).write_text(json.dumps(fields))


def main(out, last, crash):
    step, tensors, seed = resume(out)
    while (step := step + 877) <= last:
        random = np.random.default_rng(seed)
        tensors = {name: tensors[name] + random.standard_normal(SHAPE, np.float32) for name in sorted(tensors)}
        seed = int(random.integers(1 << 60))
        write(out / f"step_{step:06}", step, tensors, seed, crash)
        for old in finished(out)[:-2]:
            shutil.rmtree(old)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), "crash" in sys.argv[3:])
