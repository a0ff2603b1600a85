"""How fast the tensor scan reads, on one core, from a warm page cache.

python benchmarks/scan.py [FOLDER]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from ckptsync.checks.scan.worker import scan_here

LAYERS = 12
WIDTH = 1024
RUNS = 5


def measure(folder: Path) -> dict[str, float]:
    """GB/s for each dtype. The scan runs in this process, so the child's start is not counted."""
    speeds = {}
    for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            path = Path(temporary, "model.safetensors")
            save_file(_weights(dtype), path)
            speeds[label] = path.stat().st_size / statistics.median(_seconds(path) for _ in range(RUNS)) / 1e9
    return speeds


def _weights(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """A transformer's mix of large and small tensors, several times the size of a processor's cache."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "qkv.weight": (3 * WIDTH, WIDTH),
        "out.weight": (WIDTH, WIDTH),
        "up.weight": (4 * WIDTH, WIDTH),
        "down.weight": (WIDTH, 4 * WIDTH),
        "norm.weight": (WIDTH,),
        "norm.bias": (WIDTH,),
    }
    return {
        f"layers.{layer}.{name}": (0.02 * torch.randn(shape, generator=generator)).to(dtype)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }


def _seconds(path: Path) -> float:
    start = time.perf_counter()
    result = scan_here(path.parent, [path.name], part=False)
    elapsed = time.perf_counter() - start
    assert result.outcome == "passed" and result.weights, result
    return elapsed


if __name__ == "__main__":
    for label, speed in measure(Path(sys.argv[1] if sys.argv[1:] else tempfile.gettempdir())).items():
        print(f"{label}: {speed:.1f} GB/s")
