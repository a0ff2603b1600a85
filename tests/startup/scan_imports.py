"""What the scan's child imports and builds before it reads a file, for the server of warm.py."""

from ckptsync.checks.scan import bits, containers, tally  # noqa: F401
from ckptsync.model.summary import Summary
from ckptsync.model.verdict import Scan, Unnamed

for model in (Scan, Summary, Unnamed):
    model.model_rebuild()
