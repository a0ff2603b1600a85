"""A checkpoint's step and metrics: from its name, from inside it, or from a log."""

from ckptsync.source.metrics.log import problem_in
from ckptsync.source.metrics.logged import Logs, Moment, in_logs, logged_for
from ckptsync.source.metrics.stated import inside, lacks_any, needed, of, worth_storing

__all__ = [
    "Logs",
    "Moment",
    "in_logs",
    "inside",
    "lacks_any",
    "logged_for",
    "needed",
    "of",
    "problem_in",
    "worth_storing",
]
