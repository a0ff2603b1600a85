"""A run's ledger in its destination: how it is read, and how a change to it is committed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import Stored
from ckptsync.store.store import Store

RUN_RECORD = ".ckptsync/run"
"""The paths of a ledger's files begin like this."""


@dataclass(frozen=True)
class Change:
    """One step of a run's record. `put` is stored before the ledger names it, and `remove` goes only after."""

    title: str
    ledger: Ledger
    put: Mapping[str, Payload | bytes] = field(default_factory=dict)
    remove: Mapping[str, Payload | None] = field(default_factory=dict)
    """A file with a payload is removed only if it still has those bytes."""


Edit = Callable[[Ledger], Change | None]
"""It may be called again, even after its change has landed, and must then return `None`."""


def chained(edits: Sequence[Edit]) -> Edit:
    """Returns one edit that makes all these changes, one after the other."""

    def edit(ledger: Ledger) -> Change | None:
        changes: list[Change] = []
        for one in edits:
            changes += filter(None, [one(changes[-1].ledger if changes else ledger)])
        if len(changes) < 2:
            return next(iter(changes), None)
        put = {path: content for change in changes for path, content in change.put.items()}
        remove = {path: file for change in changes for path, file in change.remove.items()}
        return Change(f"{changes[0].title}, and {len(changes) - 1} more", changes[-1].ledger, put, remove)

    return edit


@dataclass(eq=False)
class Claim:
    """A folder that an upload fills ahead of the change that lists it. Its files are spared while this is held."""

    folder: str
    earlier: Sequence[str] = ()
    """The folders of other uploads of the same files, which were cut short or are still going on."""


class Journal(ABC):
    """There are two: a repo's commits, and snapshots for all else. `read` and `update` are for one thread at a time."""

    was_interrupted = False
    """A writer may have stored files that the ledger does not know of."""
    root_card: Callable[[Sequence[str]], bytes] | None = None
    """Makes the card of a repo's root from the prefixes of its runs."""

    def __init__(self, store: Store) -> None:
        self.dest, self._store, self._retries = store.dest, store, store.backend.retries
        self.reclaimed = 0

    @abstractmethod
    def read(self) -> Ledger: ...

    @abstractmethod
    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        """Applies `edit` to the latest ledger. `tidy` also reclaims storage and updates the verified branch.

        `seen` gets each ledger that is read or written, so the caller knows what landed even if a later step fails.
        """

    @abstractmethod
    def forget(self) -> bool:
        """Deletes the records of a run that lists nothing and owes nothing. Returns whether that was so."""

    @abstractmethod
    def why_history_stays(self, rules: Rules) -> str | None:
        """Why removing a checkpoint frees no storage, if that is so."""

    @abstractmethod
    def runs(self) -> Sequence[Destination]:
        """This one if it is a run, and those under longer prefixes. It may list every file below."""

    @abstractmethod
    def share_with(self, others: Sequence[Self]) -> None:
        """After `runs`, spares the next `read` of each of those runs all requests but the one for its own ledger."""

    def runs_below(self) -> Sequence[Destination]:
        return [dest for dest in self.runs() if dest != self.dest]

    def claim(self, folder: str, sizes: Mapping[str, int], key: str | None = None, *, shared: bool = False) -> Claim:
        """Says ahead which files an upload will put in a folder, so that they are found if it never gets listed.

        `key` is the stat hash of the local files. Other writers may fill a `shared` folder with the same bytes.
        """
        return Claim(folder)

    @abstractmethod
    def folders_in_the_making(self) -> Collection[str]:
        """As of the last read, those that a writer of ours has begun to fill, and not listed."""

    def stat_as_read(self, paths: Collection[str]) -> dict[str, Stored]:
        """For an edit. A repo answers for the commit that the change will follow, often from memory."""
        return self._store.backend.stat(paths)

    # What follows is known only where there are commits.

    def is_free(self, folder: str) -> bool:
        """For an edit: whether a change can be sure to have this folder to itself."""
        return False

    def head(self) -> str | None:
        """The commit that was last read."""
        return None

    def revision(self, entry: Entry) -> str | None:
        """The commit of the verified branch, if that holds this checkpoint."""
        return None

    def other_refs(self) -> Sequence[str]:
        """The tags, branches and pull requests that are not ours, whose files are never deleted."""
        return ()

    def is_known_parent(self) -> bool:
        """Whether the last read showed runs under longer prefixes."""
        return False

    def is_root_card(self, stored: Stored) -> bool:
        """Whether it is our list of the repo's runs, which gives way to the card of a run at the root."""
        return False

    def _runs_among(self, paths: Iterable[str]) -> Sequence[Destination]:
        records = (f"/{self.dest.path(path)}".partition(f"/{RUN_RECORD}") for path in paths)
        prefixes = {prefix[1:] for prefix, is_record, _ in records if is_record}
        return [replace(self.dest, prefix=prefix) for prefix in sorted(prefixes)]
