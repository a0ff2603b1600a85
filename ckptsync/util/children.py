"""Child processes that talk in JSON lines, yield to the trainer, and do not outlive their parent.

A child must exit when its standard input closes. The kernel closes that pipe however the parent dies.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ckptsync.errors import Cancelled
from ckptsync.util import memory

_LINGER_SECONDS = 2
_LOOK_EVERY = 0.05


def leave_sigterm_to_the_parent() -> None:
    """For a child. A scheduler signals every process of a job, and the parent needs this one in its grace time."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


class ChildDied(Exception):
    """The message says how."""


class GaveBackMemory(ChildDied):
    """It was ended, since the trainer might have been otherwise."""


class Child:
    """One process, and the pipes to it. A wait for its answer ends when `cancel` is set."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cancel: threading.Event, nice: int) -> None:
        self.cancel = cancel
        self._unread, self._looked_at = b"", 0.0
        # In memory, since a full disk must not stop a transfer.
        self._stderr = os.fdopen(os.memfd_create("stderr"), "w+b")
        # A session of its own keeps the terminal's Ctrl-C away, so that the parent decides when it ends.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr, env=env, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.set_nice(nice)
        # When memory runs out, the kernel should end this process and not the trainer.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")

    def set_nice(self, nice: int) -> None:
        """Sets its priority, as far as Linux allows: only root may raise that of a process again."""
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self._process.pid, max(nice, os.getpriority(os.PRIO_PROCESS, 0)))
        # Where Linux schedules each session as a group, only the group's niceness counts against other sessions.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/autogroup").write_text(str(nice))

    def send(self, message: object) -> None:
        try:
            self._input.write(json.dumps(message).encode() + b"\n")
            self._input.flush()
        except BrokenPipeError:
            raise self._died() from None

    def receive(self, timeout: float) -> Any:
        """The next message. Raises `TimeoutError`, `ChildDied` or `Cancelled`."""
        deadline = time.monotonic() + timeout
        while b"\n" not in self._unread:
            if self.cancel.is_set():
                raise Cancelled
            if time.monotonic() > deadline:
                raise TimeoutError
            self._give_way_to_the_trainer()
            if select.select([self._output], [], [], _LOOK_EVERY)[0]:
                if not (data := os.read(self._output.fileno(), 1 << 20)):
                    raise self._died()
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def cpu_seconds(self) -> float:
        """How much it has computed so far, together with the processes that it has started."""
        ticks = 0
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = stat.read_bytes().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15])) if int(fields[2]) == self._process.pid else 0
        return ticks / os.sysconf("SC_CLK_TCK")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask_to_end(self, seconds: float) -> None:
        """For one that must clean up after itself, as `srun` does with its job."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._input.close()
            self._process.terminate()
            self._process.wait(seconds)

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for file in (self._input, self._output, self._stderr):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _give_way_to_the_trainer(self) -> None:
        """In a container the kernel would not pick this process out, but kill them all."""
        if time.monotonic() - self._looked_at >= _LOOK_EVERY:
            self._looked_at = time.monotonic()
            if not memory.spare():
                self.close()
                raise GaveBackMemory("the machine's memory was nearly used up")

    def _died(self) -> ChildDied:
        code = self._process.wait()
        if code < 0:
            return ChildDied(f"killed by {signal.Signals(-code).name}")
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - 2000))
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        return ChildDied(lines[-1] if lines else f"exit code {code}")


class Pool:
    """Children that serve job after job. Each stays for a moment, since starting one takes longer than a small job."""

    def __init__(self, command: Sequence[str], nice: int) -> None:
        self._command, self._nice = command, nice
        self._idle: dict[Child, tuple[object, threading.Timer]] = {}
        self._busy: set[Child] = set()

    @contextlib.contextmanager
    def child(self, env: Mapping[str, str], cancel: threading.Event) -> Iterator[Child]:
        """One whose job fails in any way is killed."""
        # A forked process must not talk to its parent's children.
        kind = os.getpid(), self._nice, dict(env)
        alike = (child for child, (other, _) in self._idle.copy().items() if other == kind and child.is_alive())
        if not (child := next(filter(self._take, alike), None)):
            # It takes the place of one that idles, so that there are never more children than jobs at once.
            for unlike in list(self._idle)[:1]:
                self._end(unlike)
            child = Child(self._command, env, cancel, self._nice)
        child.cancel = cancel
        self._busy.add(child)
        try:
            yield child
        except BaseException:
            child.close()
            raise
        finally:
            self._busy.discard(child)
        timer = threading.Timer(_LINGER_SECONDS, self._end, [child])
        timer.daemon = True
        self._idle[child] = kind, timer
        timer.start()

    def start_ahead(self, env: Mapping[str, str]) -> None:
        """Makes sure that one is idle, for a job that is likely to come."""
        with self.child(env, threading.Event()):
            pass

    def use_normal_priority(self) -> None:
        """Stops yielding to the trainer, for the children that run and for all later ones."""
        self._nice = 0
        for child in self._busy.copy():
            child.set_nice(0)

    def end_idle(self) -> None:
        for child in self._idle.copy():
            self._end(child)

    def _take(self, child: Child) -> bool:
        # Whoever gets it out of the dict owns it, so no lock is needed.
        if idle := self._idle.pop(child, None):
            idle[1].cancel()
        return bool(idle)

    def _end(self, child: Child) -> None:
        if self._take(child):
            child.close()
