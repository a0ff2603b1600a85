"""Takes one job at a time, and reports in JSON lines until that is done."""

import json
import os
import sys
import threading
from concurrent.futures import wait

from ckptsync.store.mover.downloading import fetch
from ckptsync.store.mover.job import Job
from ckptsync.store.mover.uploading import upload, upload_lfs
from ckptsync.util.children import leave_sigterm_to_the_parent
from ckptsync.util.threads import in_background

_WORK = {"upload": upload, "upload_lfs": upload_lfs, "fetch": fetch}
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
        _say(error=str(error), errno=getattr(error, "errno", None), done=job.done())
    else:
        _say(end=True)


def main() -> None:
    leave_sigterm_to_the_parent()
    os.dup2(2, 1)
    # The input ends when the parent does, however that dies.
    for line in sys.stdin:
        job = Job(json.loads(line), lambda finished: _say(finished=finished))
        threading.Thread(target=_serve, args=[job], daemon=True).start()
    os._exit(0)


main()
