"""Runs a scan in a child process."""

import os
import re
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from ckptsync.model.verdict import Scan
from ckptsync.util.children import ChildDied, GaveBackMemory, Pool
from ckptsync.util.limit import Limit

# Generous, since the child yields to the trainer and may read from a busy network file system.
_BASE_SECONDS = 300
_SLOWEST_BYTES_PER_SECOND = 5e6

_scanners = Pool([sys.executable, "-P", "-m", "ckptsync.checks.scan.worker"], nice=10)
# Two, so that a scan which hangs on one run's disk holds up no other run.
_scans = Limit(2)


def scan(
    folder: Path,
    names: Sequence[str],
    cancel: threading.Event,
    part: bool = False,
    *,
    python: str | None = None,
    timeout: float | None = None,
) -> Scan:
    """Scans these files of the folder. Raises only `Cancelled`.

    With `part`, they are one node's share of a checkpoint, and `merge` has the last word. `python` reads HDF5
    and Orbax, if it is not to be this one.
    """
    try:
        if timeout is None:
            timeout = _BASE_SECONDS + sum((folder / name).stat().st_size for name in names) / _SLOWEST_BYTES_PER_SECOND
        with _scans.turn(cancel), _scanners.child(_environment(), cancel) as child:
            child.send(
                {
                    "folder": str(folder.absolute()),
                    "names": list(names),
                    "part": part,
                    "python": python or sys.executable,
                }
            )
            return Scan.model_validate(child.receive(timeout))
    except TimeoutError:
        reason = "ran out of time"
    except OSError as error:
        reason = f"could not start: {error.strerror}"
    except GaveBackMemory as error:
        reason = f"gave way, as {error}"
    except ChildDied as error:
        # The reason is published, and this machine's folders are not for others to see.
        reason = "crashed: " + re.sub(r"/[^'\"]*/", "", str(error))
    except ValueError:
        reason = "gave an answer that could not be read"
    return Scan(outcome="skipped", reason=f"the tensor scan {reason}")


def _environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not re.search("TOKEN|^CREDENTIALS_DIRECTORY$|^CKPTSYNC_|^AWS_", name)
    }
    # NumPy's BLAS would start a thread for each core, and the scan has no use for them.
    return kept | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
