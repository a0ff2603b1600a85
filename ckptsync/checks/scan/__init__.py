"""The tensor scan: no NaN or infinity in the weights, not all of them zero, and a summary to compare the next with.

NumPy is imported by the child process alone.
"""

from ckptsync.checks.scan.launch import scan
from ckptsync.checks.scan.tally import is_needed_for_merge, merge

__all__ = ["is_needed_for_merge", "merge", "scan"]
