"""Every test runs against a loopback Hub. huggingface_hub reads its endpoint at import, so that is set first."""

import contextlib
import gc
import json
import os
import shutil
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import certifi
import pytest
import warm
from s3_server import S3Server, without_an_account

from ckptsync.testing import LoopbackHub

pytest.register_assert_rewrite("support")

QUICK = {"CKPTSYNC_PATIENCE": "1", "CKPTSYNC_LEASE": "6", "CKPTSYNC_BACKOFF": "1", "CKPTSYNC_TURN": "0.001"}
# The models are tiny, and threads that spin for one another only take the cores from other tests.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# Importing torch and transformers sets off the collector so often that it takes a third of the time.
gc.set_threshold(200_000)

_stack = contextlib.ExitStack()
_outside = dict(os.environ)
_hub = LoopbackHub()


def pytest_addoption(parser):
    parser.addoption("--s3", choices=["minio", "seaweedfs"], help="start this server for the tests marked `anywhere`")


def pytest_generate_tests(metafunc):
    marks = [*metafunc.definition.iter_markers("parametrize")]
    if "dest" in metafunc.fixturenames and not any("dest" in mark.args[0] for mark in marks):
        kinds, anywhere = ["repo", "bucket"], metafunc.definition.get_closest_marker("anywhere")
        if anywhere:
            kinds = ["s3"] if metafunc.config.getoption("s3") else [*(anywhere.args or kinds), "folder"]
        metafunc.parametrize("dest", dict.fromkeys(kinds), indirect=True)


def pytest_configure(config):
    # Under xdist the workers inherit this process's environment, and must get the machine's own.
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return
    _stack.enter_context(_hub)
    home = Path(_stack.enter_context(tempfile.TemporaryDirectory()))
    # hf_xet parses every trusted certificate for each transfer, which takes longer than a small one does.
    first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----\n")
    (home / "one.pem").write_text(first + end)
    env = _hub.env(home) | QUICK | ONE_THREAD | {"SSL_CERT_FILE": str(home / "one.pem")}
    env.pop("SSL_CERT_DIR", None)
    env = {name: value for name, value in env.items() if not name.startswith("AWS_")} | without_an_account(home)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]))
    os.environ.clear()
    os.environ.update(env)
    os.environ["WARM_SCAN"] = _stack.enter_context(warm.server("scan", "scan_imports"))


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    _stack.close()


@pytest.fixture(scope="session")
def outside_env():
    """The machine's own environment, for the few tests that reach past the loopback Hub."""
    return _outside


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_pyfunc_call():
    # A scan's child is used again only in an equal environment, and starting one takes longer than most tests.
    name = os.environ.pop("PYTEST_CURRENT_TEST")
    try:
        return (yield)
    finally:
        os.environ["PYTEST_CURRENT_TEST"] = name


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty Hub, and no local state."""
    from ckptsync.store.movers import processes

    _hub.clear()
    processes.end_idle()
    shutil.rmtree(home := tmp_path_factory.getbasetemp() / "home", ignore_errors=True)
    home.mkdir(exist_ok=True)
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    yield _hub
    _hub.faults()


@pytest.fixture(scope="session")
def s3(request, tmp_path_factory):
    """The server that --s3 names."""
    if not (kind := request.config.getoption("s3")):
        pytest.skip("it needs a server for S3; run `make test-s3`")
    with S3Server(kind, tmp_path_factory.mktemp("s3")) as server:
        os.environ.update(server.env)
        yield server


@pytest.fixture
def dest(request, hub, tmp_path_factory):
    """A repo and a bucket. A test that is marked `anywhere` gets a folder too or, with --s3, only a prefix there."""
    if request.param == "s3":
        return request.getfixturevalue("s3").new_prefix()
    if request.param == "folder":
        return str(tmp_path_factory.mktemp("archive"))
    return {"repo": "me/run", "bucket": "hf://buckets/me/store/run"}[request.param]


@pytest.fixture
def out(tmp_path):
    """The trainer's output folder."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def watch(hub):
    """Starts `ckptsync watch` with these arguments, and ends it with the test."""
    from support import Daemon

    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Daemon(*arguments, **options))


@pytest.fixture
def node_push(monkeypatch):
    from support import push

    # A lone node cannot tell that its disk is its own until it has waited for a peer.
    monkeypatch.setenv("CKPTSYNC_PEER", "0")
    return lambda source, dest, node, of=2, **settings: push(source, dest, node=f"{node}/{of}", **settings)


@pytest.fixture
def passing(tmp_path):
    """Settings under which every forward pass succeeds at once, for tests that are about what follows from that."""
    (python := tmp_path / "passing-python").write_text("""#!/bin/sh\nread request; echo '{"outcome": "passed"}'\n""")
    python.chmod(0o755)
    (loader := tmp_path / "unused.py").touch()
    return {"check_python": python, "loader": f"{loader}:load"}


@pytest.fixture(scope="session")
def torch_server():
    libraries = "transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.modeling_auto"
    with warm.server("torch", *libraries) as address:
        yield address


@pytest.fixture
def warm_forward(torch_server, monkeypatch):
    """Runs the real forward pass, without importing torch and transformers each time."""
    monkeypatch.setenv("WARM_FORWARD", torch_server)


@pytest.fixture
def webhook():
    """A URL, and the list of the bodies that were posted to it."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/s3cret", received
        server.shutdown()
