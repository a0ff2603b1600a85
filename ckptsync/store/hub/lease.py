"""The lease that keeps other writers out of a repo while one deletes objects and squashes.

It lives in commit titles, where the request that tells a writer the repo's head also tells it to wait.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from ckptsync.config import tuning
from ckptsync.errors import Unreachable
from ckptsync.model.record import iso
from ckptsync.store.hub.git import Commit

_TAKEN = re.compile(r"\[lease (\w{12}) until ([\dT:.-]{26}Z)( to squash)?\]$")


def without_tags(title: str) -> str:
    """A title has a checkpoint's name in it, which must not pass for a lease or for the claim to a branch."""
    return title.replace("[", "(").replace("]", ")")


class Expiring(Unreachable):
    """The lease has too little time left."""


@dataclass(frozen=True)
class Lease:
    """One writer's hold on a repo, until a squash or a release ends it, or it expires."""

    nonce: str
    expires_at: float
    squashes: bool

    @classmethod
    def new(cls, now: float, squashes: bool) -> Self:
        return cls(secrets.token_hex(6), now + tuning.seconds("lease"), squashes)

    @classmethod
    def unreleased(cls, history: Sequence[Commit]) -> list[Self]:
        matches = filter(None, (_TAKEN.search(commit.title) for commit in history))
        leases = (cls(match[1], datetime.fromisoformat(match[2]).timestamp(), bool(match[3])) for match in matches)
        titles = {commit.title for commit in history}
        return [lease for lease in leases if lease.release_title not in titles]

    @property
    def tag(self) -> str:
        return f"[lease {self.nonce} until {iso(self.expires_at)}{' to squash' if self.squashes else ''}]"

    @property
    def release_title(self) -> str:
        return f"Release lease {self.nonce}"

    def check(self, now: float) -> None:
        """Stops a holder that has too little time left to see one more call through."""
        if self.expires_at - now < tuning.seconds("lease") / 3:
            raise Expiring("The Hub was too slow to free storage within the lease; run `ckptsync prune` later.")
