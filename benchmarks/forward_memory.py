"""Peak memory of a forward pass over a model of more than 4 GB, with `--check-memory` at 1 GiB.

python benchmarks/forward_memory.py
"""

import contextlib
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ckptsync.checks.forward import Options, forward
from ckptsync.checks.forward.worker.protocol import proc_bytes


def measure(folder: Path, *, as_dcp: bool = False) -> dict[str, float]:
    """`own` is memory that the kernel cannot take back. `resident` adds mapped weights and libraries."""
    with tempfile.TemporaryDirectory(dir=folder) as name, ThreadPoolExecutor(1) as pool:
        model = Path(name)
        _write_model(model)
        if as_dcp:
            _convert_to_dcp(model)
        names = [file.name for file in model.iterdir()]
        others = set(psutil.Process().children())
        own = resident = 0
        started = time.monotonic()
        running = pool.submit(forward, model, names, Options(device="cpu", memory=1 << 30), threading.Event())
        while not running.done():
            time.sleep(0.01)
            for child in set(psutil.Process().children()) - others:
                with contextlib.suppress(OSError):
                    status = Path(f"/proc/{child.pid}/status")
                    own, resident = max(own, proc_bytes(status, "RssAnon")), proc_bytes(status, "VmHWM") or resident
        result = running.result()
        if result.outcome != "passed" or not result.layer_by_layer:
            raise RuntimeError(f"the pass did not run layer by layer: {result}")
        return {
            "model_gb": sum(file.stat().st_size for file in model.iterdir()) / 1e9,
            "peak_own_gb": own / 1e9,
            "peak_resident_gb": resident / 1e9,
            "seconds": time.monotonic() - started,
        }


def _write_model(folder: Path) -> None:
    """A Llama in float32, written one tensor to a shard so that making it needs little memory too."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_key_value_heads=4,
        dtype="float32",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    shards = {name: f"model-{number:05}.safetensors" for number, name in enumerate(shapes)}
    for name, shape in shapes.items():
        save_file({name: torch.empty(shape).uniform_(-0.03, 0.03)}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    os.sync()


def _convert_to_dcp(folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file

    files = list(folder.glob("*.safetensors"))
    dcp.save({"model": {name: t for file in files for name, t in load_file(file).items()}}, checkpoint_id=folder)
    for file in [*files, folder / "model.safetensors.index.json"]:
        file.unlink()
    os.sync()


if __name__ == "__main__":
    print(json.dumps(measure(Path(tempfile.gettempdir())), indent=1))
