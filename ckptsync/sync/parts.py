"""One checkpoint that several nodes send. Each stores its part, and whichever finds the last one there joins them."""

import re
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ckptsync import tuning
from ckptsync.checks.scan import merge
from ckptsync.errors import BadCheckpoint
from ckptsync.hub import Change
from ckptsync.ledger import Entry, Ledger, Part, PartManifest, newest_first, part_id
from ckptsync.manifest import Payload, Save, digest
from ckptsync.record import Damaged
from ckptsync.source import Candidate, names
from ckptsync.source.wholeness import NotWhole, check_union
from ckptsync.sync import judging, pruning
from ckptsync.sync.fetching import BadCopy
from ckptsync.sync.readback import Proof
from ckptsync.sync.run import Run
from ckptsync.sync.sending import Sender, contents_of, ensure_unchanged, find_twin, new_manifest

# How long after one node has finished a save another may begin it. DCP makes its ranks start together.
_GAP, _DCP_GAP = 60, 2


class Mismatch(BadCheckpoint):
    """All the parts are there, and do not make a checkpoint."""


def share(sizes: Mapping[str, int], rank: int, of: int) -> list[str]:
    """The largest file first, each to the node that has least so far."""
    loads, mine = [0] * of, []
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        node = loads.index(min(loads))
        loads[node] += sizes[name] + 1
        if node == rank:
            mine.append(name)
    return mine


def of_one_save(a: Part, b: Part) -> bool:
    if (a.name, a.nodes) != (b.name, b.nodes) or (None not in (a.step, b.step) and a.step != b.step):
        return False
    if a.view == b.view:
        return True
    skew = tuning.seconds("clock_skew")
    gap = _DCP_GAP if a.coordinator or b.coordinator else _GAP
    return all(x.began_at - skew <= min(y.found_at, y.ended_at + gap) for x, y in ((a, b), (b, a)))


def saves(parts: Iterable[Part]) -> list[dict[int, Part]]:
    """The parts by save, and within each by node."""
    groups: list[dict[int, Part]] = []
    for part in sorted(parts, key=lambda part: (not part.coordinator, -part.ended_at, part.id)):
        fitting = (g for g in groups if part.node not in g and all(of_one_save(part, other) for other in g.values()))
        if group := next(fitting, None):
            group[part.node] = part
        else:
            groups.append({part.node: part})
    return groups


def missing_nodes(group: Mapping[int, Part]) -> list[int]:
    return [node for node in range(next(iter(group.values())).nodes) if node not in group]


def waiting(ledger: Ledger) -> list[tuple[str, str]]:
    """Each unfinished checkpoint's name, and what it waits for."""
    rows = []
    for group in saves(ledger.parts.values()):
        name, missing = next(iter(group.values())).name, missing_nodes(group)
        other_save = any(part.name == name and part.node in missing for part in ledger.parts.values())
        nodes = f"node{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
        reason = f"it waits for {nodes}" if missing else "its parts do not make a whole checkpoint"
        rows.append((name, reason + (", whose part is from another save" if other_save else "")))
    return rows


class Joiner:
    def __init__(self, run: Run, sender: Sender) -> None:
        assert run.settings.node
        self._run, self._sender, self._node = run, sender, run.settings.node
        self.mismatches: dict[str, Mismatch] = {}
        """By the checkpoint's name."""

    def send(self, candidate: Candidate, save: Save, backlog: Sequence[str]) -> Entry | None:
        """Stores this node's part. Returns the checkpoint if that completed it."""
        only_share = candidate.whole and self._node.of > 1 and not self._must_send_all(candidate, wait=False)
        if only_share:
            self._store(candidate, save, share(_sizes(candidate), *self._node), backlog)
        if not only_share or self._must_send_all(candidate, wait=True):
            self._store(candidate, save, list(candidate.files), backlog)
        # Of two nodes that write at once and then read, at least one sees the other.
        self._run.refresh()
        return self.join()

    def join(self) -> Entry | None:
        """Publishes the checkpoints that have all their parts, and returns the newest."""
        joined, mismatches = [], {}
        for group in saves(self._run.ledger.parts.values()):
            parts = [group[node] for node in sorted(group)]
            covered = all(part.whole_view for part in parts) or len({part.view for part in parts}) == 1
            try:
                if covered and not missing_nodes(group) and (entry := self._join(parts)):
                    joined.append(entry)
            except Mismatch as mismatch:
                mismatches[parts[0].name] = mismatch
                if parts[0].name not in self.mismatches:
                    self._run.log.error("stuck", checkpoint=parts[0].name, cause=str(mismatch))
        self.mismatches = mismatches
        return next(iter(newest_first(joined)), None)

    def _must_send_all(self, candidate: Candidate, *, wait: bool) -> bool:
        """A node that sees a whole checkpoint may share its disk with the others, or just hold most of the files."""
        numbered = [n for n in candidate.files if re.search(r"\d\.\w+$|rank", n) and n not in candidate.needs]
        plainly_shared = len(candidate.needs) > 1 and not numbered
        deadline = time.monotonic() + tuning.seconds("peer")
        while True:
            ledger = self._run.ledger
            peers = [p for p in ledger.parts.values() if p.name == candidate.name and p.node != self._node.rank]
            if any(candidate.stamp in entry.stamps for entry in ledger.listed()):
                return False
            if peers or plainly_shared or not wait:
                return bool(peers) and all(peer.view != candidate.stamp for peer in peers)
            if time.monotonic() > deadline:
                return True
            self._run.store.client.sleep(1)
            self._run.refresh()

    def _store(self, candidate: Candidate, save: Save, files: Sequence[str], backlog: Sequence[str]) -> None:
        run = self._run
        whole_view = len(files) == len(candidate.files)
        id = part_id(candidate.stamp, self._node, whole_view=whole_view)
        if id in run.ledger.parts:
            return
        part = Part(
            **{key: getattr(save, key) for key in Save.model_fields},
            id=id,
            stored_at=0,
            node=self._node.rank,
            nodes=self._node.of,
            began_at=candidate.began_at,
            ended_at=candidate.ended_at,
            coordinator=any(name.endswith(".metadata") for name in candidate.files),
            view=candidate.stamp,
            whole_view=whole_view,
            backlog=tuple(backlog[:20]),
        )
        with (
            judging.checking(run, save.name, candidate.folder, files, part=True) as checks,
            Proof(run, save.name, candidate.folder) as proof,
        ):
            for afresh in (False, True):
                payloads = self._sender.upload(candidate, files, proof, afresh=afresh)
                checks.start_now()
                proof.ahead(payloads)
                manifest = PartManifest(
                    payloads=payloads,
                    held=tuple(files),
                    needs=candidate.needs,
                    proved=tuple(name for name, payload in payloads.items() if proof.has(payload)),
                    sampled=proof.record.method == "sampled",
                    scan=checks.result()[0],
                )
                if manifest.scan.outcome == "skipped":
                    raise BadCheckpoint(f"{save.name} could not be scanned ({manifest.scan.reason}); try again.")
                self._publish(part, manifest, contents_of(candidate, payloads), again=afresh)
                bad = proof.finish(part.folder, payloads)
                # Another node may have joined the parts meanwhile, and has then read back what we had not.
                if not bad or id not in run.refresh().parts:
                    break
            else:
                raise BadCopy(save.name, bad[0])
        ensure_unchanged(candidate)
        run.log.info("part stored", checkpoint=save.name, node=str(self._node))

    def _publish(
        self, part: Part, manifest: PartManifest, contents: Mapping[str, Payload | bytes], again: bool
    ) -> None:
        def edit(ledger: Ledger) -> Change | None:
            if (part.id in ledger.parts and not again) or any(part.view in e.stamps for e in ledger.listed()):
                return None
            remove: dict[str, Payload | None] = {}
            for old in ledger.parts.values():
                if (old.name, old.step, old.node) == (part.name, part.step, part.node) and old.id != part.id:
                    ledger, staged = pruning.without_part(self._run.store, ledger, old)
                    remove |= staged
            stored = part.but(stored_at=max(time.time(), ledger.closed_parts.get(part.id, 0) + 1))
            put = {f"{part.folder}/{name}": content for name, content in contents.items()}
            put[f"{part.folder}.json"] = manifest.encode()
            title = f"Add part {part.node} of {part.name[-80:]}"
            return self._sender.with_attachments(
                Change(title, ledger.but(parts=ledger.parts | {part.id: stored}), put, remove)
            )

        self._run.update(edit)

    def _join(self, parts: Sequence[Part]) -> Entry | None:
        run, name = self._run, parts[0].name
        try:
            manifests = [run.store.document(PartManifest, f"{part.folder}.json") for part in parts]
            payloads, origins = _union(parts, manifests)
            with Proof(run, name, None) as proof:
                for manifest in manifests:
                    for path in manifest.proved:
                        proof.accept(manifest.payloads[path], sampled=manifest.sampled)
                unproved = {origins[path]: payload for path, payload in payloads.items() if not proof.has(payload)}
                if bad := proof.finish(".ckptsync/parts", {p.split("/", 2)[2]: v for p, v in unproved.items()}):
                    raise BadCopy(name, bad[0])
            contents = {path: run.store.carry(origins[path], payload) for path, payload in payloads.items()}
            with tempfile.TemporaryDirectory(prefix="ckptsync-") as scratch:
                for path in filter(lambda path: path.endswith(".metadata"), payloads):
                    Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, path).write_bytes(run.store.fetch(origins[path], payloads[path].sha256, 2 * 10**9))
                scan = merge([manifest.scan for manifest in manifests], Path(scratch))
        except Damaged:
            if parts[0].id in run.refresh().parts:
                raise
            return None
        save, identity = _combined(parts), digest(payloads)
        verdicts = []

        def edit(ledger: Ledger) -> Change | None:
            if any(part.id not in ledger.parts for part in parts):
                return None
            remove: dict[str, Payload | None] = {}
            for part, manifest in (
                *zip(parts, manifests, strict=True),
                *((p, None) for p in _abandoned(ledger, parts)),
            ):
                ledger, staged = pruning.without_part(run.store, ledger, part, manifest)
                remove |= staged
            if twin := find_twin(ledger, save, identity):
                ledger = ledger.having(twin.but(stamps=(*twin.stamps, *save.stamps)))
                return Change("Drop parts that were stored before", ledger, remove=remove)
            whole = new_manifest(run, ledger, save, payloads).but(parts=tuple(m.held for m in manifests))
            change = self._sender.publication(ledger, whole, contents)
            entry = change.ledger.checkpoints[whole.folder]
            verdicts.append(verdict := judging.verdict_on(entry, ledger, proof.record, (scan, judging.NOT_WHOLE_HERE)))
            put = {**change.put, entry.verdict_path: verdict.encode()}
            return Change(change.title, change.ledger.having(entry.judged(verdict)), put, remove)

        entry = find_twin(run.update(edit), save, identity)
        if entry and verdicts:
            judging.announce(run, entry, verdicts[-1])
        pruning.prune(run)
        return entry


def _sizes(candidate: Candidate) -> dict[str, int]:
    return {name: file.size for name, file in candidate.files.items()}


def _union(parts: Sequence[Part], manifests: Sequence[PartManifest]) -> tuple[dict[str, Payload], dict[str, str]]:
    """Each file once, and where it is staged."""
    payloads: dict[str, Payload] = {}
    holders: dict[str, Part] = {}
    name = parts[0].name
    for part, manifest in zip(parts, manifests, strict=True):
        for path, payload in manifest.payloads.items():
            if payloads.setdefault(path, payload).sha256 != payload.sha256:
                raise Mismatch(
                    f"Nodes {holders[path].node} and {part.node} have different bytes for {path} in {name}; "
                    "give each node's file its own name, or --exclude it."
                )
            holders.setdefault(path, part)
    needs = {path: size for manifest in manifests for path, size in manifest.needs.items()}
    try:
        if not any(map(names.is_weights, payloads)):
            raise NotWhole("no node has any weights")
        check_union(name, {path: payload.bytes for path, payload in payloads.items()}, needs)
    except NotWhole as reason:
        raise Mismatch(f"The parts of {name} do not make a whole ({reason}); check N in --node K/N.") from None
    return payloads, {path: f"{part.folder}/{path}" for path, part in holders.items()}


def _combined(parts: Sequence[Part]) -> Save:
    # The node that knows the step and the metrics has the trainer's state file.
    lead = max(parts, key=lambda part: (part.step is not None, len(part.metrics), -part.node))
    return Save(**{key: getattr(lead, key) for key in Save.model_fields}).but(
        has_optimizer=any(part.has_optimizer for part in parts),
        stamps=tuple(dict.fromkeys(stamp for part in parts for stamp in part.stamps)),
    )


def _abandoned(ledger: Ledger, finished: Sequence[Part]) -> list[Part]:
    """The parts of earlier saves that wait for a node which has moved on without them."""
    doomed: list[Part] = []
    for group in saves(part for part in ledger.parts.values() if part not in finished):
        first = next(iter(group.values()))
        backlogs = [finished[node].backlog if node < len(finished) else () for node in missing_nodes(group)]
        if first.saved_at < finished[0].saved_at and not (backlogs and all(first.name in b for b in backlogs)):
            doomed += group.values()
    return doomed
