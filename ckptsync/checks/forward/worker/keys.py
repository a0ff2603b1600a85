"""Decides who is to blame when a checkpoint's tensors do not fit its model."""

import re
from collections.abc import Collection, Sequence

from .protocol import Failed, Skipped

WRAPPER = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module|_(?:checkpoint|fsdp)_wrapped_module)\.")
"""What torch.compile, DDP, activation checkpointing and FSDP add to the names of the tensors that they wrap."""


def require_present(missing: Collection[str], unexpected: Collection[str], *, renamed: bool) -> None:
    """`renamed` says that the model and the checkpoint have too little in common for one to be judged by the other."""
    if not missing:
        return
    for name in sorted(unexpected):
        if wrapper := WRAPPER.search(name):
            raise wrapped(wrapper[0])
    if renamed and unexpected:
        raise Skipped(
            f"it has tensors such as {min(unexpected)} where the model expects {min(missing)}; "
            "give a --loader that renames them"
        )
    more = f" and {len(missing) - 1} more are" if len(missing) > 1 else " is"
    raise Failed(f"tensor {min(missing)}{more} missing")


def wrapped(prefix: str) -> Skipped:
    return Skipped(
        f"its tensors' names carry `{prefix}`, so from_pretrained or a lax load would give a random model; "
        "save the unwrapped model, or give a --loader that strips the prefix"
    )


def misshapen(name: str, stored: Sequence[int], wanted: Sequence[int]) -> Failed:
    return Failed(f"tensor {name} has shape {list(stored)} where the model needs {list(wanted)}")
