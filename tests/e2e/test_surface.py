"""All that a release offered is still there: commands, flags, config keys, exit codes, JSON and the Python API.

In tests/, `PYTHONPATH=$PWD/startup python -m e2e.test_surface NAME` records the installed ckptsync's as a release's.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import typer
from support import ROOT, cli, contents, pulled, push, save

import ckptsync
from ckptsync.cli.commands import app
from ckptsync.config import Service, Settings
from ckptsync.testing import LoopbackHub

RELEASES = sorted((ROOT / "tests/fixtures").glob("surface-*.txt"))

# CHANGELOG.md has the upgrade step for each.
DROPPED = r"command receipt: --json|health\.model_id"

# Each is run with --json, in a folder where out/ has two good checkpoints and bad/ has a rejected one.
SESSION = """
list me/run
push out me/run --keep 1 --settle 0 --dry-run
push out me/run --settle 0 --attach *.log --label a=b
push bad me/run --settle 0
push --config runs.toml
list me/run
mark me/run checkpoint-1 keep
verify me/run checkpoint-2
pull me/run back
verify me/run --local back
pull me/run back --step 7
prune me/run --keep 1
prune me/run --keep 0
receipt me/run
status
doctor out me/run --check-python false
pull me/run rejected --name checkpoint-3
check out
diff out/checkpoint-1 out/checkpoint-2
copy me/run ./mirror
export ./mirror ./model
resume ./mirror again
runs me
adopt ./out --yes
delete ./mirror --yes
"""


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [option for option in command.params if option.param_type_name == "argument"]
        yield from (f"command {name}: argument {place} is {option.name}" for place, option in enumerate(arguments))
        for option in (option for option in command.params if option not in arguments):
            takes = "nothing" if option.is_flag else "values" if option.multiple else "a value"
            yield from (f"command {name}: {flag} takes {takes}" for flag in (*option.opts, *option.secondary_opts))
        # An argument may have become optional since.
        needed = sum(option.required for option in command.params)
        yield from (f"command {name} needs {count} arguments" for count in range(needed, len(arguments) + 1))


def config_keys():
    for key, field in (Settings.model_fields | Service.model_fields).items():
        yield f"config {key} = {'(required)' if field.is_required() else repr(field.default)}"


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        where = f"argument {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        yield f"api {name}: {where} {parameter.name}{default}"
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"api {name} needs {required}"


def python_api():
    for name in ckptsync.__all__:
        value = getattr(ckptsync, name)
        if dataclasses.is_dataclass(value) or inspect.isfunction(value):
            yield from signature(name, value)
        else:
            yield from (f"api {name} is an {base.__name__}" for base in value.__mro__[:-1])
            yield f"api {name} exits {value.exit_code}"
    for name, method in inspect.getmembers(LoopbackHub, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            yield from signature(f"LoopbackHub.{name}", method)


def shape(value, path=""):
    """The path and the type of each value. Of a null, which may be anything later, only the path."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shape(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif value is not None:
        yield f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"


def json_and_exit_codes(folder):
    for step in (1, 2):
        save(folder / "out", step, loss=1 / step)
    save(folder / "bad", 3, nan=True)
    (folder / "out/train.log").write_text("a line\n")
    (folder / "runs.toml").write_text('settle = 0\n[[run]]\nsource = "out"\ndest = "me/other"\n')
    for number, line in enumerate(SESSION.strip().splitlines()):
        done = cli(*line.split(), *["--json"] * (not line.startswith("receipt")), cwd=folder, code=None)
        name = f"json {number} {line.split()[0]}"
        yield f"{name} exits {done.returncode}"
        yield from (f"{name}: {path}" for path in shape(json.loads(done.stdout)) if path)
        events = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
        yield from (f"log {event['event']}: {key}" for event in events for key in event)


def surface(folder):
    return {*commands(), *config_keys(), *python_api(), *json_and_exit_codes(folder)}


def test_nothing_that_a_release_offered_is_gone_or_changed(hub, tmp_path):
    released = {line for release in RELEASES for line in release.read_text().splitlines()}
    assert {line.split()[0] for line in released} == {"command", "config", "api", "json", "log"}
    assert {line for line in released - surface(tmp_path) if not re.search(DROPPED, line)} == set()


@pytest.mark.parametrize("left", sorted((ROOT / "tests/fixtures").glob("spool-*")), ids=lambda path: path.name)
def test_a_checkpoint_that_a_release_left_in_its_spool_is_sent(hub, out, tmp_path, left):
    [pin] = left.iterdir()
    push(save(out, 1), "me/run", spool=tmp_path / "spool")
    [slot] = Path(os.environ["XDG_STATE_HOME"], "ckptsync/runs").iterdir()
    files = shutil.copytree(pin, tmp_path / "spool" / slot.name / pin.name) / "files"
    # git keeps no times.
    for name, (_, mtime_ns, _) in json.loads((pin / "pin.json").read_text())["files"].items():
        os.utime(files / name, ns=(mtime_ns, mtime_ns))
    assert push(out / "checkpoint-1", "me/run", spool=tmp_path / "spool").sent == ["checkpoint-5"]
    assert pulled("me/run", step=5) == contents(pin / "files")


if __name__ == "__main__":
    with LoopbackHub() as hub, tempfile.TemporaryDirectory() as scratch:
        env = hub.env(Path(scratch, "home"))
        os.environ.clear()
        os.environ.update(env)
        lines = sorted(surface(Path(scratch)))
    (ROOT / f"tests/fixtures/surface-{sys.argv[1]}.txt").write_text("".join(f"{line}\n" for line in lines))
