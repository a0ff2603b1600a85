"""The daemon that `ckptsync.watch` starts. Its trainer is the process that started it.

Its standard input brings the config, and later one line that says how training has ended. If the input ends first, or
the parent has gone, training is over all the same.
"""

import os
import pickle
import select
import sys

from ckptsync.daemon.service import Daemon
from ckptsync.errors import Error, explained
from ckptsync.source.ready.readiness import Training
from ckptsync.util import log_lines
from ckptsync.util.log import log


def main() -> int:
    log_lines.configure(as_json=True, quiet=False)
    parent, config = os.getppid(), pickle.load(sys.stdin.buffer)
    with Daemon(lambda: config, mode="wrapper") as daemon:
        daemon.start_the_workers()
        daemon.wait_for_the_ledgers(2)
        print("ready", flush=True)
        # A data loader's forked workers keep the pipe open for a while.
        while not (daemon.was_asked_to_stop or os.getppid() != parent or select.select([sys.stdin], [], [], 0)[0]):
            daemon.wait(0.1)
        said = sys.stdin.buffer.readline() if select.select([sys.stdin], [], [], 0)[0] else b""
        daemon.finish(Training.SUCCEEDED if said.startswith(b"finished") else Training.FAILED)
        return daemon.exit_code(0)


try:
    code = main()
except (Error, OSError) as error:
    log.error("failing", cause=str(explained(error)))
    code = explained(error).exit_code
# A request that hangs would hold up an orderly exit.
os._exit(code)
