"""The commands, configs and links in the manual work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import ROOT, command_server, push, save, steps

import ckptsync
from ckptsync import config
from ckptsync.cli.commands import app
from ckptsync.config import tuning

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

TRAINER = "import support; support.save('out', 300, eval_loss=0.3)"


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
    shown = "".join(blocks(page, "(?:sh|console)")).replace("$ ckptsync", "ckptsync")
    # The names in a page's output are from a real run. `verified` needs a model, and `delete` someone to ask.
    lines = re.findall(r"^ckptsync (?!list demo|delete).*", shown, re.MULTILINE)
    ending = [line for line in lines if not re.match(r"ckptsync (demo|watch(?!.* -- ))", line)]
    subprocess.run(["bash", "-e"], input="\n".join(ending), text=True, check=True)
    assert ckptsync.runs()


def test_the_python_example_runs(desk):
    [example] = blocks(ROOT / "docs/reference/commands.md", "python")
    exec(example, names := {})
    assert names["path"] == str(desk / "out/checkpoint-200")


@having("toml")
def test_config_examples_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(block)
        assert config.load(tmp_path / "example.toml", {}).runs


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
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings], anchor


def test_each_message_under_troubleshooting_is_one_that_ckptsync_gives():
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in (ROOT / "ckptsync").rglob("*.py")))
    messages = re.findall(r"^- `(.*?)`: ", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []


def test_every_page_and_time_limit_is_listed():
    assert all(str(page.relative_to(ROOT)) in PAGES[0].read_text() for page in PAGES[1:])
    table = re.findall(r"\| `CKPTSYNC_(\w+)` \| ([\d.]+) ", (ROOT / "docs/reference/configuration.md").read_text())
    assert {name.lower(): float(value) for name, value in table} == tuning.DEFAULTS
