"""One stored run: reading its ledger, the edits that change it, and the checks that an edit rests on."""

from ckptsync.run.run import Run, Task

__all__ = ["Run", "Task"]
