"""The real daemon in a process of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from support import ROOT, cli, cli_json, contents, free_port, listed, pulled, save, steps, tensors, until

QUICK = ("--settle", "0.1")


def status():
    return (cli_json("status")["runs"] or [{}])[0]


@pytest.mark.hub
def test_it_follows_a_run_makes_no_request_when_idle_and_stops_cleanly(dest, hub, tmp_path, watch):
    daemon = watch(tmp_path / "not yet", dest, "--keep", 2, *QUICK, "--poll", "0.2")
    daemon.wait_for("watching")
    for step in (1, 2, 3):
        save(tmp_path / "not yet", step)
        daemon.wait_for("intact", checkpoint=f"checkpoint-{step}")
    until(lambda: not status()["waiting"])
    hub.reset()
    assert "safe" in cli("status", "--check").stdout
    assert "torch" not in " ".join(m.path for m in psutil.Process(daemon.process.pid).memory_maps())
    assert hub.stats()["log"] == []
    assert daemon.stop() == 0
    assert steps(dest) == [3, 2]
    assert "stopped" in cli("status", "--check", code=4).stdout


def test_a_file_event_wakes_it_long_before_the_periodic_scan(out, watch):
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK, "--poll", "1h")
    daemon.wait_for("intact")
    save(out, 2)
    daemon.wait_for("intact", checkpoint="checkpoint-2")


def test_an_outage_with_saves_and_rotation_going_on(hub, out, watch):
    hub.faults({"match": ".", "do": 503, "times": -1})
    daemon = watch(out, "me/run", "--keep", 1, "--keep-every", 2, *QUICK)
    daemon.wait_for("failing")
    saved = {}
    for step in range(1, 7):
        saved[step] = contents(folder := save(out, step, nan=step == 6))
        until(lambda: (folder / "trainer_state.json").stat().st_nlink > 1)
        shutil.rmtree(folder)
    assert "try again later" in until(lambda: status().get("error"))
    hub.faults()
    until(lambda: listed("me/run") == [(6, "rejected"), (5, "intact"), (4, "intact"), (2, "intact")])
    assert pulled("me/run") == saved[5]
    assert len(daemon.seen("failing")) == 1


def test_a_folder_that_is_overwritten_in_place_during_its_upload(hub, out, watch):
    hub.set(rate=2_000_000)
    folder = save(out, 1, size=3_000_000, optimizer=False).rename(out / "latest")
    first = contents(folder)
    daemon = watch(folder, "me/run", *QUICK)
    daemon.wait_for("sending")
    second = contents(save(out.parent / "next", 2, size=3_000_000, optimizer=False))
    for name in sorted(second):
        (folder / name).write_bytes(second[name])
    until(lambda: len(daemon.seen("intact")) == 2)
    hub.set(rate=0)
    assert (pulled("me/run", step=1), pulled("me/run")) == (first, second)


@pytest.mark.parametrize("moment", ["POST /v1/xorbs", "GET /blob/", "lfs-files/batch|buckets.*batch"])
def test_a_sigkill_leaves_no_child_and_a_restart_converges(dest, hub, out, watch, monkeypatch, moment):
    monkeypatch.setenv("CKPTSYNC_LEASE", "3")
    save(out, 1)
    daemon = watch(out, dest, "--keep", 1, *QUICK)
    daemon.wait_for("intact")
    hub.reset()
    hub.faults({"match": moment, "do": "hang"})
    expected = contents(folder := save(out, 2, size=3_000_000))
    until(lambda: any(re.search(moment, line) for line in hub.stats()["log"]))
    children = psutil.Process(daemon.process.pid).children(recursive=True)
    shutil.rmtree(folder)
    daemon.process.kill()
    daemon.wait()
    until(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children), 10)
    assert "the daemon is dead" in cli("status").stdout
    hub.faults()
    watch(out, dest, *QUICK)
    until(lambda: listed(dest) == [(2, "intact")] and hub.stats()["stored"] < 6_040_000)
    assert pulled(dest) == expected


def test_on_sigterm_the_newest_goes_first_within_the_grace_time(hub, out, watch):
    hub.set(rate=1_000_000)
    save(out, 1, size=40_000_000, optimizer=False)
    daemon = watch(out, "me/run", "--settle", "1", "--grace", "8")
    daemon.wait_for("sending")
    save(out, 2)
    assert daemon.stop() == 0
    assert steps("me/run") == [2]


def test_a_checkpoint_whose_read_back_keeps_failing_blocks_no_newer_one(hub, out, watch):
    hub.faults({"match": "resolve.*checkpoint-1/", "do": 500, "times": -1})
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK)
    daemon.wait_for("failing")
    save(out, 2)
    daemon.wait_for("intact", checkpoint="checkpoint-2")


def test_a_source_that_cannot_be_looked_at_ends_neither_the_daemon_nor_its_scanner(tmp_path, watch):
    (source := tmp_path / "out").symlink_to("x" * 300)
    daemon = watch(source, "me/run", *QUICK, "--poll", 0.2, "--spool", tmp_path / "spool")
    daemon.wait_for("failing")
    source.unlink()
    save(source, 1)
    daemon.wait_for("intact")


def test_a_replaced_token_is_picked_up_and_each_trouble_is_told_once(hub, out, tmp_path, watch, webhook):
    url, received = webhook
    (token := tmp_path / "hf_token").write_text("hf_expired\n")
    env = {"CREDENTIALS_DIRECTORY": str(tmp_path), "CKPTSYNC_WEBHOOK": url}
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK, "--behind", "3s", env=env)
    until(lambda: {body["event"] for body in received} == {"needs a person", "behind"})
    assert cli_json("status", "--check", code=4)["runs"][0]["behind"]
    token.write_text(hub.token)
    daemon.wait_for("intact")
    until(lambda: len(received) == 3)
    save(out, 2, nan=True).rename(out / "<!channel> step-2")
    until(lambda: len(received) == 4)
    daemon.stop()
    assert [body["event"] for body in received[2:]] == ["recovered", "rejected"]
    assert "<!" not in received[3]["text"] and "holds NaN" in received[3]["content"]
    assert not any(secret in "".join(daemon.lines) for secret in ("s3cret", "hf_expired", hub.token))


def test_a_webhook_that_hangs_blocks_nothing_and_metrics_are_served(out, watch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"CKPTSYNC_WEBHOOK": f"http://127.0.0.1:{silent.getsockname()[1]}/"}
        save(out, 1, nan=True)
        daemon = watch(out, "me/run", *QUICK, "--prometheus", port := free_port(), env=env)
        daemon.wait_for("rejected")
        save(out, 2)
        scrape = lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()  # noqa: E731
        until(lambda: 'ckptsync_verdicts_total{run="hf://me/run",status="intact"} 1.0' in scrape())
        assert 'ckptsync_last_good_timestamp_seconds{run="hf://me/run"} 1.' in scrape()
    listening = [c.laddr.ip for c in psutil.Process(daemon.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]


def test_sighup_reloads_a_bad_file_changes_nothing_and_one_failing_run_stalls_no_other(hub, tmp_path, watch):
    config = tmp_path / "ckptsync.toml"
    runs = 'settle = 0.1\n[[run]]\nsource = "a"\ndest = "me/broken"\n[[run]]\nsource = "b"\ndest = "me/b"\n'
    config.write_text(runs)
    hub.faults({"match": "me/broken", "do": "hang", "times": -1})
    save(tmp_path / "a", 1)
    daemon = watch("--config", config)
    daemon.wait_for("watching")
    config.write_text(runs + "kepe = 1\n")
    daemon.process.send_signal(signal.SIGHUP)
    assert "the nearest is keep" in daemon.wait_for("kept the old config")["cause"]
    for step in (1, 2):
        save(tmp_path / "b", step)
    until(lambda: len(daemon.seen("intact", run="hf://me/b")) == 2)
    config.write_text(runs + "keep = 1\n")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for("removed", checkpoint="checkpoint-1")
    assert len(daemon.seen("watching", run="hf://me/broken")) == 1


def test_a_persons_later_rule_is_not_undone_by_the_daemon(out, watch):
    save(out, 1)
    daemon = watch(out, "me/run", "--keep", 1, *QUICK)
    daemon.wait_for("intact")
    cli("prune", "me/run", "--keep", 5)
    save(out, 2)
    daemon.wait_for("intact", checkpoint="checkpoint-2")
    assert steps("me/run") == [2, 1]


def test_readiness_status_and_watchdog_on_a_real_socket(out, tmp_path, watch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0ckptsync-test-{os.getpid()}")
        systemd.settimeout(30)
        save(out, 1)
        daemon = watch(out, "me/run", *QUICK, env={"NOTIFY_SOCKET": f"@{address[1:]}", "WATCHDOG_USEC": "400000"})
        heard = [systemd.recv(4096).decode()]
        while heard.count("WATCHDOG=1") < 3 or "STATUS=hf://me/run: checkpoint-1 intact" not in heard:
            heard.append(systemd.recv(4096).decode())
        daemon.process.terminate()
        while heard[-1] != "STOPPING=1":
            heard.append(systemd.recv(4096).decode())
    assert (heard[0], daemon.wait()) == ("READY=1", 0)


@pytest.mark.parametrize("system", [False, True], ids=["user", "system"])
def test_the_written_units_pass_systemds_own_check(hub, tmp_path, system):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    (config := tmp_path / "my 100% $run.toml").write_text('source = "out"\ndest = "me/run"\n')
    cli("units", "--config", config, "--output", tmp_path / "units", *["--system"] * system)
    units = [str(path).replace("@.", "@root.") for path in (tmp_path / "units").iterdir()]
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), checked.returncode, checked.stderr) == (3, 0, "")


def test_the_shipped_units_are_the_ones_that_the_command_writes():
    from ckptsync.daemon.units import render

    for kind in ("system", "user"):
        shipped = {path.name: path.read_text() for path in (ROOT / "systemd" / kind).iterdir()}
        assert shipped == render(["/usr/local/bin/ckptsync"], None, None, system=kind == "system")


TRAINER = """
import signal, sys, time, support
out, code = sys.argv[1:]
def save_and_exit(*_):
    support.save(out, 2)
    sys.exit(int(code))
signal.signal(signal.SIGTERM, save_and_exit)
support.save(out, 1)
time.sleep(600) if code == "9" else save_and_exit()
"""


def wrapped(watch, out, code, *flags):
    return watch(out, "me/run", *flags, "--", sys.executable, "-c", TRAINER, out, code, cwd=ROOT / "tests")


@pytest.mark.parametrize("code", [0, 7])
def test_the_wrapper_sends_the_last_checkpoint_and_exits_with_the_trainers_code(out, watch, code):
    assert wrapped(watch, out, code, "--settle", "1h", "--keep", 1).wait() == code
    assert listed("me/run") == [(2, "intact")]


def test_the_wrapper_forwards_sigterm_and_sends_what_the_trainer_then_saves(out, watch):
    daemon = wrapped(watch, out, 9, *QUICK)
    daemon.wait_for("intact")
    assert (daemon.stop(), steps("me/run")) == (9, [2, 1])


def test_the_wrapper_exits_with_its_own_code_if_the_last_checkpoint_did_not_land(hub, out, watch):
    hub.faults({"match": "commit", "do": 503, "times": -1})
    assert wrapped(watch, out, 0).wait() == 5


def test_a_command_that_cannot_run_and_rules_that_cannot_work_are_usage_errors(hub, out):
    assert "check the command" in cli("watch", out, "me/run", "--", "no-such-program", code=2).stderr
    assert "needs a metric" in cli("watch", out, "me/run", "--keep-best", 1, code=2).stderr


def test_a_save_whose_scratch_file_goes_during_the_quiet_time_is_sent(hub, out, watch):
    (folder := out / "step-1").mkdir()
    tensors(folder / "model.safetensors", 1, size=1_000_000)
    (folder / "scratch.dat").write_text("in use")
    watch(out, "me/run", "--settle", "3s")
    until(lambda: hub.stats()["requests"].get("put_shard"))
    (folder / "scratch.dat").unlink()
    until(lambda: listed("me/run") == [(1, "intact")])


COUNTING_TRAINER = """
import pathlib, signal, sys, time, support
out, signals = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
(out.parent / "started").touch()
while not signals:
    time.sleep(0.01)
time.sleep(1.5)
support.save(out, len(signals))
"""


@pytest.mark.parametrize("to_all", [False, True], ids=["to the daemon twice", "to the whole job"])
def test_the_trainer_gets_one_sigterm_and_the_grace_time_stands(hub, out, watch, to_all):
    command = [sys.executable, "-c", COUNTING_TRAINER, out]
    daemon = watch(out, "me/run", "--", *command, cwd=ROOT / "tests", start_new_session=True)
    until((out.parent / "started").exists)
    for kill in [os.killpg, os.kill] if to_all else [os.kill, os.kill]:
        kill(daemon.process.pid, signal.SIGTERM)
        time.sleep(0.05)
    assert (daemon.wait(), listed("me/run")) == (0, [(1, "intact")])


def test_the_wrapper_checks_with_the_trainers_python(hub, out, watch, tmp_path, passing):
    (python := tmp_path / "python3").write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exec {sys.executable} "$@"\nexec {passing["check_python"]}\n'
    )
    python.chmod(0o755)
    flags = ("--loader", passing["loader"], "--", python, "-c", TRAINER, out, 0)
    assert watch(out, "me/run", *flags, cwd=ROOT / "tests").wait() == 0
    assert listed("me/run")[0] == (2, "verified")


def test_units_carry_the_shells_settings_and_keep_secrets_apart(hub, tmp_path):
    (config := tmp_path / "c.toml").write_text('source = "out"\ndest = "me/run"\ngrace = "8m"\nwebhook = "$HOOK"\n')
    shell = {
        "HOOK": "https://chat.example/s3cret",
        "HTTPS_PROXY": "http://ada:s3cret@127.0.0.1:1",
        "HF_HOME": "/a b/1%",
    }
    said = cli("units", "--config", config, "--output", units := tmp_path / "units", env=shell).stdout
    service = (units / "ckptsync.service").read_text()
    assert {'Environment="HF_HOME=/a b/1%%"', f'Environment="HF_ENDPOINT={hub.url}"', "TimeoutStopSec=515"} <= {
        *service.splitlines()
    }
    assert ("s3cret" not in service + said, hub.token not in str(contents(units))) == (True, True)
    assert ((units / "ckptsync.env").read_text().count("s3cret"), (units / "ckptsync.env").stat().st_mode % 0o100) == (
        2,
        0,
    )
    for flags, env in ((["--token-file", "a\nExecStartPre=b"], {}), ([], {"HF_HOME": "a\nUser=root"})):
        assert "line break" in cli("units", "--output", tmp_path / "bad", *flags, env=env, code=2).stderr
    assert not (tmp_path / "bad").exists()


def test_a_large_source_at_rest_still_notices_a_deletion_and_a_new_save(out, watch):
    for step in range(1, 61):
        save(out, step, size=400)
    daemon = watch(out, "me/run", "--keep", 1, "--settle", 0, "--poll", 1000, env={"CKPTSYNC_REFRESH": "0.2"})
    daemon.wait_for("intact", checkpoint="checkpoint-60")
    until(lambda: cli("status", "--check", code=None).returncode == 0)
    cli("delete", "me/run", "checkpoint-60", "--yes", env={"XDG_STATE_HOME": str(out.with_name("elsewhere"))})
    until(lambda: cli("status", "--check", code=None).returncode)
    save(out, 61, size=400)
    daemon.wait_for("intact", checkpoint="checkpoint-61")
    assert (daemon.stop(), steps("me/run")) == (0, [61])
