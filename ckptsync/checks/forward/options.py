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
    model_config: str | None = None
    """For sharded weights: a config.json, its folder, or a model on the Hub."""
    probe: str | None = None
    """The text on which a language model is measured, if not our own."""
    launcher: str | None = None
    """A command that runs its arguments somewhere else."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|none|cpu|cuda(:[0-9]+)?", self.device):
            raise UsageError(f"{self.device!r} is not a device; give --device auto, cpu, cuda, cuda:N or none.")
        if self.loader is not None and not re.fullmatch(r".+\.py:\w+", self.loader):
            raise UsageError(f"{self.loader!r} does not name a function; give --loader FILE.py:FUNCTION.")
        if not self.timeout > 0 or (self.memory is not None and self.memory <= 0):
            raise UsageError("--check-timeout and --check-memory must be greater than zero.")
