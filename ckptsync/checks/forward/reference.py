"""Lets a trainer or a converter leave in a checkpoint what its model must compute."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckptsync.checks.forward.worker.protocol import REFERENCE


def save_reference(
    folder: str | os.PathLike[str],
    inputs: Any,
    outputs: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int | None = None,
    tensors: int | None = None,
) -> Path:
    """Stores `inputs` and the `outputs` that a model in eval mode gave for them, and returns the file's path.

    `inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. `outputs` is a tensor, or
    sequences and mappings of tensors. Tolerances that are left out suit the dtype and the devices. `seed` is
    set before the pass and shown in the verdict. `tensors` is how many tensors the model must have.
    """
    import torch
    from safetensors.torch import save

    from ckptsync.checks.forward.worker.tensors import arguments, flatten

    expected = flatten(outputs)
    if not expected:
        raise ValueError("outputs holds no tensor")
    if min(rtol or 0, atol or 0) < 0:
        raise ValueError("rtol and atol cannot be negative")
    given = arguments(inputs)
    stored = {f"input.{name}": value for name, value in given.items() if torch.is_tensor(value)}
    stored |= {f"output.{name}": value for name, value in expected.items()}
    settings = {
        "rtol": rtol,
        "atol": atol,
        "seed": seed,
        "tensors": tensors,
        "device": next(iter(expected.values())).device.type,
        "named": isinstance(outputs, Mapping),
        "outputs": list(expected),
        "values": {name: value for name, value in given.items() if not torch.is_tensor(value)},
    }
    try:
        metadata = {"ckptsync": json.dumps(settings)}
    except TypeError as error:
        raise ValueError(f"each input must be a tensor or a plain value: {error}") from None
    # Copies, because safetensors refuses tensors that share memory, as `input_ids` and `labels` often do.
    data = save({name: value.detach().to("cpu", copy=True).contiguous() for name, value in stored.items()}, metadata)

    path = Path(folder) / REFERENCE
    partial = path.with_name(f".{REFERENCE}.{os.getpid()}.tmp")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
