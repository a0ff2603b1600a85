"""The repo that `export` fills: a model's files at its root, and no record of ours but the commits' titles."""

import itertools
from collections.abc import Collection, Mapping

from ckptsync.errors import Error, Unreachable
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import Backend, Stored
from ckptsync.store.failures import Conflict
from ckptsync.store.hub import attributes
from ckptsync.store.hub.head import Head
from ckptsync.store.hub.lease import without_tags
from ckptsync.store.hub.repo import RepoBackend
from ckptsync.store.store import Store

_TITLE = "Add the model of "


class ModelRepo:
    """The ledger must have been looked for, so that it is known whether the repo exists."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store.backend, RepoBackend)
        self._backend, self._git, self._head = store.backend, store.backend.git, Head(store, store.backend)

    def contents(self) -> tuple[dict[str, Stored], set[str]]:
        """Its files, and those of them that an export wrote and nobody has changed since."""
        if not self._backend.exists:
            return {}, set()
        history = self._git.history("main", whole=True)
        there, ours = self._git.tree(history[0].id), dict[str, Stored]()
        for commit, parent in itertools.pairwise(history):
            if commit.title.startswith(_TITLE):
                before, after = self._git.tree(parent.id), self._git.tree(commit.id)
                ours = {path: file for path, file in after.items() if before.get(path) != file} | ours
        there.pop(attributes.PATH, None)
        return there, {path for path, file in there.items() if ours.get(path) == file}

    def copy_from(self, source: Backend, files: Mapping[str, Payload]) -> set[str]:
        """Has the Hub share those that it can, so that they need no upload, and returns their paths in the source."""
        plain = {path: file for path, file in files.items() if file.xet_hash}
        if plain and isinstance(source, RepoBackend):
            try:
                asked = {source.dest.path(path): file for path, file in plain.items()}
                failed = source.git.share_objects(asked, self._backend.dest.id)
                return {path for path in plain if source.dest.path(path) not in failed}
            except Unreachable:
                raise
            except Error:
                return set()
        return set()

    def commit(self, subject: str, put: Mapping[str, Payload | bytes], remove: Collection[str]) -> None:
        title = without_tags(_TITLE + subject)
        self._head.read()
        before = self._head.id

        def attempt() -> None:
            self._head.read()
            # The last try may have landed unseen.
            if self._head.id == before or self._head.history[0].title != title:
                self._head.commit(title, put, self._head.files(remove), {})

        self._backend.retries.retrying(attempt, Conflict)

    def revision(self) -> str:
        self._head.read()
        return self._head.id
