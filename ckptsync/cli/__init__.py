"""The `ckptsync` command. What a command needs is imported when it runs, so that `--help` and `status` are quick."""

import gc
import os
import sys
import traceback

from ckptsync.cli.first_process import fork_if_first
from ckptsync.errors import Error, explained


def main() -> None:
    fork_if_first()
    # Imports make many objects and no garbage, and the collector's passes over them would take a tenth of the start.
    gc.set_threshold(20_000)
    _replace_closed_streams()
    from ckptsync.cli import arguments, output
    from ckptsync.cli.commands import app

    try:
        app(arguments.with_optional_values(sys.argv[1:]), prog_name="ckptsync")
    except BrokenPipeError:
        _discard(1)
        sys.exit(1)
    except Exception as caught:
        if not isinstance(caught, Error | OSError):
            traceback.print_exc()
        error = explained(caught)
        # The exit code still tells, even if nobody reads on.
        try:
            output.failure(error)
        except OSError:
            _discard(1, 2)
        sys.exit(error.exit_code)
    finally:
        # Else the interpreter searches them all for garbage once more on its way out.
        gc.freeze()


def _replace_closed_streams() -> None:
    """Otherwise the next file that is opened would take a stream's number, and get what is written to that."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


def _discard(*descriptors: int) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.set_inheritable(nowhere, True)
    for descriptor in descriptors:
        os.dup2(nowhere, descriptor)
