"""How much memory the host and its GPUs have free, read without making a CUDA context."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ckptsync.checks.forward.worker.protocol import proc_bytes

_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", ("anon", "shmem")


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
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        # In exclusive mode, a context of ours would lock out a trainer that is restarting.
        shareable = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_DEFAULT
    except pynvml.NVMLError:
        # It keeps its place, so that the others keep their numbers.
        return Gpu("", "", 0, 0, shareable=False)
    has_mig = False
    with contextlib.suppress(pynvml.NVMLError):
        # Under MIG, the whole card's free memory says nothing about the slice that CUDA would use.
        has_mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return Gpu(uuid, name, memory.total, memory.free, shareable and not has_mig, has_mig)


def has_rocm(root: Path = Path("/")) -> bool:
    return (root / "dev/kfd").exists()


def host_memory(root: Path = Path("/")) -> int:
    """What is available under every cgroup limit above this process, such as a SLURM job's or a container's."""
    available = proc_bytes(root / "proc/meminfo", "MemAvailable")
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit, kinds = _CGROUP_V1 if controllers else _CGROUP_V2
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / mount / group
                with contextlib.suppress(OSError, ValueError, KeyError):
                    # The group's own figure of its use would count the page cache, which the kernel gives back.
                    used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    room = int((folder / limit).read_text()) - sum(int(used.get(kind, 0)) for kind in kinds)
                    available = min(available, max(room, 0))
    return available
