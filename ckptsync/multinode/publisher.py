"""One node's part of a checkpoint: which files those are, and their way to the Hub."""

import re
import time
from collections.abc import Mapping, Sequence

from ckptsync.config import tuning
from ckptsync.errors import BadCheckpoint
from ckptsync.hub import Change
from ckptsync.model.ledger import MAX_BACKLOG, Ledger, Part, PartManifest, part_id
from ckptsync.model.manifest import Payload, Save
from ckptsync.source import Candidate
from ckptsync.sync import judging, pruning
from ckptsync.sync.fetching import BadCopy
from ckptsync.sync.parts import is_namesake, share
from ckptsync.sync.readback import Proof
from ckptsync.sync.run import Run
from ckptsync.sync.sending import Sender, contents_of, ensure_unchanged


class PartSender:
    def __init__(self, run: Run, sender: Sender) -> None:
        assert run.settings.node
        self._run, self._sender, self._node = run, sender, run.settings.node

    def send(self, candidate: Candidate, save: Save, backlog: Sequence[Save]) -> None:
        """`backlog` has the other checkpoints that this node may yet send."""
        only_share = candidate.whole and self._node.of > 1 and not self._must_send_all(candidate, wait=False)
        if only_share:
            sizes = {name: file.size for name, file in candidate.files.items()}
            self._store(candidate, save, share(sizes, *self._node), backlog)
        if not only_share or self._must_send_all(candidate, wait=True):
            self._store(candidate, save, list(candidate.files), backlog)

    def _must_send_all(self, candidate: Candidate, *, wait: bool) -> bool:
        """A node that sees a whole checkpoint may share its disk with the others, or just hold most of the files."""
        numbered = [n for n in candidate.files if re.search(r"\d\.\w+$|rank", n) and n not in candidate.needs]
        plainly_shared = len(candidate.needs) > 1 and not numbered
        deadline = time.monotonic() + tuning.seconds("peer")
        while True:
            ledger = self._run.ledger
            peers = [p for p in ledger.parts.values() if p.name == candidate.name and p.node != self._node.rank]
            if any(candidate.stat_hash in entry.stat_hashes for entry in ledger.listed()):
                return False
            if peers:
                return all(peer.view != candidate.stat_hash for peer in peers)
            # Each disk leaves a stat_hash of its own on a checkpoint.
            if (last := ledger.newest_good()) and len(last.stat_hashes) > 1:
                return True
            if plainly_shared or not wait:
                return False
            if time.monotonic() > deadline:
                return True
            self._run.store.client.sleep(1)
            self._run.refresh()

    def _store(self, candidate: Candidate, save: Save, files: Sequence[str], backlog: Sequence[Save]) -> None:
        run = self._run
        sent_all = len(files) == len(candidate.files)
        id = part_id(candidate.stat_hash, self._node, sent_all=sent_all)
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
            seen_at=candidate.seen_at,
            coordinator=any(name.endswith(".metadata") for name in candidate.files),
            view=candidate.stat_hash,
            sent_all=sent_all,
            backlog=tuple(other.name for other in backlog[:MAX_BACKLOG]),
        )
        # On a shared disk one pass is enough. A loader is not started on what is plainly a piece.
        tries_forward = (sent_all or run.settings.leads) and (candidate.whole or not run.settings.loader)
        model = candidate.files if tries_forward else ()
        with (
            judging.checking(run, save.name, candidate.folder, files, part_of=model) as checks,
            Proof(run, save.name, candidate.folder) as proof,
        ):
            for afresh in (False, True):
                payloads = self._sender.upload(candidate, files, proof, afresh=afresh)
                checks.start_now()
                proof.ahead(payloads)
                scan, forward = checks.result()
                manifest = PartManifest(
                    payloads=payloads,
                    held=tuple(files),
                    needs=candidate.needs,
                    facts=candidate.facts,
                    proved=tuple(name for name, payload in payloads.items() if proof.has(payload)),
                    sampled=proof.record.method == "sampled",
                    scan=scan,
                    forward=forward if model and scan.outcome == "passed" else None,
                    by_loader=bool(run.settings.loader),
                )
                if manifest.scan.outcome == "skipped":
                    raise BadCheckpoint(f"{save.name} could not be scanned ({manifest.scan.reason}); try again.")
                self._publish(part, manifest, contents_of(candidate, payloads), backlog, again=afresh)
                bad = proof.finish(part.folder, payloads)
                # Another node may have joined the parts meanwhile, and has then read back what we had not.
                if not bad or id not in run.refresh().parts:
                    break
            else:
                raise BadCopy(save.name, bad[0])
        ensure_unchanged(candidate)
        run.log.info("part stored", checkpoint=save.name, node=str(self._node))

    def _publish(
        self,
        part: Part,
        manifest: PartManifest,
        contents: Mapping[str, Payload | bytes],
        backlog: Sequence[Save],
        again: bool,
    ) -> None:
        def edit(ledger: Ledger) -> Change | None:
            if (part.id in ledger.parts and not again) or any(part.view in e.stat_hashes for e in ledger.listed()):
                return None
            remove: dict[str, Payload | None] = {}
            for old in ledger.parts.values():
                # A backlog goes newest first, so the part that is there may be the later one.
                if (
                    is_namesake(old, part)
                    and old.node == part.node
                    and old.id != part.id
                    and old.found_at <= part.found_at
                ):
                    ledger, staged = pruning.without_part(self._run.store, ledger, old)
                    remove |= staged
            stored = part.replace(stored_at=max(time.time(), ledger.closed_parts.get(part.id, 0) + 1))
            put = {f"{part.folder}/{name}": content for name, content in contents.items()}
            put[f"{part.folder}.json"] = manifest.encode()
            title = f"Add part {part.node} of {part.name[-80:]}"
            ledger = ledger.replace(parts=ledger.parts | {part.id: stored}).scoring([part, *backlog])
            return self._sender.with_attachments(Change(title, ledger, put, remove))

        self._run.update(edit)
