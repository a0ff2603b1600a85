"""Makes a checkpoint of its parts by server-side copy, and removes those that will never make one.

Whoever finds them in the store does it.
"""

import contextlib
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptsync.checks.scan import is_needed_for_merge, merge
from ckptsync.config import tuning
from ckptsync.errors import BadCheckpoint
from ckptsync.model import lines, retention
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.manifest import Payload, Save, digest, objects_of
from ckptsync.model.part import PARTS, Part, PartManifest
from ckptsync.model.record import Damaged, fingerprint
from ckptsync.model.verdict import ReadBack, Scan, Verdict
from ckptsync.multinode.parts import (
    abandoned,
    combined,
    complete_saves,
    forward_pass,
    known_step,
    roles_in,
    union,
    with_metric,
    with_one_line,
)
from ckptsync.run import Run, Task, upload, verdicts
from ckptsync.run.comparing import Backlog
from ckptsync.run.download import BadCopy
from ckptsync.run.readback import Proof
from ckptsync.run.verdicts import Findings, options_id
from ckptsync.store.backend import WritableBackend
from ckptsync.store.failures import Missing
from ckptsync.store.journal import Change, Claim
from ckptsync.store.store import Store
from ckptsync.util import scratch


def unjoined(run: Run) -> list[Entry]:
    """Returns an entry for each checkpoint that is stored in full and only waits for its join, newest first."""
    entries: list[Entry] = []
    for parts in complete_saves(run.ledger):
        try:
            with contextlib.suppress(Damaged):
                union(parts, _manifests(run, parts))
        except BadCheckpoint:
            continue
        totals = {"bytes": sum(part.bytes for part in parts), "files": sum(part.files for part in parts)}
        save = combined(parts) if len({part.stat_hash for part in parts}) == 1 else combined(parts).replace(**totals)
        reason = "all its parts are there, and `pull`, `prune` or `push` joins them"
        entries.append(Unsent(**save.save_fields(), folder=parts[0].folder, reason=reason))
    return lines.newest_first(entries)


def join_all(
    run: Run, task: Task, starts: Sequence[Segment] = (), *, checked_here: bool = False
) -> list[tuple[Part, BadCheckpoint]]:
    """Publishes each checkpoint that has all its parts. Returns a part of each that was refused, with the reason.

    `checked_here` means that this process is one of the nodes, so the parts were checked with its settings.
    """
    refusals: list[tuple[Part, BadCheckpoint]] = []
    refused: set[str] = set()
    # The oldest first, so that a join knows which earlier parts will never make a checkpoint.
    for parts in complete_saves(run.ledger):
        try:
            _join(run, task, parts, refused, starts, options_id(run.settings) if checked_here else None)
        except BadCheckpoint as problem:
            # Another writer may have joined them, and removed the parts that were being read.
            if not isinstance(problem, Damaged) or parts[0].id in run.refresh().parts:
                refusals.append((parts[0], problem))
                refused.update(part.id for part in parts)
        finally:
            task.progress(None)
    return [(part, problem) for part, problem in refusals if part.id in run.ledger.parts]


def _join(
    run: Run,
    task: Task,
    parts: Sequence[Part],
    refused: Collection[str],
    starts: Sequence[Segment],
    options: str | None,
) -> None:
    manifests, save = _manifests(run, parts), combined(parts)
    payloads, origins = union(parts, manifests)
    claim = None
    if run.backend.needs_paths and not upload.find_twin(run.ledger, save, digest(payloads)):
        claim, payloads = _gathered(run, save, payloads, origins)
        origins = {path: f"{claim.folder}/{path}" for path in payloads}
    read_back = _read_back(run, task, save.name, manifests, {origins[path]: p for path, p in payloads.items()})
    contents = {path: run.store.carry(origins[path], payload) for path, payload in payloads.items()}
    forward = forward_pass(parts, manifests)
    findings = Findings(_merged_scan(run, manifests, payloads, origins), forward)
    verdict = _verdict(run, task, save, digest(payloads), read_back, findings, manifests)

    def edit(ledger: Ledger) -> Change | None:
        if any(part.id not in ledger.parts for part in parts):
            return None
        gone = [*parts, *abandoned(ledger, parts, refused)]
        removal = without(run.store, Change("Drop parts that were stored before", ledger), gone, manifests)
        ledger = with_one_line(removal.ledger, parts, save.line)
        if twin := upload.find_twin(ledger, save, digest(payloads)):
            twin = twin.replace(stat_hashes=(*twin.stat_hashes, *save.stat_hashes))
            return Change(removal.title, ledger.with_entries(twin), remove=removal.remove)
        folder = claim.folder if claim and claim.folder not in ledger.checkpoints else None
        manifest = upload.new_manifest(run, ledger, save, payloads, roles_in(manifests), folder)
        was_searched = all(part.was_searched for part in manifests) or None
        manifest = manifest.replace(parts=tuple(part.held for part in manifests), was_searched=was_searched)
        change = upload.listing(run, ledger, manifest, contents, starts)
        entry = change.ledger.checkpoints[manifest.folder]
        entry = entry.replace(checked_with=options if forward and not forward.retry else None)
        return verdicts.with_verdict(
            run, Change(change.title, change.ledger, change.put, removal.remove), entry, verdict
        )

    run.update(edit)


def _gathered(
    run: Run, save: Save, payloads: Mapping[str, Payload], origins: Mapping[str, str]
) -> tuple[Claim, dict[str, Payload]]:
    """Copies the parts' files into the checkpoint's folder. Any other joiner puts the same bytes in the same one."""
    backend, folder = run.backend, upload.free_folder(run, run.ledger, save, digest(payloads))
    assert isinstance(backend, WritableBackend)
    claim = run.journal.claim(
        folder, {p.stored_name(name): p.stored.bytes for name, p in payloads.items()}, shared=True
    )

    def copy(name: str, payload: Payload) -> Payload:
        try:
            stored = backend.copy(
                payload.stored_name(origins[name]), payload.stored, payload.stored_name(f"{folder}/{name}")
            )
        except Missing:
            raise BadCopy(save.name, name) from None
        return payload.replace(pack=stored) if payload.pack else stored

    with ThreadPoolExecutor(4) as pool:
        return claim, dict(zip(payloads, pool.map(copy, payloads, payloads.values()), strict=True))


def _verdict(
    run: Run,
    task: Task,
    save: Save,
    identity: str,
    read_back: ReadBack,
    findings: Findings,
    manifests: Sequence[PartManifest],
) -> Verdict:
    entry = Unsent(**save.save_fields(), folder="joined", digest=identity)
    scores = run.ledger.scores.items()
    scored = [entry.replace(name=n, folder=fingerprint(n), order=s.order, metrics=s.metrics) for n, s in scores]
    # The one that goes furthest back names the last checkpoint whose parts were all good.
    found = [manifest.ruin for manifest in manifests if manifest.ruin]
    ruin = min(found, key=lambda health: (health.outcome != "ruined", health.last_good or ()), default=None)
    return verdicts.verdict_on(run, task, entry, read_back, findings, Backlog(scored), ruin)


def _manifests(run: Run, parts: Sequence[Part]) -> list[PartManifest]:
    return [run.store.document(PartManifest, part.manifest_path) for part in parts]


def _read_back(
    run: Run, task: Task, name: str, manifests: Sequence[PartManifest], staged: Mapping[str, Payload]
) -> ReadBack:
    """Reads the files that their own nodes had not proved. `staged` has every file, by its stored path."""
    proof = Proof(run, task, name, None)
    for manifest in manifests:
        for path in manifest.proved:
            proof.accept(manifest.payloads[path], sampled=manifest.sampled)
    # A base may have been found damaged since a node relied on it.
    unproved = {path: payload for path, payload in staged.items() if payload.base or not proof.has(payload)}
    if bad := proof.finish("", unproved):
        raise BadCopy(name, bad[0].removeprefix(f"{PARTS}/"))
    return proof.record


def _merged_scan(
    run: Run, manifests: Sequence[PartManifest], payloads: Mapping[str, Payload], origins: Mapping[str, str]
) -> Scan:
    """Fetches DCP's `.metadata` and any index, which name the tensors that other nodes have scanned."""
    with scratch.small_folder() as folder:
        for path in filter(is_needed_for_merge, payloads):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(run.store.fetch(origins[path], payloads[path].sha256, 2 * 10**9))
        return merge([manifest.scan for manifest in manifests], folder)


def stale(ledger: Ledger, now: float) -> list[Part]:
    """Age alone does not condemn a save that has all its parts: its join may only have met a full quota."""
    too_old, complete = now - tuning.seconds("abandon"), {part.id for save in complete_saves(ledger) for part in save}
    return [
        p for p in ledger.parts.values() if (p.stored_at < too_old and p.id not in complete) or _is_outrun(p, ledger)
    ]


def remove_stale(run: Run) -> None:
    """Unlists them. The prune that follows frees their storage."""

    def edit(ledger: Ledger) -> Change | None:
        doomed = stale(ledger, run.backend.now())
        return without(run.store, Change("Remove stale parts", ledger), doomed) if doomed else None

    if stale(run.ledger, run.backend.now()):
        run.update(edit)


def without(store: Store, change: Change, parts: Iterable[Part], manifests: Iterable[PartManifest] = ()) -> Change:
    """Returns the change extended by the removal of these parts. `manifests` may have those of the first few."""
    ledger, remove, known = change.ledger, dict(change.remove), iter(manifests)
    for part in parts:
        ledger = ledger.without_part(part, time.time())
        remove |= _paths(store, part, next(known, None))
    return Change(change.title, ledger, change.put, remove)


def _paths(store: Store, part: Part, manifest: PartManifest | None) -> dict[str, Payload | None]:
    paths: dict[str, Payload | None] = {part.manifest_path: None}
    try:
        manifest = manifest or store.document(PartManifest, part.manifest_path)
        paths |= objects_of(part.folder, manifest.payloads)
    except Damaged:
        # Unlike a checkpoint's folder, this one holds nothing but ours.
        for path, stored in store.backend.list(part.folder).items():
            paths[path] = Payload(bytes=stored.bytes, sha256=stored.sha256) if stored.sha256 else None
    return paths


def _is_outrun(part: Part, ledger: Ledger) -> bool:
    """Whether its checkpoint would be removed as soon as it was joined."""
    newest = ledger.newest_good()
    scored = with_metric(part, ledger) if ledger.rules.keep_best else part
    # A node that knows no step cannot place its part in the run's order.
    if not (newest and scored) or known_step(part) is None or part.saved_at >= newest.saved_at:
        return False
    joined = Unsent(**scored.save_fields(), folder=part.folder, resumable=part.has_optimizer or newest.has_optimizer)
    return part.folder not in retention.kept([*ledger.listed(), joined], ledger.rules)
