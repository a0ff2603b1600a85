"""Makes safetensors for `from_pretrained` of a checkpoint, with the worker that assembles it for a forward pass."""

import dataclasses
import os
import shutil
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

from ckptsync.checks.forward.detect import detect
from ckptsync.checks.forward.launch import Launch
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import USE_LOADER, Stopped, Target
from ckptsync.errors import UsageError

_SHARDED = ("dcp", "zero", "ranks")
_NAME_A_CONFIG = (
    "name its transformers config with --model-config, or pull it and convert it with the trainer's own tools"
)


def convert(
    folder: Path,
    names: Sequence[str],
    companions: Collection[str],
    to: Path,
    dtype: str | None,
    options: Options,
    cancel: threading.Event,
) -> list[str]:
    """Fills `to`, also with those `companions` that lie at the top or beside its config. Returns notes."""
    options = dataclasses.replace(options, device="cpu", loader=None, launcher=None)
    try:
        targets = detect(folder, names, options).targets
    except Stopped:
        targets = []
    usable = [t for t in targets if t.kind in _SHARDED or (t.kind == "pretrained" and not t.folder)]
    if not usable:
        remedy = "leave out --dtype" if targets else _NAME_A_CONFIG
        raise UsageError("Its weights are not those of a transformers model whose config is known", remedy)
    target = usable[0]
    for home in ("", _config_folder(target, folder)):
        for name in (name for name in companions if home is not None and name.rpartition("/")[0] == home):
            shutil.copyfile(folder / name, to / name.rpartition("/")[2])
    result = Launch(folder, names, [target], options, cancel, os.environ, to, dtype).run()
    if result.outcome != "passed":
        reason = (result.reason or "").replace(USE_LOADER, "pull it and convert it with the trainer's own tools")
        raise UsageError(f"It cannot be converted, as {reason.replace('the forward pass', 'the conversion')}.")
    return [
        f"only the model in {target.folder or 'its top folder'} is exported, and not that in {other.folder}"
        for other in usable[1:]
    ]


def _config_folder(target: Target, folder: Path) -> str | None:
    """Inside the checkpoint, if it is there."""
    config = Path(target.config or folder / "config.json")
    return "/".join(config.parent.relative_to(folder).parts) if config.is_relative_to(folder) else None
