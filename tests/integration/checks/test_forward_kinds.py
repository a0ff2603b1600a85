"""The kinds of checkpoint that run with no loader, beyond plain transformers folders."""

import os
import shutil
import subprocess
import sys

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT
from writers import recorded

from ckptsync.checks.forward.reference import save_reference

from .test_forward import DECODER, TEXT, UP, adapter, build, check, configure, edit, llama, said
from .test_forward_child import run
from .test_forward_models import ARCHITECTURES

TOKENS = torch.arange(3, 19)[None]

# Shards. Each has the trained model's logits as a reference, so a pass shows that it was put together rightly.


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    subprocess.run([sys.executable, ROOT / "tests/writers/fsdp.py", folder], check=True)
    for stage in ("zero2", "zero3"):
        shutil.copytree(recorded.FOLDER / stage, folder / stage)
    return folder


@pytest.mark.parametrize("kind", ["dcp", "accelerate", "verl", "full", "zero2", "zero3"])
def test_shards_with_a_config(written, kind):
    for result in check(written / kind), check(written / kind, 4000, gpu=True):
        assert (said(result), result.model, result.parity[0].matches) == ("passed", "LlamaForCausalLM", True)


@pytest.mark.parametrize(("kind", "advice"), [("dcp", "dcp.load("), ("zero3", "get_fp32_state_dict_from_zero")])
def test_the_config_may_lie_beside_the_shards_or_be_named(written, tmp_path, kind, advice):
    folder = shutil.copytree(written / kind, tmp_path / "step-1")
    config = (folder / "config.json").rename(tmp_path / "config.json")
    assert "--model-config" in check(folder).reason and advice in check(folder).reason
    assert said(check(folder, beside=tmp_path)) == "passed"
    assert said(check(folder, model_config=str(config))) == said(check(folder, model_config=str(tmp_path))) == "passed"


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"hidden_size": 32}, {"model_type": "gpt2"}]
)
def test_shards_are_not_blamed_for_another_models_config(written, tmp_path, change):
    folder = shutil.copytree(written / "dcp", tmp_path / "step-1")
    configure(folder, **change)
    assert check(folder).outcome == "skipped" and "--model-config" in check(folder).reason


@pytest.mark.parametrize(
    ("kind", "file"), [("dcp", "__1_0.distcp"), ("verl", "*_rank_1.pt"), ("zero3", "*_rank_1_*optim_states.pt")]
)
def test_one_nodes_shards_prove_nothing(written, tmp_path, kind, file):
    folder = shutil.copytree(written / kind, tmp_path / "step-1")
    next(folder.rglob(file)).unlink()
    assert check(folder).outcome == "skipped"


def test_shards_are_not_narrowed_to_the_float16_of_a_config(tmp_path):
    model = build("LlamaForCausalLM", **DECODER, dtype="float16").bfloat16()
    model.lm_head.weight.data *= 1e7
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model_fsdp.bin")
    assert said(check(tmp_path)) == "passed"


def test_a_second_model_does_not_answer_for_the_shards(tmp_path):
    model = llama(tmp_path / "ref_model")
    model.config.save_pretrained(tmp_path)
    model.lm_head.weight.data[0, 0] = torch.nan
    torch.save(model.state_dict(), tmp_path / "pytorch_model_fsdp.bin")
    assert check(tmp_path).outcome == "failed"


def test_shards_with_other_names_get_the_lines_of_a_loader(written, tmp_path, warm_forward):
    folder = shutil.copytree(written / "dcp", tmp_path / "step-1")
    configure(folder, model_type="gpt2")
    assert "dcp.load(" in run(folder).reason


def test_nothing_that_a_shard_names_is_run(written, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(written / "zero2", tmp_path / "step-1")
    path = next(folder.rglob("mp_rank_00_model_states.pt"))
    weights = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    torch.save({"module": weights, "args": Call()}, path)
    (folder / "ckptsync-reference.safetensors").unlink()
    assert said(check(folder)) == "passed" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "wrap", "line"),
    [
        ("model.pt", lambda weights: weights, "m.load_state_dict(torch.load(path, 'cpu'))"),
        ("last.ckpt", lambda weights: {"state_dict": weights, "epoch": 1}, "torch.load(path, 'cpu')['state_dict']"),
    ],
)
def test_the_loader_that_a_reason_shows_works(tmp_path, name, wrap, line):
    (folder := tmp_path / "step-1").mkdir()
    torch.save(wrap(torch.nn.Linear(3, 2).state_dict()), folder / name)
    code = check(folder).reason.split("`")[1]
    assert line in code
    preamble = "import torch\nMyModel, inputs = lambda: torch.nn.Linear(3, 2), torch.ones(3)\n"
    (tmp_path / "advised.py").write_text(preamble + code)
    assert said(check(folder, loader=f"{tmp_path}/advised.py:load")) == "passed"


# diffusers

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CROSS = BLOCKS | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 8}
UNET = CROSS | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "sample_size": 8}
XL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
VAE = BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
JOINT = HEADS | {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}
DIFFUSERS = [
    ("UNet2DModel", BLOCKS | {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}),
    ("UNet2DConditionModel", UNET),
    ("UNet2DConditionModel", UNET | XL),
    ("AutoencoderKL", VAE),
    ("ControlNetModel", CROSS | {"conditioning_embedding_out_channels": (4, 8)}),
    ("DiTTransformer2DModel", HEADS | {"sample_size": 8}),
    ("PixArtTransformer2DModel", HEADS | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 8}),
    ("SD3Transformer2DModel", JOINT | {"sample_size": 8, "caption_projection_dim": 16, "pos_embed_max_size": 8}),
    ("FluxTransformer2DModel", JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True}),
    ("WanTransformer3DModel", HEADS | {"attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 32}),
]


@pytest.mark.parametrize(("name", "settings"), DIFFUSERS, ids=[name for name, _ in DIFFUSERS])
def test_diffusers_models(tmp_path, name, settings):
    model = getattr(diffusers, name)(**settings)
    for parameter in model.parameters():
        # As a step of training does to the layers that start at zero.
        parameter.data += 0.01 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    for result in check(tmp_path), check(tmp_path, 4000, gpu=True):
        assert (said(result), result.model) == ("passed", name)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_each_model_of_a_pipeline_runs(tmp_path, variant):
    parts = {"unet": diffusers.UNet2DConditionModel(**UNET), "vae": diffusers.AutoencoderKL(**VAE)}
    parts |= {"text_encoder": build("CLIPTextModel", **TEXT), "scheduler": diffusers.DDIMScheduler(steps_offset=1)}
    absent = dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionPipeline(**parts, **absent, requires_safety_checker=False)
    pipeline.save_pretrained(tmp_path, variant=variant)
    result = check(tmp_path)
    assert (said(result), result.model) == ("passed", "CLIPTextModel + UNet2DConditionModel + AutoencoderKL")
    edit(tmp_path, lambda w: w.pop("conv_in.bias"), next(tmp_path.glob("unet/*.safetensors")))
    assert said(check(tmp_path)) == "failed: in unet/ tensor conv_in.bias is missing"


def test_the_last_of_many_models_runs_too(tmp_path):
    for number in range(10):
        llama(tmp_path / f"member{number}")
    edit(tmp_path / "member9", lambda weights: weights.pop(UP))
    assert said(check(tmp_path)).startswith("failed: in member9/ tensor")


# Adapters


def test_adapters_in_subfolders(tmp_path):
    llama(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"), adapter_name="policy")
    model.add_adapter("reference", peft.LoraConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(folder := tmp_path / "step-1")
    assert said(check(folder)) == "passed"
    edit(folder, lambda w: w.popitem(), "reference/adapter_model.safetensors")
    assert said(check(folder)).startswith("failed: in reference/ tensor")


@pytest.mark.parametrize("name", recorded.BASES)
def test_adapters_that_transformers_4_57_saved(tmp_path, name):
    recorded.base(name).save_pretrained(tmp_path / "base")
    folder = shutil.copytree(recorded.FOLDER / name, tmp_path / "adapter")
    configure(folder, "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    assert said(check(folder)) == said(check(folder, 2000, gpu=True)) == "passed"


EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen3MoeForCausalLM", EXPERTS),
        ("LlavaForConditionalGeneration", {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}),
        (
            "LlavaForConditionalGeneration",
            {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
        ),
    ],
)
def test_adapters_on_experts_and_multimodal_bases(tmp_path, name, settings):
    build(name, **ARCHITECTURES[name]).save_pretrained(tmp_path / "base")
    model = getattr(transformers, name).from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    peft.get_peft_model(model, config).save_pretrained(folder := tmp_path / "adapter")
    assert said(check(folder)) == said(check(folder, 4000, gpu=True)) == "passed"


def test_tensors_both_missing_and_left_over_prove_nothing(tmp_path):
    llama(tmp_path / "model")
    edit(tmp_path / "model", lambda w: w.update({UP.replace("up_proj", "w3"): w.pop(UP)}))
    edit(folder := adapter(tmp_path), lambda w: w.update(renamed=w.popitem()[1]), "adapter_model.safetensors")
    assert check(tmp_path / "model").outcome == check(folder).outcome == "skipped"


# Configs that ask for more than plain torch


def test_a_built_in_architecture_with_a_leftover_auto_map(tmp_path):
    llama(tmp_path)
    configure(tmp_path, auto_map={"AutoConfig": "org/model--own.Config", "AutoModelForCausalLM": "own.Model"})
    assert said(check(tmp_path)) == "passed"


@pytest.mark.parametrize("kernel", ["flash_attention_2", "flash_attention_3", "kernels-community/flash-attn"])
def test_kernels_are_neither_needed_nor_fetched(tmp_path, hub, warm_forward, kernel):
    llama(tmp_path)
    configure(tmp_path, attn_implementation=kernel, _attn_implementation=kernel)
    assert said(run(tmp_path)) == "passed"
    assert not hub.stats()["requests"]


def test_fp8_is_dequantised(tmp_path):
    model = llama(tmp_path)

    def quantise(weights):
        for name in [name for name in weights if name.endswith("proj.weight")]:
            weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 64)
            model.get_parameter(name).data = weights[name].float() / 64

    edit(tmp_path, quantise)
    configure(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    save_reference(tmp_path, TOKENS, model(TOKENS).logits, rtol=0.02, atol=0.005)
    assert said(check(tmp_path)) == said(check(tmp_path, 4000, gpu=True)) == "passed"


def test_mxfp4_is_dequantised(tmp_path):
    build("GptOssForCausalLM", **DECODER, num_local_experts=4, head_dim=16).bfloat16().save_pretrained(tmp_path)

    def quantise(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)

    edit(tmp_path, quantise)
    assert any(name.endswith("_blocks") for name in load_file(tmp_path / "model.safetensors"))
    configure(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert said(check(tmp_path)) == said(check(tmp_path, gpu=True)) == "passed"


def test_a_head_that_starts_at_zero_is_not_bad(tmp_path):
    llama(tmp_path)
    edit(tmp_path, lambda w: w["lm_head.weight"].zero_())
    assert said(check(tmp_path)).startswith("skipped: its output is constant since lm_head.weight is all zeros")


@pytest.mark.parametrize(
    ("critic", "outcome"), [("whole", "passed"), ("half", "skipped"), ("with NaN", "failed"), ("no config", "skipped")]
)
def test_every_sharded_model_runs_or_the_pass_does_not_count(tmp_path, warm_forward, critic, outcome):
    for role in ("actor", "critic"):
        model, folder = build("LlamaForCausalLM", **DECODER), tmp_path / role
        state = model.state_dict()
        if role == "critic" and critic == "with NaN":
            state["lm_head.weight"][0, 0] = torch.nan
        folder.mkdir()
        halved = dict(list(state.items())[::2]) if role == "critic" and critic == "half" else state
        torch.save(halved, folder / "pytorch_model_fsdp.bin")
        if (role, critic) != ("critic", "no config"):
            model.config.save_pretrained(folder)
    result = run(tmp_path)
    assert result.outcome == outcome and (outcome == "passed" or "critic/" in result.reason)


@pytest.mark.parametrize("place", ["critic.safetensors", "the same shards"])
@pytest.mark.parametrize(("tensors", "outcome"), [(1, "passed"), (8, "skipped")])
def test_more_than_a_head_beside_a_model_is_a_model_that_was_not_run(tmp_path, warm_forward, place, tensors, outcome):
    model, extra = llama(tmp_path), {f"critic.{number}.weight": torch.ones(4, 4) for number in range(tensors)}
    if place == "the same shards":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict() | extra, tmp_path / "pytorch_model_fsdp.bin")
    else:
        save_file(extra, tmp_path / place)
    result = run(tmp_path)
    assert result.outcome == outcome and (outcome == "passed" or "critic" in result.reason)
