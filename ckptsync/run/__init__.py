"""One run on the Hub: reading its ledger, the edits that change it, and the checks that an edit rests on."""

from ckptsync.run.run import Run
from ckptsync.run.task import Task

__all__ = ["Run", "Task"]
