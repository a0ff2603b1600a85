"""What the benchmarks share: a Hub, fresh clients, and checkpoints with realistic values."""

import contextlib
import functools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from ckptsync.testing import LoopbackHub

GIGABIT = 125e6
LONG_PATH = {"rate": 200e6, "connection_rate": 20e6, "latency": 0.04}
"""A link that no one connection fills."""
BUCKET = "hf://buckets/me/store"


def write_tensors(path, shapes, dtype, seed, scale=0.02):
    """Normally distributed values, written a block at a time so that a 10 GB file needs no memory."""
    width, header, offset = {"BF16": 2, "F32": 4}[dtype], {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": dtype,
            "shape": list(shape),
            "data_offsets": [offset, offset := offset + width * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    random = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        sizes = ((math.prod(shape), name.endswith("_sq")) for name, shape in shapes.items())
        for count, is_squared in ((min(1 << 22, n - at), sq) for n, sq in sizes for at in range(0, n, 1 << 22)):
            values = random.standard_normal(count, dtype=np.float32) * scale
            values = np.abs(values) if is_squared else values
            file.write((values.view(np.uint16)[1::2] if dtype == "BF16" else values).tobytes())


def checkpoint(run, step, size, seed=None):
    """bf16 weights and two fp32 Adam moments, with no config.json."""
    return _checkpoint(
        run / f"checkpoint-{step}", step, {"layer.weight": (int(size) // 10,)}, step if seed is None else seed
    )


def _checkpoint(folder, step, shapes, seed):
    moments = {f"state.{name}.{kind}": shape for name, shape in shapes.items() for kind in ("exp_avg", "exp_avg_sq")}
    write_tensors(folder / "model.safetensors", shapes, "BF16", 2 * seed)
    write_tensors(folder / "optimizer.safetensors", moments, "F32", 2 * seed + 1, scale=1e-4)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    return folder


class Bench(contextlib.ExitStack):
    def __init__(self, folder, runs):
        super().__init__()
        self.folder, self.runs = folder, runs
        self.hub = self.enter_context(LoopbackHub(folder))
        self.env, self.variables = {}, {}

    @functools.cached_property
    def gpt2(self):
        """A 1.15 GB checkpoint that gets a real forward pass."""
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(
            vocab_size=38_000, architectures=["GPT2LMHeadModel"], dtype="bfloat16", bos_token_id=0, eos_token_id=0
        )
        with torch.device("meta"):
            shapes = {name: tuple(weight.shape) for name, weight in GPT2LMHeadModel(config).named_parameters()}
        config.save_pretrained(folder := self.folder / "gpt2/checkpoint-1")
        _checkpoint(folder, 1, shapes, 0)
        os.sync()
        return folder

    @contextlib.contextmanager
    def scratch(self):
        try:
            yield self.folder / "scratch"
        finally:
            shutil.rmtree(self.folder / "scratch", ignore_errors=True)

    def fresh(self, rate=0):
        """An empty Hub, and a client with empty caches."""
        self.hub.clear()
        self.hub.set(page=1000, **link(rate))
        self.fresh_client()

    def fresh_client(self):
        shutil.rmtree(self.folder / "home", ignore_errors=True)
        self.env = self.hub.env(self.folder / "home") | self.variables
        os.sync()

    def start(self, program, *arguments, env=None, **options):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | options
        return psutil.Popen(command, env=self.env | (env or {}), text=True, **options)

    def run(self, program, *arguments, env=None):
        """How long it took."""
        started = time.time()
        finish(self.start(program, *arguments, env=env))
        return time.time() - started

    def alternate(self, **cases):
        """Each case returns a number or a dict of them. They take turns, so that a drift hits all alike."""
        samples = {}
        for _ in range(self.runs):
            for name, case in cases.items():
                result = case()
                for key, value in result.items() if isinstance(result, dict) else [("", result)]:
                    samples.setdefault(f"{name} {key}".strip(), []).append(value)
        return {name: statistics.median(values) for name, values in samples.items()}


def link(rate):
    """The Hub's settings for a plain rate, or for a link that is given as settings already."""
    return rate if isinstance(rate, dict) else {"rate": rate, "connection_rate": 0, "latency": 0}


def finish(process):
    said = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(said)


def peak_memory(process, until=lambda: False):
    """The most that it and its children held at once, the forward pass aside."""
    peak = 0
    while process.poll() is None and not until():
        total = 0
        with contextlib.suppress(psutil.Error):
            for member in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    total += 0 if any("forward" in word for word in member.cmdline()[1:]) else member.memory_info().rss
        peak = max(peak, total)
        time.sleep(0.1)
    return peak
