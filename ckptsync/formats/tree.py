"""Dotted names for the leaves of parsed JSON or of a pickle."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ckptsync.formats.file import Unsupported
from ckptsync.formats.pickles import StandIn

NAME_LIMIT = 500
ARGUMENT_LIMIT = 64
CONTAINER_LIMIT = 1_000_000

TENSOR_MAKERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_qtensor")
NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
# These keys hold the contents of a pickled nn.Module or DTensor, and a state dict would not name them.
_SILENT_KEYS = ("_modules", "_parameters", "_buffers", "_local_tensor")


def leaves(root: Any) -> Iterator[tuple[str, Any]]:
    """The shallowest come first, so a caller that stops early has the ones that matter."""
    queue: deque[tuple[str, Any]] = deque([("", {"": root})])
    seen: set[int] = set()
    while queue:
        prefix, container = queue.popleft()
        for key, value in _children(container):
            name = (f"{prefix}.{key}" if prefix and key else prefix or key)[:NAME_LIMIT]
            if not _is_container(value):
                yield name, value
            elif id(value) not in seen:
                if len(seen) >= CONTAINER_LIMIT:
                    raise Unsupported
                seen.add(id(value))
                queue.append((name, value))


def _is_container(value: Any) -> bool:
    if isinstance(value, StandIn):
        return not value.name.startswith(TENSOR_MAKERS + NUMPY_SCALARS)
    return isinstance(value, dict | list | tuple)


def _children(container: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(container, StandIn):
        # The state of an object with `__slots__` is a pair of dicts.
        states = container.state if isinstance(container.state, tuple) else (container.state,)
        wrapped = (*container.args[:ARGUMENT_LIMIT], *states[:ARGUMENT_LIMIT], container.items)
        # A wrapper such as nn.Parameter lends its own name to what it wraps.
        yield from (("", value) for value in wrapped if value and isinstance(value, StandIn | dict | list | tuple))
    elif isinstance(container, dict):
        for key, value in container.items():
            label = key.name if isinstance(key, StandIn) else str(key)
            yield "" if label in _SILENT_KEYS else label[:NAME_LIMIT], value
    else:
        yield from ((str(index), value) for index, value in enumerate(container))
