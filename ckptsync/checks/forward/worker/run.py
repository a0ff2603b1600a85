"""One forward pass, from loading to the fields of a `Forward`."""

import contextlib
import gc
import importlib
import platform
import random
import re
import sys
from pathlib import Path
from typing import Any

import torch

from . import layers, loader, parity, probe
from .inputs import invent_inputs
from .protocol import OUT_OF_MEMORY, REFERENCE, USE_LOADER, Claim, Request, Skipped, Stopped, Target, proc_bytes, quote
from .tensors import arguments, call, flatten, require_sound

WORKSPACE = 256 << 20
"""cuBLAS and cuDNN take theirs through torch's allocator."""


def run(request: Request, claim: Claim) -> dict[str, Any]:
    """Runs each of the checkpoint's models in turn, and stops at the first that does not pass."""
    report: dict[str, Any] = {"outcome": "passed"}
    for target in request.targets:
        one = _Pass(request, target, claim)
        where = f"in {target.folder} " if len(request.targets) > 1 and target.folder else ""
        try:
            if request.converts_to:
                from .conversion import convert

                convert(request, target)
            else:
                one.run()
        except Stopped as stopped:
            report.update(outcome=stopped.outcome, reason=f"{where}{stopped}")
        # A loader may call sys.exit, and DCP's errors are not Exceptions.
        except BaseException as error:
            reason = _explain(error, request, loaded="model" in one.report)
            report.update(outcome="skipped", reason=where + reason)
            report.update(retry=request.device != "cpu" and reason == OUT_OF_MEMORY)
        report = _joined(report, one.report)
        if report["outcome"] != "passed":
            break
        if target != request.targets[-1]:
            gc.collect()
    packages = [sys.modules[name] for name in ("torch", "transformers", "peft", "diffusers") if name in sys.modules]
    report["versions"] = {"python": platform.python_version()}
    report["versions"] |= {package.__name__: str(getattr(package, "__version__", "")) for package in packages}
    return report


def _joined(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The details are those of the first model."""
    both = later | earlier
    if "model" in earlier and "model" in later:
        both["model"] = " + ".join(dict.fromkeys([*earlier["model"].split(" + "), later["model"]]))
        both["tensors"] += later["tensors"]
        for key in ("layer_by_layer", "peak_memory"):
            both[key] = max(earlier[key], later.get(key, earlier[key]))
    return both


class _Pass:
    """One model's. It adds to `report` as it goes, so that a pass that stops still says how far it came."""

    def __init__(self, request: Request, target: Target, claim: Claim) -> None:
        self._request, self._target, self._claim = request, target, claim
        self._memory = request.memory
        self.report: dict[str, Any] = {}

    def run(self) -> None:
        request, report = self._request, self.report
        is_first = self._target == request.targets[0]
        reference = parity.read(Path(request.folder)) if REFERENCE in request.names and is_first else None
        report["seed"] = seed = reference.seed if reference else 0
        _seed(seed)
        model, inputs = self._load()
        report.update(model=type(model).__name__, tensors=len(model.state_dict()))
        tokens = probe.tokens_for(model, self._tokenizer_folders(model), request.probe)
        if reference:
            parity.require_count(reference, model, request)
            inputs = reference.inputs
        elif inputs is None:
            # The text takes the place of random tokens, so that measuring costs no second pass.
            inputs = self._invented(model, seed) if tokens is None else {"input_ids": tokens}
        inputs = arguments(inputs)
        report["inputs"] = {name: list(tensor.shape) for name, tensor in flatten(inputs).items()}

        with self._on_the_device(model.eval(), is_exact=bool(reference)):
            outputs = self._outputs(model, inputs, seed)
            on_the_text = outputs
            if tokens is not None and inputs.get("input_ids") is not tokens:
                on_the_text = self._outputs(model, {"input_ids": tokens}, seed)
        report["peak_memory"] = self._peak_memory()
        require_sound(outputs, model)
        if tokens is not None and "logits" in on_the_text:
            report["probe"] = probe.measured(tokens, on_the_text["logits"])
        if reference:
            report["parity"], objection = parity.compare(reference, outputs, model, request.device)
            if objection:
                raise objection

    def _load(self) -> tuple[Any, Any]:
        """The model, on the CPU unless a loader has moved it, and its inputs if they are given."""
        request, target, keeper = self._request, self._target, layers.Keeper(self._request.host_memory // 2)
        with keeper.for_new_parameters():
            # Code that is not a library's may use the GPU as soon as it is imported.
            if target.kind == "loader" or request.trust_remote_code:
                self._claim_gpu(0, request.memory)
            if target.kind == "loader":
                return loader.load(request, self._memory)
            if target.kind == "trial":
                return torch.nn.TransformerEncoderLayer(256, 4, 512, batch_first=True), torch.randn(2, 16, 256)
            if target.config:
                from . import sharded

                return sharded.load(request, target, keeper), None
            # Each imports a library that the others do without.
            module = {"pretrained": ".pretrained", "adapter": ".adapter", "diffusers": ".diffusion"}[target.kind]
            return importlib.import_module(module, __package__).load(request, target), None

    def _invented(self, model: Any, seed: int) -> dict[str, Any]:
        if self._target.kind == "diffusers":
            from . import diffusion

            return diffusion.invent_inputs(model, seed)
        return invent_inputs(model, seed)

    def _tokenizer_folders(self, model: Any) -> list[Path]:
        request, target = self._request, self._target
        folders = [request.path(target), Path(request.folder)]
        if target.config:
            folders.append(Path(target.config) if Path(target.config).is_dir() else Path(target.config).parent)
        elif target.kind == "adapter":
            folders.append(Path(model.get_base_model().name_or_path))
        return [folder for folder in folders if folder.is_absolute()]

    def _on_the_device(self, model: Any, *, is_exact: bool) -> contextlib.AbstractContextManager[None]:
        request, size = self._request, layers.size(model)
        least = min(layers.least_memory(model), size * 5 // 4)
        self._claim_gpu(least, max(least, request.memory))
        self.report["layer_by_layer"] = not layers.fits(size, self._memory)
        if self.report["layer_by_layer"]:
            return layers.streaming(model, request.device, self._memory)
        model.to(request.device)
        # Another order of summing could fail a reference that asks for equal bits.
        if request.device == "cpu" and not is_exact:
            _lay_out_as_linear(model)
        return contextlib.nullcontext()

    def _claim_gpu(self, least: int, most: int) -> None:
        """Nothing before this makes a CUDA context."""
        if self._request.device == "cpu":
            return
        self._memory = self._claim(least, most)
        if not torch.cuda.is_available():
            why = "is built for ROCm" if torch.version.hip else "cannot use the GPU"
            raise Skipped(f"this torch {why}; give --device cpu, or another Python with --check-python")
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (self._memory + WORKSPACE) / total), 0)

    def _outputs(self, model: Any, inputs: dict[str, Any], seed: int) -> dict[str, torch.Tensor]:
        _seed(seed)
        with torch.no_grad():
            return {name: tensor.cpu() for name, tensor in flatten(call(model, inputs, self._request.device)).items()}

    def _peak_memory(self) -> int:
        if self._request.device == "cpu":
            return proc_bytes(Path("/proc/self/status"), "VmHWM")
        return int(torch.cuda.max_memory_reserved(0))


def _lay_out_as_linear(model: Any) -> None:
    """GPT-2 stores its matrices transposed, which is over ten times slower on a CPU with no 16-bit arithmetic."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for module in model.modules():
        if type(module) is conv1d and module.weight.element_size() == 2:
            module.weight.data = module.weight.data.t().contiguous().t()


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
    return f"{what}; {'check the loader' if request.loader else USE_LOADER}"
