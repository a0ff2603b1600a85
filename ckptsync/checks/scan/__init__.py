"""The tensor scan: no NaN or infinity in the weights, and not all of them zero.

NumPy is imported by the child process alone.
"""

from ckptsync.checks.scan.launch import scan
from ckptsync.checks.scan.tally import merge

__all__ = ["merge", "scan"]
