"""The forward pass on a real GPU: `pytest -m gpu`."""

import contextlib
import subprocess
import sys

import pytest
import torch

from ckptsync.checks.forward.device import gpus
from ckptsync.checks.forward.reference import save_reference

from .test_forward import UP, adapter, build, edit, llama, loader_of, said
from .test_forward_child import run
from .test_forward_models import ARCHITECTURES

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not gpus(), reason="no GPU")]

TOKENS = torch.arange(64)[None]
GREEDY = "held = torch.empty(1 << 30, device=device); return torch.nn.Linear(2, 2), torch.ones(2)"


@pytest.mark.parametrize("memory", [None, 4000])
@pytest.mark.parametrize(
    "name", ["MixtralForCausalLM", "T5ForConditionalGeneration", "ResNetForImageClassification", "Wav2Vec2ForCTC"]
)
def test_healthy_models(tmp_path, name, memory):
    build(name, **ARCHITECTURES[name]).save_pretrained(tmp_path)
    result = run(tmp_path, device="cuda", memory=memory)
    assert (said(result), result.layer_by_layer) == ("passed", bool(memory))
    assert result.device.startswith("cuda:") and result.device_name


def test_an_adapter_layer_by_layer(tmp_path):
    assert said(run(adapter(tmp_path), device="cuda", memory=20_000)) == "passed"


def test_damage(tmp_path):
    llama(tmp_path)
    edit(tmp_path, lambda w: w[UP].fill_(torch.nan))
    assert said(run(tmp_path, device="cuda")) == "failed: the forward pass gave NaN in `logits`"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_reference_from_the_cpu_matches(tmp_path, dtype):
    model = llama(tmp_path).to(dtype)
    model.save_pretrained(tmp_path)
    save_reference(tmp_path, TOKENS, model(TOKENS).logits)
    assert said(run(tmp_path, device="cuda")) == "passed"


def test_a_model_larger_than_the_cap_passes_under_it(tmp_path):
    llama(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=16)
    result = run(tmp_path, device="cuda", memory=256 << 20)
    assert (said(result), result.layer_by_layer) == ("passed", True)


def test_the_cap_holds_and_rejects_nothing(tmp_path):
    loader = loader_of(tmp_path, GREEDY)
    capped = run(tmp_path, device="cuda", loader=loader, memory=1 << 30)
    assert said(capped).startswith("skipped: the forward pass ran out of memory") and not capped.retry
    result = run(tmp_path, device="auto", loader=loader, memory=1 << 30)
    assert (said(result), result.device) == ("passed", "cpu")


TRAINER = """
import sys, torch
square = torch.ones(4096, 4096, device="cuda")
square @ square
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print("full", flush=True)
sys.stdin.read()
sys.exit((square @ square)[0, 0].item() != 4096)
"""


@contextlib.contextmanager
def trainer_that_leaves(free):
    """A process that takes the rest of the card, and must still be able to compute at the end."""
    command = [sys.executable, "-c", TRAINER, str(free)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout.readline() == "full\n"
        yield
    assert trainer.returncode == 0


def test_a_full_card_is_left_alone(tmp_path):
    llama(tmp_path)
    with trainer_that_leaves(512 << 20):
        waiting, result = run(tmp_path, device="cuda"), run(tmp_path, device="auto")
    assert (waiting.outcome, waiting.retry) == ("skipped", True)
    assert (said(result), result.device) == ("passed", "cpu") and result.why_not_the_gpu


def test_a_pass_fits_into_what_a_trainer_leaves(tmp_path):
    llama(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=16)
    total = torch.cuda.get_device_properties(0).total_memory
    with trainer_that_leaves(max(total // 10, 2 << 30) + (4 << 30)):
        result = run(tmp_path, device="auto")
    assert (said(result), result.device) == ("passed", "cuda:0") and result.peak_memory < 3 << 30
