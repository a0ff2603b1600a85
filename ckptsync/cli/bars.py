"""Progress in a terminal."""

import contextlib
import threading
from collections.abc import Iterator

from rich import progress as rich
from rich.console import Console

from ckptsync.results import Progress, Transfer
from ckptsync.util import text


@contextlib.contextmanager
def bars() -> Iterator[Progress]:
    columns = (rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn(), rich.TimeRemainingColumn())
    console = Console(stderr=True, soft_wrap=True)
    moving = rich.Progress(
        rich.TextColumn("{task.description}", markup=False), *columns, console=console, transient=True
    )
    lock = threading.Lock()

    def show(transfer: Transfer | None) -> None:
        with lock:
            label = transfer and text.printable(f"{transfer.action} {transfer.name[-40:]}")
            for task in moving.tasks:
                if transfer and task.description == label and task.total == (transfer.total or None):
                    moving.update(task.id, completed=transfer.done)
                    return
                moving.remove_task(task.id)
            if transfer and label:
                moving.start()
                moving.add_task(label, total=transfer.total or None)
            else:
                moving.stop()

    try:
        yield show
    finally:
        moving.stop()
