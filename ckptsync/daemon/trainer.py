"""One start of the trainer: its process, and all the processes that come from it."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from ckptsync.errors import UsageError
from ckptsync.model.record import fingerprint
from ckptsync.util import owners

_MARK = "CKPTSYNC_START"
"""Ranks leave our process group and outlive their launcher, but they keep its environment."""
_OURS = ("CKPTSYNC_RESUME", "CKPTSYNC_ATTEMPT", "CKPTSYNC_ROLLBACKS")
_TIME_TO_END, _TIME_FOR_SRUN = 5, 90
"""Seconds. `srun` must live until the tasks on other nodes have ended."""
_SCHEDULERS_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
_FATAL_TO_A_SCRIPT = (signal.SIGTERM, *_SCHEDULERS_WARNINGS)
"""A shell dies of these at once, and its command goes on. After a Ctrl-C it waits for that."""


class _Process(NamedTuple):
    """What /proc says of one. `ignored` and `caught` are masks with a bit for each signal."""

    name: bytes
    parent: int
    ignored: int
    caught: int


class _Delivery(NamedTuple):
    """A signal that the trainer is to get once."""

    number: int
    went_to_our_group: bool
    reached: set[int]


class Trainer:
    """Belongs to the main thread.

    If the command is a script that dies of a signal, the processes that it leaves are the trainer from then on.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], source: Path) -> None:
        self._mark = f"{_of(source)}:{owners.new_name()}"
        with _explaining(command):
            environment = _environment(variables) | {_MARK: self._mark}
            self._process = subprocess.Popen(command, close_fds=False, env=environment)
        self._leaders = {self._process.pid}
        """The processes that get signals. Each decides about its own children."""
        self._delivery: _Delivery | None = None

    @property
    def exit_code(self) -> int | None:
        """As a shell gives it, once it has ended."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def is_running(self) -> bool:
        """Also finds which processes take the place of a script that has died, for `pass_on`."""
        if (code := self._process.poll()) is None:
            return True
        if -code not in _FATAL_TO_A_SCRIPT:
            return False
        if self._process.pid in self._leaders and not (self._delivery and self._delivery.number == -code):
            self._delivery = _Delivery(-code, went_to_our_group=False, reached=set())
        family, delivery = self._family(self._leaders - {self._process.pid}), self._delivery
        if delivery and not delivery.went_to_our_group:
            # What ignores a signal will never end of it. A trainer may begin to do so once it has had one.
            deaf = {pid for pid, one in family.items() if _is_in_mask(one.ignored, delivery.number)} - delivery.reached
            family = {pid: one for pid, one in family.items() if pid not in deaf}
        self._leaders = _leaders_of(family)
        return bool(self._leaders)

    def pass_on(self, number: int | None, *, went_to_our_group: bool) -> None:
        """With no new signal, the last one goes to those that lead now and have not had it."""
        if number:
            self._delivery = _Delivery(number, went_to_our_group, reached=set())
        if delivery := self._delivery:
            # Training may go on after a warning, so a script that would die of one is passed over.
            is_a_warning = number in _SCHEDULERS_WARNINGS and not went_to_our_group
            listeners = _first_to_catch(delivery.number, self._family(self._leaders)) if is_a_warning else ()
            for pid in listeners or self._leaders - delivery.reached:
                with contextlib.suppress(OSError):
                    # It may have left our process group.
                    if not (delivery.went_to_our_group and os.getpgid(pid) == os.getpgrp()):
                        os.kill(pid, delivery.number)
            delivery.reached.update(self._leaders, listeners)

    def end(self) -> None:
        """Ends it with all its ranks, or those that it has left behind. What ignores SIGTERM is killed."""
        began_at, family = time.monotonic(), self._family({})
        _signal_all(family, signal.SIGTERM)
        while family := self._family(family):
            patience = _TIME_FOR_SRUN if any(one.name == b"srun" for one in family.values()) else _TIME_TO_END
            if (waited := time.monotonic() - began_at) > patience + 60:
                # One that hangs in a driver cannot be killed.
                break
            if waited > patience:
                _signal_all(family, signal.SIGKILL)
            time.sleep(0.05)
        self._process.poll()

    def _family(self, known: Iterable[int]) -> dict[int, _Process]:
        """By id, those of its processes that are alive."""
        alive, found = {}, {*known, *([self._process.pid] if self.exit_code is None else [])}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                head, _, facts = (folder / "stat").read_bytes().rpartition(b")")
                fields = facts.split()
                state, parent, ignored, caught = fields[0], fields[1], fields[30], fields[31]
                if state == b"Z":
                    continue
                alive[pid := int(folder.name)] = _Process(
                    head.partition(b"(")[2], int(parent), int(ignored), int(caught)
                )
                is_marked = f"{_MARK}={self._mark}".encode() in (folder / "environ").read_bytes()
                # A job that the trainer has submitted has its environment too, and a cgroup of its own.
                if is_marked and _cgroup(folder) == _cgroup(Path("/proc/self")):
                    found.add(pid)
        while children := {pid for pid, process in alive.items() if process.parent in found} - found:
            found |= children
        return {pid: alive[pid] for pid in found if pid in alive}


def left_running_in(source: Path) -> int | None:
    """The id of a process that was started for this source by a `watch` that has died."""
    for folder in sorted(Path("/proc").glob("[0-9]*"), key=lambda folder: int(folder.name)):
        with contextlib.suppress(OSError):
            marked = re.search(rf"{_MARK}={_of(source)}:([\w-]+)".encode(), (folder / "environ").read_bytes())
            if marked and owners.has_died(marked[1].decode()):
                return int(folder.name)
    return None


def _leaders_of(family: Mapping[int, _Process]) -> set[int]:
    """Those that have no parent in it, and that none of it feeds: if `tee` went first, the trainer could not print."""
    pipes = {stream for pid in family if (stream := _stream(pid, 1)).startswith("pipe:")}
    orphans = {pid for pid, process in family.items() if process.parent not in family}
    return {pid for pid in orphans if _stream(pid, 0) not in pipes} or orphans


def _first_to_catch(number: int, family: Mapping[int, _Process]) -> set[int]:
    """Those that have a handler for the signal, and no ancestor with one."""
    found: set[int] = set()
    level = {pid for pid, process in family.items() if process.parent not in family}
    while level:
        found |= {pid for pid in level if _is_in_mask(family[pid].caught, number)}
        level = {pid for pid, process in family.items() if process.parent in level and process.parent not in found}
    return found


def _is_in_mask(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _stream(pid: int, number: int) -> str:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{pid}/fd/{number}").readlink())
    return ""


def _cgroup(process: Path) -> bytes:
    with contextlib.suppress(OSError):
        return (process / "cgroup").read_bytes()
    return b""


def _of(source: Path) -> str:
    return fingerprint(str(source.resolve()))


def become_the_trainer(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with _explaining(command):
        os.execvpe(command[0], list(command), _environment(variables))


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """A job that is submitted from within another inherits that one's."""
    return {name: value for name, value in os.environ.items() if name not in _OURS} | dict(variables)


def _signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


@contextlib.contextmanager
def _explaining(command: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot run {command[0]!r} ({error.strerror}); check the command after --.") from None
