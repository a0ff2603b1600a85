"""The commands, configs and links in the manual work."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import ROOT, command_server, listed, push, save, steps, until

from ckptsync import config
from ckptsync.cli.commands import app
from ckptsync.config import tuning

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# It saves the step after the one that it resumed from, and with WAIT set saves once more on SIGTERM.
TRAINER = """
import argparse, json, os, pathlib, signal, sys, support
parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", default="out")
parser.add_argument("--resume_from_checkpoint")
asked = parser.parse_args()
state = asked.resume_from_checkpoint and pathlib.Path(asked.resume_from_checkpoint, "trainer_state.json").read_text()
step = json.loads(state)["global_step"] if state else 300
signal.signal(signal.SIGTERM, lambda *_: support.save(asked.output_dir, step + 1) and sys.exit(0))
pathlib.Path("started").touch()
signal.pause() if os.environ.get("WAIT") else support.save(asked.output_dir, step + 1)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def having(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.name)


@pytest.fixture
def desk(hub, out, tmp_path, monkeypatch):
    """The folder that the pages take for granted."""
    for step in (100, 200):
        os.utime(folder := save(out, step, eval_loss=100 / step), (1, 1))
        for file in folder.iterdir():
            os.utime(file, (step, step))
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "ckptsync.toml").write_text('source = "out"\ndest = "me/run"\n')
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@having("sh")
def test_shell_examples_run(desk, page, monkeypatch):
    monkeypatch.setenv("WARM_COMMAND", command_server())
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("ckptsync ")]
    ending = [line for line in lines if not re.match(r"ckptsync (demo|watch(?!.* -- ))", line)]
    subprocess.run(["bash", "-e"], input="\n".join(ending), text=True, check=True)
    assert steps("me/run")


def test_the_python_example_runs(desk):
    [example] = blocks(ROOT / "docs/configuration.md", "python")
    exec(example, names := {})
    assert names["path"] == str(desk / "out/checkpoint-200")


@having("toml")
def test_config_examples_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(block)
        assert config.load(tmp_path / "example.toml", {}).runs


def test_the_slurm_script_requeues_and_resumes(desk, monkeypatch):
    [script] = blocks(ROOT / "docs/service.md", "bash")
    (desk / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued')
    (desk / "scontrol").chmod(0o755)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("TMPDIR", str(desk))
    with subprocess.Popen(["bash", "-c", script], env=os.environ | {"WAIT": "1"}) as job:
        until((desk / "started").exists)
        job.send_signal(signal.SIGUSR1)
    assert ((desk / "requeued").read_text(), listed("me/run")) == ("requeue 42\n", [(301, "intact")])
    subprocess.run(["bash", "-c", script], check=True)
    assert steps("me/run") == [302, 301]


def test_the_crontab_lines_run(desk, monkeypatch):
    push(desk / "out/checkpoint-100", "me/run")
    (desk / ".local").mkdir()
    (desk / ".local/bin").symlink_to(Path(sys.executable).parent)
    for line in blocks(ROOT / "docs/service.md", "crontab")[0].splitlines():
        subprocess.run(["sh", "-c", line.split(None, 5)[5]], env=os.environ | {"HOME": str(desk)}, check=True)
    assert steps("me/run") == [200, 100]


def unknown_commands_and_flags(text):
    """Looks at the lines of code blocks, and at code inside a sentence."""
    commands = typer.main.get_command(app).commands
    code = re.findall(r"^```(?:sh|bash|crontab)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    code += re.findall(r"^\$ (.*)", text, re.MULTILINE) + re.findall(r"`([^`\n]+)`", text)
    unknown = []
    for command, rest in re.findall(r"(?:^|[ /])ckptsync ([a-z][\w-]*)([^\n|#]*)", "\n".join(code), re.MULTILINE):
        if command not in commands:
            unknown.append(command)
            continue
        flags = {flag for option in commands[command].params for flag in (*option.opts, *option.secondary_opts)}
        words = shlex.split(rest.split(" -- ")[0].rstrip("\\"))
        unknown += [word for word in words if word.startswith("--") and word not in {*flags, "--help"}]
    return unknown


def test_a_command_or_a_flag_that_does_not_exist_is_found():
    page = "Run `ckptsync restore me/run`.\n```sh\nckptsync pull me/run x --newest\nsrun ckptsync sync out\n```\n"
    assert sorted(unknown_commands_and_flags(page)) == ["--newest", "restore", "sync"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_flag_and_link_exists(page):
    text = page.read_text()
    assert unknown_commands_and_flags(text) == []
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_page_and_time_limit_is_listed():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
    table = re.findall(r"\| `CKPTSYNC_(\w+)` \| ([\d.]+) ", (ROOT / "docs/configuration.md").read_text())
    assert {name.lower(): float(value) for name, value in table} == tuning.DEFAULTS
