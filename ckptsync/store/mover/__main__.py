"""Takes one job at a time, and reports in JSON lines until that is done."""

import json
import os
import sys
import threading
from concurrent.futures import wait

from ckptsync.store.mover import direct
from ckptsync.store.mover.downloading import fetch
from ckptsync.store.mover.job import Job
from ckptsync.store.mover.uploading import upload, upload_lfs
from ckptsync.util.children import leave_sigterm_to_the_parent
from ckptsync.util.threads import in_background

_WORK = {"upload": upload, "upload_lfs": upload_lfs, "fetch": fetch, "put": direct.put, "get": direct.get}
_channel = os.fdopen(os.dup(1), "w")
_lock = threading.Lock()


def _say(**message: object) -> None:
    with _lock:
        print(json.dumps(message), file=_channel, flush=True)


def _serve(job: Job) -> None:
    work = in_background(lambda: _WORK[job.order["do"]](job))
    while not wait([work], 0.1).done:
        _say(done=job.done(), traffic=job.take_measure())
    if error := work.exception():
        known = {name: getattr(error, name, None) for name in ("errno", "cause")}
        _say(error=str(error), kind=type(error).__name__, done=job.done(), **known)
    else:
        _say(end=True)


def main() -> None:
    leave_sigterm_to_the_parent()
    os.dup2(2, 1)
    # The input ends when the parent does, however that dies.
    job = None
    for message in map(json.loads, sys.stdin):
        if job and message == "go on":
            job.turns.release()
        else:
            threading.Thread(target=_serve, args=[job := Job(message, _say)], daemon=True).start()
    os._exit(0)


main()
