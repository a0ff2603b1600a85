"""On a shared link, behind a proxy, through cuts and kills, and with no disk to spare."""

import base64
import contextlib
import http.client
import os
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import CKPTSYNC, cli, contents, listed, pulled, push, save, start, tensors, until

import ckptsync
from ckptsync.store.failures import Transient
from ckptsync.store.hub.client import Client
from ckptsync.store.throttle import Throttle


@pytest.fixture
def proxy(hub):
    """A proxy that wants a password and leads only to the test's Hub, and the paths that it has passed on."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def pass_on(self):
            assert self.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"user:p@ss").decode()
            paths.append(self.path.removeprefix(hub.url))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection(hub.url.removeprefix("http://"))) as upstream:
                upstream.request(self.command, self.path.removeprefix(hub.url), body, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_POST = pass_on

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://user:p%40ss@127.0.0.1:{server.server_port}"
        yield {"http_proxy": url, "HTTP_PROXY": url, "no_proxy": "", "NO_PROXY": ""}, paths
        server.shutdown()


def test_max_rate_holds_in_each_direction_behind_a_proxy(hub, out, proxy):
    (env, paths), folder = proxy, save(out, 1, size=1_200_000)
    began_at = time.monotonic()
    assert start(["push", folder, "me/run", "--max-rate", "1MB"], 1, 2, env=env).wait() == 0
    stats = hub.stats()
    # The read-back follows the upload.
    assert time.monotonic() - began_at > (stats["bytes_up"] + stats["bytes_down"]) / 1e6 > 4
    assert len(paths) == len(stats["log"])


def test_max_rate_is_set_and_lifted_by_a_reload_in_the_middle_of_a_transfer(hub, out, tmp_path, watch):
    def reload(rate, times):
        config.write_text(f'source = "out"\ndest = "me/run"\nsettle = 0\nmax_rate = "{rate}"\n')
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: len(daemon.seen("reloaded")) == times)

    (config := tmp_path / "ckptsync.toml").write_text('source = "out"\ndest = "me/run"\nsettle = 0\n')
    save(out, 1, size=5_000_000)
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang"})
    daemon = watch("--config", config)
    until(lambda: hub.stats()["bytes_up"] > 8_000_000)
    hub.reset()
    reload("200kB", 1)
    until(lambda: hub.stats()["first_xorb_at"])
    time.sleep(1)
    stats = hub.stats()
    assert stats["bytes_up"] < 200_000 * (time.time() - stats["first_xorb_at"] + 0.2)
    reload("off", 2)
    daemon.wait_for("intact", seconds=20)
    assert len(daemon.seen("watching")) == 1


def test_bytes_go_up_during_the_quiet_time_and_are_published_only_after_it(hub, out, watch):
    folder = save(out, 1, size=1_000_000)
    daemon = watch(out, "me/run", "--settle", "1h")
    until(lambda: hub.stats()["requests"].get("put_shard"))
    assert hub.stats()["commits"] == []
    tensors(folder / "model.safetensors", 7, size=1_000_000)
    (folder / "trainer_state.json").touch()
    until(lambda: hub.stats()["requests"]["put_shard"] == 2)
    assert daemon.stop() == 0
    assert hub.stats()["requests"]["put_shard"] == 2 and ckptsync.compare("me/run", folder).found_files == 3


@pytest.mark.parametrize("xet", [True, False])
def test_a_pull_that_is_killed_goes_on_within_its_file(hub, out, tmp_path, xet):
    size = 30_000_000
    push(folder := save(out, 1, size=size, optimizer=False), "me/run", read_back="sampled")
    hub.set(rate=25_000_000, xet=xet)
    # With little memory a file comes in small pieces, and the last never does.
    hub.faults({"match": "GET /blob/", "do": "hang", "skip": 3})
    pull = start(["pull", "me/run", tmp_path / "back", "--transfer-memory", "500MB"], 1, 2)
    until(lambda: sum(path.stat().st_size for path in tmp_path.glob(".ckptsync-pull-*/*/files/model*")) > 0.3 * size)
    pull.kill()
    pull.wait()
    hub.faults()
    hub.reset()
    ckptsync.pull("me/run", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(folder) and hub.stats()["bytes_down"] < 0.72 * size


@pytest.mark.parametrize(("gain", "tries"), [(1, 8), (0, 3)])
def test_patience_starts_afresh_for_as_long_as_a_transfer_gets_further(monkeypatch, gain, tries):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "0.001")
    made = []

    def attempt():
        time.sleep(0.002)
        made.append(gain)
        if len(made) < 8:
            raise Transient("cut")

    with contextlib.suppress(Transient):
        Client("me/run", threading.Event(), Throttle()).retrying(attempt, headway=lambda: sum(made))
    assert len(made) == tries


def test_a_killed_verify_leaves_no_download(hub, out, tmp_path):
    push(save(out, 1, size=2_000_000), "me/run")
    hub.faults({"match": "GET /blob/", "do": "hang"})
    verify = start(["verify", "me/run", "--spool", spool := tmp_path / "spool"], 1, 2)
    until(lambda: list(spool.glob("*/*")))
    verify.kill()
    verify.wait()
    until(lambda: not list(spool.iterdir()))


def test_a_full_disk_under_the_state_folder_and_tmpdir_stops_no_upload(hub, out, tmp_path):
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "mount", "-t", "tmpfs", "x", tmp_path]):
        pytest.skip("this machine lets nobody mount a small disk")
    (full := tmp_path / "full").mkdir()
    (out / "train.log").write_text('{"step": 1, "loss": 1}\n')
    save(out, 1, size=2_000_000)
    script = 'mount -t tmpfs -o size=64k x "$0" && mkdir "$0/ckptsync" && ! cat /dev/zero > "$0/ballast" && exec "$@"'
    command = [CKPTSYNC, "push", out, "me/run", "--settle", "0", "--attach", "train.log"]
    env = os.environ | {"TMPDIR": str(full), "XDG_STATE_HOME": str(full)}
    assert subprocess.call(["unshare", "-rm", "sh", "-c", script, full, *command], env=env) == 0
    assert listed("me/run") == [(1, "intact")] and "train.log" in ckptsync.receipt("me/run")["attached"]


def test_bytes_that_change_unseen_during_the_quiet_time_are_sent_again(hub, out, watch):
    model = save(out, 1, size=1_000_000) / "model.safetensors"
    daemon, before = watch(out, "me/run", "--settle", "1h"), model.stat()
    until(lambda: hub.stats()["requests"].get("put_shard"))
    with model.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(4))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert daemon.stop() == 0
    assert pulled("me/run", step=1) == contents(model.parent)


def test_a_burst_of_404s_sets_no_job_back(hub, out):
    for step in (1, 2):
        push(save(out, step, size=1_000_000), "me/run")
    hub.faults({"match": "GET /v./reconstruction", "do": 404, "times": 6})
    assert pulled("me/run") == contents(out / "checkpoint-2")


@pytest.mark.parametrize("limit", [[], ["--max-rate", "20MB"]])
@pytest.mark.parametrize("url", ["http://u:s3cret#1@127.0.0.1:1", "ftp://127.0.0.1:1", "socks5://127.0.0.1:1"])
def test_a_proxy_that_cannot_be_used_is_named_and_not_shown(hub, tmp_path, url, limit):
    log = cli("pull", "me/run", tmp_path / "x", *limit, env={"http_proxy": url}, code=6).stderr
    assert "HTTP_PROXY" in log and "s3cret" not in log


def test_certificates_that_are_not_there(hub, tmp_path):
    assert "SSL_CERT_FILE" in cli("list", "me/run", env={"SSL_CERT_FILE": str(tmp_path / "no.pem")}, code=6).stderr
