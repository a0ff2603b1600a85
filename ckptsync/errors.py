"""Expected failures. Each says its cause and its remedy in one sentence, and knows its exit code."""

import errno
from typing import Self


class Error(Exception):
    """The base of every failure that ckptsync reports on purpose."""

    exit_code = 1
    result: object = None
    """What the job had achieved when it failed, for those jobs that can say."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        """A failure whose cause is passed on by itself gives its remedy apart. Any other is one whole sentence."""
        super().__init__(f"{cause}; {remedy}." if remedy else cause)
        self.cause = cause.rstrip(".")

    def with_result(self, result: object) -> Self:
        self.result = result
        return self


class UsageError(Error):
    """An argument or the config is wrong."""

    exit_code = 2


class NoCheckpoint(Error):
    """There is no checkpoint at all, so a job may start from scratch."""

    exit_code = 3


class BadCheckpoint(Error):
    """There are checkpoints, but the one in question is incomplete, suspect, rejected or missing."""

    exit_code = 4


class Unreachable(Error):
    """The store could not be reached; trying again later may work."""

    exit_code = 5

    def __init__(self, cause: str, remedy: str | None = None, *, retry_after: float = 0) -> None:
        super().__init__(cause, remedy)
        self.retry_after = retry_after


class NeedsPerson(Error):
    """A token, a permission or a quota is in the way."""

    exit_code = 6


class QuotaFull(NeedsPerson):
    """The account has no storage left."""


class NewerFormat(UsageError):
    """A later version of ckptsync wrote this record."""


class Cancelled(Exception):
    """The work was called off. It is not an `Error`, so that no fallback mistakes it for a failure."""


def explained(error: Exception) -> Error:
    """Any failure as one of ours."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError) and error.strerror:
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return NeedsPerson(f"The local disk is full{where} ({error.strerror}); free some space and try again.")
        if error.strerror.startswith("No usable temporary directory"):
            return NeedsPerson("No temporary folder can be written, as when a disk is full; free some or set TMPDIR.")
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return NeedsPerson(f"{error.strerror}{where}; run as a user who may use it, or choose another place.")
        return Error(f"{error.strerror}{where}; check that place and try again.")
    return Error(f"Unexpected {type(error).__name__}: {error}; please report this.")
