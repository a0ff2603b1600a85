"""Decides who is to blame when a checkpoint's tensors do not fit its model."""

from collections.abc import Collection, Sequence

from .protocol import WRAPPER, Failed, Skipped


def require_present(missing: Collection[str], unexpected: Collection[str]) -> None:
    """Where some are missing and others left over, the names may only be those of another version of a library."""
    if not missing:
        return
    for name in sorted(unexpected):
        if wrapper := WRAPPER.search(name):
            raise wrapped(wrapper[0])
    if unexpected:
        raise Skipped(
            f"it has tensors such as {min(unexpected)} where the model expects {min(missing)}; "
            "name the trainer's Python with --check-python, or give a --loader that renames them"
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
