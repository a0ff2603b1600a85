"""The trainer's disk: what is on it, whether that is whole, and how it is kept from rotation."""

from ckptsync.source.candidate import Candidate
from ckptsync.source.scanner import Held, Source

__all__ = ["Candidate", "Held", "Source"]
