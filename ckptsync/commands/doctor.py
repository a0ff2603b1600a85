"""`doctor --live`: the whole job with three small checkpoints, in a scratch run beside DEST."""

import dataclasses
import json
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ckptsync import config
from ckptsync.commands import listing, pull, push, verify
from ckptsync.config import Settings
from ckptsync.errors import Error, NeedsPerson
from ckptsync.model.destination import Destination
from ckptsync.report import status
from ckptsync.restore.selection import Choice
from ckptsync.run import Run, Task
from ckptsync.store.hub import probes
from ckptsync.util import scratch, text

_SHARED_SETTINGS = ("device", "check_python", "check_launcher", "max_rate", "transfer_memory")
_WIDTH = 64


def rehearse(given: Settings) -> Iterator[tuple[str, str]]:
    """Yields what each step and each question has shown. Raises at the first step that fails."""
    dest = _scratch_beside(given.dest)
    shared = {key: getattr(given, key) for key in _SHARED_SETTINGS if key in given.model_fields_set}
    run = Run(config.settings(dest=dest, **shared))
    run.refresh()
    if run.backend.exists and (dest.is_on_the_hub or run.backend.list("")):
        raise Error(f"{dest} exists already; try again.")
    run.backend.create(public=False)
    try:
        yield "create", f"made {dest}"
        with scratch.small_folder() as folder:
            for check, step in _steps(
                run, folder, config.settings(dest=dest, source=folder / "out", keep=2, settle=0, **shared)
            ):
                began_at = time.monotonic()
                yield check, f"{step()} ({time.monotonic() - began_at:.1f} s)"
        for question, answer in probes.answers(run.store) if dest.is_on_the_hub else ():
            yield "hub", f"{question} {answer}"
    finally:
        status.forget(str(dest))
        try:
            run.backend.destroy()
        except Error as error:
            raise NeedsPerson(f"{dest} could not be deleted ({error}); delete it by hand.") from error
    yield "delete", f"deleted {dest}"


def _scratch_beside(dest: Destination) -> Destination:
    """Off the Hub it lies inside DEST, since the keys or the mount may reach no further."""
    mark = f"doctor-{secrets.token_hex(4)}"
    if not dest.is_on_the_hub:
        return dataclasses.replace(dest, prefix=(dest.parent or dest).path(f"ckptsync-{mark}"))
    owner, _, name = dest.id.replace("{name}", "x").partition("/")
    return dataclasses.replace(dest, id=f"{owner}/{name[:60].rstrip('.-')}-{mark}", prefix="")


def _steps(run: Run, folder: Path, sending: Settings) -> Iterator[tuple[str, Callable[[], str]]]:
    def send(step: int) -> str:
        _save(folder / f"out/checkpoint-{step}", step)
        pushed = push.push(sending, None, dry_run=False)
        [sent] = pushed.checkpoints
        _expect(pushed.removed == ["checkpoint-1"] * (step == 3), f"the push of {sent.name} removed {pushed.removed}")
        freed = f", and {text.size(pushed.bytes_reclaimed)} was reclaimed" if pushed.removed else ""
        return f"{sent.name} is {sent.status}{freed}"

    def list_them() -> str:
        steps = [checkpoint.step for checkpoint in listing.list_checkpoints(run)]
        _expect(steps == [3, 2], f"the run lists the steps {steps}")
        return "the newest two are kept"

    def restore() -> str:
        pull.pull(run, Task(), folder / "restored", Choice())
        saved, restored = (
            {p.name: p.read_bytes() for p in (folder / f).iterdir()} for f in ("out/checkpoint-3", "restored")
        )
        _expect(saved == restored, "the files that were pulled are not those that were saved")
        return "every byte is as it was saved"

    yield from (("push", lambda step=step: send(step)) for step in (1, 2, 3))
    yield "list", list_them
    yield "pull", restore
    yield "verify", lambda: f"checkpoint-2 is {verify.verify(run, Task(), 'checkpoint-2').checkpoint.status}"


def _expect(is_so: bool, otherwise: str) -> None:
    if not is_so:
        raise Error(f"This destination does not behave as expected: {otherwise}; please report this output.")


def _save(folder: Path, step: int) -> None:
    """A GPT-2 with no layers. Only the last save has its config, since a forward pass takes a while to start."""
    folder.mkdir(parents=True)
    shapes = {
        "wte.weight": (5000, _WIDTH),
        "wpe.weight": (_WIDTH, _WIDTH),
        "ln_f.weight": (_WIDTH,),
        "ln_f.bias": (_WIDTH,),
    }
    start, drift = np.random.default_rng(0), np.random.default_rng()
    weights = {
        f"transformer.{name}": start.normal(0, 1, shape) + drift.normal(0, 0.01, shape)
        for name, shape in shapes.items()
    }
    save_file(
        {name: value.astype(np.float32) for name, value in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    # A large file that no usual pattern covers, and an empty one.
    (folder / "sampler.state").write_bytes(b"\0" + drift.bytes(1000))
    (folder / "DONE").touch()
    if step == 3:
        sizes = {"vocab_size": 5000, "n_embd": _WIDTH, "n_positions": _WIDTH, "n_layer": 0, "n_head": 1}
        described = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "bos_token_id": 0, "eos_token_id": 0}
        (folder / "config.json").write_text(json.dumps(described | sizes))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
