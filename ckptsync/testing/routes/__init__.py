"""The Hub's HTTP API. Importing a module registers its routes."""

from ckptsync.testing.routes import buckets, commits, control, files, lfs, repos, xet
from ckptsync.testing.routes.table import dispatch

__all__ = ["buckets", "commits", "control", "dispatch", "files", "lfs", "repos", "xet"]
