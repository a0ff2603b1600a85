"""The verified branch: one commit, with the newest verified checkpoint at its root."""

from collections.abc import Callable, Collection

from ckptsync.model.entry import Entry
from ckptsync.model.record import fingerprint
from ckptsync.store.failures import Missing
from ckptsync.store.hub import attributes
from ckptsync.store.hub.git import FOLDER, Commit, Git
from ckptsync.store.hub.head import Head
from ckptsync.store.store import Store
from ckptsync.util.log import log


class VerifiedBranch:
    """Keeps one run's branch at its newest verified checkpoint."""

    def __init__(self, store: Store, git: Git, head: Head) -> None:
        self._head = head
        self._store, self._git, self._name = store, git, store.dest.branch
        self.claim = f"[ckptsync branch {fingerprint(store.dest.prefix)[:8]}]"
        """The branch is ours while its head's title has this. It starts from a commit that has it, too."""
        self._warned = False

    def history(self) -> list[Commit]:
        try:
            return self._git.history(self._name)
        except Missing:
            return []

    def holds(self, history: list[Commit], entry: Entry) -> bool:
        return bool(history) and history[0].title == self._title(entry)

    def is_stale(self, history: list[Commit], entry: Entry | None) -> bool:
        if history and self.claim not in history[0].title:
            if not self._warned:
                log.warning("left alone a branch that is someone else's", run=str(self._store.dest), branch=self._name)
            self._warned = True
            return False
        return not (self.holds(history, entry) and len(history) == 1) if entry else bool(history)

    def update(self, entry: Entry | None, lease_commit: Commit, guard: Callable[[], None]) -> None:
        history = self.history()
        if not self.is_stale(history, entry):
            return
        if not entry:
            self._git.delete_branch(self._name)
            return
        if not self.holds(history, entry):
            put = {
                name: self._store.carry(entry.path_of(name), payload)
                for name, payload in self._store.manifest(entry).payloads.items()
                # The Hub would validate the one and obey the others.
                if name != "README.md" and not name.rpartition("/")[2].startswith(".git")
            }
            put[attributes.PATH] = self._head.attributes_for(put)
            if not history:
                if self.claim not in lease_commit.title:
                    return
                self._git.create_branch(self._name, lease_commit.id)
                history = [lease_commit]
            self._git.commit(self._name, history[0].id, self._title(entry), put, self._all_at(history[0], put))
        self._git.squash(self._name, self._title(entry), guard)

    def _all_at(self, commit: Commit, put: Collection[str]) -> list[str]:
        """A new branch has all of main's files, which may be too many to name. So whole folders are deleted."""
        top, refilled = self._git.top(commit.id), {path.partition("/")[0] for path in put}
        paths = [f"{name}/" if stored is FOLDER else name for name, stored in top.items() if name not in refilled]
        # What is deleted and what is added must not overlap.
        folders = (name for name in refilled if top.get(name) is FOLDER)
        return [*paths, *(path for name in folders for path in self._git.tree(commit.id, name))]

    def _title(self, entry: Entry) -> str:
        return f"Verified {entry.folder[:80]} ({entry.digest[:12]}) {self.claim}"
