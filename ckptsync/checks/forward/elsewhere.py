"""`--check-launcher`: runs a pass on another machine that has this disk, through a command such as `srun`.

The command is given this module to run. There it reads the order, chooses a device, and starts the worker as usual.
"""

import contextlib
import json
import os
import re
import shlex
import sys
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

from ckptsync.checks.forward.launch import SECRETS, Launch
from ckptsync.checks.forward.options import Options
from ckptsync.checks.forward.worker.protocol import Target, quote
from ckptsync.errors import Cancelled
from ckptsync.model.verdict import Forward
from ckptsync.util.children import Child, ChildDied
from ckptsync.util.limit import Limit

_launches = Limit(1)


def run(launch: Launch) -> Forward:
    """The time in a scheduler's queue counts towards the time limit. Raises only `Cancelled`."""
    options = launch.options
    assert options.launcher
    command = [*shlex.split(options.launcher), sys.executable, "-P", "-m", "ckptsync.checks.forward"]
    environment = {name: value for name, value in os.environ.items() if not re.fullmatch(SECRETS, name)}
    order = {
        "folder": str(launch.folder.absolute()),
        "names": list(launch.names),
        "targets": [asdict(target) for target in launch.targets],
        "options": asdict(replace(options, launcher=None)),
    }
    try:
        with _launches.turn(launch.cancel), Child(command, environment, launch.cancel, nice=0) as child:
            try:
                child.send(order)
                return _report(child, time.monotonic() + options.timeout)
            finally:
                child.ask_to_end(2)
    except TimeoutError:
        reason = f"--check-launcher gave no result within {options.timeout:g} s; raise --check-timeout"
        return Forward(outcome="skipped", reason=reason, retry=True)
    except (ChildDied, OSError) as error:
        return Forward(outcome="skipped", reason=f"--check-launcher failed ({quote(str(error))}); check it", retry=True)


def _report(child: Child, deadline: float) -> Forward:
    while True:
        # A scheduler may print lines of its own.
        with contextlib.suppress(ValueError):
            return Forward.model_validate(child.receive(deadline - time.monotonic()))


def serve() -> None:
    """The other machine's side. It ends its pass when its input does."""
    orders = os.fdopen(os.dup(0))
    if not (line := orders.readline()):
        sys.exit("it does not pass its standard input on")
    order, cancel = json.loads(line), threading.Event()

    def cancel_at_the_end() -> None:
        orders.read()
        cancel.set()

    threading.Thread(target=cancel_at_the_end, daemon=True).start()
    folder, targets = Path(order["folder"]), [Target(**target) for target in order["targets"]]
    if all((folder / name).exists() for name in order["names"]):
        launch = Launch(folder, order["names"], targets, Options(**order["options"]), cancel, os.environ)
        with contextlib.suppress(Cancelled):
            print(json.dumps(launch.run().as_json()), flush=True)
    else:
        reason = "the machine that --check-launcher leads to lacks its files; give --spool a folder on the shared disk"
        print(json.dumps(Forward(outcome="skipped", reason=reason).as_json()), flush=True)
    os._exit(0)
