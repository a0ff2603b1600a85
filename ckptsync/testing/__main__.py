"""Runs a Hugging Face Hub on loopback, to try a run offline. What it holds is gone when it stops."""

import argparse
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from ckptsync.testing.server import Port
from ckptsync.testing.settings import TOKEN, HubSettings
from ckptsync.testing.state import Hub

ADVICE = """\
# In the shell that runs your job, where any repo or bucket named me/NAME will then do:
export HF_ENDPOINT={url} HF_TOKEN={token}
export NO_PROXY="127.0.0.1,$NO_PROXY" no_proxy="127.0.0.1,$no_proxy"
export HF_XET_CACHE="$(mktemp -d)"
unset HF_HUB_OFFLINE HF_HUB_DISABLE_XET"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ckptsync.testing", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="default: a free one; the URL is printed")
    parser.add_argument("--data", type=Path, help="where to keep stored bytes (default: the temporary folder)")
    parser.add_argument("--rate", type=float, default=0, help="bytes a second in each direction (default: no limit)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rate < 0:
        parser.error("--rate cannot be negative")

    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        try:
            if arguments.data:
                arguments.data.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix="loopback-hub-", dir=arguments.data)
            hub = Hub(Path(cleanup.enter_context(scratch)))
            cleanup.callback(hub.close)
            hub.settings = HubSettings(rate=arguments.rate)
            url = Port(hub, arguments.port).start()
        except (OSError, OverflowError) as error:
            sys.exit(f"The loopback Hub cannot start: {error}")
        print(url, flush=True)
        if arguments.child:
            sys.stdin.read()  # The kernel closes this pipe however the parent dies.
            for stop in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(stop, signal.SIG_IGN)
        else:
            print(ADVICE.format(url=url, token=TOKEN), file=sys.stderr, flush=True)
            signal.pause()


if __name__ == "__main__":
    main()
