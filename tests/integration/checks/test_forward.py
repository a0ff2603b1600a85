"""What the forward pass makes of damaged and healthy checkpoints.

A child process spends seconds on imports, so these run the worker's code in this one.
"""

import contextlib
import json
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from simulated_gpu import simulated_gpu
from support import ROOT

from ckptsync.checks.forward import Options
from ckptsync.checks.forward.detect import detect
from ckptsync.checks.forward.reference import save_reference
from ckptsync.checks.forward.worker import layers
from ckptsync.checks.forward.worker.protocol import Request, Stopped
from ckptsync.checks.forward.worker.run import run
from ckptsync.model.verdict import Forward

LOADERS = ROOT / "examples/loaders"
PLAIN = f"{LOADERS}/plain_module.py:load"
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
UP = "model.layers.1.mlp.up_proj.weight"


def names_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def check(folder: Path, memory: int = 1 << 30, gpu: bool = False, beside: Path | None = None, **settings) -> Forward:
    """With `gpu`, it runs on the simulated one."""
    names, options = names_in(folder), Options(**settings)
    try:
        targets = detect(folder, names, options, beside).targets
    except Stopped as stopped:
        return Forward(outcome=stopped.outcome, reason=str(stopped))
    device = "cuda:0" if gpu else "cpu"
    request = Request(str(folder), names, targets, options.loader, False, device, memory, memory, options.probe)
    with mock.patch.object(sys, "path", list(sys.path)), simulated_gpu() if gpu else contextlib.nullcontext():
        report = run(request, lambda least, most: memory)
    return Forward.model_validate_json(json.dumps(report))


def said(result: Forward) -> str:
    return f"{result.outcome}: {result.reason}" if result.reason else result.outcome


def build(name: str, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**settings)).eval()


def llama(folder: Path, **settings):
    model = build("LlamaForCausalLM", **DECODER | settings)
    model.save_pretrained(folder)
    return model


def edit(folder: Path, change: Callable[[dict], object], name: str = "model.safetensors") -> None:
    weights = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    change(weights)
    save_file(weights, folder / name, {"format": "pt"})


def rename(weights: dict, old: str, new: str) -> None:
    for name in list(weights):
        weights[name.replace(old, new, 1)] = weights.pop(name)


def configure(folder: Path, name: str = "config.json", **changes) -> None:
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


@pytest.fixture(params=[1 << 30, 20_000], ids=["whole", "layer by layer"])
def memory(request) -> int:
    return request.param


@pytest.mark.hub
def test_the_verdict_says_what_ran(tmp_path):
    model = llama(tmp_path)
    result = check(tmp_path)
    assert (said(result), result.model, result.seed) == ("passed", "LlamaForCausalLM", 0)
    assert result.inputs == {"input_ids": (2, 16), "attention_mask": (2, 16)}
    assert result.tensors == len(model.state_dict())
    assert result.versions["transformers"] == transformers.__version__


DAMAGE = {
    "missing": (lambda w: w.pop(UP), f"failed: tensor {UP} is missing"),
    "untied head missing": (lambda w: w.pop("lm_head.weight"), "failed: tensor lm_head.weight is missing"),
    "misshapen": (
        lambda w: w.update({UP: w[UP][:5]}),
        f"failed: tensor {UP} has shape [5, 32] where the model needs [64, 32]",
    ),
    "nan": (lambda w: w[UP][0].fill_(torch.nan), "failed: the forward pass gave NaN in `logits`"),
    "overflow": (
        lambda w: (w["lm_head.weight"][0, :1].fill_(3e38), w["model.norm.weight"].mul_(100)),
        "failed: the forward pass gave infinity in `logits`",
    ),
    "zeros": (lambda w: [t.zero_() for t in w.values()], "failed: the forward pass gave the same value throughout"),
    "compiled": (lambda w: rename(w, "", "_orig_mod."), "skipped: its tensors' names carry `_orig_mod.`"),
    "compiled inside": (lambda w: rename(w, ".mlp.", "._orig_mod.mlp."), "skipped: its tensors' names carry `_orig"),
    "ddp": (lambda w: rename(w, "", "module."), "skipped: its tensors' names carry `module.`"),
    "other names": (lambda w: rename(w, "", "student."), "skipped: it has tensors such as student."),
    "an extra tensor": (lambda w: w.update(value_head=torch.ones(3)), "passed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage(tmp_path, damage, memory):
    change, expected = DAMAGE[damage]
    llama(tmp_path)
    edit(tmp_path, change)
    assert said(check(tmp_path, memory)).startswith(expected)


def test_an_absent_tied_head_is_healthy(tmp_path, memory):
    llama(tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert said(check(tmp_path, memory)) == "passed"


@pytest.mark.hub
def test_shards(tmp_path, memory):
    build("LlamaForCausalLM", **DECODER).save_pretrained(tmp_path, max_shard_size="40KB")
    assert said(check(tmp_path, memory)) == "passed"
    shard = min(tmp_path.glob("model-*"))
    shard.unlink()
    assert said(check(tmp_path)) == f"failed: model.safetensors.index.json lists {shard.name}, which is missing"


def test_pytorch_model_bin(tmp_path, memory):
    weights = llama(tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert said(check(tmp_path, memory)) == "passed"
    del weights[UP]
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert said(check(tmp_path, memory)) == f"failed: tensor {UP} is missing"


@pytest.mark.parametrize("part", ["w1", "w2"])
def test_a_missing_expert(tmp_path, part):
    build("MixtralForCausalLM", **DECODER, num_local_experts=4).save_pretrained(tmp_path)
    edit(tmp_path, lambda w: w.pop(f"model.layers.0.block_sparse_moe.experts.2.{part}.weight"))
    result = check(tmp_path)
    assert result.outcome == "failed" and "model.layers.0.mlp.experts" in result.reason


def test_an_encoder_built_without_its_pooler_is_healthy(tmp_path):
    transformers.BertModel(transformers.BertConfig(**TEXT), add_pooling_layer=False).save_pretrained(tmp_path)
    assert said(check(tmp_path)) == "passed"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architectures": ["OurOwnLlama"]}, "has no OurOwnLlama"),
        ({"architectures": None}, "where the model expects"),
        ({"model_type": "from-the-future"}, "could not be loaded"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "quantised"),
        ({"auto_map": {"AutoModel": "model.Model"}}, "--trust-remote-code"),
    ],
)
def test_a_model_that_cannot_be_built_as_it_was_saved_is_not_blamed(tmp_path, changes, expected):
    llama(tmp_path)
    edit(tmp_path, lambda w: w.pop(UP))
    configure(tmp_path, **changes)
    result = check(tmp_path)
    assert result.outcome == "skipped" and expected in result.reason


def test_weights_beyond_the_budget_live_in_files():
    with layers.Keeper(beyond=300_000).for_new_parameters():
        kept, spilled = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
    assert not kept.weight.untyped_storage().filename and spilled.weight.untyped_storage().filename
    spilled.load_state_dict(kept.state_dict())
    assert torch.equal(spilled(torch.ones(256)), kept(torch.ones(256)))


# Adapters

LORA = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"


def adapter(tmp_path: Path, config=None, prepare=lambda base: base, cls="AutoModelForCausalLM", **settings) -> Path:
    llama(tmp_path / "base")
    base = getattr(transformers, cls).from_pretrained(tmp_path / "base", **settings)
    prepare(base)
    config = config or peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


ADAPTERS = {
    "lora": {},
    "no task": {"config": peft.LoraConfig(use_dora=True)},
    "prompt": {"config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)},
    "ia3": {"config": peft.IA3Config(task_type="CAUSAL_LM")},
    "added tokens": {"prepare": lambda base: base.resize_token_embeddings(140)},
    "new head": {
        "config": peft.LoraConfig(task_type="SEQ_CLS"),
        "cls": "AutoModelForSequenceClassification",
        "num_labels": 5,
    },
}


@pytest.mark.hub
@pytest.mark.parametrize("kind", ADAPTERS)
def test_healthy_adapters(tmp_path, kind, memory):
    folder = adapter(tmp_path, **ADAPTERS[kind])
    assert said(check(folder, memory)) == said(check(folder, memory, gpu=True)) == "passed"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: w.pop(LORA), f"failed: tensor {LORA} is missing"),
        (lambda w: w.update({LORA: w[LORA][:3]}), f"failed: tensor {LORA} has shape [3, 8]"),
        (lambda w: w[LORA].fill_(torch.nan), "failed: the forward pass gave NaN"),
        (lambda w: rename(w, "", "_orig_mod."), "skipped: its tensors' names carry `_orig_mod.`"),
    ],
)
def test_damaged_adapters(tmp_path, change, expected):
    folder = adapter(tmp_path)
    edit(folder, change, "adapter_model.safetensors")
    assert said(check(folder)).startswith(expected)


def test_an_adapter_is_not_blamed_for_its_base(tmp_path):
    folder = adapter(tmp_path)
    edit(tmp_path / "base", lambda w: w.pop(UP))
    assert said(check(folder)).startswith(f"skipped: neither the adapter nor its base has {UP}")
    configure(tmp_path / "base", model_type="own", auto_map={"AutoModel": "model.Model"})
    assert said(check(folder)).startswith("skipped: the adapter's base model brings its own code")
    (tmp_path / "base").rename(tmp_path / "gone")
    assert said(check(folder)).startswith("skipped: the adapter's base model is neither here nor public")


# Loaders


def plain(folder: Path, change: Callable[[dict], object] = len):
    torch.manual_seed(0)
    model = runpy.run_path(str(LOADERS / "plain_module.py"))["Classifier"]()
    weights = model.state_dict()
    change(weights)
    folder.mkdir(exist_ok=True)
    torch.save(weights, folder / "model.pt")
    return model


def loader_of(folder: Path, body: str) -> str:
    (folder / "custom.py").write_text(f"import os, sys, time, torch\ndef load(path, device):\n    {body}\n")
    return f"{folder}/custom.py:load"


STATE_DICTS = {
    "healthy": (len, "passed"),
    "missing": (lambda w: w.popitem(), "bias is missing"),
    "misshapen": (lambda w: w.update({next(iter(w)): torch.ones(3)}), "has shape [3] where the model needs ["),
    "compiled": (lambda w: rename(w, "", "_orig_mod."), "skipped: its tensors' names carry `_orig_mod.`"),
}


@pytest.mark.parametrize("case", STATE_DICTS)
def test_the_plain_module_example(tmp_path, case):
    change, expected = STATE_DICTS[case]
    plain(tmp_path, change)
    assert expected in said(check(tmp_path, loader=PLAIN))
    (tmp_path / "notes.txt").touch()
    assert expected in said(check(tmp_path, 1000, loader=PLAIN))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", STATE_DICTS)
def test_the_dcp_example(tmp_path, case, memory):
    import torch.distributed.checkpoint as dcp

    change, expected = STATE_DICTS[case]
    weights = runpy.run_path(str(LOADERS / "dcp_checkpoint.py"))["LanguageModel"]().state_dict()
    change(weights)
    dcp.save({"model": weights, "optimizer": {"step": torch.tensor(3)}}, checkpoint_id=tmp_path)
    assert expected in said(check(tmp_path, memory, loader=f"{LOADERS}/dcp_checkpoint.py:load"))


def test_the_diffusers_example(tmp_path):
    from diffusers import UNet2DConditionModel

    UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
    ).save_pretrained(tmp_path / "unet")
    loader = f"{LOADERS}/diffusers_unet.py:load"
    assert said(check(tmp_path, loader=loader)) == "passed"
    edit(tmp_path, lambda w: w.pop("conv_in.bias"), "unet/diffusion_pytorch_model.safetensors")
    assert said(check(tmp_path, loader=loader)) == "failed: tensor conv_in.bias is missing"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import no_such_package", "skipped: an import failed (ModuleNotFoundError: No module named 'no_such_pa"),
        ("sys.exit(3)", "skipped: the model could not be loaded (SystemExit: 3); check the loader"),
        ("open(path.parent / 'absent.yaml')", "No such file or directory: 'absent.yaml'); check the loader"),
        ("torch.empty(1 << 60, dtype=torch.uint8)", "skipped: the forward pass ran out of memory"),
        ("return torch.nn.Linear(2, 2)", "skipped: the loader must return"),
        ("return torch.nn.Linear(2, 2), torch.ones(3)", "skipped: the model could not be run (RuntimeError"),
        ("return torch.nn.Linear(2, 2, device='meta'), torch.ones(2)", "skipped: the loader left weight on the meta"),
        ("return torch.nn.Identity(), 'text'", "skipped: the model returned no tensor"),
        ("torch.nn.Linear(2, 2).load_state_dict(torch.load(path))", "skipped: it has tensors such as layers.0.bias"),
        ("return torch.nn.Identity(), torch.tensor([1, 2, -torch.inf])", "passed"),
        ("return torch.nn.Identity(), torch.full([3], -torch.inf)", "failed: the forward pass gave infinity"),
        ("return torch.nn.Bilinear(2, 3, 4), (torch.ones(2), torch.ones(3))", "passed"),
    ],
)
def test_what_a_loader_may_do(tmp_path, body, expected):
    plain(tmp_path / "checkpoint")
    assert expected in said(check(tmp_path / "checkpoint", loader=loader_of(tmp_path, body)))


def test_a_loader_that_is_not_there(tmp_path):
    assert said(check(tmp_path, loader=f"{tmp_path}/no.py:load")).startswith("skipped: the loader's file no.py does")
    assert said(check(tmp_path, loader=f"{PLAIN}_it")).startswith("skipped: plain_module.py has no function load_it")


def test_gpt2_in_bfloat16_keeps_its_values_and_an_exact_reference(tmp_path):
    model = build("GPT2LMHeadModel", n_embd=256, n_layer=1, n_head=2, vocab_size=128).bfloat16()
    model.save_pretrained(tmp_path)
    assert said(check(tmp_path)) == "passed"
    tokens = torch.arange(32)[None]
    save_reference(tmp_path, tokens, model(tokens).logits, rtol=0, atol=0)
    assert said(check(tmp_path)) == "passed"
    (tmp_path / "ckptsync-reference.safetensors").unlink()
    edit(tmp_path, lambda weights: weights["transformer.h.0.mlp.c_fc.weight"][3].fill_(torch.nan))
    assert said(check(tmp_path)) == "failed: the forward pass gave NaN in `logits`"
