"""Time limits that few people need to change. Each is read, in seconds, from CKPTSYNC_<NAME>."""

import os

from ckptsync.errors import UsageError

DEFAULTS = {
    "patience": 60,  # how long a failing request is tried again
    "timeout": 30,  # how long a request or a transfer may stand still
    "lease": 120,  # how long other writers wait for one that died while it squashed
    "abandon": 3 * 86400,  # the age at which an unfinished upload is collected
    "doubt": 600,  # the quiet time that stands in for a marker which the trainer may never write
    "clock_skew": 0.2,  # how far the clocks of a job's nodes may differ
    "save_gap": 0,  # if set, parts are one save whenever each node began within this of any other's end
    "peer": 10,  # how long a node waits to learn whether the others share its disk
    "turn": 2.5,  # how long a writer waits for one that should commit before it
    "refresh": 30,  # how often an idle daemon of up to ten runs looks what others have done to each
    "backoff": 300,  # the daemon's longest pause between attempts
}


def seconds(name: str) -> float:
    variable = f"CKPTSYNC_{name.upper()}"
    try:
        return float(os.environ.get(variable) or DEFAULTS[name])
    except ValueError:
        raise UsageError(f"{variable} is not a number; give it in seconds, or unset it.") from None
