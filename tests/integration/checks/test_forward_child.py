"""The forward pass through a real child process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from ckptsync.checks.forward import Options, forward
from ckptsync.checks.forward.reference import save_reference
from ckptsync.checks.forward.worker.protocol import quote
from ckptsync.errors import Cancelled

from .test_forward import configure, llama, loader_of, names_in, said

HEALTHY = "return torch.nn.Linear(2, 2), torch.ones(2)"
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def run(folder: Path, cancel: threading.Event | None = None, **options):
    return forward(folder, names_in(folder), Options(**{"device": "cpu"} | options), cancel or threading.Event())


def wait_for(condition) -> bool:
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hanging(tmp_path):
    """A loader that never returns, and a function that waits for it to start and gives its process id."""
    note = tmp_path / "pid"
    scratch = f"os.symlink(os.path.dirname(os.environ['HF_TOKEN_PATH']), {str(tmp_path / 'scratch')!r})"
    loader = loader_of(tmp_path, f"{scratch}; os.symlink(str(os.getpid()), {str(note)!r}); time.sleep(120)")
    return loader, lambda: wait_for(note.is_symlink) and int(str(note.readlink()))


@pytest.fixture
def trainers_python(tmp_path) -> str:
    """An environment with this one's packages, less ckptsync and those that only it needs."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not any(word in entry.name for word in ("ckptsync", "pydantic", "structlog", "nvml", ".pth")):
            (packages / entry.name).symlink_to(entry)
    python = str(tmp_path / "env/bin/python")
    for package in ("ckptsync", "pydantic"):
        assert subprocess.run([python, "-I", "-c", f"import {package}"], capture_output=True).returncode
    return python


def test_importing_it_leaves_the_daemon_small():
    code = "import sys, ckptsync.checks.forward.reference; print({'torch', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"model.pt": ""},
        {"config.json": '{"model_type": "llama"}'},
        {"config.json": '{"lr": 0.1}', "model.safetensors": ""},
        {"config.json": "[", "model.safetensors": ""},
    ],
)
def test_nothing_to_load_starts_no_child(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = run(tmp_path, python="/no/such/python")
    assert result.outcome == "skipped" and result.reason.endswith("--loader FILE.py:FUNCTION to run a forward pass")


def test_a_model_with_its_own_code_in_the_trainers_environment(tmp_path, trainers_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    folder, tokens = tmp_path / "export", torch.arange(64)[None]
    logits = llama(folder)(tokens).logits
    save_reference(folder, tokens, logits)
    (folder / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Absent", "AutoModelForCausalLM": "own.OwnModel"}
    configure(folder, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    assert said(run(folder)).endswith("give --trust-remote-code to run it")
    result = run(folder, trust_remote_code=True, python=trainers_python, memory=20_000)
    assert (said(result), result.model, result.device, result.layer_by_layer) == ("passed", "OwnModel", "cpu", True)
    assert result.parity[0].matches
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_a_loader_gets_no_token_and_cannot_disturb_the_channel(tmp_path, monkeypatch):
    secret = "made-up-token"
    (tmp_path / "token").write_text(secret)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "CREDENTIALS_DIRECTORY"):
        monkeypatch.setenv(name, secret)
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    (folder / "beside.py").touch()
    seen = "[str(path), device, sys.stdin.read(), huggingface_hub.get_token(), dict(os.environ)]"
    body = [
        "import beside, huggingface_hub, json",
        "print('{'); os.write(1, b'noise\\n')",
        f"json.dump({seen}, open({str(tmp_path / 'seen')!r}, 'w'))",
        HEALTHY,
    ]
    options = Options(device="cpu", loader=loader_of(folder, "; ".join(body)))
    assert said(forward(folder, ["beside.py"], options, threading.Event())) == "passed"
    *given, environment = json.loads((tmp_path / "seen").read_text())
    assert given == [str(folder / "beside.py"), "cpu", "", None]
    assert secret not in environment.values() and environment["CUDA_VISIBLE_DEVICES"] == ""
    assert names_in(folder) == ["beside.py", "custom.py"]


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        ("os.kill(os.getpid(), 9)", {}, "the forward pass crashed (killed by SIGKILL)"),
        ("time.sleep(120)", {"timeout": 0.2}, "the forward pass took more than 0.2 s"),
        ("held = torch.ones(300_000_000); time.sleep(120)", {"memory": 1000}, "the forward pass ran out of memory"),
        (HEALTHY, {"python": "/no/such/python"}, "the forward pass could not start (FileNotFoundError"),
        (HEALTHY, {"python": "false"}, "the forward pass crashed (exit code 1)"),
    ],
)
def test_mishaps_are_not_the_checkpoints_fault(tmp_path, body, options, expected):
    result = run(tmp_path, loader=loader_of(tmp_path, body), **options)
    assert said(result).startswith(f"skipped: {expected}")
    assert not result.retry and "/" not in result.reason


def test_a_python_without_torch(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    result = run(tmp_path, loader=loader_of(tmp_path, HEALTHY), python=str(tmp_path / "env/bin/python"))
    assert said(result).startswith("skipped: torch cannot be imported")


def test_cancelling_ends_the_child(tmp_path, hanging):
    loader, started = hanging
    cancel = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, tmp_path, cancel, loader=loader)
        pid = started()
        cancel.set()
        with pytest.raises(Cancelled):
            running.result()
    assert pid and ended(pid)


def test_the_child_dies_with_its_parent(tmp_path, hanging):
    loader, started = hanging
    code = "import pathlib, sys, threading; from ckptsync.checks.forward import *; "
    code += "forward(pathlib.Path(sys.argv[1]), [], Options('cpu', sys.argv[2]), threading.Event())"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path, loader], env=environment) as parent:
        pid = started()
        parent.kill()
    assert pid and wait_for(lambda: ended(pid))
    assert not Path((tmp_path / "scratch").readlink()).exists()


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ("cannot open /home/ada/runs/model.pt now.\nTraceback", "cannot open model.pt now"),
        ("no file '/home/ada/my runs/a.yaml'", "no file 'a.yaml'"),
        ("from (~/code/model.py) or ../up/b.py", "from (model.py) or b.py"),
        ("401 for https://hub.example/a/b?sig=1 again", "401 for <url> again"),
        ("Pool(host='node7.example', port=1) at 192.0.2.7", "Pool(host='<host>', port=1) at <host>"),
        (f"on {socket.gethostname()} only", "on <host> only"),
        ("bad hf_" + "x" * 34, "bad <token>"),
        ("unet/conv.weight is 3 / 4", "unet/conv.weight is 3 / 4"),
    ],
)
def test_reasons_keep_local_details_off_the_hub(text, quoted):
    assert quote(text) == quoted
