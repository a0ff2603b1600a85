"""`receipt`: a run's full record as plain data, from its destination alone."""

import contextlib
import json
import re
from dataclasses import asdict
from typing import Any

from ckptsync.model.entry import Entry
from ckptsync.model.manifest import MAY_BE_WEIGHTS, Manifest
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import Verdict
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.run import Run

_TRAINERS_RECORDS = ("manifest.json", "meta.json", "state.json", "config.json")
_ABOUT_THE_JOB = re.compile(r"git|commit|slurm|job|cluster|run_(id|name|history)|packages|python|provenance")


def receipt(run: Run) -> dict[str, Any]:
    ledger, listed = run.refresh(), selection.listed(run)
    final, verified = ledger.newest_good(), ledger.newest_verified()
    revision = verified and run.journal.revision(verified)
    return {
        "format": ledger.format,
        "dest": str(run.dest),
        "revision": run.journal.head(),
        "steps": sorted({entry.step for entry in listed if entry.good and entry.step is not None}),
        "final": final and _final(run, final),
        "verified": verified
        and {"name": verified.name, "digest": verified.digest}
        | {"branch": run.dest.branch if revision else None, "revision": revision},
        "started_from": ledger.started_from,
        "segments": [ledger.segments[key].as_json() for key in sorted(ledger.segments)],
        "labels": ledger.labels,
        "rules": ledger.rules.as_json(),
        "attached": {name: file.as_json() for name, file in ledger.attached.items()},
        "checkpoints": [
            asdict(row) | _details(run, e)
            for e, row in zip(listed, rows.checkpoints(run.dest, ledger, listed), strict=True)
        ],
    }


def _details(run: Run, entry: Entry) -> dict[str, Any]:
    manifest = run.store.manifest(entry)
    verdict = None if entry.status == "pending" else run.store.document(Verdict, entry.verdict_path)
    tensors = verdict and verdict.scan.tensors
    return {
        "tensors": tensors,
        "payloads": {name: payload.as_json() for name, payload in manifest.payloads.items()},
        "slimmed_away": {name: {"bytes": p.bytes, "sha256": p.sha256} for name, p in (manifest.slimmed or {}).items()},
        "verdict": verdict and verdict.as_json(),
    }


def _final(run: Run, entry: Entry) -> dict[str, Any]:
    manifest = run.store.manifest(entry)
    weights = {name: file.sha256 for name, file in manifest.files_with(*MAY_BE_WEIGHTS).items()}
    stated = _stated_by_trainer(run, manifest)
    return {"name": entry.name, "step": entry.step, "digest": entry.digest, "weights": weights, "trainer_says": stated}


def _stated_by_trainer(run: Run, manifest: Manifest) -> dict[str, Any]:
    """What the trainer's own files say about the job, by file."""
    stated = {}
    for name in _TRAINERS_RECORDS:
        with contextlib.suppress(Damaged, ValueError, AttributeError, RecursionError):
            if name in manifest.payloads and manifest.payloads[name].bytes < 1_000_000:
                data = run.store.fetch(manifest.path_of(name), manifest.payloads[name].sha256)
                fields = json.loads(data, parse_constant=lambda _: None)
                stated[name] = {
                    key: value for key, value in fields.items() if _ABOUT_THE_JOB.match(key) or "version" in key
                }
    return {name: facts for name, facts in stated.items() if facts}
