"""The `ckptsync` command. What a command needs is imported when it runs, so that `--help` and `status` are quick."""

import gc
import os
import sys
import traceback

from ckptsync.errors import Error, explained


def main() -> None:
    # Imports make many objects and no garbage, and the collector's passes over them would take a tenth of the start.
    gc.set_threshold(20_000)
    from ckptsync.cli import output
    from ckptsync.cli.commands import app

    try:
        app(prog_name="ckptsync")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as caught:
        if not isinstance(caught, Error | OSError):
            traceback.print_exc()
        output.failure(error := explained(caught))
        sys.exit(error.exit_code)
    finally:
        # Else the interpreter searches them all for garbage once more on its way out.
        gc.freeze()
