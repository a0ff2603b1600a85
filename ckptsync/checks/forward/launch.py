"""Starts the worker, and turns whatever becomes of it into a `Forward`."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ckptsync.checks.forward.detect import detect
from ckptsync.checks.forward.device import Placement, Unavailable, place
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import Kind, Request, Stopped, quote
from ckptsync.config import tuning
from ckptsync.model.verdict import Forward
from ckptsync.util.children import Child, ChildDied
from ckptsync.util.limit import Limit
from ckptsync.util.scratch import small_folder

WORKER = Path(__file__).with_name("worker") / "__main__.py"
SECRETS = r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|HF_OIDC_\w+|CREDENTIALS_DIRECTORY|CKPTSYNC_\w+"
LAUNCHER = r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|ACCELERATE_USE_\w+|NOTIFY_SOCKET"
"""Inherited from torchrun, accelerate or systemd, these would make the worker act as part of the job."""

# Each pass sizes itself by the memory that is free, so two at once would both count on the same.
_passes = Limit(1)
_IDLE_SHARE = 0.02
"""A pass that uses less of a core than this is taken to hang."""


class _GaveWay(Exception):
    """A pass stood still while another run's waited."""


def forward(
    folder: Path,
    names: Sequence[str],
    options: Options,
    cancel: threading.Event,
    inherited: Mapping[str, str] = os.environ,
) -> Forward:
    """Runs the checkpoint made of `names` in `folder`, once no other pass runs. Raises only `Cancelled`."""
    try:
        kind = detect(folder, names, options)
    except Stopped as stopped:
        return Forward(outcome=stopped.outcome, reason=str(stopped))
    stall = tuning.seconds("timeout")
    while True:
        try:
            with _passes.turn(cancel):
                return _run(folder, names, kind, options, cancel, stall, inherited)
        except _GaveWay:
            # It may only have been waiting for a slow disk, and must get to finish in the end.
            stall *= 2


def _run(
    folder: Path,
    names: Sequence[str],
    kind: Kind,
    options: Options,
    cancel: threading.Event,
    stall: float,
    inherited: Mapping[str, str],
) -> Forward:
    try:
        placement = place(options)
        if isinstance(placement, Unavailable):
            return Forward(outcome="skipped", reason=placement.reason, retry=placement.retry)
        request = Request(
            folder=str(folder.absolute()),
            names=list(names),
            kind=kind,
            loader=options.loader,
            trust_remote_code=options.trust_remote_code,
            # The worker sees only the chosen GPU.
            device="cuda:0" if placement.gpu else "cpu",
            memory=placement.memory,
            host_memory=placement.host_memory,
        )
        result = _ask(request, placement, options, cancel, stall, inherited)
    except TimeoutError:
        reason = f"the forward pass took more than {options.timeout:g} s; raise --check-timeout"
        return Forward(outcome="skipped", reason=reason)
    except OSError as error:
        reason = f"the forward pass could not start ({quote(error)}); check --check-python and TMPDIR"
        return Forward(outcome="skipped", reason=reason)
    if placement.gpu and result.outcome == "skipped" and options.device == "auto":
        # Besides a full GPU, this covers a torch without CUDA, a driver too old for it, and a missing kernel.
        return _run(folder, names, kind, replace(options, device="cpu"), cancel, stall, inherited)
    return result


def _ask(
    request: Request,
    placement: Placement,
    options: Options,
    cancel: threading.Event,
    stall: float,
    inherited: Mapping[str, str],
) -> Forward:
    command = [options.python or sys.executable, str(WORKER)]
    with (
        small_folder() as scratch,
        Child(command, _environment(inherited, placement, scratch), cancel, nice=10) as child,
    ):
        try:
            child.send(asdict(replace(request, scratch=str(scratch))))
            result = Forward.model_validate(_answer(child, options.timeout, stall))
        except (ChildDied, ValueError) as error:
            reason = f"the forward pass crashed ({quote(str(error))}); check --check-python, or lower --check-memory"
            result = Forward(outcome="skipped", reason=reason)
    gpu = placement.gpu
    # Waiting helps only if it was others' use of the GPU that left too little.
    crowded = gpu is not None and gpu.free < 0.9 * gpu.total and placement.memory != options.memory
    return result.replace(device=placement.device, device_name=gpu and gpu.name, retry=result.retry and crowded)


def _answer(child: Child, timeout: float, stall: float) -> object:
    """Waits for the worker's report. Raises `_GaveWay` if it idles for `stall` seconds while another pass waits."""
    deadline, computed = time.monotonic() + timeout, 0.0
    while (left := deadline - time.monotonic()) > stall:
        with contextlib.suppress(TimeoutError):
            return child.receive(stall)
        before, computed = computed, child.cpu_seconds()
        if computed - before < _IDLE_SHARE * stall and _passes.has_queue():
            raise _GaveWay
    return child.receive(left)


def _environment(inherited: Mapping[str, str], placement: Placement, scratch: Path) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if not re.fullmatch(f"{SECRETS}|{LAUNCHER}", name)}
    return kept | {
        # By UUID, because CUDA and NVML may number the devices differently.
        "CUDA_VISIBLE_DEVICES": placement.gpu.uuid if placement.gpu else "",
        "HF_TOKEN_PATH": str(scratch / "no-token"),
        # transformers keeps a copy of each checkpoint's code here, and never removes one.
        "HF_MODULES_CACHE": str(scratch / "modules"),
        # Its loading threads would run ahead, and hold all converted weights in memory at once.
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # Kernels from the Hub are code that the user has not asked to run.
        "USE_HUB_KERNELS": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
