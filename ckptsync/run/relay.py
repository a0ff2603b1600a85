"""Moves stored objects from one run's destination to another's, with no large file on this machine's disk."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from pathlib import Path

from ckptsync.model.entry import Entry
from ckptsync.model.manifest import PACK, Payload, carried
from ckptsync.run import download
from ckptsync.run.download import BadCopy
from ckptsync.run.run import Run, Task
from ckptsync.store.backend import LARGEST_BLOB
from ckptsync.store.failures import Transient
from ckptsync.store.transfers import Control, Piped, Wanted
from ckptsync.util.threads import in_background

_BATCH = 32_000_000

Sent = dict[str, tuple[Payload, Payload | bytes]]
"""By path, each object as the target has it, and what a change must put there."""


def relay(
    origin: Run, target: Run, task: Task, entry: Entry, objects: Mapping[str, tuple[str, Payload]], *, afresh: bool
) -> Sent:
    """`objects` has, by its path at the target, each one's path and payload at the origin. Raises `BadCopy`.

    A file whose payload names a pack arrives unpacked.
    """
    can_stream = target.backend.transfers.can_stream()
    piped = {path for path, (_, p) in objects.items() if can_stream and p.bytes > LARGEST_BLOB and not p.pack}
    total, sent = sum(payload.bytes for _, payload in objects.values()), Sent()
    control = task.begin("sending", entry.name, total)

    def onward() -> Control:
        before = sum(payload.bytes for payload, _ in sent.values())
        return Control(control.cancel, lambda done: control.meter(before + done))

    by_origin = {at: path for path, (at, _) in objects.items() if path not in piped}
    for folder, batch in on_disk(
        origin, Task(cancel=task.cancel), entry, {at: objects[p][1] for at, p in by_origin.items()}
    ):
        files = {by_origin[at]: folder / at for at in batch}
        # A commit carries its blobs in memory, and a pack is never one.
        may_be_blobs = not any(isinstance(content, bytes) and content for _, content in sent.values())
        for are_packs in (False, True):
            some = {path: file for path, file in files.items() if path.endswith(PACK) is are_packs}
            largest = LARGEST_BLOB if may_be_blobs and not are_packs else 0
            payloads = target.backend.upload(some, "", onward(), afresh=afresh, largest_blob=largest) if some else {}
            sent |= {path: (payload, carried(some[path], payload)) for path, payload in payloads.items()}
    for path in sorted(piped):
        payload = _Pipe(origin, target, entry, *objects[path]).send_to(path, onward(), afresh=afresh)
        sent[path] = payload, payload
    return sent


def on_disk(run: Run, task: Task, entry: Entry, files: Mapping[str, Payload]) -> Iterator[tuple[Path, list[str]]]:
    """Fetches files by their paths in the run, a few small ones or one large one at a time, and checks their hashes."""
    batches: list[list[str]] = []
    room = 0
    for path in sorted(files, key=lambda path: files[path].bytes):
        if not batches or (room := room - files[path].bytes) < 0:
            batches.append([])
            room = _BATCH - files[path].bytes
        batches[-1].append(path)
    if batches:
        with run.scratch_folder() as folder:
            for batch in batches:
                at_the_root = entry.replace(lies_in="")
                download.fetch(run, task, at_the_root, {path: files[path] for path in batch}, folder)
                yield folder, batch


class _Pipe:
    """One object, which one mover fetches while another sends it."""

    def __init__(self, origin: Run, target: Run, entry: Entry, path: str, payload: Payload) -> None:
        self._origin, self._target, self._entry, self._path, self._payload = origin, target, entry, path, payload
        self._bad_reads = 0

    def send_to(self, path: str, control: Control, *, afresh: bool) -> Payload:
        return self._target.backend.retries.retrying(lambda: self._try(path, control, afresh), cancel=control.cancel)

    def _try(self, path: str, control: Control, afresh: bool) -> Payload:
        (reading, writing), payload, stop = os.pipe(), self._payload, threading.Event()
        # The movers open the pipe by these names, which stay ours until that mover is done with it.
        ends = [Path(f"/proc/{os.getpid()}/fd/{end}") for end in (reading, writing)]

        def fetch() -> str | None:
            hashes: dict[str, str] = {}
            try:
                wanted = {self._path: Wanted(payload, pipe=ends[1])}
                self._origin.backend.download("", wanted, hashes.__setitem__, Control(stop))
            finally:
                os.close(writing)
            return hashes.get(self._path)

        fetching = in_background(fetch)
        try:
            sent = self._target.backend.upload({path: Piped(ends[0], payload.bytes)}, "", control, afresh=afresh)[path]
            if sent.sha256 == payload.sha256:
                return sent
            failure: Exception = Transient(f"{path} changed on its way to {self._target.dest}", "try again")
        except Transient as error:
            failure = error
        finally:
            # If the fetch has ended by itself, that is what went wrong.
            has_ended = bool(wait([fetching], 1).done)
            stop.set()
            os.close(reading)
        if has_ended and fetching.result() != payload.sha256:
            self._bad_reads += 1
            if self._bad_reads > 1:
                raise BadCopy(self._entry.name, self._path, payload.sha256)
        raise failure
