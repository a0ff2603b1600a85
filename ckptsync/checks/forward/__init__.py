"""Loads a checkpoint in a child process and runs it once. Importing this package does not import torch."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptsync.checks.forward import advice, elsewhere
from ckptsync.checks.forward.detect import detect
from ckptsync.checks.forward.launch import Launch
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import USE_LOADER, Stopped, Target
from ckptsync.model.verdict import Forward

__all__ = ["Options", "forward", "trial"]

_SWITCHED_OFF = Forward(
    outcome="skipped", reason="--device none runs no forward pass; `ckptsync verify` does elsewhere"
)


def forward(
    folder: Path,
    names: Sequence[str],
    options: Options,
    cancel: threading.Event,
    inherited: Mapping[str, str] = os.environ,
    beside: Path | None = None,
) -> Forward:
    """Runs the checkpoint made of `names` in `folder`. `beside` is the trainer's folder. Raises only `Cancelled`."""
    try:
        targets, left_out = detect(folder, names, options, beside)
    except Stopped as stopped:
        return Forward(outcome=stopped.outcome, reason=str(stopped))
    result = _run(Launch(folder, names, targets, options, cancel, inherited))
    if left_out and result.outcome == "passed":
        why = (
            f"the model in {left_out[0] or 'its top folder'} was not run, as it has no config of its own; {USE_LOADER}"
        )
        return result.replace(outcome="skipped", reason=why)
    if not result.reason or options.loader:
        return result
    stopped_at = next((target for target in targets if result.reason.startswith(f"in {target.folder} ")), targets[0])
    return result.replace(reason=advice.with_a_loader(result.reason, folder, names, stopped_at))


def trial(options: Options) -> Forward:
    """Runs a tiny model of our own just as a checkpoint's would be run."""
    return _run(Launch(Path("/"), [], [Target("trial")], options, threading.Event(), os.environ))


def _run(launch: Launch) -> Forward:
    if launch.options.device == "none":
        return _SWITCHED_OFF
    return elsewhere.run(launch) if launch.options.launcher else launch.run()
