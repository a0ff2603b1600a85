"""The user's settings for the forward pass."""

from dataclasses import dataclass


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
