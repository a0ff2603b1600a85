"""A change with more files than one commit can carry. It is pure.

Its files go in ahead of the commit that lists them, and out after the one that unlists them, so a checkpoint is still
listed whole or not at all. A record beside the ledger names them meanwhile, in case their writer dies.
"""

from collections.abc import Mapping
from itertools import islice
from typing import ClassVar, Self, TypeVar

from pydantic import Field

from ckptsync.model.ledger import MAX_IN_A_COMMIT
from ckptsync.model.manifest import Payload, SafePath
from ckptsync.model.record import Document, Time
from ckptsync.store.journal import Change

T = TypeVar("T")


class Unlisted(Document):
    """Files of ours that the ledger does not list."""

    coming: dict[SafePath, Payload] = Field(default_factory=dict)
    coming_since: Time = 0
    going: dict[SafePath, Payload | None] = Field(default_factory=dict)

    compact: ClassVar[bool] = True

    def __bool__(self) -> bool:
        return bool(self.coming or self.going)

    def with_coming(self, files: Mapping[str, Payload], now: float) -> Self:
        if files.items() <= self.coming.items():
            return self
        return self.replace(coming={**self.coming, **files}, coming_since=now)

    def after(self, change: Change, left_to_remove: Mapping[str, Payload | None]) -> Self:
        def others(files: Mapping[str, T]) -> dict[str, T]:
            return {path: file for path, file in files.items() if path not in change.put and path not in change.remove}

        return self.replace(coming=others(self.coming), going=others(self.going) | dict(left_to_remove))

    def due(self, abandoned_before: float) -> dict[str, Payload | None]:
        """What is going, and what has been coming for too long."""
        return self.going | (self.coming if self.coming_since < abandoned_before else {})


def ahead_of(change: Change) -> dict[str, Payload]:
    """The large files that must go in earlier commits."""
    large = {path: content for path, content in change.put.items() if isinstance(content, Payload)}
    return dict(islice(large.items(), max(0, len(change.put) - MAX_IN_A_COMMIT)))


def removed_at_once(change: Change) -> list[str]:
    """The records come first, so that a ledger which is rebuilt from them lists nothing that is half gone."""
    records_first = sorted(change.remove, key=lambda path: change.remove[path] is not None)
    return records_first[: max(MAX_IN_A_COMMIT - len(change.put), MAX_IN_A_COMMIT // 4)]
