"""Starts the worker on this machine, and turns whatever becomes of it into a `Forward`."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ckptsync.checks.forward import device
from ckptsync.checks.forward.device import Placement, Unavailable
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import Request, Target, quote
from ckptsync.config import tuning
from ckptsync.model.verdict import Forward
from ckptsync.util.children import Child, ChildDied, GaveBackMemory
from ckptsync.util.limit import Limit
from ckptsync.util.scratch import small_folder

WORKER = Path(__file__).with_name("worker") / "__main__.py"
SECRETS = r"HF_TOKEN|HUGGING_FACE_HUB_TOKEN|HF_OIDC_\w+|CREDENTIALS_DIRECTORY|CKPTSYNC_\w+|AWS_\w+"
LAUNCHER = r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|ACCELERATE_USE_\w+|NOTIFY_SOCKET"
"""Inherited from torchrun, accelerate or systemd, these would make the worker act as part of the job."""

# Each pass sizes itself by the memory that is free, so two at once would both count on the same.
_passes = Limit(1)
_IDLE_SHARE = 0.02
"""A pass that uses less of a core than this is taken to hang."""


class _GaveUpTheGpu(Exception):
    """A pass stood still while another run's waited."""


@dataclass(frozen=True)
class Launch:
    """One checkpoint's pass, with the environment that its worker inherits."""

    folder: Path
    names: Sequence[str]
    targets: Sequence[Target]
    options: Options
    cancel: threading.Event
    inherited: Mapping[str, str]
    converts_to: Path | None = None
    dtype: str | None = None
    """As in `Request`."""

    def run(self) -> Forward:
        """Waits until no other pass of this process runs. Raises only `Cancelled`."""
        stall = tuning.seconds("timeout")
        while True:
            try:
                with _passes.turn(self.cancel):
                    return self._on_the_best_device(stall)
            except _GaveUpTheGpu:
                # It may only have been waiting for a slow disk, and must get to finish in the end.
                stall *= 2

    def _on_the_best_device(self, stall: float) -> Forward:
        placement = device.place(self.options)
        if isinstance(placement, Unavailable):
            return _unavailable(placement)
        result, has_tried_the_gpu = self._on(placement, stall)
        if not (has_tried_the_gpu and result.outcome == "skipped" and self.options.device == "auto"):
            return result.replace(why_not_the_gpu=placement.why_not_the_gpu)
        # Besides a full GPU, this covers a torch without CUDA, a driver too old for it, and a missing kernel.
        again = replace(self, options=replace(self.options, device="cpu"))._on_the_best_device(stall)
        is_the_gpus_fault = again.reason != result.reason
        return again.replace(why_not_the_gpu=(result.reason or "").partition(";")[0] if is_the_gpus_fault else None)

    def _on(self, placement: Placement, stall: float) -> tuple[Forward, bool]:
        options, gpu, claims = self.options, placement.gpu, list[int]()
        try:
            result = self._ask_a_worker(placement, stall, claims)
        except GaveBackMemory:
            return _unavailable(device.too_little_memory("so one was ended")), False
        except (ChildDied, ValueError) as error:
            reason = f"the forward pass crashed ({quote(str(error))}); check --check-python, or lower --check-memory"
            result = Forward(outcome="skipped", reason=reason)
        except TimeoutError:
            reason = f"the forward pass took more than {options.timeout:g} s; raise --check-timeout"
            return Forward(outcome="skipped", reason=reason), False
        except OSError as error:
            reason = f"the forward pass could not start ({quote(error)}); check --check-python and TMPDIR"
            return Forward(outcome="skipped", reason=reason), False
        return result.replace(device=placement.device, device_name=gpu and gpu.name), bool(claims)

    def _ask_a_worker(self, placement: Placement, stall: float, claims: list[int]) -> Forward:
        """Adds to `claims` the most that the worker asks of the GPU each time."""
        options, deadline, granted = self.options, time.monotonic() + self.options.timeout, 0
        with small_folder() as scratch, contextlib.ExitStack() as turn:
            environment = _environment(self.inherited, placement, scratch)
            with Child([options.python or sys.executable, str(WORKER)], environment, self.cancel, nice=10) as child:
                child.send(asdict(self._request(placement, scratch)))
                while "claim" in (answer := _answer(child, deadline, stall)) and placement.gpu:
                    least, most = answer["claim"]
                    if not claims:
                        turn.enter_context(device.only_pass_on(placement.gpu, self.cancel, deadline))
                    claims.append(most)
                    # What it has taken by now shows as used, so only a wish for more calls for another reading.
                    if not granted or granted < least:
                        if isinstance(fresh := device.grant(placement.gpu, options, least, most), Unavailable):
                            return _unavailable(fresh)
                        granted = fresh
                    child.send(granted)
                result = Forward.model_validate(answer)
        # Waiting helps only if it was others' use of the GPU that left too little.
        was_crowded = bool(claims) and granted < min(claims[-1], options.memory or claims[-1])
        return result.replace(retry=result.retry and was_crowded)

    def _request(self, placement: Placement, scratch: Path) -> Request:
        return Request(
            folder=str(self.folder.absolute()),
            names=list(self.names),
            targets=list(self.targets),
            loader=self.options.loader,
            trust_remote_code=self.options.trust_remote_code,
            # The worker sees only the chosen GPU.
            device="cuda:0" if placement.gpu else "cpu",
            memory=placement.memory,
            host_memory=placement.host_memory,
            probe=self.options.probe,
            scratch=str(scratch),
            converts_to=str(self.converts_to.absolute()) if self.converts_to else None,
            dtype=self.dtype,
        )


def _unavailable(why: Unavailable) -> Forward:
    return Forward(outcome="skipped", reason=f"{why.reason}; {why.remedy}", retry=why.retry)


def _answer(child: Child, deadline: float, stall: float) -> Any:
    """The worker's next message. Raises `_GaveUpTheGpu` if it idles for `stall` seconds while another pass waits."""
    computed = 0.0
    while (left := deadline - time.monotonic()) > stall:
        with contextlib.suppress(TimeoutError):
            return child.receive(stall)
        before, computed = computed, child.cpu_seconds()
        if computed - before < _IDLE_SHARE * stall and _passes.has_queue():
            raise _GaveUpTheGpu
    return child.receive(left)


def _environment(inherited: Mapping[str, str], placement: Placement, scratch: Path) -> dict[str, str]:
    kept = {name: value for name, value in inherited.items() if not re.fullmatch(f"{SECRETS}|{LAUNCHER}", name)}
    return kept | {
        # By UUID, because CUDA and NVML may number the devices differently.
        "CUDA_VISIBLE_DEVICES": placement.gpu.uuid if placement.gpu else "",
        # With no server there, CUDA does without MPS. A client that is killed can take the trainer's server with it.
        "CUDA_MPS_PIPE_DIRECTORY": str(scratch / "no-mps"),
        **dict.fromkeys(("HF_TOKEN_PATH", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"), str(scratch / "no-token")),
        # transformers keeps a copy of each checkpoint's code here, and never removes one.
        "HF_MODULES_CACHE": str(scratch / "modules"),
        # Its loading threads would run ahead, and hold all converted weights in memory at once.
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # Kernels from the Hub are code that the user has not asked to run.
        "USE_HUB_KERNELS": "0",
        # Triton and torch.compile need a C compiler, which many images lack.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
