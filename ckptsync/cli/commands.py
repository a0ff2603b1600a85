"""The commands and their arguments."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ckptsync
from ckptsync.cli import output
from ckptsync.cli.arguments import (
    GroupedHelp,
    for_each,
    given,
    keywords,
    load,
    names_a_run,
    one_run_and,
    only,
    runs_for,
    with_settings,
)
from ckptsync.config import Settings, sweeps
from ckptsync.errors import UsageError
from ckptsync.model.destination import FORMS, Destination

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

OptionalDest = Annotated[str | None, typer.Argument(metavar="DEST", help=FORMS)]
OptionalSource = Annotated[str | None, typer.Argument(metavar="SOURCE", help="A run folder, or one checkpoint.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="Read one or more runs from here.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and log in JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
Name = Annotated[str | None, typer.Option(metavar="NAME", help="The checkpoint of this name.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="The latest good checkpoint of this step.")]
Best = Annotated[bool, typer.Option("--best", help="The best by the run's metric.")]
Resumable = Annotated[bool, typer.Option("--resumable", help="Pass over those with no sound optimizer state.")]

_SENDING = ("Retention", "Checks", "Files", "This machine")
_FORWARD = (
    *("device", "loader", "model_config", "probe", "trust_remote_code", "require"),
    *("check_python", "check_launcher", "check_timeout", "check_memory"),
)
_FETCHING = ("transfer_memory", "max_rate", *_FORWARD)


def _examples(*lines: str) -> str:
    # The backspace asks for the lines to be left as they are.
    return "\n".join(["\b", "Examples:", *(f"  ckptsync {line}" for line in lines)])


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ckptsync {version('ckptsync')}")
        raise typer.Exit


@app.callback(epilog=_examples("watch out/ me/run --keep 2", "pull me/run restored/", "demo"))
def _top(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Copies training checkpoints to the Hugging Face Hub, S3 or a folder, proves each, and keeps those you want."""
    # As with Ctrl-C, pins are released and children are ended on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))


@app.command(cls=GroupedHelp, epilog=_examples("check out/", "check out/ --device auto"))
@with_settings("checkpoints", "exclude", "ready_when", "attach", *(name for name in _FORWARD if name != "require"))
def check(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run folder, or one checkpoint.")],
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find out whether a run on this disk has gone wrong, and when.

    It needs no account and uploads nothing. It runs forward passes only if --device is given.
    """
    output.begin(as_json)
    with output.progress() as progress:
        checked = ckptsync.check(source, progress=progress, **given(flags))
    output.result(checked)


@app.command(
    cls=GroupedHelp,
    epilog=_examples("diff me/run checkpoint-500 checkpoint-1000", "diff out/step_500.pt out/step_1000.pt"),
)
@with_settings("check_python")
def diff(
    names: Annotated[list[str], typer.Argument(metavar="DEST A B | PATH PATH", show_default=False)],
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show which tensors and settings differ between two checkpoints.

    For stored checkpoints it fetches no weights.
    """
    output.begin(as_json)
    output.result(ckptsync.diff(*names, **given(flags)))


@app.command(
    cls=GroupedHelp, epilog=_examples("push out/checkpoint-500 me/run", "push out/ hf://buckets/me/runs/e1 --keep 2")
)
@with_settings(*_SENDING)
def push(
    source: OptionalSource = None,
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Send one checkpoint, or what a run folder holds now."""
    output.begin(as_json)
    configured = load(config_file, flags | {"source": source, "dest": dest}, needs_source=True).runs
    is_sweep = any(run.dest.is_sweep for run in configured)
    if not (matched := sweeps.expanded(configured)):
        raise UsageError(f"{configured[0].source} matches no folder; check the pattern.")

    def job(run: Settings) -> object:
        with output.progress() as progress:
            return ckptsync.push(dry_run=dry_run, progress=progress, **keywords(run))

    for_each(matched, job, several=bool(config_file) or is_sweep)


@app.command(
    cls=GroupedHelp,
    epilog=_examples(
        "watch out/ me/run --keep 2 --keep-every 10000",
        "watch out/ me/run --keep 2 --resume --restarts 3 --if-bad rollback -- python train.py",
        "watch 'sweep/*' 'hf://me/sweep/{name}' --keep 2",
    ),
)
@with_settings("Trainer", *_SENDING, "Daemon")
def watch(
    words: Annotated[list[str] | None, typer.Argument(metavar="SOURCE DEST [-- COMMAND]", show_default=False)] = None,
    config_file: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Log in JSON.")] = False,
    **flags: Any,
) -> None:
    """Send checkpoints as they are saved.

    With a COMMAND after --, run it, send its last checkpoint when it ends, and exit with its code.
    """
    output.begin(as_json)
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    places = (words or [])[: len(words or []) - len(command)]
    if len(places) > 2:
        raise UsageError(f"{places[2]!r} is one argument too many; put -- before the trainer's command.")
    flags |= dict(zip(("source", "dest"), places, strict=False))
    loaded = load(config_file, flags, needs_source=True)
    from ckptsync.daemon.service import Daemon
    from ckptsync.daemon.supervisor import Supervisor, check_the_flags

    check_the_flags(loaded, command)
    # The trainer's own output would tear a live display.
    with (
        output.progress(enabled=not command) as progress,
        Daemon(lambda: load(config_file, flags), command, progress) as daemon,
    ):
        code = Supervisor(daemon, command).run() if command else daemon.serve()
    # A request that hangs would hold up an orderly exit past the grace time.
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


@app.command(cls=GroupedHelp, epilog=_examples("prune me/run", "prune me/run --keep 2 --dry-run"))
@with_settings("Retention")
def prune(
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Apply the run's retention rules and free the storage.

    At a terminal, it asks before new rules remove anything.
    """
    output.begin(as_json)
    from ckptsync.commands.prune import plan_to_confirm

    def job(run: Settings) -> object:
        if sys.stdin.isatty() and not (yes or dry_run) and (planned := plan_to_confirm(run)):
            output.confirm(planned, f"Change the rules of {run.dest}, and remove those for good?")
        return ckptsync.prune(dry_run=dry_run, **keywords(run))

    for_each(runs_for(config_file, dest, flags), job, several=bool(config_file))


@app.command("list", epilog=_examples("list me/run", "list me/run --checked", "list me/run --json"))
def list_(
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    checked: Annotated[bool, typer.Option("--checked", help="Show when each was last checked.")] = False,
    as_json: Json = False,
) -> None:
    """List a run's checkpoints, newest first."""
    output.begin(as_json)
    output.shows_checks = checked
    from ckptsync.commands import listing
    from ckptsync.restore import selection

    several = bool(config_file and not dest)
    for_each(
        runs_for(config_file, dest, {}), lambda run: listing.list_checkpoints(selection.one_run(run)), several=several
    )


@app.command(cls=GroupedHelp, epilog=_examples("runs", "runs my-org", "runs me/sweep"))
@with_settings("metric", "mode")
def runs(
    where: Annotated[str | None, typer.Argument(metavar="[OWNER|DEST]", help="Default: your own account.")] = None,
    config_file: ConfigFile = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """List runs, the best first, with their status and storage."""
    output.begin(as_json)
    places = [str(run.dest) for run in runs_for(config_file, where, {})] if config_file else [where]
    found = {run.dest: run for place in places for run in ckptsync.runs(place, **flags)}
    output.result(output.Runs(list(found.values())))


@app.command(
    cls=GroupedHelp,
    epilog=_examples(
        "pull me/run restored/", "pull me/run best/ --best --weights-only", "pull me/run configs/ --include '*.json'"
    ),
)
@with_settings("metric", "mode", "node", "weights_only", *_FETCHING)
def pull(
    dest: OptionalDest = None,
    folder: Annotated[str | None, typer.Argument(metavar="FOLDER", help="A new or empty folder.")] = None,
    config_file: ConfigFile = None,
    name: Name = None,
    step: Step = None,
    best: Best = False,
    resumable: Resumable = False,
    include: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Fetch only these files.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Fetch the newest good checkpoint, with its hashes checked."""
    output.begin(as_json)
    run, [folder] = one_run_and(config_file, flags, dest, FOLDER=folder)
    choice: dict[str, Any] = {"name": name, "step": step, "best": best, "resumable": resumable}
    with output.progress() as progress:
        pulled = ckptsync.pull(folder=folder, include=include or (), progress=progress, **choice, **keywords(run))
    output.result(pulled)


@app.command(
    cls=GroupedHelp,
    epilog=_examples("resume me/run out/", "resume me/run out/ --step 500", "resume --config ckptsync.toml"),
)
@with_settings("node", "ready_when", "checkpoints", *_FETCHING)
def resume(
    dest: OptionalDest = None,
    folder: Annotated[str | None, typer.Argument(metavar="FOLDER", help="Where the trainer saves.")] = None,
    config_file: ConfigFile = None,
    name: Name = None,
    step: Step = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Put the checkpoint to resume from where the trainer looks.

    It prints that path. Exit 3 means that there is no checkpoint, so training starts from scratch.
    """
    output.begin(as_json)
    from ckptsync import api

    if config_file and not folder and (not dest or names_a_run(config_file, dest)):
        source = only(runs_for(config_file, dest, flags)).source
        folder = str(source) if source else None
        if not folder:
            raise UsageError(f"{config_file} has no source for that run; give FOLDER.")
    run, [folder] = one_run_and(config_file, flags, dest, FOLDER=folder)
    with output.progress() as progress:
        resumed = api.resumed(folder=folder, in_place=True, name=name, step=step, progress=progress, **keywords(run))
    output.result(resumed)


@app.command(cls=GroupedHelp, epilog=_examples("copy me/run /mnt/archive/run", "copy ./archive s3://bucket/run --best"))
@with_settings("metric", "mode", "public", "allow_secrets", "spool", "transfer_memory", "max_rate")
def copy(
    dest: Annotated[str | None, typer.Argument(metavar="FROM", help=FORMS)] = None,
    target: Annotated[str | None, typer.Argument(metavar="TO", help="Any other destination.")] = None,
    config_file: ConfigFile = None,
    name: Name = None,
    step: Step = None,
    best: Best = False,
    resumable: Resumable = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Copy a run's good checkpoints to another destination.

    It sends only what is missing there, and removes nothing. For a sweep's parent, it copies each run below it.
    """
    output.begin(as_json)
    origin, [target] = one_run_and(config_file, flags, dest, TO=target)
    choice: dict[str, Any] = {"name": name, "step": step, "best": best, "resumable": resumable, "dry_run": dry_run}
    there, top = Destination.parse(target), origin.dest.parent or origin.dest

    def job(run: Settings) -> object:
        below = str(run.dest).removeprefix(str(top)) if top.covers(run.dest) and not run.dest.is_sweep else ""
        if below and top.covers(there):
            raise UsageError(f"{there} lies among the runs of {top}, and would be copied in turn; choose a TO outside.")
        settings = keywords(run) | _about_the_target(flags)
        with output.progress() as progress:
            return ckptsync.copy(str(settings.pop("dest")), f"{there}{below}", progress=progress, **choice, **settings)

    for_each([origin], job, several=False)


def _about_the_target(flags: dict[str, Any]) -> dict[str, Any]:
    """That a run is public, or may hold secrets, says nothing about where it is copied to."""
    return {"public": flags["public"], "allow_secrets": flags["allow_secrets"], "source": None}


@app.command(
    cls=GroupedHelp, epilog=_examples("export me/run me/model", "export me/sweep ./model --best --dtype bfloat16")
)
@with_settings("metric", "mode", "public", "allow_secrets", "spool", "read_back", *_FETCHING)
def export(
    dest: OptionalDest = None,
    target: Annotated[
        str | None, typer.Argument(metavar="TARGET", help="user/repo or ./folder: new, empty or exported to before.")
    ] = None,
    config_file: ConfigFile = None,
    name: Name = None,
    step: Step = None,
    best: Best = False,
    resumable: Resumable = False,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Convert to bfloat16, float16 or float32.")] = None,
    base_model: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="The model that it builds on.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Publish a checkpoint's model in a repo or folder, with a card.

    FSDP, DCP and ZeRO shards become safetensors.
    """
    output.begin(as_json)
    run, [target] = one_run_and(config_file, flags, dest, TARGET=target)
    chosen: dict[str, Any] = {"name": name, "step": step, "best": best, "resumable": resumable}
    chosen |= {"dtype": dtype, "base_model": base_model}
    with output.progress() as progress:
        exported = ckptsync.export(
            target=target, progress=progress, **chosen, **keywords(run) | _about_the_target(flags)
        )
    output.result(exported)


@app.command(
    cls=GroupedHelp,
    epilog=_examples(
        "verify me/run --device cuda",
        "verify me/run --all --budget 200GB",
        "verify me/run checkpoint-500 --local out/x",
    ),
)
@with_settings("spool", *_FETCHING)
def verify(
    dest: OptionalDest = None,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Default: the newest.")] = None,
    config_file: ConfigFile = None,
    everything: Annotated[bool, typer.Option("--all", help="Check all, the longest unchecked first.")] = False,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE|TIME", help="With --all, stop after this much, as in 200GB or 30m.")
    ] = None,
    local: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Only compare this folder with the stored manifest.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check stored checkpoints again, from the stored bytes."""
    output.begin(as_json)
    from ckptsync import api

    if config_file and dest and not name and not names_a_run(config_file, dest):
        dest, name = None, dest
    if everything and (name or local):
        raise UsageError("NAME and --local are about one checkpoint; leave them out, or else --all.")
    if budget and not everything:
        raise UsageError("--budget limits an audit of all checkpoints; add --all.")
    chosen = runs_for(config_file, dest, flags)
    result: object
    with output.progress() as progress:
        if everything:
            result = api.audit(chosen, budget, progress)
        elif local is not None:
            result = ckptsync.compare(str(only(chosen).dest), local, name)
        else:
            result = ckptsync.verify(name=name, progress=progress, **keywords(only(chosen)))
    output.result(result)


@app.command(cls=GroupedHelp, epilog=_examples("mark me/run checkpoint-500 keep", "mark me/run checkpoint-900 ok"))
def mark(
    dest: OptionalDest = None,
    name: Annotated[str | None, typer.Argument(metavar="NAME")] = None,
    word: Annotated[str | None, typer.Argument(metavar="keep|bad|ok|last-good|clear")] = None,
    config_file: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Keep a checkpoint for good, accept it, or call it bad.

    last-good marks all later checkpoints of its line bad, so that `resume` goes back to this one.
    """
    output.begin(as_json)
    run, [name, word] = one_run_and(config_file, {}, dest, NAME=name, MARK=word)
    output.result([ckptsync.mark(str(run.dest), name, word)])  # type: ignore[arg-type]


@app.command(cls=GroupedHelp, epilog=_examples("receipt me/run > receipt.json"))
def receipt(
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
) -> None:
    """Print the run's full record as JSON, from its destination alone."""
    output.begin(True)
    output.result(ckptsync.receipt(str(only(runs_for(config_file, dest, {})).dest)))


@app.command(
    cls=GroupedHelp,
    epilog=_examples("delete me/run", "delete me/run checkpoint-500", "delete me/sweep --except-best 3"),
)
@with_settings("squash", "metric", "mode")
def delete(
    dest: OptionalDest = None,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Checkpoints or lines. Default: the whole run.")
    ] = None,
    except_best: Annotated[int | None, typer.Option(metavar="N", help="For a sweep: all runs but the N best.")] = None,
    config_file: ConfigFile = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Remove a run, some checkpoints or a sweep's losers for good."""
    output.begin(as_json)
    from ckptsync.commands import delete as deleting
    from ckptsync.commands import delete_losers
    from ckptsync.commands.run_status import keeping_up_to_date

    if config_file and dest and not names_a_run(config_file, dest):
        names = [dest, *(names or ())]
        dest = None
    settings = only(runs_for(config_file, dest, flags))
    if except_best is not None:
        if names:
            raise UsageError("--except-best is about whole runs; leave out NAME.")
        losers = delete_losers.plan(settings, except_best)
        if losers.deleted and not (dry_run or yes):
            output.confirm(losers, "Delete them for good?")
        output.result(losers if dry_run else delete_losers.carry_out(settings, losers))
        return
    with keeping_up_to_date(deleting.run_for(settings)) as run:
        planned = deleting.plan(run, names or None)
        if not (dry_run or yes):
            output.confirm(planned, "Delete it for good?")
        output.result(planned if dry_run else deleting.delete(run, planned, whole_run=not names))


@app.command(cls=GroupedHelp, epilog=_examples("adopt me/run", "adopt me/run --keep 2 --squash --yes"))
@with_settings("Retention", "spool", "checkpoints", "exclude", "ready_when", *(n for n in _FETCHING if n != "require"))
def adopt(
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Take over checkpoints that another tool has put in DEST.

    Each is read, checked and listed where it lies. Later prunes may remove them.
    """
    output.begin(as_json)
    from ckptsync.api import task_for
    from ckptsync.commands.adopt import Adoption
    from ckptsync.commands.run_status import keeping_up_to_date
    from ckptsync.restore import selection

    with keeping_up_to_date(selection.one_run(only(runs_for(config_file, dest, flags)), sets_rules=True)) as run:
        result = (adoption := Adoption(run)).plan()
        if result.found and not (dry_run or yes):
            output.confirm(result, "Read and adopt them, so that the run's rules may remove them later?")
        with output.progress() as progress, task_for(progress) as task:
            result = result if dry_run else adoption.carry_out(task)
    output.result(result)


@app.command(cls=GroupedHelp, epilog=_examples("status", "status me/run", "status --check"))
def status(
    dest: Annotated[
        str | None, typer.Argument(metavar="DEST", help="Only this run, with a look at its destination.")
    ] = None,
    config_file: ConfigFile = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 4 unless every run is safe.")] = False,
    as_json: Json = False,
) -> None:
    """Show whether the runs on this machine are safe."""
    from ckptsync.cli import status_view

    output.as_json = as_json
    wanted = runs_for(config_file, dest, {}) if dest or config_file else None
    status_view.show(wanted, check=check, expect_daemon=bool(config_file))


@app.command(
    cls=GroupedHelp, epilog=_examples("doctor out/ me/run", "doctor --live me/run", "doctor --config ckptsync.toml")
)
@with_settings(*_SENDING)
def doctor(
    source: OptionalSource = None,
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    live: Annotated[
        bool, typer.Option("--live", help="Also run the whole job in a scratch repo or bucket beside DEST.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check the config, token, source, spool and GPU."""
    from ckptsync.cli import doctor

    output.begin(as_json, quiet=True)
    doctor.examine(config_file, given(flags | {"source": source, "dest": dest}), live=live)


@app.command(cls=GroupedHelp, epilog=_examples("units --config ckptsync.toml", "units --system"))
def units(
    config_file: ConfigFile = None,
    system: Annotated[bool, typer.Option("--system", help="Write system templates instead of user units.")] = False,
    token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Pass this file as the token.")] = None,
    folder: Annotated[Path | None, typer.Option("--output", metavar="FOLDER", help="Default: systemd's own.")] = None,
) -> None:
    """Write systemd units for this install."""
    from ckptsync.cli import install_units

    if config_file:
        load(config_file, {}, needs_source=True)
    install_units.write(config_file, token_file, folder, system=system)


@app.command()
def demo() -> None:
    """Show the whole job, with no account, network or GPU."""
    from ckptsync.demo import show

    show()
