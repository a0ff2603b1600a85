"""Attached files: logs and launch records, which ride along with a checkpoint's commit."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Self

from ckptsync.model.ledger import Ledger, Written
from ckptsync.model.manifest import Payload, carried
from ckptsync.run import Run, Task, download, screening, upload
from ckptsync.source import attachments
from ckptsync.source.notes import Notes
from ckptsync.store.journal import Change
from ckptsync.store.transfers import Control
from ckptsync.util import scratch

_LARGEST_BLOB = 256_000
"""A larger file goes over Xet, which sends only what was added to it."""


class Attachments:
    """The attached files that have changed, for one commit. Making this copies and uploads them."""

    def __init__(self, run: Run, task: Task, notes: Notes, files: Mapping[str, Path], outside: Collection[str]) -> None:
        """`outside` has the names of those that did not lie in the source."""
        self._run, self._notes, self._outside = run, notes, outside
        self._uploads = self._upload(task, files) if files else {}

    @classmethod
    def of_the_source(cls, run: Run, task: Task, notes: Notes) -> Self:
        settings = run.settings
        # Every node of a job may have a log of the same name.
        if not (settings.source and settings.attach and settings.leads):
            return cls(run, task, notes, {}, ())
        files, root = attachments.find(settings.source, settings.attach).files, settings.source.resolve()
        return cls(run, task, notes, files, {name for name, path in files.items() if not path.is_relative_to(root)})

    def edit(self, ledger: Ledger) -> Change | None:
        """For a commit of their own."""
        change = self.added_to(Change("Update attached files", ledger))
        return change if change.put else None

    def added_to(self, change: Change) -> Change:
        """Returns the change extended by the files, less those whose stored paths are someone else's."""
        attached = dict(change.ledger.attached)
        put, remove = dict(change.put), dict(change.remove)
        there = self._run.journal.stat_as_read(self._uploads)
        unchanged = self._run.store.holding({name: attached[name] for name in there.keys() & attached.keys()}, there)
        for name, (payload, content) in self._uploads.items():
            earlier = attached.get(name)
            ours = earlier and (name not in there or name in unchanged or self._run.journal.was_interrupted)
            taken = name in there and not ours and not self._run.store.holding({name: payload}, there)
            if taken or name.partition("/")[0] in change.ledger.checkpoints:
                self._notes.add(f"{name} is not attached, since {self._run.dest} has another file at that path")
            elif not earlier or earlier.sha256 != payload.sha256:
                put[name] = content
                attached[name] = Written(
                    **payload.model_dump(), written_at=time.time(), is_from_outside=name in self._outside
                )
                if earlier and not earlier.git_blob:
                    remove[name] = earlier
        return Change(change.title, change.ledger.replace(attached=attached), put, remove)

    def _upload(self, task: Task, files: Mapping[str, Path]) -> dict[str, tuple[Payload, Payload | bytes]]:
        run, copies = self._run, {}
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
            if not copies:
                return {}
            self._claim = run.journal.claim(
                upload.staging_folder(), {name: _size(copy) for name, copy in copies.items()}
            )
            payloads = run.backend.upload(copies, self._claim.folder, Control(task.cancel), largest_blob=_LARGEST_BLOB)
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
