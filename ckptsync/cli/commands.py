"""The commands and their arguments."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ckptsync
from ckptsync import config
from ckptsync.cli import output
from ckptsync.cli.flags import given, with_settings
from ckptsync.cli.several import for_each
from ckptsync.config import Settings, sweeps, values
from ckptsync.errors import UsageError

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

_DEST = "user/repo, hf://user/repo/prefix or hf://buckets/user/name/prefix."
Dest = Annotated[str, typer.Argument(metavar="DEST", help=_DEST)]
OptionalDest = Annotated[str | None, typer.Argument(metavar="DEST", help=_DEST)]
OptionalSource = Annotated[str | None, typer.Argument(metavar="SOURCE", help="A run folder, or one checkpoint.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="Read one or more runs from here.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and log in JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and change nothing.")]

_SENDING = ("Retention", "Checks", "Files", "This machine")
_FORWARD = (
    *("device", "loader", "model_config", "probe", "trust_remote_code", "require"),
    *("check_python", "check_launcher", "check_timeout", "check_memory"),
)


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
    """Copies training checkpoints to the Hugging Face Hub, proves each copy, and keeps the ones you want."""
    # As with Ctrl-C, pins are released and children are ended on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))


@app.command(epilog=_examples("push out/checkpoint-500 me/run", "push out/ hf://buckets/me/runs/e1 --keep 2"))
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
    runs = _load(config_file, flags | {"source": source, "dest": dest}, needs_source=True).runs
    is_sweep = any(run.dest.is_sweep for run in runs)
    if not (matched := sweeps.expanded(runs)):
        raise UsageError(f"{runs[0].source} matches no folder; check the pattern.")

    def job(run: Settings) -> object:
        with output.progress() as progress:
            return ckptsync.push(dry_run=dry_run, progress=progress, **_keywords(run))

    for_each(matched, job, several=bool(config_file) or is_sweep)


@app.command(
    epilog=_examples(
        "watch out/ me/run --keep 2 --keep-every 10000",
        "watch out/ me/run -- python train.py",
        "watch 'sweep/*' 'hf://me/sweep/{name}' --keep 2",
    )
)
@with_settings(*_SENDING, "Daemon")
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
    _load(config_file, flags, needs_source=True)
    from ckptsync.daemon.service import Daemon

    # The trainer's own output would tear a live display.
    with output.progress(enabled=not command) as progress:
        code = Daemon(lambda: _load(config_file, flags), command, progress).run()
    # A request that hangs would hold up an orderly exit past the grace time.
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


@app.command(epilog=_examples("prune me/run", "prune me/run --keep 2 --dry-run"))
@with_settings("Retention")
def prune(
    dest: OptionalDest = None,
    config_file: ConfigFile = None,
    dry_run: DryRun = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Apply the run's retention rules and free the storage."""
    output.begin(as_json)
    runs = _load(config_file, flags | {"dest": dest}).runs
    for_each(runs, lambda run: ckptsync.prune(dry_run=dry_run, **_keywords(run)), several=bool(config_file))


@app.command("list", epilog=_examples("list me/run", "list me/run --json"))
def list_(dest: Dest, as_json: Json = False) -> None:
    """List the checkpoints of a run, or of all runs below DEST, newest first."""
    output.begin(as_json)
    from ckptsync.commands import listing, parents

    for_each([config.settings(dest=dest)], lambda run: listing.list_checkpoints(parents.one_run(run)), several=False)


@app.command(epilog=_examples("pull me/run restored/", "pull me/run best/ --best --metric eval_loss"))
@with_settings("metric", "mode", "node", "transfer_memory", "max_rate", *_FORWARD)
def pull(
    dest: Dest,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    name: Annotated[str | None, typer.Option(metavar="NAME", help="The checkpoint of this name.")] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="The latest good checkpoint of this step.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The best by the run's metric.")] = False,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="Pass over those with no sound optimizer state.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Fetch the newest good checkpoint, with its hashes checked."""
    output.begin(as_json)
    with output.progress() as progress:
        pulled = ckptsync.pull(
            dest, folder, name=name, step=step, best=best, resumable=resumable, progress=progress, **given(flags)
        )
    output.result(pulled)


@app.command(epilog=_examples("verify me/run --device cuda", "verify me/run checkpoint-500 --local restored/"))
@with_settings("spool", "transfer_memory", "max_rate", *_FORWARD)
def verify(
    dest: Dest,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Default: the newest.")] = None,
    local: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Only compare this folder with the stored manifest.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check a stored checkpoint again, from the Hub's own bytes."""
    output.begin(as_json)
    if local is not None:
        output.result(ckptsync.compare(dest, local, name))
        return
    with output.progress() as progress:
        verified = ckptsync.verify(dest, name, progress=progress, **given(flags))
    output.result(verified)


@app.command(epilog=_examples("mark me/run checkpoint-500 keep", "mark me/run checkpoint-900 ok"))
def mark(
    dest: Dest,
    name: Annotated[str, typer.Argument(metavar="NAME")],
    word: Annotated[str, typer.Argument(metavar="keep|bad|ok|clear")],
    as_json: Json = False,
) -> None:
    """Keep a checkpoint for good, condemn it, or accept a suspect."""
    output.begin(as_json)
    output.result([ckptsync.mark(dest, name, word)])  # type: ignore[arg-type]


@app.command(epilog=_examples("receipt me/run > receipt.json"))
def receipt(dest: Dest, _: Annotated[bool, typer.Option("--json", hidden=True)] = False) -> None:
    """Print the run's full record as JSON, from the Hub alone."""
    output.begin(True)
    output.result(ckptsync.receipt(dest))


@app.command(epilog=_examples("status", "status me/run", "status --check"))
def status(
    dest: Annotated[str | None, typer.Argument(metavar="DEST", help="Only this run, with a look at the Hub.")] = None,
    config_file: ConfigFile = None,
    check: Annotated[bool, typer.Option("--check", help="Exit 4 unless every run is safe.")] = False,
    as_json: Json = False,
) -> None:
    """Show whether the runs on this machine are safe."""
    from ckptsync.cli import status_view

    output.as_json = as_json
    wanted = _load(config_file, {"dest": dest}).runs if dest or config_file else None
    status_view.show(wanted, check=check, expect_daemon=bool(config_file))


@app.command(epilog=_examples("doctor out/ me/run", "doctor --live me/run", "doctor --config ckptsync.toml"))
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


@app.command(epilog=_examples("units --config ckptsync.toml", "units --system"))
def units(
    config_file: ConfigFile = None,
    system: Annotated[bool, typer.Option("--system", help="Write system templates instead of user units.")] = False,
    token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Pass this file as the token.")] = None,
    folder: Annotated[Path | None, typer.Option("--output", metavar="FOLDER", help="Default: systemd's own.")] = None,
) -> None:
    """Write systemd units for this install."""
    from ckptsync.daemon.units import render

    if config_file:
        _load(config_file, {}, needs_source=True)
    user_units = Path(os.environ.get("XDG_CONFIG_HOME") or values.home("~/.config"), "systemd/user")
    folder = folder or (Path("/etc/systemd/system") if system else user_units)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(path.absolute()) if path else None for path in (config_file, token_file)]
    for name, unit in render([sys.executable, "-P", "-m", "ckptsync"], *paths, system=system).items():
        (folder / name).write_text(unit)
        print(f"Wrote {folder / name}")
    control, instance = ("systemctl", "@USER") if system else ("systemctl --user", "")
    print(f"Start them with: {control} daemon-reload && {control} enable --now ckptsync{instance}", end=" ")
    print(f"ckptsync-prune{instance}.timer")


@app.command()
def demo() -> None:
    """Show the whole job, with no account, network or GPU."""
    from ckptsync.demo import show

    show()


def _load(file: Path | None, flags: dict[str, Any], *, needs_source: bool = False) -> config.Config:
    if not file and not (flags.get("dest") and (flags.get("source") or not needs_source)):
        raise UsageError(f"No run is named; give {'SOURCE and DEST' if needs_source else 'DEST'}, or --config FILE.")
    loaded = config.load(file, given(flags))
    for run in loaded.runs:
        if needs_source and not run.source:
            raise UsageError(
                f"{file}: the run for {run.dest} has no source; give the folder that the trainer saves to."
            )
    return loaded


def _keywords(run: Settings) -> dict[str, Any]:
    return {name: getattr(run, key) for key, name in run.public_names().items() if key in run.model_fields_set}
