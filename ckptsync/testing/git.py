"""Model repos: commits, the refs that keep them alive, and the large files that they point to."""

import hashlib
import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ckptsync.testing.web import Refusal


class TreeEntry(NamedTuple):
    """A file: a git blob has `data`, and a large file has `sha256`, and `xet` too unless it came by git-LFS."""

    size: int
    oid: str
    data: bytes = b""
    sha256: str = ""
    xet: str = ""


Tree = Mapping[str, TreeEntry]


def git_blob(data: bytes) -> TreeEntry:
    return TreeEntry(len(data), hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(), data)


def large_file(sha256: str, size: int, xet: str = "") -> TreeEntry:
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return TreeEntry(size, git_blob(pointer.encode()).oid, sha256=sha256, xet=xet)


@dataclass(frozen=True, eq=False, repr=False)
class RepoCommit:
    """Holds only what it changed, so that a long history of a large tree stays small."""

    parent: "RepoCommit | None"
    title: str
    changes: Mapping[str, TreeEntry | None]  # None deletes the path
    description: str = ""
    date: int = field(default_factory=lambda: int(time.time()))  # git keeps whole seconds
    sha: str = field(default_factory=lambda: secrets.token_hex(20))

    def history(self) -> Iterator["RepoCommit"]:
        commit: RepoCommit | None = self
        while commit:
            yield commit
            commit = commit.parent

    @property
    def tree(self) -> Tree:
        if self not in _recent_trees:
            _recent_trees[self] = self._replay()
            if len(_recent_trees) > 32:
                del _recent_trees[next(iter(_recent_trees))]
        return _recent_trees[self]

    def _replay(self) -> Tree:
        tree: dict[str, TreeEntry] = {}
        newer = []
        for commit in self.history():
            if commit in _recent_trees:
                tree.update(_recent_trees[commit])
                break
            newer.append(commit)
        for commit in reversed(newer):
            for path, entry in commit.changes.items():
                if entry:
                    tree[path] = entry
                else:
                    tree.pop(path, None)
        return tree


_recent_trees: dict[RepoCommit, Tree] = {}


class PushedObject(NamedTuple):
    """A large file that a repo owns, under the first of its names."""

    path: str
    entry: TreeEntry
    at: float


@dataclass
class Repo:
    private: bool
    refs: dict[str, RepoCommit]  # by full name: refs/heads/main, refs/tags/v1, refs/pr/1
    lfs: dict[str, PushedObject] = field(default_factory=dict)  # by sha256

    def copy(self) -> Self:
        return replace(self, refs=dict(self.refs), lfs=dict(self.lfs))

    def named(self, kind: str) -> dict[str, RepoCommit]:
        prefix = f"refs/{kind}/"
        return {ref.removeprefix(prefix): head for ref, head in self.refs.items() if ref.startswith(prefix)}

    def commits(self) -> Iterator[RepoCommit]:
        seen = set()
        for head in self.refs.values():
            for commit in head.history():
                if commit in seen:
                    break
                seen.add(commit)
                yield commit

    def at(self, revision: str) -> RepoCommit:
        """A commit id stops resolving as soon as no ref reaches it."""
        for ref in (f"refs/heads/{revision}", f"refs/tags/{revision}", revision):
            if ref in self.refs:
                return self.refs[ref]
        for commit in self.commits():
            if commit.sha == revision:
                return commit
        raise no_revision(revision)

    def billed(self) -> dict[str, int]:
        """The sizes of the large files that some ref still reaches, history included."""
        entries = (entry for commit in self.commits() for entry in commit.changes.values())
        return {entry.sha256: entry.size for entry in entries if entry and entry.sha256 in self.lfs}

    def stored(self) -> int:
        return sum(self.billed().values())

    def strip(self, shas: set[str]) -> None:
        """Rewrites every ref without these large files, dropping the commits that then change nothing."""
        rewritten: dict[RepoCommit, RepoCommit] = {}
        for ref, head in self.refs.items():
            for old in reversed([commit for commit in head.history() if commit not in rewritten]):
                parent = rewritten[old.parent] if old.parent else None
                changes = {path: None if e and e.sha256 in shas else e for path, e in old.changes.items()}
                if parent is old.parent and changes == old.changes:
                    rewritten[old] = old
                elif parent and all(parent.tree.get(path) == entry for path, entry in changes.items()):
                    rewritten[old] = parent
                else:
                    rewritten[old] = RepoCommit(parent, old.title, changes, old.description, old.date)
            self.refs[ref] = rewritten[head]


def no_revision(revision: str) -> Refusal:
    return Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
