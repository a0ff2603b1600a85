"""The duties of a container's first process.

Linux gives it every orphan to reap, and drops each signal for which it has no handler. Reaping within the command would
take the exit codes of its own children away, so the first process forks, and the command runs as an ordinary child.
"""

import contextlib
import os
import signal
from typing import NoReturn

_PASSED_ON = {
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH),
}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_FROM_THE_TERMINAL = 0x80
"""SI_KERNEL, which Python does not name."""


def fork_if_first() -> None:
    """Returns in a process that is not the first. Call it before any thread is started."""
    if os.getpid() != 1:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if command := os.fork():
        _serve(command)
    # Else a signal to our process group would come twice, and a second one means "end at once".
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(command: int) -> NoReturn:
    """Passes signals on and reaps orphans, and exits as the command does."""
    while True:
        sent = signal.sigwaitinfo(_AWAITED)
        if sent.si_signo in _PASSED_ON:
            # Ctrl-C is for all the processes of a job, as it is outside a container.
            send = os.killpg if sent.si_code == _FROM_THE_TERMINAL else os.kill
            with contextlib.suppress(ProcessLookupError):
                send(command, sent.si_signo)
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_pid == command:
                os._exit(ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128))
