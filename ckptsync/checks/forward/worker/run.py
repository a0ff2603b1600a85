"""One forward pass, from loading to the fields of a `Forward`."""

import platform
import random
import re
import sys
from pathlib import Path
from typing import Any

import torch

from . import layers, loader, parity
from .inputs import invent_inputs
from .protocol import OUT_OF_MEMORY, REFERENCE, Request, Skipped, Stopped, quote
from .tensors import arguments, call, flatten, require_sound

WORKSPACE = 256 << 20
"""cuBLAS and cuDNN take theirs through torch's allocator."""


def run(request: Request) -> dict[str, Any]:
    report: dict[str, Any] = {"outcome": "passed"}
    try:
        _run(request, report)
    except Stopped as stopped:
        report.update(outcome=stopped.outcome, reason=str(stopped))
    # A loader may call sys.exit, and DCP's errors are not Exceptions.
    except BaseException as error:
        report.update(outcome="skipped", reason=_explain(error, request, loaded="model" in report))
        report.update(retry=request.device != "cpu" and report["reason"] == OUT_OF_MEMORY)
    packages = [sys.modules[name] for name in ("torch", "transformers", "peft", "diffusers") if name in sys.modules]
    report["versions"] = {"python": platform.python_version()}
    report["versions"] |= {package.__name__: str(getattr(package, "__version__", "")) for package in packages}
    return report


def _run(request: Request, report: dict[str, Any]) -> None:
    """Adds to `report` as it goes, so that a pass that stops still says how far it came."""
    if request.device != "cpu":
        _claim_gpu(request.memory)
    reference = parity.read(Path(request.folder)) if REFERENCE in request.names else None
    report["seed"] = seed = reference.seed if reference else 0

    _seed(seed)
    with layers.spilling(beyond=request.host_memory // 2):
        model, inputs = _load(request)
    report.update(model=type(model).__name__, tensors=len(model.state_dict()))
    if reference:
        parity.require_count(reference, model, request)
        inputs = reference.inputs
    elif request.kind != "loader":
        inputs = invent_inputs(model, seed)
    inputs = arguments(inputs)
    report["inputs"] = {name: list(tensor.shape) for name, tensor in flatten(inputs).items()}

    model.eval()
    report["layer_by_layer"] = not layers.fits(layers.size(model), request.memory)
    if report["layer_by_layer"]:
        layers.stream(model, request.device, request.memory)
    else:
        model.to(request.device)
        # Another order of summing could fail a reference that asks for equal bits.
        if request.device == "cpu" and not reference:
            _lay_out_as_linear(model)
    _seed(seed)
    with torch.no_grad():
        outputs = {name: tensor.cpu() for name, tensor in flatten(call(model, inputs, request.device)).items()}

    require_sound(outputs)
    if reference:
        report["parity"], objection = parity.compare(reference, outputs, model, request.device)
        if objection:
            raise objection


def _load(request: Request) -> tuple[Any, Any]:
    if request.kind == "loader":
        return loader.load(request)
    if request.kind == "adapter":
        from .adapter import load
    else:
        from .pretrained import load
    return load(request), None


def _lay_out_as_linear(model: Any) -> None:
    """GPT-2 stores its matrices transposed, which is over ten times slower on a CPU with no 16-bit arithmetic."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for module in model.modules():
        if type(module) is conv1d and module.weight.element_size() == 2:
            module.weight.data = module.weight.data.t().contiguous().t()


def _claim_gpu(memory: int) -> None:
    if not torch.cuda.is_available():
        raise Skipped("this torch cannot use the GPU; give --device cpu, or another Python with --check-python")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (memory + WORKSPACE) / total), 0)


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _explain(error: BaseException, request: Request, loaded: bool) -> str:
    if isinstance(error, MemoryError) or re.search(r"out of memory|allocate memory|ALLOC_FAILED", str(error)):
        return OUT_OF_MEMORY
    if isinstance(error, ImportError):
        return f"an import failed ({quote(error)}); install the package, or name another Python with --check-python"
    what = f"the model could not be {'run' if loaded else 'loaded'} ({quote(error)})"
    return f"{what}; {'check the loader' if request.loader else 'give --loader FILE.py:FUNCTION to say how'}"
