"""Attached files: logs and launch records, which ride along with a checkpoint's commit."""

import contextlib
import tempfile
import time
from pathlib import Path

from ckptsync.hub import Change
from ckptsync.model.ledger import Ledger, Written
from ckptsync.model.manifest import Payload, carried
from ckptsync.source import Source, metrics
from ckptsync.source.attachments import snapshot
from ckptsync.sync import fetching
from ckptsync.sync.run import Run


def rescored(source: Source, ledger: Ledger) -> Ledger:
    """An evaluation can reach the log after its checkpoint was sent, and must count before that is pruned."""
    metric, listed = ledger.rules.metric, ledger.listed()
    lacking = [
        (entry, entry.step)
        for entry in (listed if metric else ())
        if metric not in entry.metrics and entry.step is not None and entry.order[0] == listed[0].order[0]
    ]
    logs = source.logs_of({entry.name for entry, _ in lacking}, source.attachments().values()) if lacking else {}
    logged = {files: metrics.in_logs(files, {step for _, step in lacking}) for files in set(logs.values())}
    scored = [
        entry.replace(metrics=metrics.worth_storing(entry.metrics | found, metric))
        for entry, step in lacking
        if metric in (found := logged[logs[entry.name]].get(step, {}))
    ]
    return ledger.with_entries(*scored)


class Attachments:
    """Uploads, as it is made, a snapshot of each attached file that has changed."""

    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._payloads: dict[str, Payload] = {}
        self._put: dict[str, Payload | bytes] = {}
        # Every node of a job may have a log of the same name.
        if not (run.settings.attach and run.settings.leads):
            return
        with tempfile.TemporaryDirectory(prefix="ckptsync-") as scratch:
            copies = {}
            for number, (name, path) in enumerate(source.attachments().items()):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    snapshot(path, copy := Path(scratch, str(number)))
                    unchanged = (stored := run.ledger.attached.get(name)) and fetching.matches(copy, stored)
                    if not unchanged and not source.is_secret(copy, name, limit=float("inf")):
                        copies[name] = copy
            self._payloads = run.store.upload(copies) if copies else {}
            self._put = {name: carried(copies[name], p) for name, p in self._payloads.items()}

    def added_to(self, change: Change) -> Change:
        attached = dict(change.ledger.attached)
        put, remove = dict(change.put), dict(change.remove)
        there = self._run.store.stat(self._put)
        for name, payload in self._payloads.items():
            earlier = attached.get(name)
            ours = earlier and (name not in there or there[name].is_copy_of(earlier) or self._run.store.was_interrupted)
            taken = name in there and not ours and not there[name].is_copy_of(payload)
            if taken or name.partition("/")[0] in change.ledger.checkpoints:
                self._source.note(f"{name} is not attached, since the Hub has another file at that path")
            elif not earlier or earlier.sha256 != payload.sha256:
                put[name] = self._put[name]
                attached[name] = Written(**payload.model_dump(), written_at=time.time())
                if earlier and not earlier.git_blob:
                    remove[name] = earlier
        return Change(change.title, change.ledger.replace(attached=attached), put, remove)
