"""Stands in for NVIDIA's library. It reports the cards in the file that SIMULATED_GPU names, as that is now.

A card's `free` is a list of GiB: each reading takes the first, and the last one stays.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_COMPUTEMODE_DEFAULT, NVML_DEVICE_MIG_ENABLE = 0, 1


class NVMLError(Exception):
    value = 3  # NOT_SUPPORTED


def _cards():
    return json.loads(Path(os.environ["SIMULATED_GPU"]).read_text())


def _memory(index):
    cards = _cards()
    if cards[index].get("unified"):
        raise NVMLError("not supported")
    free, *later = cards[index]["free"]
    if later:
        cards[index]["free"] = later
        Path(os.environ["SIMULATED_GPU"]).write_text(json.dumps(cards))
    return SimpleNamespace(total=80 << 30, free=free << 30)


def _mig_mode(index):
    if not _cards()[index].get("mig"):
        raise NVMLError("not supported")
    return [NVML_DEVICE_MIG_ENABLE] * 2


globals().update(
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlDeviceGetCount=lambda: len(_cards()),
    nvmlDeviceGetHandleByIndex=int,
    nvmlDeviceGetUUID=lambda index: _cards()[index]["uuid"],
    nvmlDeviceGetName=lambda _: "Simulated H100",
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlDeviceGetComputeMode=lambda index: 3 if _cards()[index].get("exclusive") else NVML_COMPUTEMODE_DEFAULT,
    nvmlDeviceGetMigMode=_mig_mode,
)
