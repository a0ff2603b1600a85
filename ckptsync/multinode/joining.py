"""Makes a checkpoint of its parts. Whichever node finds the last one on the Hub does it, by server-side copy."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from ckptsync.checks.scan import merge
from ckptsync.errors import BadCheckpoint
from ckptsync.hub import Change
from ckptsync.model.ledger import Entry, Ledger, Part, PartManifest, newest_first
from ckptsync.model.manifest import Payload, digest
from ckptsync.model.record import Damaged
from ckptsync.sync import judging, pruning
from ckptsync.sync.fetching import BadCopy
from ckptsync.sync.parts import abandoned, awaited_nodes, combined, forward_pass, saves, trouble, union
from ckptsync.sync.readback import Proof
from ckptsync.sync.run import Run
from ckptsync.sync.sending import Sender, find_twin, new_manifest


class Joiner:
    def __init__(self, run: Run, sender: Sender) -> None:
        assert run.settings.node
        self._run, self._sender, self._nodes = run, sender, run.settings.node.of
        self._warned: set[tuple[str, str]] = set()
        self.problems: dict[str, BadCheckpoint] = {}
        """By the checkpoint's name."""

    def join(self) -> Entry | None:
        """Publishes the checkpoints that have all their parts, and returns the newest."""
        run, problems, held = self._run, {}, set()
        joined: list[Entry] = []
        refused: set[str] = set()
        # The oldest first, so that a join knows which earlier parts will never make a checkpoint.
        for group in sorted(saves(run.ledger.parts.values()), key=lambda g: min(part.saved_at for part in g.values())):
            parts = [group[node] for node in sorted(group)]
            name = parts[0].name
            try:
                if not awaited_nodes(group):
                    joined += filter(None, [self._join(parts, refused)])
                elif reason := trouble(group, run.ledger):
                    held.add((name, reason))
            except BadCheckpoint as problem:
                refused.update(part.id for part in parts)
                # What a job of another size left behind is no fault of this one.
                if parts[0].nodes == self._nodes:
                    problems[name] = problem
        # A later join may have cleared some away.
        left = {part.name for part in run.ledger.parts.values()}
        problems = {name: problem for name, problem in problems.items() if name in left}
        held = {(name, reason) for name, reason in held if name in left}
        for name in problems.keys() - self.problems.keys():
            run.log.error("stuck", checkpoint=name, cause=str(problems[name]))
        for name, reason in sorted(held - self._warned):
            run.log.warning("held back", checkpoint=name, reason=reason)
        self.problems, self._warned = problems, held
        return next(iter(newest_first(joined)), None)

    def _join(self, parts: Sequence[Part], refused: Collection[str]) -> Entry | None:
        run, name = self._run, parts[0].name
        try:
            manifests = [run.store.document(PartManifest, f"{part.folder}.json") for part in parts]
            payloads, origins = union(parts, manifests)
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
        save, identity = combined(parts), digest(payloads)
        forward, verdicts = forward_pass(parts, manifests), []

        def edit(ledger: Ledger) -> Change | None:
            if any(part.id not in ledger.parts for part in parts):
                return None
            remove: dict[str, Payload | None] = {}
            for part, manifest in (
                *zip(parts, manifests, strict=True),
                *((p, None) for p in abandoned(ledger, parts, refused)),
            ):
                ledger, staged = pruning.without_part(run.store, ledger, part, manifest)
                remove |= staged
            if twin := find_twin(ledger, save, identity):
                ledger = ledger.with_entries(twin.replace(stat_hashes=(*twin.stat_hashes, *save.stat_hashes)))
                return Change("Drop parts that were stored before", ledger, remove=remove)
            whole = new_manifest(run, ledger, save, payloads).replace(parts=tuple(m.held for m in manifests))
            change = self._sender.publication(ledger, whole, contents)
            entry = change.ledger.checkpoints[whole.folder]
            backlog = (entry.replace(name=n, order=s.order, metrics=s.metrics, mark=None) for n, s in ledger.scores.items())
            verdict = judging.verdict_on(
                entry, ledger, proof.record, (scan, forward or judging.NOT_WHOLE_HERE), backlog
            )
            verdicts.append(verdict)
            checked_with = judging.options_id(run.settings) if forward and not forward.retry else None
            entry = entry.with_verdict(verdict).replace(checked_with=checked_with)
            put = {**change.put, entry.verdict_path: verdict.encode()}
            return Change(change.title, change.ledger.with_entries(entry), put, remove)

        entry = find_twin(run.update(edit), save, identity)
        if entry and verdicts:
            judging.announce(run, entry, verdicts[-1])
        pruning.prune(run)
        return entry
