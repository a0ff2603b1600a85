"""The user's settings for the forward pass."""

import re
from dataclasses import dataclass

from ckptsync.errors import UsageError


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    loader: str | None = None
    """`FILE.py:FUNCTION`."""
    trust_remote_code: bool = False
    python: str | None = None
    """The interpreter that runs the pass, if not this one."""
    timeout: float = 1800
    memory: int | None = None
    """Bytes for weights and activations. A larger model runs layer by layer."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", self.device):
            raise UsageError(f"{self.device!r} is not a device; give --device auto, cpu, cuda or cuda:N.")
        if self.loader is not None and not re.fullmatch(r".+\.py:\w+", self.loader):
            raise UsageError(f"{self.loader!r} does not name a function; give --loader FILE.py:FUNCTION.")
        if not self.timeout > 0 or (self.memory is not None and self.memory <= 0):
            raise UsageError("--check-timeout and --check-memory must be greater than zero.")
