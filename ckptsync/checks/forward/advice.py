"""The loader to write for a checkpoint that cannot be run without one. It is one line, since it ends up in tables."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ckptsync.checks.forward.worker.protocol import USE_LOADER, Target
from ckptsync.formats import contents
from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.roles import TensorRole, role_of, role_of_file, weights_likeness

_HOLDERS = re.compile(r"model|net|network|module|(model_)?state_dict|model_state|params|weights")


def for_a_loader(folder: Path, names: Sequence[str], sharded: Target | None) -> str:
    if sharded:
        why = "its sharded weights have no transformers config, which --model-config can name"
    else:
        why = "it is not a transformers model or a PEFT adapter"
    return with_a_loader(f"{why}; {USE_LOADER}", folder, names, sharded)


def with_a_loader(reason: str, folder: Path, names: Sequence[str], target: Target | None) -> str:
    """Adds the code to a reason that ends by asking for a loader."""
    if not reason.endswith(USE_LOADER):
        return reason
    if target and target.kind in ("pretrained", "diffusers"):
        making = f"m = MyModel.from_pretrained({_place_of(target)})"
    elif loading := _loading(folder, names, target):
        making = f"m = MyModel(); {loading}"
    else:
        return reason
    code = f"def load(path, device): {making}; return m, inputs"
    return f"{reason.removesuffix(USE_LOADER)}with `{code}` in a file, {USE_LOADER}"


def _place_of(target: Target) -> str:
    return f"path / {target.folder.rstrip('/')!r}" if target.folder else "path"


def _loading(folder: Path, names: Sequence[str], sharded: Target | None) -> str | None:
    if sharded and sharded.kind == "dcp":
        return f"dcp.load({{'model': m.state_dict()}}, checkpoint_id={_place_of(sharded)})"
    if sharded:
        return "m.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(path))" if sharded.kind == "zero" else None
    files = [
        n
        for n in names
        if n.endswith((".safetensors", ".bin", *contents.TORCH_SUFFIXES)) and role_of_file(n) is TensorRole.WEIGHT
    ]
    if not (name := max(files, key=weights_likeness, default=None)):
        return None
    where = "path" if len(names) == 1 else f"path / {name!r}"
    if name.endswith(".safetensors"):
        return f"m.load_state_dict(load_file({where}))"
    key = _key_of_the_model(folder / name)
    return f"m.load_state_dict(torch.load({where}, 'cpu'){f'[{key!r}]' if key else ''})"


def _key_of_the_model(path: Path) -> str | None:
    """`None` for a bare state dict."""
    with contextlib.suppress(Torn, Unsupported, OSError), File(path) as file:
        weights = (t.name for t in contents.tensors(file) if role_of(path.name, t.name, t.shape) is TensorRole.WEIGHT)
        tops = Counter(name.partition(".")[0] for name in weights)
        return next((key for key, _ in tops.most_common(1) if len(tops) == 1 and _HOLDERS.fullmatch(key)), None)
    return None
