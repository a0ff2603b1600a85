"""From what was typed to the runs that a command is about, and on to each run's result.

The flags are made from the config's schema, so that each setting is named and described once.
"""

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer
from typer.core import TyperCommand

from ckptsync import config
from ckptsync.cli import output
from ckptsync.config import Service, Settings
from ckptsync.errors import Error, NoCheckpoint, UsageError, explained
from ckptsync.model.destination import Destination

F = TypeVar("F", bound=Callable[..., None])
_NEED_FILES = frozenset({"check_python", "check_launcher", "loader", "probe", "on_good", "on_bad"})
"""Settings that name a program or a file, which a machine that only prunes or lists may lack."""


_COMMON = "Common options"
_COMMON_FLAGS = ("keep", "keep_every", "keep_best", "metric", "resume", "restarts", "if_bad", "device", "attach")
_HEADINGS = ("Arguments", _COMMON, "Retention", "Trainer", "Checks", "Files", "This machine", "Daemon")
_MOST_IN_ONE_LIST = 16


class GroupedHelp(TyperCommand):
    """Lists a command's many flags under headings, with the common ones first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if len(self.params) <= _MOST_IN_ONE_LIST:
            return super().format_options(ctx, formatter)
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        # Those of the settings come before the command's own, such as --json.
        for parameter in sorted(self.get_params(ctx), key=lambda p: not getattr(p, "rich_help_panel", None)):
            own = "Arguments" if parameter.param_type_name == "argument" else _COMMON
            rows[getattr(parameter, "rich_help_panel", None) or own] += filter(None, [parameter.get_help_record(ctx)])
        for heading in filter(rows.get, _HEADINGS):
            with formatter.section(heading):
                formatter.write_dl(rows[heading], col_max=26)
        return None


def with_settings(*chosen: str) -> Callable[[F], F]:
    """Gives a command's `**flags` the settings of these names or groups. They arrive as typed, or as `None`."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        for own_name, field in (Settings.model_fields | Service.model_fields).items():
            name = field.alias or own_name
            extra = cast(dict[str, str], field.json_schema_extra or {})
            if extra and (name in chosen or extra["group"] in chosen):
                flag = "--" + name.replace("_", "-")
                kind: Any = str | None
                if not extra["metavar"]:
                    kind, flag = bool | None, flag + ("/--no-squash" if name == "squash" else "")
                elif isinstance(field.default, tuple | dict):
                    kind = list[str] | None
                default = f" Default: {field.default}." if isinstance(field.default, str) and name != "require" else ""
                option = typer.Option(
                    flag,
                    help=f"{field.description}{default}",
                    metavar=extra["metavar"] or None,
                    show_default=False,
                    rich_help_panel=_COMMON if name in _COMMON_FLAGS else extra["group"],
                )
                annotation = Annotated[kind, option]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def with_optional_values(words: list[str]) -> list[str]:
    """`--pack` may stand alone, which the parser cannot express. A trainer's own arguments are left as they are."""
    end = words.index("--") if "--" in words else len(words)
    return [
        "--pack=on" if word == "--pack" and at < end and following not in ("on", "off", "true", "false") else word
        for at, (word, following) in enumerate(itertools.pairwise([*words, ""]))
    ]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None and value != []}


def load(
    file: Path | None, flags: dict[str, Any], *, needs_source: bool = False, ignored: Collection[str] = ()
) -> config.Config:
    if not file and not (flags.get("dest") and (flags.get("source") or not needs_source)):
        raise UsageError(f"No run is named; give {'SOURCE and DEST' if needs_source else 'DEST'}, or --config FILE.")
    loaded = config.load(file, given(flags), ignored)
    for run in loaded.runs:
        if needs_source and not run.source:
            raise UsageError(
                f"{file}: the run for {run.dest} has no source; give the folder that the trainer saves to."
            )
    return loaded


def runs_for(file: Path | None, dest: str | None, flags: dict[str, Any]) -> Sequence[Settings]:
    """`flags` has a key for each setting that the command uses."""
    unused = _NEED_FILES - flags.keys()
    return (config.load_for(file, dest, given(flags), unused) if dest else load(file, flags, ignored=unused)).runs


def only(runs: Sequence[Settings]) -> Settings:
    if len(runs) > 1:
        raise UsageError(f"The config has several runs; give one as DEST: {', '.join(str(run.dest) for run in runs)}.")
    return runs[0]


def one_run_and(
    file: Path | None, flags: dict[str, Any], dest: str | None, **others: str | None
) -> tuple[Settings, list[str]]:
    """For a command whose further arguments move up by one where a config stands in for DEST."""
    words = [word for word in (dest, *others.values()) if word is not None]
    if len(words) < len(others) + (not file):
        raise UsageError(f"An argument is missing; give {' '.join(['DEST', *others])}, or --config FILE for DEST.")
    return only(runs_for(file, dest if len(words) > len(others) else None, flags)), words[-len(others) :]


def names_a_run(file: Path, word: str) -> bool:
    """Whether a lone argument beside --config is DEST, and not the one that follows it."""
    dests = [run.dest for run in config.load(file, {}, _NEED_FILES).runs]
    try:
        dest = Destination.parse(word)
    except UsageError:
        return False
    return "://" in word or any(dest == other or (other.is_sweep and other.covers(dest)) for other in dests)


def keywords(run: Settings) -> dict[str, Any]:
    """The settings that were given, for a function of the API."""
    return {name: getattr(run, key) for key, name in run.public_names().items() if key in run.model_fields_set}


def for_each(runs: Sequence[Settings], job: Callable[[Settings], object], *, several: bool) -> None:
    """Prints each run's result. One run's failure does not stop the next, and the worst gives the exit code."""
    from ckptsync.restore.selection import IsParent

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
