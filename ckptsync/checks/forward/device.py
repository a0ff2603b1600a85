"""Where a forward pass runs, and how much memory it may take from the trainer. No CUDA context is made for that."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import BUSY
from ckptsync.errors import Cancelled
from ckptsync.util import memory, scratch

GIB = 1 << 30
CONTEXT = GIB
"""What a CUDA context and its libraries' workspaces take, apart from any tensor."""
WORTHWHILE = GIB
USUAL_CAP = 4 * GIB
"""A card that is idle now may be a job's that is starting, or is between two phases."""
LIBRARIES = {"cpu": 3 * GIB // 4, "cuda": 5 * GIB // 2}
"""The host's memory that torch and transformers take, before any tensor."""
_FEWEST_TENSORS = GIB // 16
_NOT_SUPPORTED = 3
"""NVML's code for that."""
_EXCLUSIVE = "the GPU cannot be shared, as it is in exclusive mode or gives no figures"
_MIG = "the GPU is in MIG mode, where a slice's free memory cannot be read"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    total: int
    free: int
    shareable: bool = True
    has_mig: bool = False


def gpus() -> list[Gpu]:
    """In NVML's order, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _gpu(index: int) -> Gpu:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        total, free = _memory_of(handle)
        # In exclusive mode, a context of ours would lock out a trainer that is restarting.
        shareable = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_DEFAULT
    except pynvml.NVMLError:
        # It keeps its place, so that the others keep their numbers.
        return Gpu("", "", 0, 0, shareable=False)
    has_mig = False
    with contextlib.suppress(pynvml.NVMLError):
        # Under MIG, the whole card's free memory says nothing about the slice that CUDA would use.
        has_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Gpu(uuid, name, total, free, shareable and not has_mig, has_mig)


def _memory_of(handle: object) -> tuple[int, int]:
    """In all, and free. A GPU that shares the host's memory, as in a DGX Spark, has no figures of its own."""
    import pynvml

    try:
        figures = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if getattr(error, "value", None) != _NOT_SUPPORTED:
            raise
        return memory.total(), memory.available()
    return figures.total, figures.free


def has_rocm(root: Path = Path("/")) -> bool:
    return (root / "dev/kfd").exists()


@dataclass(frozen=True)
class Placement:
    device: str
    """As the user would name it: `cpu`, or `cuda:N` among the visible GPUs."""
    memory: int
    host_memory: int
    gpu: Gpu | None = None
    why_not_the_gpu: str | None = None


@dataclass(frozen=True)
class Unavailable:
    reason: str
    retry: bool = False
    remedy: str = "--device auto would use the CPU"


def too_little_memory(figure: str) -> Unavailable:
    reason = f"this machine has too little memory for a forward pass just now, {figure}"
    return Unavailable(reason, retry=True, remedy="`ckptsync verify` runs it elsewhere")


def place(options: Options) -> Placement | Unavailable:
    if options.device == "cpu":
        return choose(options, [], memory.spare())
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    why_none = None
    if "MIG-" in (setting or ""):
        why_none = _MIG
    elif has_rocm():
        why_none = "the GPUs here are AMD's, and ROCm is not supported"
    return choose(options, visible(gpus(), setting), memory.spare(), why_none)


def grant(gpu: Gpu, options: Options, least: int, most: int) -> int | Unavailable:
    """What a pass may take of this GPU by a fresh reading, which comes just before its first byte there."""
    now = next((card for card in gpus() if card.uuid == gpu.uuid and card.shareable), replace(gpu, free=0))
    if _room(now) >= max(least, WORTHWHILE):
        return min(most, _room(now), options.memory or most)
    if _room(replace(now, free=now.total)) < least:
        return Unavailable(f"its largest layer needs {least / GIB:.1f} GiB, which is too much for the GPU")
    return Unavailable(f"{BUSY}, with {now.free / GIB:.1f} GiB free", retry=True)


@contextlib.contextmanager
def only_pass_on(gpu: Gpu, cancel: threading.Event, deadline: float) -> Iterator[None]:
    """Waits for the passes of all other processes and users. Two at once would both count on the same free memory."""
    with contextlib.ExitStack() as stack:
        # Not under TMPDIR, of which each job may have its own.
        path = Path("/tmp", f"ckptsync-{gpu.uuid}.lock")
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
            path.chmod(0o444)
        while True:
            try:
                stack.enter_context(scratch.locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                if cancel.wait(0.1):
                    raise Cancelled from None
                if time.monotonic() < deadline:
                    continue
                raise TimeoutError from None
            except OSError:
                pass
            break
        yield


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


def choose(
    options: Options, gpus: Sequence[Gpu], host_available: int, why_none: str | None = None
) -> Placement | Unavailable:
    """The emptiest of the visible GPUs that has room, else the CPU if `options` allow it."""

    def on_the_host(kind: str) -> int | Unavailable:
        """What tensors may take there, beside the libraries for that kind of device."""
        if (beside := host_available - LIBRARIES[kind]) < _FEWEST_TENSORS:
            return too_little_memory(f"with {host_available / GIB:.1f} GiB to spare")
        return min(host_available // 2, options.memory or host_available, beside)

    why: Unavailable | None = Unavailable(why_none) if why_none else None
    match _emptiest(options.device, gpus), on_the_host("cuda"):
        case (Unavailable() as none, _) | (tuple(), Unavailable() as none):
            why = none
        case (int(index), Gpu() as gpu), int(host):
            return Placement(f"cuda:{index}", min(_room(gpu), options.memory or USUAL_CAP), host, gpu)
    if options.device.startswith("cuda"):
        return why or Unavailable(f"no GPU is visible as {options.device}")
    if isinstance(room := on_the_host("cpu"), Unavailable):
        return room
    return Placement("cpu", room, room, why_not_the_gpu=why.reason if why else None)


def _emptiest(device: str, gpus: Sequence[Gpu]) -> tuple[int, Gpu] | Unavailable | None:
    """The number and the GPU, or why none of those that were asked for will do. `None` if there are none."""
    kind, _, number = device.partition(":")
    asked = {index: gpu for index, gpu in enumerate(gpus) if kind != "cpu" and (not number or int(number) == index)}
    if not (usable := {index: gpu for index, gpu in asked.items() if gpu.shareable}):
        has_mig = any(gpu.has_mig for gpu in asked.values())
        return Unavailable(_MIG if has_mig else _EXCLUSIVE) if asked else None
    index, gpu = max(usable.items(), key=lambda item: _room(item[1]))
    if _room(gpu) >= WORTHWHILE:
        return index, gpu
    if all(_room(replace(card, free=card.total)) < WORTHWHILE for card in usable.values()):
        return Unavailable("the GPU is too small to share")
    return Unavailable(f"{BUSY}, with {gpu.free / GIB:.1f} GiB free", retry=True)


def _room(gpu: Gpu) -> int:
    # A trainer's use is not steady: it grows at an evaluation, or with a longer batch.
    headroom = max(2 * GIB, gpu.total // 10)
    return gpu.free - headroom - CONTEXT
