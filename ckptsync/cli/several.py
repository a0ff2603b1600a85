"""One command for several runs: those of a config, of a sweep, or below a parent."""

from collections.abc import Callable, Sequence

import typer

from ckptsync.cli import output
from ckptsync.config import Settings
from ckptsync.errors import Error, NoCheckpoint, explained


def for_each(runs: Sequence[Settings], job: Callable[[Settings], object], *, several: bool) -> None:
    """Prints each run's result. One run's failure does not stop the next, and the worst gives the exit code."""
    from ckptsync.commands.parents import IsParent

    outcomes: dict[str, object] = {}
    waiting, taken = list(runs), {run.dest for run in runs}
    while waiting:
        run = waiting.pop(0)
        try:
            outcomes[str(run.dest)] = job(run)
        except IsParent as parent:
            below = (dest for dest in parent.runs if dest not in taken)
            waiting[:0] = [run.model_copy(update={"dest": dest, "source": None}) for dest in below]
            several, taken = True, taken.union(parent.runs)
        except (Error, OSError) as error:
            if not several:
                raise
            outcomes[str(run.dest)] = explained(error)
    if not several:
        output.result(*outcomes.values())
        return
    output.results(outcomes)
    codes = [outcome.exit_code if isinstance(outcome, Error) else 0 for outcome in outcomes.values()]
    raise typer.Exit(max([code for code in codes if code != NoCheckpoint.exit_code] or codes))
