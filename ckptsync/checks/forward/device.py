"""Where a forward pass runs, and how much memory it may take from the trainer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptsync.checks.forward import machine
from ckptsync.checks.forward.machine import Gpu
from ckptsync.checks.forward.options import Options

GIB = 1 << 30
CONTEXT = GIB
"""What a CUDA context and its libraries' workspaces take, apart from any tensor."""
WORTHWHILE = GIB


@dataclass(frozen=True)
class Placement:
    device: str
    """As the user would name it: `cpu`, or `cuda:N` among the visible GPUs."""
    memory: int
    host_memory: int
    gpu: Gpu | None = None


@dataclass(frozen=True)
class Unavailable:
    reason: str
    retry: bool = False


def place(options: Options) -> Placement | Unavailable:
    gpus = [] if options.device == "cpu" else visible(machine.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return choose(options, gpus, machine.host_memory())


def describe_device(options: Options) -> str:
    """One line on where a pass would run now."""
    placement = place(options)
    if isinstance(placement, Unavailable):
        return f"none: {placement.reason}"
    name = f" ({placement.gpu.name})" if placement.gpu else ""
    return f"{placement.device}{name}, with up to {placement.memory / GIB:.1f} GiB"


def visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: numbers or starts of UUIDs, up to the first that names no GPU."""
    if setting is None:
        return list(gpus)
    found: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        named = [
            gpu
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if len(named) != 1:
            break
        found += named
    return found


def choose(options: Options, gpus: Sequence[Gpu], host_available: int) -> Placement | Unavailable:
    """The emptiest of the visible GPUs that has room, else the CPU if `options` allow it."""

    def capped(room: int) -> int:
        return room if options.memory is None else min(room, options.memory)

    host = capped(host_available // 2)
    kind, _, number = options.device.partition(":")
    asked = {index: gpu for index, gpu in enumerate(gpus) if kind != "cpu" and (not number or int(number) == index)}
    usable = {index: gpu for index, gpu in asked.items() if gpu.shareable}
    if usable:
        index, gpu = max(usable.items(), key=lambda item: _room(item[1]))
        if _room(gpu) >= WORTHWHILE:
            return Placement(f"cuda:{index}", capped(_room(gpu)), host, gpu)
    if kind != "cuda":
        return Placement("cpu", host, host)
    remedy = "--device auto would use the CPU"
    if usable:
        if all(_room(replace(card, free=card.total)) < WORTHWHILE for card in usable.values()):
            return Unavailable(f"the GPU is too small to share; {remedy}")
        return Unavailable(f"the GPU is busy, with {gpu.free / GIB:.1f} GiB free; {remedy}", retry=True)
    if asked:
        return Unavailable(f"the GPU cannot be shared (exclusive mode, MIG, or no memory figures); {remedy}")
    return Unavailable(f"no GPU is visible as {options.device}; {remedy}")


def _room(gpu: Gpu) -> int:
    # A trainer's use is not steady: it grows at an evaluation, or with a longer batch.
    headroom = max(2 * GIB, gpu.total // 10)
    return gpu.free - headroom - CONTEXT
