"""The installed command, as a person or a job script sees it."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from support import CKPTSYNC, cli, cli_json, contents, push, push_bad, save, steps


def test_push_list_prune_and_pull(hub, out, tmp_path):
    for step in (1, 2, 3):
        save(out, step, eval_loss=1 / step)
    assert "Sent 3 checkpoints." in cli("push", out, "me/run", "--settle", 0).stdout
    newest = cli_json("list", "https://huggingface.co/me/run/tree/main")["checkpoints"][0]
    expected = {"name": "checkpoint-3", "step": 3, "status": "intact", "path": "checkpoint-3"}
    assert newest.items() >= (expected | {"bytes": sum(map(len, contents(out / "checkpoint-3").values()))}).items()
    plan = cli("prune", "me/run", "--keep", 2, "--dry-run").stdout.splitlines()
    assert plan[1].split()[-3:] == ["keep", "last", "2"] and plan[3].endswith("remove  no rule keeps it")
    assert cli_json("prune", "me/run", "--keep", 2)["paths_removed"] == 3
    report = cli_json("pull", "me/run", tmp_path / "back", "--step", 2)
    assert (report["expected_files"], report["found_files"], report["checkpoint"]["step"]) == (3, 3, 2)
    cli("pull", "me/run", tmp_path / "back", "--name", "checkpoint-2")
    assert "is not empty" in cli("pull", "me/run", tmp_path / "back", code=2).stderr
    assert contents(tmp_path / "back") == contents(out / "checkpoint-2")
    assert "differs" in cli("verify", "me/run", "--local", tmp_path / "back", code=4).stderr


def test_pull_into_the_current_folder(hub, out, tmp_path):
    push(folder := save(out, 1), "me/run")
    (here := tmp_path / "here").mkdir()
    inode = here.stat().st_ino
    cli("pull", "me/run", ".", cwd=here)
    assert (contents(here), here.stat().st_ino) == (contents(folder), inode)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("push", 2, "give SOURCE and DEST"),
        ("push nowhere me/run", 2, "does not exist"),
        ("push out me/run --keep 0", 2, "--keep: '0' is not a whole number"),
        ("push out me/run --keep-best 1 --metric acc", 2, "--mode max"),
        ("prune me/run --keep -1", 2, "1 or more"),
        ("pull me/run back --step 1 --best", 2, "only one"),
        ("mark me/run x verified", 2, "ok, keep, bad, last-good or clear"),
        ("push out me/run", 3, "no checkpoint in"),
        ("pull me/run back", 3, "holds no checkpoint"),
        ("list me/run", 3, "holds no checkpoint"),
    ],
)
def test_mistakes_and_empty_runs(hub, out, arguments, code, words):
    [line] = cli(*arguments.split(), code=code, cwd=out.parent).stderr.splitlines()
    assert words in line
    assert (hub.stats()["commits"], [path.name for path in out.parent.iterdir()]) == ([], ["out"])


def test_exit_4_is_for_a_newest_that_is_incomplete_rejected_or_not_verified(hub, out, tmp_path):
    save(out, 1, nan=True)
    report = cli_json("push", out, "me/run", "--settle", 0, code=4)
    assert (report["exit_code"], report["checkpoints"][0]["status"]) == (4, "rejected")
    assert "is rejected" in cli("pull", "me/run", tmp_path / "back", code=4).stderr
    assert "intact but not verified" in cli("push", save(out, 2), "me/run", "--require", "verified", code=4).stderr
    os.truncate(save(out, 3) / "model.safetensors", 1000)
    assert "checkpoint-3 is not complete" in cli("push", out, "me/run", "--settle", 0, code=4).stderr
    assert steps("me/run") == [2, 1]


def test_no_token_is_not_an_empty_run(hub, tmp_path):
    assert "needs a token" in cli("pull", "me/run", tmp_path / "back", code=6, env={"HF_TOKEN": ""}).stderr


def test_a_config_with_several_runs_goes_on_past_one_that_fails(hub, tmp_path):
    save(tmp_path / "a", 1, nan=True)
    save(tmp_path / "b", 1)
    config = tmp_path / "c.toml"
    config.write_text('settle = 0\n[[run]]\nsource = "a"\ndest = "me/a"\n[[run]]\nsource = "b"\ndest = "me/b"\n')
    assert [run["sent"] for run in cli_json("push", "--config", config, code=4)["runs"]] == [["checkpoint-1"]] * 2
    assert cli("prune", "--config", config, "--keep", 1).stdout.count("Removed 0 paths") == 2


def in_terminal(*arguments, **env):
    ours, theirs = pty.openpty()
    command = [CKPTSYNC, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"} | env
    ):
        os.close(theirs)
        shown = b""
        try:
            while block := os.read(ours, 4096):
                shown += block
        except OSError:
            os.close(ours)
    return shown.decode()


def test_a_terminal_shows_progress_and_colour_and_names_stay_text(hub, out):
    hub.set(rate=8_000_000)
    folder = save(out, 1, size=12_000_000, optimizer=False).rename(out / "[red] step-1")
    save(out, 0).rename(out / "\x1b]0;x step-0")
    shown = in_terminal("push", out, "me/run", "--settle", 0)
    assert "MB/s" in shown and "0:00:0" in shown
    assert "\\x1b]0;x step-0" in shown and "\x1b]0" not in shown
    assert "\x1b[36mintact" in (table := in_terminal("list", "me/run")) and folder.name in table
    assert "\x1b[36m" not in in_terminal("list", "me/run", NO_COLOR="1")


def test_tables_and_errors_fit_a_narrow_terminal(hub, out):
    dest = "hf://buckets/me/a-store-with-a-long-name/and-a-prefix"
    push(save(out, 123456), dest)
    for command, whole in [(["runs"], dest), (["list", dest], "checkpoint-123456"), (["list", f"{dest}-2"], dest)]:
        lines = in_terminal(*command, COLUMNS="60", NO_COLOR="1").splitlines()
        assert any(whole in line for line in lines)
        assert [line for line in lines if len(line) > 60 and "`" not in line] == []


def test_logs_for_the_journal_carry_a_priority(hub, out, tmp_path):
    with (tmp_path / "journal").open("w") as journal:
        stream = os.fstat(journal.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([CKPTSYNC, "push", save(out, 1, nan=True), "me/run"], stderr=journal, env=env)
    assert "\n<3>rejected checkpoint=checkpoint-1 " in (tmp_path / "journal").read_text()


def test_doctor_finds_what_is_wrong_and_changes_nothing(hub, out, warm_forward):
    save(out, 1)
    levels = lambda report: {check["check"]: check["level"] for check in report["checks"]}  # noqa: E731
    found = levels(cli_json("doctor", out, "me/run", "--device", "cpu"))
    checks = ["config", "token", "access", "xet", "source", "series", "trainer", "spool", "gpu"]
    assert found == dict.fromkeys(checks, "ok")
    assert steps("me/run") == []
    push(out, "me/run")
    assert levels(cli_json("doctor", out, "me/run", env={"HF_HUB_DISABLE_XET": "1"}))["xet"] == "warning"
    hub.set(read_only=1)
    assert "use a token that has it" in cli("doctor", out, "me/run", code=6).stdout
    assert "--device none runs no forward pass" in cli("doctor", "--device", "none").stdout
    assert "failed   config   --keep" in cli("doctor", out, "me/run", "--keep", "x", code=2).stdout


def test_help_version_and_completion():
    assert cli("--version").stdout.startswith("ckptsync 0.")
    assert "ckptsync watch out/ me/run --keep 2" in cli("--help").stdout
    env = {"_CKPTSYNC_COMPLETE": "complete_bash", "COMP_WORDS": "ckptsync push --keep-e", "COMP_CWORD": "2"}
    assert cli(env=env).stdout.split() == ["--keep-every"]


PROBE = """
import json, sys
import ckptsync
light = not {"torch", "huggingface_hub", "pydantic"} & set(sys.modules)
import huggingface_hub, logging, os
def state():
    client = huggingface_hub.get_session()
    return client, repr(client.event_hooks), repr(client.timeout), dict(os.environ), logging.root.handlers[:]
before = state()
ckptsync.push(sys.argv[1], "me/run")
print(json.dumps([light, before == state(), "torch" in sys.modules, ckptsync.resume("me/none", "x")]))
"""


def test_the_api_is_light_quiet_and_leaves_the_hubs_client_as_it_was(hub, out):
    done = subprocess.run([sys.executable, "-c", PROBE, save(out, 1)], capture_output=True, text=True)
    assert (json.loads(done.stdout), done.stderr) == ([True, True, False, None], "")


def test_watch_lists_its_flags_under_headings_with_the_common_ones_first():
    shown = cli("watch", "--help").stdout
    assert re.findall(r"(?m)^(\w[\w ]+):$", shown)[:3] == ["Arguments", "Common options", "Retention"]
    assert shown.index("--resume") < shown.index("--keep-steps") and shown.count("\n  --") > 46


def test_a_reason_that_many_share_is_said_once_and_a_count_is_no_metric(hub, out):
    for step in (1, 2, 3):
        save(out, step, eval_batches=8, eval_samples_per_second=3.5, reward=step)
    push(out, "me/run")
    shown = cli("list", "me/run").stdout
    assert len(shown.splitlines()) == 5 and "reward" in shown and "eval_" not in shown


def test_a_rejected_checkpoint_that_is_named_is_refused_with_the_way_to_have_it(hub, out, tmp_path):
    push(save(out, 1), "me/run")
    push_bad(save(out, 2, nan=True), "me/run")
    said = cli(*(command := ("pull", "me/run", tmp_path / "bad", "--name", "checkpoint-2")), code=4).stderr
    assert "holds NaN" in said.splitlines()[-1] and "no good one" not in said
    cli(*shlex.split(re.search("`ckptsync (.*)`", said)[1]))
    cli(*command)
