"""A run's ledger in a model repo. Each change is one commit that names its parent."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Self

from ckptsync.config import tuning
from ckptsync.errors import Error, Unreachable
from ckptsync.model import ledger
from ckptsync.model.destination import Destination
from ckptsync.model.entry import MANIFESTS, Entry, Rules
from ckptsync.model.ledger import MAX_IN_A_COMMIT, UNPACK_SCRIPT, Ledger, encode_base, joined, split
from ckptsync.model.manifest import Payload, blob_payload
from ckptsync.model.record import Damaged, Document
from ckptsync.store.backend import Stored, chunks
from ckptsync.store.failures import Absent, Conflict, Missing
from ckptsync.store.hub import attributes, overflow
from ckptsync.store.hub.branch import VerifiedBranch
from ckptsync.store.hub.git import FOLDER, Commit, InDoubt
from ckptsync.store.hub.head import Head
from ckptsync.store.hub.lease import Expiring, Lease, without_tags
from ckptsync.store.hub.overflow import Unlisted
from ckptsync.store.hub.repo import REPO_RECORD, RepoBackend
from ckptsync.store.hub.turns import local_turn
from ckptsync.store.journal import Change, Edit, Journal
from ckptsync.store.store import Store
from ckptsync.util.log import log

_LEDGER = ".ckptsync/run.json"
_BASE = ".ckptsync/run-base.json"
_UNLISTED = ".ckptsync/unlisted.json"
_CARD, _PLOT = "README.md", ".ckptsync/plot.svg"

Documents = dict[str, tuple[bytes, Document]]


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


class CommitJournal(Journal):
    """That of a run under a prefix of a model repo's main branch."""

    def __init__(self, store: Store, backend: RepoBackend) -> None:
        super().__init__(store)
        self._backend, self._git = backend, backend.git
        self._head = Head(store, backend)
        self._branch = VerifiedBranch(store, self._git, self._head)
        self._record: RepoRecord | None = None
        self._base: Ledger | None = None
        self._unlisted = Unlisted()

    def read(self) -> Ledger:
        return self._retries.retrying(self._read, Conflict)

    def stat_as_read(self, paths: Collection[str]) -> dict[str, Stored]:
        return self._backend.relative(self._head.files([self.dest.path(path) for path in paths]))

    def folders_in_the_making(self) -> Collection[str]:
        return {path.partition("/")[0] for path in self._unlisted.coming}

    def is_free(self, folder: str) -> bool:
        is_begun_by_us = any(path.startswith(f"{folder}/") for path in self._unlisted.coming)
        return is_begun_by_us or not self._head.entries([self.dest.path(folder)])

    def head(self) -> str | None:
        return self._head.id

    def revision(self, entry: Entry) -> str | None:
        history = self._branch.history()
        return history[0].id if self._branch.holds(history, entry) else None

    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        ours: set[str] = set()
        commits = 0

        def attempt() -> None:
            nonlocal edit, commits
            ledger, lease = self._read_when_free(ours, seen)
            while not lease:
                change = edit(ledger) or self._removal_of_strays(ledger)
                ledger, lease = self._apply(change, ledger, tidy, ours)
                edit, commits = lambda _: None, commits + 1
                seen(ledger)
                if not (change and self._unlisted.going):
                    break
            if lease:
                self._tidy(ledger, lease, ours)

        def in_turn() -> None:
            with local_turn(self.dest.id, self._backend.client):
                attempt()

        self._retries.retrying(in_turn, (Conflict, Expiring), headway=lambda: commits if self._unlisted else 0)

    def _removal_of_strays(self, ledger: Ledger) -> Change | None:
        due = self._unlisted.due(self._backend.now() - tuning.seconds("abandon"))
        strays = due and self._store.not_in_use(ledger, due)
        return Change("Remove files that are not listed", ledger, remove=strays) if strays else None

    def runs(self) -> Sequence[Destination]:
        """A sweep's parent is not listed file by file, if its record names each folder in it as a run."""
        if not self._head.history:
            self.read()
        known = [
            prefix for prefix in (self._record and self._record.runs) or () if prefix.startswith(self.dest.path(""))
        ]
        top = self._git.top(self._head.id, self.dest.prefix) if known else {}
        folders = {path for path, stored in top.items() if stored is FOLDER} - {".ckptsync"}
        # The record lacks the runs of format 1, and one at the root.
        if not known or folders - set(known) or self.stat_as_read([_LEDGER]):
            return self._runs_among(self._backend.list(""))
        return [replace(self.dest, prefix=prefix) for prefix in sorted(known) if _is_below_one(prefix, folders)]

    def share_with(self, others: Sequence[Self]) -> None:
        self._head.entries({path for other in others for path in other._usual_paths()})
        for other in others:
            other._head.take_from(self._head)

    def forget(self) -> bool:
        def attempt() -> bool:
            ledger, _ = self._read_when_free((), lambda _: None)
            if ledger.listed() or ledger.parts or self._unlisted or self._unreferenced(self._still_owed(ledger)):
                return False
            there = self.stat_as_read([_LEDGER, _BASE, UNPACK_SCRIPT, *ledger.card])
            if ours := self._store.holding({path: ledger.card.get(path) for path in there}, there):
                self._commit_without_this_run(ours)
            return True

        return self._retries.retrying(attempt, Conflict)

    def _commit_without_this_run(self, paths: Collection[str]) -> None:
        record, put, remove = self._record_for(Rules(squash=True)), dict[str, bytes](), set(map(self.dest.path, paths))
        if self.dest.prefix in (record.runs or ()):
            runs = tuple(prefix for prefix in record.runs or () if prefix != self.dest.prefix)
            record, put = self._with_runs(record, runs)
        self._head.commit("Delete the run's records", put, remove, {REPO_RECORD: (record.encode(), record)})

    def _read(self) -> Ledger:
        try:
            self._head.read()
        except Missing as missing:
            if not isinstance(error := self._backend.absence(missing), Absent):
                raise error from missing
            self._backend.exists = False
            return Ledger()
        self._backend.exists = True
        # One request answers all that a usual change asks about.
        found = self._head.entries(self._usual_paths())
        self._record = self._head.document(RepoRecord.decode, REPO_RECORD) or (
            RepoRecord() if REPO_RECORD in found else None
        )
        self._unlisted = self._head.document(Unlisted.decode, self.dest.path(_UNLISTED)) or Unlisted()
        has_records = any(self.dest.path(path) in found for path in (_LEDGER, _BASE, MANIFESTS))
        ledger = self._ledger() or (self._store.rebuilt() if has_records else Ledger())
        has_many_runs = self._record and len(self._record.runs or ()) > 1
        self._backend.has_many_objects = bool(has_many_runs or (self._base and len(self._base.checkpoints) > 100))
        return ledger

    def _usual_paths(self) -> set[str]:
        own = map(self.dest.path, (_LEDGER, _BASE, _UNLISTED, MANIFESTS, _CARD, _PLOT))
        return {REPO_RECORD, _CARD, attributes.PATH, *own}

    def _ledger(self) -> Ledger | None:
        changes, self._base = self._head.document(Ledger.decode, self.dest.path(_LEDGER)), None
        if not (changes and changes.has_base):
            return changes
        self._base = self._head.document(ledger.decode_base, self.dest.path(_BASE))
        # What the base had is rebuilt from the manifests if it is lost, and the rules are still known.
        return joined(changes, self._base or self._store.rebuilt())

    def _read_when_free(self, ours: Collection[str], seen: Callable[[Ledger], None]) -> tuple[Ledger, Lease | None]:
        """Waits out any other writer's lease. Finds our own if the commit that took it got no reply."""
        pause = 0.1
        while True:
            seen(ledger := self._read())
            if not self._backend.exists:
                raise Error(f"{self.dest} no longer exists; run this again to create it.")
            live = next((x for x in Lease.unreleased(self._head.history) if x.expires_at > self._backend.now()), None)
            if not live or live.nonce in ours:
                return ledger, live
            if 1 < pause <= 1.5:
                log.info(
                    "waiting for a lease", run=str(self.dest), seconds=round(live.expires_at - self._backend.now())
                )
            self._retries.sleep(min(pause, max(0, live.expires_at - self._backend.now())))
            pause = min(pause * 1.5, 10)

    def _apply(self, change: Change | None, ledger: Ledger, tidy: bool, ours: set[str]) -> tuple[Ledger, Lease | None]:
        if not change and not (tidy and self._record):
            return ledger, None
        step = change or Change("Tidy up", ledger)
        record, may_squash = self._record_for(step.ledger.rules), not self.why_history_stays(step.ledger.rules)
        ahead, at_once = self._commit_ahead(step, record), overflow.removed_at_once(step)
        there = self.stat_as_read(at_once)
        removed = self._store.holding(step.remove, there)
        unlisted = self._unlisted.after(step, {path: step.remove[path] for path in step.remove.keys() - at_once})
        tidy = tidy and not unlisted.going
        after = self._with_pending_deletes(step.ledger, change, forget_deleted=tidy and may_squash)
        title, lease = without_tags(step.title), None
        if tidy:
            branch = self._branch.history()
            died_squashing = any(lease.squashes for lease in Lease.unreleased(self._head.history))
            squashes = may_squash and bool(removed or died_squashing or self._unreferenced(after))
            if squashes or self._branch.is_stale(branch, after.for_the_branch()):
                lease = Lease.new(self._backend.now(), squashes)
                ours.add(lease.nonce)
                record = record.replace(nonce=lease.nonce)
                title = f"{title}{'' if branch else ' ' + self._branch.claim} {lease.tag}"
        if not (change or lease):
            return ledger, None
        put = {self.dest.path(path): content for path, content in step.put.items() if path not in ahead}
        if self.dest.prefix not in ("", *(record.runs or ())):
            record, card = self._with_runs(record, [*(record.runs or ()), self.dest.prefix])
            put |= card
        changes, base = split(after, self._base)
        documents: Documents = {self.dest.path(_LEDGER): (changes.encode(), changes)}
        if base and base is not self._base:
            documents[self.dest.path(_BASE)] = encode_base(base), base
        self._commit(title, record, unlisted, put, removed, documents)
        self._base = base
        return after, lease

    def _commit_ahead(self, change: Change, record: RepoRecord) -> Collection[str]:
        """Commits the files that do not fit into the change's own commit, and returns their paths."""
        ahead = overflow.ahead_of(change)
        there = self.stat_as_read(ahead.keys() & self._unlisted.coming.keys())
        for some in chunks(sorted(ahead.keys() - self._store.holding(ahead, there)), MAX_IN_A_COMMIT):
            put = {self.dest.path(path): ahead[path] for path in some}
            unlisted = self._unlisted.with_coming(ahead, self._backend.now())
            self._commit(without_tags(f"{change.title} (some of its files)"), record, unlisted, put, (), {})
        return ahead.keys()

    def _with_runs(self, record: RepoRecord, prefixes: Collection[str]) -> tuple[RepoRecord, dict[str, bytes]]:
        """Returns the record, and the root's new card unless someone else's is there."""
        runs, there = tuple(sorted(prefixes)), self._head.files([_CARD]).get(_CARD)
        if not self.root_card or (there and not self.is_root_card(there)):
            return record.replace(runs=runs), {}
        return record.replace(runs=runs, card=blob_payload(card := self.root_card(runs))), {_CARD: card}

    def other_refs(self) -> Sequence[str]:
        return sorted(ref for ref in self._git.heads().values() if not re.match("refs/heads/(main$|verified)", ref))

    def is_known_parent(self) -> bool:
        runs = self._record and self._record.runs
        return any(prefix.startswith(self.dest.path("")) for prefix in runs or ())

    def is_root_card(self, stored: Stored) -> bool:
        return bool(self._record and self._record.card and stored.compare(self._record.card))

    def _commit(
        self,
        title: str,
        record: RepoRecord,
        unlisted: Unlisted,
        put: Mapping[str, Payload | bytes],
        remove: Collection[str],
        documents: Documents,
    ) -> None:
        if record != self._record:
            documents = documents | {REPO_RECORD: (record.encode(), record)}
        if unlisted and unlisted != self._unlisted:
            documents = documents | {self.dest.path(_UNLISTED): (unlisted.encode(), unlisted)}
        elif self._unlisted and not unlisted:
            remove = [*remove, _UNLISTED]
        self._head.commit(title, put, set(map(self.dest.path, remove)), documents)
        self._record, self._unlisted = record, unlisted

    def _record_for(self, rules: Rules) -> RepoRecord:
        record = self._record
        if not record:
            untouched = [commit.title for commit in self._head.history] == ["initial commit"]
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
        ledger = self._still_owed(ledger) if forget_deleted else ledger
        if not change:
            return ledger
        unlisted = {p.sha256: p.bytes for p in change.remove.values() if p and not p.git_blob}
        in_use = [payload for payload in change.put.values() if isinstance(payload, Payload)]
        if unlisted and (newest := ledger.newest_good()):
            with contextlib.suppress(Damaged):
                in_use += self._store.manifest(newest).objects.values()
        for payload in in_use:
            unlisted.pop(payload.sha256, None)
        return ledger.with_pending_deletes(unlisted)

    def _still_owed(self, ledger: Ledger) -> Ledger:
        """Returns it without the pending deletes that have been carried out."""
        if not ledger.pending_deletes:
            return ledger
        stored = self._git.objects()
        return ledger.replace(pending_deletes={sha: n for sha, n in ledger.pending_deletes.items() if sha in stored})

    def _unreferenced(self, ledger: Ledger) -> dict[str, int]:
        in_use = self._head.objects_in_use() if ledger.pending_deletes else ()
        return {sha256: size for sha256, size in ledger.pending_deletes.items() if sha256 not in in_use}

    def _tidy(self, ledger: Ledger, lease: Lease, ours: set[str]) -> None:
        def guard() -> None:
            lease.check(self._backend.now())

        try:
            taken = next(commit for commit in self._head.history if lease.nonce in commit.title)
            refusal = self._update_branch(ledger, taken, guard)
            if lease.squashes:
                free = self._unreferenced(ledger)
                self._git.delete_objects(free, guard)
                self.reclaimed += sum(free.values())
                self._head.squash("Squash the history to free storage", guard)
                log.info("reclaimed", run=str(self.dest), bytes=sum(free.values()))
            else:
                self._release(lease)
        except Conflict:
            raise
        except InDoubt as error:
            # The call may still act, so the lease must run its course. It now keeps us waiting too.
            ours.discard(lease.nonce)
            log.warning("retrying", run=str(self.dest), cause=error.cause)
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
            self._branch.update(ledger.for_the_branch(), taken, guard)
        except Damaged as damage:
            log.warning("could not fill the verified branch", run=str(self.dest), cause=str(damage))
        except Unreachable:
            raise
        except Error as refusal:
            return refusal
        return None

    def _release(self, lease: Lease) -> None:
        assert self._record
        self._commit(lease.release_title, self._record.replace(nonce=""), self._unlisted, {}, (), {})


def _is_below_one(prefix: str, folders: Collection[str]) -> bool:
    return prefix in folders or any(prefix.startswith(f"{folder}/") for folder in folders)
