"""Loads a checkpoint in a child process and runs it once. Importing this package does not import torch."""

from ckptsync.checks.forward.device import describe_device
from ckptsync.checks.forward.launch import forward
from ckptsync.checks.forward.options import Options

__all__ = ["Options", "describe_device", "forward"]
