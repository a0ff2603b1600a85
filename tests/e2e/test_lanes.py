"""Uploads never wait for checks, and the runs of a daemon share its limits."""

import contextlib
import os

import psutil
import pytest
from support import listed, save, steps, until

QUICK = ("--settle", "0.1")


@pytest.fixture
def slow_check(tmp_path):
    """A `--check-python` that hangs until the file `go` is there, and leaves a file in `passes/` while it runs."""
    (tmp_path / "passes").mkdir()
    (loader := tmp_path / "loader.py").write_text("load = None")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nread request; cd "{tmp_path}"; touch passes/$$\n'
        "until [ -e go ]; do sleep 0.1; kill -0 $PPID || exit; done\n"
        'ls passes | wc -l >> at-once; sleep 0.1; rm passes/$$; echo \'{"outcome": "passed"}\'\n'
    )
    python.chmod(0o755)
    return "--loader", f"{loader}:load", "--check-python", python


def children(daemon, word):
    found = []
    for child in psutil.Process(daemon.process.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def test_new_saves_land_while_a_check_hangs_and_the_newest_is_checked_next(out, tmp_path, watch, slow_check):
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK, "--keep", 1, *slow_check)
    until(lambda: list((tmp_path / "passes").iterdir()))
    for step in (2, 3):
        save(out, step)
        daemon.wait_for("published", checkpoint=f"checkpoint-{step}")
    assert listed("me/run") == [(3, "pending"), (2, "pending"), (1, "pending")]
    (tmp_path / "go").touch()
    until(lambda: listed("me/run") == [(3, "verified")])
    assert not daemon.seen("verified", checkpoint="checkpoint-2")


def test_in_the_grace_time_all_that_the_rules_want_is_sent_first_at_normal_priority(
    hub, out, tmp_path, watch, slow_check
):
    rules = "--keep", 2, "--keep-best", 1, "--metric", "loss"
    daemon = watch(out, "me/run", "--settle", "1h", "--grace", 60, *rules, *slow_check)
    daemon.wait_for("watching")
    for step, loss in enumerate([3, 1, 4, 5, 6], 1):
        save(tmp_path / "staged", step, loss=loss)
    hub.faults({"match": "POST /v1/xorbs", "do": "hang"})
    (tmp_path / "staged").replace(out)
    daemon.process.terminate()
    until(lambda: any("xorbs" in line for line in hub.stats()["log"]))
    assert [mover.nice() for mover in children(daemon, "ckptsync.store.mover")] == [os.nice(0)]
    hub.faults()
    until(lambda: list((tmp_path / "passes").iterdir()))
    assert [event["checkpoint"][-1] for event in daemon.seen("published")] == ["5", "2", "4"]
    assert (daemon.stop(), daemon.seen("not sent")) == (0, [])


def test_in_the_grace_time_a_check_that_is_under_way_is_left_for_a_newer_save(out, tmp_path, watch, slow_check):
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK, "--grace", 20, *slow_check)
    until(lambda: list((tmp_path / "passes").iterdir()))
    save(out, 2)
    daemon.process.terminate()
    until(lambda: len(list((tmp_path / "passes").iterdir())) == 2)
    assert (daemon.stop(), listed("me/run")) == (0, [(2, "pending"), (1, "pending")])


def test_a_check_that_fails_in_the_grace_time_does_not_end_it_before_the_last_save(hub, out, watch):
    hub.faults({"match": "resolve.*model.safetensors", "do": 418, "times": -1})
    save(out, 1)
    daemon = watch(out, "me/run", "--settle", 1)
    daemon.wait_for("failing")
    save(out, 2)
    assert (daemon.stop(), steps("me/run")) == (0, [2, 1])


def test_what_the_grace_time_left_unsent_is_named(hub, out, watch):
    for step, loss in enumerate([1, 2, 3], 1):
        save(out, step, loss=loss)
    hub.faults({"match": "POST /v1/xorbs", "do": "hang", "times": -1})
    daemon = watch(out, "me/run", "--settle", 0, "--grace", 0.5, "--keep", 1, "--keep-best", 1, "--metric", "loss")
    daemon.wait_for("sending")
    daemon.stop()
    assert [event["checkpoint"] for event in daemon.seen("not sent")] == ["checkpoint-3", "checkpoint-1"]


def config_with(runs, tmp_path, **options):
    for number in range(runs):
        save(tmp_path / f"out{number}", 1, seed=number, **options)
    tables = "".join(f'[[run]]\nsource = "out{number}"\ndest = "me/run{number}"\n' for number in range(runs))
    (config := tmp_path / "ckptsync.toml").write_text(f"settle = 0\n{tables}")
    return config


def test_many_runs_share_a_few_transfers_and_scans_and_one_forward_pass(tmp_path, watch, slow_check):
    (tmp_path / "go").touch()
    daemon = watch("--config", config_with(12, tmp_path), "--transfer-memory", "400MB", *slow_check)
    movers, scanners = [], []

    def all_verified():
        movers.append(len(children(daemon, "ckptsync.store.mover")))
        scanners.append(len(children(daemon, "scan.worker")))
        return len(daemon.seen("verified")) == 12

    until(all_verified)
    assert 1 <= max(movers) <= 2 and 1 <= max(scanners) <= 2
    assert set((tmp_path / "at-once").read_text().split()) == {"1"}


def test_a_transfer_that_stands_still_gives_way_to_another_run(hub, tmp_path, watch):
    hub.faults({"match": "POST /v1/xorbs", "do": "hang"})
    # There is memory for one transfer, and one that stood still would be given up on only after 12 s.
    config = config_with(2, tmp_path, size=20_000_000)
    daemon = watch("--config", config, "--transfer-memory", "500MB", env={"CKPTSYNC_TIMEOUT": "12"})
    until(lambda: len(daemon.seen("intact")) == 2)
    assert daemon.seen("retrying") == []


def test_a_forward_pass_that_hangs_gives_way_to_another_run(tmp_path, watch, passing):
    (hanging := tmp_path / "hanging").write_text(f'#!/bin/sh\ntouch "{tmp_path}/began"; read request; read never\n')
    hanging.chmod(0o755)
    save(tmp_path / "a", 1)
    (config := tmp_path / "ckptsync.toml").write_text(
        f'settle = 0\nloader = "{passing["loader"]}"\n'
        f'[[run]]\nsource = "a"\ndest = "me/a"\ncheck_python = "{hanging}"\n'
        f'[[run]]\nsource = "b"\ndest = "me/b"\ncheck_python = "{passing["check_python"]}"\n'
    )
    (tmp_path / "b").mkdir()
    daemon = watch("--config", config, env={"CKPTSYNC_TIMEOUT": "2"})
    until((tmp_path / "began").exists)
    save(tmp_path / "b", 1)
    daemon.wait_for("verified", run="hf://me/b")
    assert listed("me/a") == [(1, "pending")]


def test_a_rejection_reaches_the_webhook_once_though_the_squash_fails(hub, out, watch, webhook):
    url, received = webhook
    save(out, 1)
    daemon = watch(out, "me/run", *QUICK, "--keep", 1, env={"CKPTSYNC_WEBHOOK": url})
    daemon.wait_for("intact")
    save(out, 2, nan=True)
    daemon.wait_for("rejected")
    hub.faults({"match": "super-squash", "do": 418, "times": -1})
    save(out, 3, nan=True)
    daemon.wait_for("failing")
    hub.faults()
    daemon.wait_for("recovered")
    assert (daemon.stop(), steps("me/run")) == (0, [3, 1])
    assert ["checkpoint-3" in body["text"] for body in received if body["event"] == "rejected"] == [False]
    assert len(daemon.seen("rejected")) == 2
