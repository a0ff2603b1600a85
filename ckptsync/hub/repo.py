"""A run in a model repo. Each change is one commit that names its parent."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, cast

from ckptsync.errors import Error, NeedsPerson, Unreachable
from ckptsync.hub.branch import VerifiedBranch
from ckptsync.hub.client import Client, Conflict, Forbidden, Missing
from ckptsync.hub.git import Commit, Git, InDoubt
from ckptsync.hub.lease import Expiring, Lease, without_tags
from ckptsync.hub.movers import Movers
from ckptsync.hub.store import Change, D, Edit, Store, Stored
from ckptsync.hub.transfers import Transfers
from ckptsync.model import ledger_files
from ckptsync.model.destination import Destination
from ckptsync.model.ledger import Entry, Ledger, Rules
from ckptsync.model.manifest import Payload, blob_payload
from ckptsync.model.record import Damaged, Document
from ckptsync.util.log import log

_LEDGER = ".ckptsync/run.json"
_BASE = ".ckptsync/run-base.json"
_RECORD = ".ckptsync/repo.json"
_CARD = "README.md"
_MAX_BLOB_BYTES = 64_000_000
_MOST_PROBES = 50


class RepoRecord(Document):
    """What all the runs in one repo share."""

    was_new: bool = False
    keep_history: tuple[str, ...] = ()
    """The prefixes whose runs forbid a squash."""
    nonce: str = ""
    runs: tuple[str, ...] | None = None
    """The prefixes that the root's card lists."""
    card: Payload | None = None

    # An earlier release carries new keys along, and must be able to go on with its own runs in the same repo.
    written_as: ClassVar[int] = 1


class RepoStore(Store):
    """A run under a prefix of a model repo's main branch."""

    def __init__(self, dest: Destination, client: Client, cache: Path, memory: int, movers: Movers) -> None:
        route = f"/api/models/{dest.id}/xet-{{}}-token/main"
        super().__init__(dest, client, Transfers(client, route, cache, memory, movers, dest.id))
        self._git = Git(client, dest.id)
        self._branch = VerifiedBranch(self, self._git)
        self._history: list[Commit] = []
        self._record: RepoRecord | None = None
        self._base: Ledger | None = None
        self._documents: dict[str, tuple[str | None, Document]] = {}

    def create(self, public: bool) -> None:
        if not self.exists:
            self._git.create(public)
            self.exists = True

    def is_public(self) -> bool:
        return self._git.is_public()

    def read(self) -> Ledger:
        return self.client.retrying(self._read, Conflict)

    def stat(self, paths: Collection[str]) -> dict[str, Stored]:
        return self._relative(self._git.stat("main", [self.dest.path(path) for path in paths]))

    def list(self, folder: str) -> dict[str, Stored]:
        try:
            return self._relative(self._git.tree("main", self.dest.path(folder).rstrip("/")))
        except Missing:
            return {}

    def url(self, path: str) -> str:
        return self._git.url("main", self.dest.path(path))

    def id_of(self, data: bytes) -> str | None:
        return blob_payload(data).git_blob

    def purged(self, files: Mapping[str, Stored]) -> set[str]:
        by_size = sorted(files, key=lambda path: -files[path].bytes)
        large = {sha256: path for path in by_size if (sha256 := files[path].sha256)}
        try:
            doubtful = list(large.keys() - self._git.objects()) if large else []
        except (NeedsPerson, Missing):
            # Not every token may list a repo's objects.
            doubtful = list(large)[:_MOST_PROBES]
        # That list may lag behind a commit, so the file itself has the last word.
        gone = {sha256 for sha256 in doubtful[:_MOST_PROBES] if not self._resolves(large[sha256])}
        gone.update(doubtful[_MOST_PROBES:] if gone else ())
        return {path for path, stored in files.items() if stored.sha256 in gone}

    def head(self) -> str | None:
        return self._history[0].id

    def revision(self, entry: Entry) -> str | None:
        history = self._branch.history()
        return history[0].id if self._branch.holds(history, entry) else None

    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        ours: set[str] = set()

        def attempt() -> None:
            ledger, lease = self._read_when_free(ours, seen)
            if not lease:
                ledger, lease = self._apply(edit(ledger), ledger, tidy, ours)
                seen(ledger)
            if lease:
                self._tidy(ledger, lease, ours)

        self.client.retrying(attempt, (Conflict, Expiring))

    def _blobs(self, files: Mapping[str, Path], largest: int) -> dict[str, Payload]:
        small = {}
        for name, file in files.items():
            with file.open("rb") as stream:
                if (size := file.stat().st_size) <= largest:
                    small[f"new/{name}"] = size, stream.read(512)
        wanted = {*self._git.blobs_among(small), *(path for path, (size, _) in small.items() if not size)}
        blobs, room = {}, _MAX_BLOB_BYTES
        for path in sorted(wanted, key=lambda path: small[path][0]):
            # A commit is built in memory, so past a point the rest go as large files.
            if (room := room - small[path][0]) >= 0:
                name = path.removeprefix("new/")
                blobs[name] = blob_payload(files[name].read_bytes())
        return blobs

    def _read(self) -> Ledger:
        try:
            self._history = self._git.history("main")
        except Missing as missing:
            return self._absent(missing)
        self.exists = True
        try:
            found = self._git.stat(self._history[0].id, [_RECORD, *map(self.dest.path, (_LEDGER, _BASE))])
            self._record = self._document(RepoRecord.decode, _RECORD, found) or (
                RepoRecord() if _RECORD in found else None
            )
            ledger = self._ledger(found)
        except Missing as missing:
            raise Conflict(f"{self.dest} keeps being squashed while it is read; try again.") from missing
        return ledger or self._rebuilt()

    def _ledger(self, found: Mapping[str, Stored]) -> Ledger | None:
        changes, self._base = self._document(Ledger.decode, self.dest.path(_LEDGER), found), None
        if not (changes and changes.has_base):
            return changes
        self._base = self._document(ledger_files.decode_base, self.dest.path(_BASE), found)
        # What the base had is rebuilt from the manifests if it is lost, and the rules are still known.
        return ledger_files.joined(changes, self._base or self._rebuilt())

    def _document(self, decode: Callable[[bytes, str], D], path: str, found: Mapping[str, Stored]) -> D | None:
        if path not in found:
            return None
        blob, known = self._documents.get(path, (None, None))
        if known and blob == found[path].git_blob:
            return cast(D, known)

        def checked(data: bytes) -> D:
            # A record that only arrives wrong must be neither used nor replaced.
            if not found[path].is_copy_of(blob_payload(data)):
                raise Conflict(f"{path} keeps arriving damaged from the Hub; try again later.")
            return decode(data, path)

        try:
            document = self._read_file(self._git.url(self._history[0].id, path), path, checked)
        except Damaged:
            return None
        self._documents[path] = found[path].git_blob, document
        return document

    def _resolves(self, path: str) -> bool:
        def attempt() -> bool:
            with self.client.stream("GET", self.url(path), headers={"Range": "bytes=0-0"}):
                return True

        try:
            return self.client.retrying(attempt)
        except (Forbidden, Missing):
            return False

    def _is_purged(self, payload: Payload) -> bool:
        return not payload.git_blob and payload.sha256 not in self._git.objects()

    def _read_when_free(self, ours: Collection[str], seen: Callable[[Ledger], None]) -> tuple[Ledger, Lease | None]:
        """Waits out any other writer's lease. Finds our own if the commit that took it got no reply."""
        pause = 0.1
        while True:
            seen(ledger := self._read())
            if not self.exists:
                raise Error(f"{self.dest} no longer exists; run this again to create it.")
            live = next((x for x in Lease.unreleased(self._history) if x.expires_at > self.client.now()), None)
            if not live or live.nonce in ours:
                return ledger, live
            if 1 < pause <= 1.5:
                log.info("waiting for a lease", run=str(self.dest), seconds=round(live.expires_at - self.client.now()))
            self.client.sleep(min(pause, max(0, live.expires_at - self.client.now())))
            pause = min(pause * 1.5, 10)

    def _apply(self, change: Change | None, ledger: Ledger, tidy: bool, ours: set[str]) -> tuple[Ledger, Lease | None]:
        if not change and not (tidy and self._record):
            return ledger, None
        before, removed = ledger, {}
        if change:
            ledger = change.ledger
            there = self.stat(change.remove)
            removed = {p: s for p, s in there.items() if not (payload := change.remove[p]) or s.is_copy_of(payload)}
        record, may_squash = self._record_for(ledger.rules), not self.why_history_stays(ledger.rules)
        ledger = self._with_pending_deletes(ledger, change, forget_deleted=tidy and may_squash)
        title, lease = without_tags(change.title) if change else "Tidy up", None
        if tidy:
            branch = self._branch.history()
            died_squashing = any(lease.squashes for lease in Lease.unreleased(self._history))
            squashes = may_squash and bool(removed or died_squashing or self._unreferenced(ledger))
            if squashes or self._branch.is_stale(branch, ledger.newest_verified()):
                lease = Lease.new(self.client.now(), squashes)
                ours.add(lease.nonce)
                record = record.replace(nonce=lease.nonce)
                title = f"{title}{'' if branch else ' ' + self._branch.claim} {lease.tag}"
        if not (change or lease):
            return before, None
        put = {self.dest.path(path): content for path, content in (change.put if change else {}).items()}
        if change and change.root_card and self.dest.prefix not in ("", *(record.runs or ())):
            record, card = self._with_this_run(record, change.root_card)
            put |= card
        changes, base = ledger_files.split(ledger, self._base)
        files = {self.dest.path(_LEDGER): (changes.encode(), changes)}
        if base and base is not self._base:
            files[self.dest.path(_BASE)] = ledger_files.encode_base(base), base
        self._commit(title, record, put | {path: data for path, (data, _) in files.items()}, removed)
        self._documents |= {path: (blob_payload(data).git_blob, known) for path, (data, known) in files.items()}
        self._base = base
        return ledger, lease

    def _with_this_run(
        self, record: RepoRecord, render: Callable[[Sequence[str]], bytes]
    ) -> tuple[RepoRecord, dict[str, bytes]]:
        """Returns the record, and the root's new card unless someone else's is there."""
        runs = tuple(sorted({*(record.runs or ()), self.dest.prefix}))
        there = self._git.stat(self._history[0].id, [_CARD]).get(_CARD)
        if there and not self.is_root_card(there):
            return record.replace(runs=runs), {}
        return record.replace(runs=runs, card=blob_payload(card := render(runs))), {_CARD: card}

    def is_known_parent(self) -> bool:
        runs = self._record and self._record.runs
        return any(prefix.startswith(self.dest.path("")) for prefix in runs or ())

    def is_root_card(self, stored: Stored) -> bool:
        return bool(self._record and self._record.card and stored.is_copy_of(self._record.card))

    def _commit(
        self, title: str, record: RepoRecord, put: Mapping[str, Payload | bytes], remove: Collection[str]
    ) -> None:
        if record != self._record:
            put = {**put, _RECORD: record.encode()}
        made = self._git.commit("main", self._history[0].id, title, put, map(self.dest.path, remove))
        self._history.insert(0, Commit(made, title))
        self._record = record
        self._documents[_RECORD] = blob_payload(record.encode()).git_blob, record

    def _record_for(self, rules: Rules) -> RepoRecord:
        record = self._record
        if not record:
            untouched = [commit.title for commit in self._history] == ["initial commit"]
            was_new = untouched and self._git.tree("main").keys() <= {".gitattributes", "README.md"}
            record = RepoRecord(was_new=was_new)
        forbidding = set(record.keep_history)
        if rules.squash is not None:
            (forbidding.discard if rules.squash else forbidding.add)(self.dest.prefix)
        return record.replace(keep_history=tuple(sorted(forbidding)))

    def why_history_stays(self, rules: Rules) -> str | None:
        record = self._record_for(rules)
        if self.dest.prefix in record.keep_history:
            return "the run has --no-squash"
        if record.keep_history:
            return f"the run under {record.keep_history[0] or 'the root'} has --no-squash"
        if not (record.was_new or rules.squash):
            return "the repo was in use before ckptsync came (--squash opts in)"
        return None

    def _with_pending_deletes(self, ledger: Ledger, change: Change | None, *, forget_deleted: bool) -> Ledger:
        """Adds the objects that `change` unlists. They are deleted after this commit, and a later one drops them."""
        if forget_deleted and ledger.pending_deletes:
            stored = self._git.objects()
            ledger = ledger.replace(
                pending_deletes={sha: size for sha, size in ledger.pending_deletes.items() if sha in stored}
            )
        if not change:
            return ledger
        unlisted = {p.sha256: p.bytes for p in change.remove.values() if p and not p.git_blob}
        in_use = [payload for payload in change.put.values() if isinstance(payload, Payload)]
        if unlisted and (newest := ledger.newest_good()):
            with contextlib.suppress(Damaged):
                in_use += self.manifest(newest).payloads.values()
        for payload in in_use:
            unlisted.pop(payload.sha256, None)
        return ledger.with_pending_deletes(unlisted)

    def _unreferenced(self, ledger: Ledger) -> dict[str, int]:
        free = dict(ledger.pending_deletes)
        try:
            for head in self._git.heads() if free else ():
                for stored in self._git.tree(head).values():
                    free.pop(stored.sha256 or "", None)
        except Missing as missing:
            raise Conflict(f"The refs of {self.dest} keep changing while they are listed; try again.") from missing
        return free

    def _tidy(self, ledger: Ledger, lease: Lease, ours: set[str]) -> None:
        def guard() -> None:
            lease.check(self.client.now())

        try:
            taken = next(commit for commit in self._history if lease.nonce in commit.title)
            refusal = self._update_branch(ledger, taken, guard)
            if lease.squashes:
                free = self._unreferenced(ledger)
                self._git.delete_objects(free, guard)
                self.reclaimed += sum(free.values())
                self._git.squash("main", "Squash the history to free storage", guard)
                log.info("reclaimed", run=str(self.dest), bytes=sum(free.values()))
            else:
                self._release(lease)
        except Conflict:
            raise
        except InDoubt as error:
            # The call may still act, so the lease must run its course. It now keeps us waiting too.
            ours.discard(lease.nonce)
            log.warning("retrying", run=str(self.dest), cause=str(error).split(";")[0])
            raise Conflict(str(error)) from error
        except Error:
            ours.discard(lease.nonce)
            with contextlib.suppress(Error):
                self._release(lease)
            raise
        if refusal:
            raise refusal

    def _update_branch(self, ledger: Ledger, taken: Commit, guard: Callable[[], None]) -> Error | None:
        """Returns a plain refusal, which must not hold up the reclaim: at a full quota, only that can clear it."""
        try:
            self._branch.update(ledger.newest_verified(), taken, guard)
        except Damaged as damage:
            log.warning("could not fill the verified branch", run=str(self.dest), cause=str(damage))
        except Unreachable:
            raise
        except Error as refusal:
            return refusal
        return None

    def _release(self, lease: Lease) -> None:
        assert self._record
        self._commit(lease.release_title, self._record.replace(nonce=""), {}, ())

    def _relative(self, files: Mapping[str, Stored]) -> dict[str, Stored]:
        return {path.removeprefix(self.dest.path("")): stored for path, stored in files.items()}
