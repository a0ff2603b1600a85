"""Checkpoints that you can trust, on the Hugging Face Hub, in S3 or in a folder."""

import importlib
from typing import TYPE_CHECKING

from ckptsync.errors import BadCheckpoint, Error, NeedsPerson, NoCheckpoint, Unreachable, UsageError
from ckptsync.results import (
    Adopted,
    Audited,
    Checked,
    Checkpoint,
    Copied,
    Deleted,
    Difference,
    Exported,
    Pruned,
    Pulled,
    Pushed,
    StoredRun,
    Verified,
    Winnowed,
)

if TYPE_CHECKING:
    from ckptsync.api import (
        adopt,
        check,
        compare,
        copy,
        delete,
        delete_except_best,
        diff,
        export,
        list_checkpoints,
        mark,
        prune,
        pull,
        push,
        receipt,
        resume,
        runs,
        status,
        verify,
        verify_all,
        watch,
    )
    from ckptsync.checks.forward.reference import save_reference

__all__ = [
    "Adopted",
    "Audited",
    "BadCheckpoint",
    "Checked",
    "Checkpoint",
    "Copied",
    "Deleted",
    "Difference",
    "Error",
    "Exported",
    "NeedsPerson",
    "NoCheckpoint",
    "Pruned",
    "Pulled",
    "Pushed",
    "StoredRun",
    "Unreachable",
    "UsageError",
    "Verified",
    "Winnowed",
    "adopt",
    "check",
    "compare",
    "copy",
    "delete",
    "delete_except_best",
    "diff",
    "export",
    "list_checkpoints",
    "mark",
    "prune",
    "pull",
    "push",
    "receipt",
    "resume",
    "runs",
    "save_reference",
    "status",
    "verify",
    "verify_all",
    "watch",
]


def __getattr__(name: str) -> object:
    """The functions are imported on first use, so that `import ckptsync` costs a training script nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'ckptsync' has no attribute {name!r}")
    module = "checks.forward.reference" if name == "save_reference" else "api"
    return getattr(importlib.import_module(f"ckptsync.{module}"), name)


def __dir__() -> list[str]:
    return __all__
