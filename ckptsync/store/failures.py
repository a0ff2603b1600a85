"""How a request to a destination can fail, whichever kind that is."""

from ckptsync.errors import Error, NeedsPerson, Unreachable


class Missing(Error):
    """There is no such file. `code` is the Hub's word for what is missing."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Absent(Missing):
    """There is no such repo, bucket or folder, and the first upload may make it."""


class Conflict(Unreachable):
    """Someone else wrote first."""


class Vanished(Unreachable):
    """A change names an object that was deleted after it was uploaded."""


class Forbidden(NeedsPerson):
    """Whoever asks may not do that."""


class MayBeHidden(NeedsPerson):
    """A repo seems to be missing, and the token would not see it if it were there."""


class Transient(Unreachable):
    """Worth another try."""
