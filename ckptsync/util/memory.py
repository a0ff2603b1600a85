"""How much of this machine's memory can be had without harm to the trainer.

In a container, one process that runs out of memory has all the others killed with it.
"""

import contextlib
import re
from pathlib import Path

HEADROOM = 100_000_000
"""What is always left to the trainer."""

_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", ("anon", "shmem")


def available(root: Path = Path("/")) -> int:
    """What is available under every cgroup limit above this process, such as a SLURM job's or a container's."""
    least = _from_meminfo(root, "MemAvailable") or _from_meminfo(root, "MemFree")
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, limit, kinds = _CGROUP_V1 if controllers else _CGROUP_V2
            for group in (own := Path(path.lstrip("/")), *own.parents):
                folder = root / mount / group
                with contextlib.suppress(OSError, ValueError, KeyError):
                    most = int((folder / limit).read_text())
                    # The group's own figure of its use would count the page cache, which the kernel gives back.
                    used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    least = min(least, max(most - sum(int(used.get(kind, 0)) for kind in kinds), 0))
    return least


def spare() -> int:
    return max(0, available() - HEADROOM)


def total() -> int:
    return _from_meminfo(Path("/"), "MemTotal")


def _from_meminfo(root: Path, field: str) -> int:
    match = re.search(rf"^{field}:\s+(\d+) kB", (root / "proc/meminfo").read_text(), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0
