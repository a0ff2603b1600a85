"""`--on-good` and `--on-bad`: run the user's command for what this process finds. Nothing waits for it."""

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Literal

from ckptsync.errors import Cancelled, Error, NeedsPerson, explained
from ckptsync.model.entry import Entry
from ckptsync.run import Run, Task, download
from ckptsync.run.events import Event, Judged, WentBad
from ckptsync.source.candidate import Files
from ckptsync.source.spool import Spool
from ckptsync.util import text
from ckptsync.util.threads import in_background


class UserCommand:
    """One command runs at a time, in the order of the verdicts. Any thread may use it.

    `copies_of` returns a checkpoint's files in the trainer's folder and those to link to.
    `wake` is called when a command has ended.
    """

    def __init__(
        self,
        flag: Literal["on-good", "on-bad"],
        run: Run,
        spool: Spool,
        copies_of: Callable[[Entry], tuple[Files | None, Files | None]],
        wake: Callable[[], None],
    ) -> None:
        self._run, self._spool, self._copies_of, self._wake = run, spool, copies_of, wake
        self._flag, self._command = flag, run.settings.on_good if flag == "on-good" else run.settings.on_bad
        self._task, self._lock = Task(), threading.Lock()
        self._last: Future[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._last and not self._last.done())

    def on_event(self, event: Event) -> None:
        """Runs on the thread of the job, which still has its pin."""
        is_good = isinstance(event, Judged) and event.is_newly_good
        if not (self._command and (is_good if self._flag == "on-good" else isinstance(event, WentBad))):
            return
        entry, (own, pinned) = event.entry, self._copies_of(event.entry)
        linked = pinned and self._spool.has_room(0) and self._spool.link(_pin_name(entry), pinned)
        with self._lock:
            before = self._last
            self._last = in_background(lambda: self._in_turn(before, entry, own, linked or None))
            self._last.add_done_callback(lambda _: self._wake())

    def close(self) -> None:
        self._task.stop()
        wait(filter(None, [self._last]), 1)

    def _in_turn(self, before: Future[None] | None, entry: Entry, own: Files | None, linked: Files | None) -> None:
        wait(filter(None, [before]))
        try:
            own = own if own and own.is_unchanged() else None
            safe = linked if linked and linked.is_unchanged() else own
            pin = _path_of(safe) if safe else self._fetched(entry) if entry.good else ""
            problem = self._call(entry, _path_of(own) if own else pin, pin)
        except Cancelled:
            problem = "ckptsync was stopped first"
        except (Error, OSError) as error:
            is_a_bare_script = getattr(error, "errno", None) == errno.ENOEXEC
            problem = (
                "it cannot be started; begin the script with #!/bin/sh" if is_a_bare_script else str(explained(error))
            )
        finally:
            self._spool.release(_pin_name(entry))
        if problem:
            self._run.log.warning(f"{self._flag} failed", checkpoint=entry.name, cause=problem)
        else:
            self._run.log.info(f"{self._flag} done", checkpoint=entry.name)

    def _fetched(self, entry: Entry) -> Path:
        if not self._spool.has_room(entry.bytes):
            raise NeedsPerson("It is not on this disk, and the spool has no room for it; see --spool-max.")
        (folder := self._spool.scratch(_pin_name(entry)) / "files").mkdir()
        payloads = self._run.store.manifest(entry).payloads
        download.fetch(self._run, self._task, entry, payloads, folder)
        return folder / next(iter(payloads)) if len(payloads) == 1 else folder

    def _call(self, entry: Entry, path: Path | str, pin: Path | str) -> str | None:
        """Returns what went wrong, if anything did."""
        settings = self._run.settings
        facts = {"DEST": settings.dest, "NAME": entry.name, "STEP": "" if entry.step is None else entry.step}
        facts |= {"STATUS": entry.status, "PATH": path, "PIN": pin, "REASON": entry.reason or ""}
        environment = {name: value for name, value in os.environ.items() if name != "CKPTSYNC_WEBHOOK"}
        environment |= {f"CKPTSYNC_{name}": str(value) for name, value in facts.items()}
        deadline = time.monotonic() + settings.on_good_timeout
        self._task.sleep(0)
        with _started(shlex.split(self._command or ""), environment) as process:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    return f"it ran for {text.duration(settings.on_good_timeout)}; raise --on-good-timeout"
                self._task.sleep(0.1)
        return f"it exited with {process.returncode}" if process.returncode else None


@contextlib.contextmanager
def _started(command: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to stderr, since stdout has the result. If it still runs at the end, all its processes go."""
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _pin_name(entry: Entry) -> str:
    return f"on-{'good' if entry.good else 'bad'}-{entry.folder}"


def _path_of(files: Files) -> Path:
    """As a loader gets it: the folder, or the file if there is only one."""
    return files.path(next(iter(files.stats))) if len(files.stats) == 1 else files.folder
