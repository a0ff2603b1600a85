"""Results go to stdout, as tables or JSON. Logs, progress and errors go to stderr."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ckptsync.errors import Error, NoCheckpoint, UsageError
from ckptsync.results import Progress, StoredRun
from ckptsync.util import text

as_json = False
shows_checks = False


@dataclasses.dataclass(frozen=True)
class Runs:
    """The result of `runs`."""

    runs: list[StoredRun]


def begin(json_wanted: bool, *, quiet: bool = False) -> None:
    from ckptsync.util import log_lines

    global as_json
    as_json = json_wanted
    log_lines.configure(as_json=as_json, quiet=quiet)


def result(value: object) -> None:
    if as_json:
        print(json.dumps(_plain(value), indent=2))
    elif value:
        from ckptsync.cli import tables

        tables.show(value)


def results(outcomes: Mapping[str, object]) -> None:
    """By destination, each a result or an error."""
    if as_json:
        result({"runs": [{"dest": dest} | _plain(outcome) for dest, outcome in outcomes.items()]})
        return
    for dest, outcome in outcomes.items():
        print(text.printable(dest))
        if isinstance(outcome, NoCheckpoint):
            print(text.printable(str(outcome)))
        elif isinstance(outcome, Error):
            failure(outcome)
        else:
            result(outcome)


def confirm(plan: object, question: str) -> None:
    """Shows the plan, and raises unless a person agrees to it."""
    if as_json or not sys.stdin.isatty():
        raise UsageError("Nothing was changed, since there is nobody to ask; add --yes.").with_result(plan)
    result(plan)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Error("Nothing was changed.")


def failure(error: Error) -> None:

    result(error if as_json else error.result)
    sys.stdout.flush()
    for line in str(error).split("\n") if error.exit_code == 2 else [str(error)]:
        print(*text.wrapped(f"error: {text.printable(line)}", text.width(sys.stderr)), sep="\n", file=sys.stderr)


@contextlib.contextmanager
def progress(*, enabled: bool = True) -> Iterator[Progress | None]:
    if not (enabled and sys.stderr.isatty()):
        yield None
        return
    from ckptsync.cli.bars import bars

    with bars() as show:
        yield show


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Error):
        return ({} if value.result is None else _plain(value.result)) | {
            "error": str(value),
            "exit_code": value.exit_code,
        }
    if isinstance(value, list):
        return {"checkpoints": [dataclasses.asdict(item) for item in value]}
    return value if isinstance(value, dict) else dataclasses.asdict(value)
