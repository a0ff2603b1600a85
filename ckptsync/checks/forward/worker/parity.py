"""Compares a model's outputs with the reference that `save_reference` left."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .protocol import REFERENCE, Failed, Request, Skipped, Stopped, quote
from .tensors import principal

# On CPUs, and with a GPU on either side, where kernels differ and float32 is often computed as TF32.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-2),
    torch.float16: (2e-2, 4e-2),
    torch.bfloat16: (1e-1, 2e-1),
}


@dataclass(frozen=True)
class Reference:
    inputs: dict[str, Any]
    outputs: dict[str, torch.Tensor]
    named: bool
    device: str
    rtol: float | None
    atol: float | None
    seed: int
    tensors: int | None


def read(folder: Path) -> Reference:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / REFERENCE, "pt") as file:
            settings, names = json.loads(file.metadata()["ckptsync"]), file.keys()
            inputs = {name[6:]: file.get_tensor(name) for name in names if name.startswith("input.")}
            return Reference(
                inputs=inputs | settings["values"],
                outputs={name: file.get_tensor(f"output.{name}") for name in settings["outputs"]},
                seed=settings["seed"] or 0,
                **{key: settings[key] for key in ("named", "device", "rtol", "atol", "tensors")},
            )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Skipped(f"{REFERENCE} cannot be read ({quote(error)}); write it with ckptsync.save_reference") from None


def require_count(reference: Reference, model: Any, request: Request) -> None:
    from safetensors import safe_open

    if reference.tensors is None:
        return
    state = model.state_dict(keep_vars=True)
    files = [name for name in request.names if name.startswith("model") and name.endswith(".safetensors")]
    stored = sum(len(safe_open(Path(request.folder, name), "pt").keys()) for name in files)
    # Tied weights may be counted once or twice, and experts before or after they are fused.
    if reference.tensors not in (len(state), len(set(map(id, state.values()))), stored):
        raise Failed(f"the model has {len(state)} tensors where its reference expects {reference.tensors}")


def compare(
    reference: Reference, outputs: dict[str, torch.Tensor], model: Any, device: str
) -> tuple[list[dict[str, Any]], Stopped | None]:
    """The fields of a `Parity` for each output, and the worst that they show."""
    here = torch.device(device).type
    dtypes = {parameter.dtype for parameter in model.parameters()}
    rows = []
    objection: Stopped | None = None
    for name, (actual, expected) in _pair(reference, outputs).items():
        rtol, atol = _tolerances(expected, dtypes, on_cpus=here == reference.device == "cpu")
        row = _measure(
            actual,
            expected,
            rtol if reference.rtol is None else reference.rtol,
            atol if reference.atol is None else reference.atol,
        )
        rows.append({"name": name} | row)
        if row["matches"] or isinstance(objection, Failed):
            continue
        objection = Failed(f"`{name}` {_difference(row)}")
        if here != reference.device and _measure(actual, expected, rtol, atol)["matches"]:
            objection = Skipped(f"{objection}, as a change of device may; give --device {reference.device}")
    return rows, objection


def _pair(reference: Reference, outputs: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """A converter's native model need not wrap or name its outputs as the exported one does."""
    wanted = reference.outputs
    if wanted.keys() <= outputs.keys():
        return {name: (outputs[name], tensor) for name, tensor in wanted.items()}
    offered = principal(outputs) if len(wanted) == 1 else outputs
    if len(wanted) == len(outputs) == 1 or (not reference.named and len(wanted) <= len(offered)):
        return {name: (offered[name], tensor) for name, tensor in zip(offered, wanted.values(), strict=False)}
    absent = min(wanted.keys() - outputs.keys())
    raise Skipped(f"the reference has `{absent}`, which the model does not return; save it under the model's names")


def _tolerances(expected: torch.Tensor, dtypes: set[torch.dtype], on_cpus: bool) -> tuple[float, float]:
    if not expected.is_floating_point():
        return 0, 0
    # Logits are often widened at the end, but are only as exact as the weights. Float8 counts as bfloat16.
    coarsest = [
        TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16])
        for dtype in {expected.dtype, *dtypes}
        if dtype.is_floating_point
    ]
    rtol = max(coarsest)[0 if on_cpus else 1]
    # Rounding errors grow with the whole tensor's scale, also where an element is near zero. Masks have no part in it.
    values = expected.double()
    values = values[values.abs() < torch.finfo(expected.dtype).max / 2]
    return rtol, rtol * values.square().mean().sqrt().item() if values.numel() else 0


def _measure(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float) -> dict[str, Any]:
    row = {
        "matches": False,
        "shape": list(actual.shape),
        "dtype": str(actual.dtype).removeprefix("torch."),
        "reference_shape": list(expected.shape),
        "reference_dtype": str(expected.dtype).removeprefix("torch."),
        "rtol": rtol,
        "atol": atol,
    }
    if actual.shape != expected.shape:
        return row
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    unequal = actual != expected
    row |= {"matches": torch.allclose(actual, expected, rtol, atol), "unequal": int(unequal.sum())}
    # Equal infinities differ by nothing, although subtracting them gives NaN.
    difference = torch.where(unequal, (actual - expected).abs(), 0)
    if difference.numel() and math.isfinite(largest := difference.max().item()):
        row |= {"max_abs_diff": largest, "mean_abs_diff": difference.mean().item()}
    return row


def _difference(row: dict[str, Any]) -> str:
    if row["shape"] != row["reference_shape"]:
        return f"has shape {row['shape']} where the reference has {row['reference_shape']}"
    if "max_abs_diff" not in row:
        return "differs from the reference by NaN or infinity"
    return "differs from the reference by up to {max_abs_diff:.3g} (rtol {rtol:.3g}, atol {atol:.3g})".format(**row)
