"""The repo that `export` fills: a model's files at its root, in one commit, and no record of ours."""

from collections.abc import Mapping

from ckptsync.errors import Error, Unreachable, UsageError
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import Backend
from ckptsync.store.failures import Conflict
from ckptsync.store.hub import attributes
from ckptsync.store.hub.head import Head
from ckptsync.store.hub.repo import RepoBackend
from ckptsync.store.store import Store

_LEFT_ALONE = (attributes.PATH, "README.md")


class ModelRepo:
    """The ledger must have been looked for, so that it is known whether the repo exists."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store.backend, RepoBackend)
        self._backend, self._git, self._head = store.backend, store.backend.git, Head(store, store.backend)

    def lacks(self, files: Mapping[str, Payload], hashes: Mapping[str, str | None]) -> list[str]:
        """Those of the files that it does not hold yet. Raises if it holds any other, for none may be overwritten.

        `hashes` has the git blob of each small file, for which the Hub knows no sha256.
        """
        there = self._backend.list("") if self._backend.exists else {}
        for path, stored in there.items():
            is_ours = path in files and stored.bytes == files[path].bytes
            is_ours = is_ours and (stored.sha256 == files[path].sha256 or stored.git_blob == hashes.get(path, ""))
            if not is_ours and path not in _LEFT_ALONE:
                what = f"another {path}" if path in files else path
                raise UsageError(f"{self._backend.dest} is not empty, as it has {what}; choose a new repo.")
        return [path for path in files if path not in there]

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

    def commit(self, title: str, put: Mapping[str, Payload | bytes]) -> None:
        def attempt() -> None:
            self._head.read()
            # The last try may have landed unseen.
            if not self._head.files(put):
                self._head.commit(title, put, (), {})

        self._backend.retries.retrying(attempt, Conflict)

    def revision(self) -> str:
        self._head.read()
        return self._head.id
