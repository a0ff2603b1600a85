"""Attached files: logs and launch records, which ride along with a checkpoint's commit."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.config import Settings
from ckptsync.model.ledger import Written
from ckptsync.model.manifest import Payload, carried
from ckptsync.run import Run, Task, download, screening
from ckptsync.source import attachments
from ckptsync.source.notes import Notes
from ckptsync.store.hub import Change, Control
from ckptsync.util import scratch

_LARGEST_BLOB = 256_000
"""A larger file goes over Xet, which sends only what was added to it."""


class Attachments:
    """The attached files that have changed, for one commit. Making this copies and uploads them."""

    def __init__(self, run: Run, task: Task, notes: Notes) -> None:
        self._run, self._notes = run, notes
        self._outside: set[str] = set()
        # Every node of a job may have a log of the same name.
        self._uploads = self._upload(task) if run.settings.attach and run.settings.leads else {}

    def added_to(self, change: Change) -> Change:
        """Returns the change extended by the files, less those whose paths on the Hub are someone else's."""
        attached = dict(change.ledger.attached)
        put, remove = dict(change.put), dict(change.remove)
        there = self._run.store.stat_as_read(self._uploads)
        for name, (payload, content) in self._uploads.items():
            earlier = attached.get(name)
            ours = earlier and (name not in there or there[name].is_copy_of(earlier) or self._run.store.was_interrupted)
            taken = name in there and not ours and not there[name].is_copy_of(payload)
            if taken or name.partition("/")[0] in change.ledger.checkpoints:
                self._notes.add(f"{name} is not attached, since the Hub has another file at that path")
            elif not earlier or earlier.sha256 != payload.sha256:
                put[name] = content
                attached[name] = Written(
                    **payload.model_dump(), written_at=time.time(), is_from_outside=name in self._outside
                )
                if earlier and not earlier.git_blob:
                    remove[name] = earlier
        return Change(change.title, change.ledger.replace(attached=attached), put, remove)

    def _upload(self, task: Task) -> dict[str, tuple[Payload, Payload | bytes]]:
        run = self._run
        files, copies = _find(run.settings), {}
        assert run.settings.source
        root = run.settings.source.resolve()
        self._outside = {name for name, path in files.items() if not path.is_relative_to(root)}
        with scratch.small_folder(sum(map(_size, files.values()))) as folder:
            for number, (name, path) in enumerate(files.items()):
                with self._unless_it_fails(name):
                    attachments.snapshot(path, copy := folder / str(number))
                    if (stored := run.ledger.attached.get(name)) and download.matches(copy, stored):
                        continue
                    if secret := screening.forbidden_in(run, copy, name):
                        self._notes.add(screening.left_out(name, secret))
                    else:
                        copies[name] = copy
            payloads = run.store.upload(copies, Control(task.cancel), largest_blob=_LARGEST_BLOB) if copies else {}
            return {name: (payload, carried(copies[name], payload)) for name, payload in payloads.items()}

    @contextlib.contextmanager
    def _unless_it_fails(self, name: str) -> Iterator[None]:
        """No log may hold up a checkpoint."""
        try:
            yield
        except OSError as error:
            self._notes.add(f"{name} could not be copied to be attached ({error.strerror})")


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def _find(settings: Settings) -> dict[str, Path]:
    assert settings.source
    return attachments.find(settings.source, settings.attach).files
