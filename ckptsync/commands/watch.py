"""`ckptsync.watch`: a daemon for a training loop in this very process, as in a notebook.

The daemon is a process in a session of its own. So a notebook's Stop button, which interrupts the kernel's whole
process group, does not reach it, and it can send the last save after the kernel has gone.
"""

import atexit
import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
from typing import Any, Self

from ckptsync.commands.status import as_json
from ckptsync.config import Config
from ckptsync.errors import Error, UsageError
from ckptsync.report import status
from ckptsync.store import hub
from ckptsync.util.log import log

_running: dict[tuple[str, str], "Watching"] = {}


class Watching:
    """A daemon that sends one run's checkpoints as they are saved. As a context manager, it stops with the block."""

    def __init__(self, config: Config) -> None:
        [run] = config.runs
        self._key, self._owner, self._is_stopping = (str(run.dest), str(run.source)), os.getpid(), False
        # A cell is often run again.
        if earlier := _running.get(self._key):
            earlier.stop()
        # Colab hands its token to the kernel alone.
        token = hub.current_token() if "google.colab" in sys.modules else None
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ckptsync.daemon"],
            env=os.environ | ({"HF_TOKEN": token} if token else {}),
            start_new_session=True,
            bufsize=0,
            **pipes,
        )
        self._last_words = "it gave no reason"
        self._reader = threading.Thread(target=self._pass_on_its_log, daemon=True)
        self._reader.start()
        self._say(pickle.dumps(config))
        assert self._process.stdout
        if not self._process.stdout.readline():
            self._reader.join()
            kind = UsageError if self._process.wait() == UsageError.exit_code else Error
            raise kind(f"The daemon could not start: {self._last_words}")
        _running[self._key] = self

    def status(self) -> dict[str, Any]:
        """How the run stands, as one row of `ckptsync.status()`."""
        ours = (run for run in status.read_all() if (run.dest, run.source) == self._key)
        return as_json(next(ours, status.RunStatus(*self._key)))

    def stop(self) -> dict[str, Any]:
        """Sends and checks what is left, and returns the status. If the wait is interrupted, the daemon goes on."""
        return self._stop(b"finished\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # After an error, the newest save may have been cut short.
        self._stop(b"failed\n" if error else b"finished\n")

    def _stop(self, ending: bytes) -> dict[str, Any]:
        if os.getpid() == self._owner:
            if not self._is_stopping:
                self._is_stopping = True
                self._say(ending)
            self._reader.join()
            if _running.get(self._key) is self:
                del _running[self._key]
        return self.status()

    def _say(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(data)

    def _pass_on_its_log(self) -> None:
        """Unless logging is set up otherwise, Python prints warnings and errors, and a notebook shows those."""
        assert self._process.stderr
        with open(self._process.stderr.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                try:
                    fields = json.loads(line)
                    level, event, _ = fields.pop("level"), fields.pop("event"), fields.pop("timestamp")
                except (ValueError, KeyError, AttributeError, TypeError):
                    self._last_words = line.strip() or self._last_words
                    continue
                self._last_words = fields.get("cause", self._last_words)
                getattr(log, level)(event, **fields)
        code = self._process.wait()
        if code < 0 or (not self._is_stopping and _running.get(self._key) is self):
            log.error("the daemon has ended", run=self._key[0], cause=f"exit {code}; call ckptsync.watch again")


@atexit.register
def _stop_all() -> None:
    for watching in list(_running.values()):
        watching.__exit__(SystemExit)
