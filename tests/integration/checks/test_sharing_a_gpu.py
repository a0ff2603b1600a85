"""The whole CUDA path, from NVML to the verdict, with real worker processes on a simulated GPU."""

import json
import os
import runpy
import sys
import types
import uuid
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, cli_json, listed, push, save, start

from ckptsync.checks.forward.device import GIB, gpus
from ckptsync.checks.forward.worker.run import WORKSPACE
from ckptsync.util import memory

from .test_forward import adapter, llama, loader_of, said
from .test_forward_child import HEALTHY, run

NVML = ROOT / "tests/startup/nvml"
CAP = "torch.cuda.set_per_process_memory_fraction.__self__.cap"


@pytest.fixture
def cards(tmp_path_factory, monkeypatch, warm_forward):
    """Sets what NVML reports, here and in the commands that a test starts. The cards' locks go with the test."""
    file, uuids = tmp_path_factory.mktemp("nvml") / "cards.json", [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    monkeypatch.setenv("SIMULATED_GPU", str(file))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(sys.modules, "pynvml", types.SimpleNamespace(**runpy.run_path(str(NVML / "pynvml.py"))))
    yield lambda *each: file.write_text(json.dumps([card | {"uuid": uuids[n]} for n, card in enumerate(each)]))
    for name in uuids:
        Path(f"/tmp/ckptsync-{name}.lock").unlink(missing_ok=True)


def with_nvml():
    return {"PYTHONPATH": f"{NVML}:{os.environ['PYTHONPATH']}"}


def test_an_idle_card_gives_4_gib_and_no_access_to_mps(cards, tmp_path, monkeypatch):
    cards({"free": [80], "exclusive": True}, {"free": [80]})
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    is_capped = f"assert abs({CAP} - {4 * GIB + WORKSPACE}) < 1"
    has_no_mps = "assert not os.path.exists(os.environ['CUDA_MPS_PIPE_DIRECTORY'])"
    result = run(tmp_path, device="cuda", loader=loader_of(tmp_path, f"{is_capped}; {has_no_mps}; {HEALTHY}"))
    assert (said(result), result.device, result.device_name) == ("passed", "cuda:1", "Simulated H100")


def test_a_model_larger_than_the_cap_is_streamed_under_it(cards, tmp_path):
    cards({"free": [80]})
    llama(tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=8)
    result = run(tmp_path, device="cuda", memory=4 << 20)
    assert (said(result), result.layer_by_layer) == ("passed", True)
    assert 0 < result.peak_memory < 4 << 20 < (tmp_path / "model.safetensors").stat().st_size / 4


def test_a_card_that_fills_while_the_model_loads_is_left_alone(cards, tmp_path):
    llama(tmp_path)
    cards({"free": [80, 3]})
    waits = run(tmp_path, device="cuda")
    assert said(waits).startswith("skipped: the GPU is busy, with 3.0 GiB free") and waits.retry
    cards({"free": [80, 3]})
    result = run(tmp_path, device="auto")
    assert (said(result), result.device) == ("passed", "cpu") and "the GPU is busy" in result.why_not_the_gpu


def test_why_the_gpu_failed_is_logged_and_kept(cards, hub, out, tmp_path):
    cards({"free": [80]})
    loader = loader_of(tmp_path, f"assert device == 'cpu', 'no kernel image is available'; {HEALTHY}")
    log = cli("push", save(out, 1), "me/run", "--settle", 0, "--loader", loader, env=with_nvml()).stderr
    assert "ran on the CPU" in log and "no kernel image is available" in log
    assert listed("me/run") == [(1, "verified")]
    forward = cli_json("verify", "me/run", "--loader", loader, env=with_nvml())["verdict"]["forward"]
    assert forward["device"] == "cpu" and "no kernel image is available" in forward["why_not_the_gpu"]


def test_two_processes_take_turns_on_a_card(cards, hub, tmp_path):
    cards({"free": [80]})
    # The first to get there stays until the other has had ample time to come too.
    stay = f"os.mkdir({str(tmp_path / 'in use')!r}); time.sleep(2); os.rmdir({str(tmp_path / 'in use')!r})"
    settings = (
        "--settle",
        0,
        "--device",
        "cuda",
        "--require",
        "verified",
        "--loader",
        loader_of(tmp_path, f"{stay}; {HEALTHY}"),
    )
    pushes = [start(["push", save(tmp_path / name, 1), f"me/{name}", *settings], 1, 2, with_nvml()) for name in "ab"]
    assert [process.wait() for process in pushes] == [0, 0]


def test_a_gpu_that_shares_the_hosts_memory_has_the_hosts_figures(cards):
    cards({"unified": True})
    [gpu] = gpus()
    assert gpu.shareable and gpu.total == memory.total() > gpu.free > 0


def test_a_pass_needs_no_compiler(cards, tmp_path):
    cards({"free": [80]})
    body = "assert os.environ['TORCH_DISABLE_NATIVE_JIT']; torch.compile(torch.sin, backend=None)(torch.ones(1))"
    assert said(run(tmp_path, device="cuda", loader=loader_of(tmp_path, f"{body}; {HEALTHY}"))) == "passed"


# It does what the quantisers of bitsandbytes do when they are given no place.
QUANTISER = """
import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

@register_quantization_config("greedy")
class Config(QuantizationConfigMixin):
    def __init__(self, **_):
        self.quant_method = "greedy"

@register_quantizer("greedy")
class Quantiser(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *_, **__):
        return True

    def update_device_map(self, device_map):
        self.workspace = device_map or torch.ones(8, device="cuda")
        return device_map
"""


def test_a_quantised_base_stays_off_the_gpu_until_that_is_claimed(cards, tmp_path):
    cards({"free": [80]})
    folder = adapter(tmp_path)
    base = Path(json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"], "config.json")
    base.write_text(json.dumps(json.loads(base.read_text()) | {"quantization_config": {"quant_method": "greedy"}}))
    (tmp_path / "quantiser.py").write_text(QUANTISER)
    start = "import quantiser, runpy, simulated_gpu, sys; gpu = simulated_gpu.simulated_gpu(); gpu.__enter__()"
    (python := tmp_path / "python").write_text(
        f"#!/bin/sh\ncd {tmp_path}\n"
        f'exec {sys.executable} -c \'{start}; runpy.run_path(sys.argv[1], run_name="__main__")\' "$1"\n'
    )
    python.chmod(0o755)
    result = run(folder, device="cuda", python=str(python))
    assert (said(result), result.device) == ("passed", "cuda:0")


def test_mig_is_named(cards, tmp_path, monkeypatch):
    llama(tmp_path)
    cards({"free": [80], "mig": True})
    assert "MIG" in run(tmp_path, device="cuda").reason
    cards({"free": [80]})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0a")
    assert "MIG" in run(tmp_path, device="auto").why_not_the_gpu


def test_doctor_runs_a_pass_and_gives_its_peak(cards, hub, out):
    cards({"free": [80]})
    printed = cli("doctor", out, "me/run", env=with_nvml(), code=None).stdout
    assert "a tiny forward pass ran on cuda:0 (Simulated H100), with 2." in printed


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use CUDA")
def test_a_checkpoint_that_met_a_busy_gpu_is_checked_again_until_a_pass_has_started(
    cards, hub, out, tmp_path, monkeypatch
):
    monkeypatch.delenv("WARM_FORWARD")
    folder, actions, loader = save(out, 1), [], loader_of(tmp_path, HEALTHY)

    def reason():
        actions.clear()
        return push(folder, "me/run", device="cuda", loader=loader, progress=actions.append).checkpoints[0].reason

    cards({"free": [3]})
    assert "the GPU is busy" in reason()
    cards({"free": [80]})
    assert "this torch cannot use the GPU" in reason()
    assert ("this torch cannot use the GPU" in reason(), actions) == (True, [])


# Elsewhere


def launcher_of(folder, body):
    (script := folder / "my srun").write_text(f"#!/bin/sh\necho 'srun: job 7 queued'; shift\n{body}\n")
    script.chmod(0o755)
    return f"'{script}' --gres=gpu:1"


def test_a_launcher_leads_to_a_machine_with_a_gpu(cards, hub, out, tmp_path, monkeypatch):
    cards({"free": [80]})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    llama(out / "step-1")
    gpu_node = f'test -z "$HF_TOKEN" && CUDA_VISIBLE_DEVICES=0 PYTHONPATH={with_nvml()["PYTHONPATH"]} exec "$@"'
    settings = "--device", "cuda", "--check-launcher", launcher_of(tmp_path, gpu_node)
    cli("push", out, "me/run", "--settle", 0, "--require", "verified", *settings)
    assert cli_json("verify", "me/run", *settings)["verdict"]["forward"]["device"] == "cuda:0"


@pytest.mark.parametrize(
    ("body", "reason"),
    [("echo 'srun: error: no such partition' >&2; exit 1", "no such partition"), ("sleep 60", "no result within 1 s")],
)
def test_a_launcher_that_fails_is_tried_again(tmp_path, body, reason):
    llama(tmp_path / "step-1")
    result = run(tmp_path / "step-1", launcher=launcher_of(tmp_path, body), timeout=1)
    assert (result.outcome, result.retry) == ("skipped", True) and reason in result.reason


def test_device_none_starts_nothing(hub, out, tmp_path, warm_forward):
    llama(out / "step-1")
    (checkpoint,) = push(out, "me/run", device="none", check_python="false").checkpoints
    assert checkpoint.status == "intact" and "--device none" in checkpoint.reason
    assert push(out, "me/run").checkpoints[0].status == "verified"
