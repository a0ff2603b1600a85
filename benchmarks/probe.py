"""`probe_loss` of SmolLM2-135M, as published and after two wrong conversions, and the time that measuring adds."""

import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from ckptsync.checks.forward import Options, forward

MODEL = ["config.json", "model.safetensors"]
MEASURED = [*MODEL, "tokenizer.json"]
WRONG = {
    "rotary halves interleaved": lambda name, t: (
        t.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2) if "q_proj" in name or "k_proj" in name else t
    ),
    "o_proj transposed": lambda name, t: t.T.contiguous() if "o_proj" in name else t,
}


def measure(folder: Path, runs: int) -> dict[str, float]:
    published = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=MEASURED))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copy = Path(scratch)
        for name in MODEL:
            shutil.copyfile(published / name, copy / name)
        pairs = [(_pass(copy, MODEL), _pass(published, MEASURED)) for _ in range(runs)]
        figures = {"seconds added": statistics.median(measured[0] - plain[0] for plain, measured in pairs)}
        figures["published"] = pairs[0][1][1]
        shutil.copyfile(published / "tokenizer.json", copy / "tokenizer.json")
        weights = load_file(published / "model.safetensors")
        for fault, convert in WRONG.items():
            save_file({name: convert(name, t) for name, t in weights.items()}, copy / "model.safetensors")
            figures[fault] = _pass(copy, MEASURED)[1]
    return figures


def _pass(folder: Path, names: list[str]) -> tuple[float, float]:
    """Its seconds, and the loss or 0."""
    started = time.monotonic()
    result = forward(folder, names, Options(device="cpu"), threading.Event())
    if result.outcome != "passed":
        raise RuntimeError(f"the pass did not finish: {result.reason}")
    return time.monotonic() - started, result.probe.loss if result.probe else 0
