"""`export`: the model alone, in a repo or a folder, as a stranger would load it."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import HfApi, ModelCard, hf_hub_download, snapshot_download
from safetensors.torch import load_file
from support import ROOT, cli, cli_json, contents, files_on, listed, push, tensors, with_a_config
from writers import recorded

import ckptsync
from ckptsync.checks.forward.worker.protocol import REFERENCE

from ..checks.test_forward import DECODER, build

BUCKET = "hf://buckets/me/store/run"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("dest", "pack"), [("me/run", False), ("me/run", True), (BUCKET, False)])
def test_export_puts_the_model_alone_at_the_root_of_a_private_repo(hub, out, tmp_path, dest, pack):
    for step in (1, 2, 3):
        push(with_a_config(out, step), dest, pack=pack, device="none")
    result = cli_json("export", dest, "me/model", "--step", 2)
    wanted = {
        name: contents(out / "checkpoint-2")[name] for name in ("config.json", "model.safetensors", "tokenizer.json")
    }
    assert files_on("me/model") == [".gitattributes", "README.md", *wanted]
    assert wanted.items() <= contents(snapshot_download("me/model", cache_dir=tmp_path / "cache")).items()
    assert (result["bytes_sent"] < 1000) == (dest == "me/run" and not pack)
    assert HfApi().repo_info("me/model").private
    assert ckptsync.export(dest, "me/model", step=2).revision == result["revision"]
    ckptsync.delete(dest)
    assert wanted.items() <= contents(snapshot_download("me/model", cache_dir=tmp_path / "later")).items()


def test_export_refuses_a_prefix_and_shards_with_no_config(hub, out):
    tensors(out / "checkpoint-1/global_step1/model.safetensors", 1)
    push(out / "checkpoint-1", "me/run")
    assert "give TARGET as user/repo" in cli("export", "me/run", "me/model/sub", code=2).stderr
    assert "--model-config" in cli("export", "me/run", "me/model", code=2).stderr
    assert not HfApi().repo_exists("me/model")


def test_export_passes_over_a_checkpoint_that_has_rotted(hub, out, tmp_path):
    for step in (1, 2):
        push(with_a_config(out, step), "me/run", device="none")
    hub.damage("me/run", "checkpoint-2/model.safetensors")
    HfApi().create_repo("me/model")
    exported = ckptsync.export("me/run", "me/model")
    assert (exported.checkpoint.step, exported.notes[-1]) == (1, "me/model was there already, and stays public")
    weights = contents(snapshot_download("me/model", cache_dir=tmp_path / "cache"))["model.safetensors"]
    assert weights == contents(out / "checkpoint-1")["model.safetensors"]
    assert listed("me/run") == [(2, "pending"), (1, "intact")]


def test_export_downloads_no_weights_if_it_is_told_not_to(hub, out):
    push(with_a_config(out, 1, size=12_000_000), "me/run", device="none")
    hub.reset()
    cli("export", "me/run", "me/model", "--read-back", "sampled")
    assert hub.stats()["bytes_down"] + hub.stats()["bytes_up"] < 100_000


def exported(target, tmp_path):
    found = contents(snapshot_download(target, cache_dir=tmp_path / "cache") if target == "me/model" else target)
    return {name: data for name, data in found.items() if not name.startswith(".")}


def put(target, name, data):
    if target == "me/model":
        HfApi().upload_file(path_or_fileobj=data, path_in_repo=name, repo_id=target)
    else:
        (target / name).write_bytes(data)


@pytest.mark.parametrize("kind", ["repo", "folder"])
def test_exporting_again_replaces_only_what_an_export_wrote(hub, out, tmp_path, kind):
    target = "me/model" if kind == "repo" else tmp_path / "model"
    (with_a_config(out, 1) / "old.txt").write_text("old")
    (out / "checkpoint-1/trainer_state.json").touch()
    for step in (2, 3):
        with_a_config(out, step)
    push(out, "me/run", device="none", health="off")
    ckptsync.export("me/run", target, step=1)
    put(target, "LICENSE", b"mine")
    ckptsync.export("me/run", target, step=2)
    files = exported(target, tmp_path)
    assert sorted(files) == ["LICENSE", "README.md", "config.json", "model.safetensors", "tokenizer.json"]
    assert files["model.safetensors"] == contents(out / "checkpoint-2")["model.safetensors"]
    assert b"| Step | 2 |" in files["README.md"]

    put(target, "README.md", b"my card")
    assert "README.md stays" in str(ckptsync.export("me/run", target).notes)
    assert exported(target, tmp_path)["README.md"] == b"my card"
    put(target, "config.json", b"my config")
    assert "config.json that no export wrote" in cli("export", "me/run", target, "--step", 1, code=2).stderr


def test_a_place_with_other_files_is_left_as_it_is(hub, out):
    push(with_a_config(out, 1), "me/run", device="none")
    for target in ("me/run", out):
        assert "is not empty" in cli("export", "me/run", target, code=2).stderr


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Each has the trained model's logits as a reference."""
    folder = tmp_path_factory.mktemp("shards")
    subprocess.run([sys.executable, ROOT / "tests/writers/fsdp.py", folder], check=True)
    for stage in ("zero2", "zero3"):
        shutil.copytree(recorded.FOLDER / stage, folder / stage)
    return folder


def logits_beside_the_trainers(target, checkpoint):
    reference = load_file(checkpoint / REFERENCE)
    [tokens], [theirs] = ([t for name, t in reference.items() if name.startswith(k)] for k in ("input", "output"))
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert not (info["missing_keys"] or info["unexpected_keys"])
    return loaded(tokens).logits, theirs


@pytest.mark.parametrize("kind", ["dcp", "accelerate", "verl", "full", "zero2", "zero3"])
def test_shards_become_a_model_with_the_trainers_logits(hub, shards, out, tmp_path, warm_forward, kind):
    push(saved := shutil.copytree(shards / kind, out / "checkpoint-1"), dest := tmp_path / "archive", device="none")
    result = ckptsync.export(dest, tmp_path / "model")
    assert [name for name in result.files if name.endswith((".pt", ".bin", ".distcp")) or "/" in name] == []
    # ZeRO's were recorded on another processor.
    assert torch.allclose(*logits_beside_the_trainers(tmp_path / "model", saved), rtol=0, atol=1e-6 * ("zero" in kind))


def test_shards_take_a_config_from_elsewhere_a_type_and_little_memory(hub, shards, out, tmp_path, warm_forward):
    saved = shutil.copytree(shards / "dcp", out / "checkpoint-1")
    config = (saved / "config.json").rename(tmp_path / "config.json")
    push(saved, "me/run", device="none")
    cli("export", "me/run", "me/model", "--model-config", config, "--dtype", "bf16", "--check-memory", "20kB")
    assert "model.safetensors.index.json" in files_on("me/model")
    ours, theirs = logits_beside_the_trainers("me/model", saved)
    assert ours.dtype is torch.bfloat16 and torch.allclose(ours.float(), theirs, atol=0.02)

    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 5}))
    assert "do not fit the config" in cli("export", "me/run", "me/other", "--model-config", config, code=2).stderr
    assert not HfApi().repo_exists("me/other")


def test_a_whole_model_takes_a_type_that_holds_its_values(hub, out, tmp_path, warm_forward):
    trained = build("LlamaForCausalLM", **DECODER)
    trained.lm_head.weight.data[0, 0] = 1e5
    trained.save_pretrained(out / "checkpoint-1")
    push(out, "me/run", device="none")
    assert "too large for float16" in cli("export", "me/run", tmp_path / "m", "--dtype", "float16", code=2).stderr
    ckptsync.export("me/run", tmp_path / "m", dtype="bfloat16")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert torch.equal(loaded.lm_head.weight, trained.lm_head.weight.bfloat16())


def lora(base, task):
    build("LlamaForCausalLM", **DECODER).save_pretrained(base)
    cls = transformers.AutoModelForSequenceClassification if task == "SEQ_CLS" else transformers.AutoModelForCausalLM
    config = peft.LoraConfig(task_type=task, r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(cls.from_pretrained(base), config)


def pipeline(*_):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=4, layers_per_block=1, **blocks)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 33}
KINDS = {
    "language model": lambda *_: build("LlamaForCausalLM", **DECODER),
    "classifier": lambda *_: build("LlamaForSequenceClassification", **DECODER),
    "encoder and decoder": lambda *_: build("T5ForConditionalGeneration", **T5),
    "bare model": lambda *_: build("LlamaModel", **DECODER),
    "LoRA for a language model": lambda base: lora(base, "CAUSAL_LM"),
    "LoRA for a classifier": lambda base: lora(base, "SEQ_CLS"),
    "LoRA with no task": lambda base: lora(base, None),
    "pipeline": pipeline,
    "diffusion model": lambda *_: pipeline().unet,
}


def model_from_the_card(repo):
    card = Path(hf_hub_download(repo, "README.md")).read_text()
    exec(textwrap.dedent(re.search(r"(?m)^    from .*\n    model = .*", card)[0]), names := {})
    return names["model"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_snippets_of_both_cards_give_the_model_that_was_saved(hub, out, tmp_path, passing, kind):
    (saved := KINDS[kind](tmp_path / "base")).save_pretrained(out / "checkpoint-1")
    # A repo of an earlier test must not be taken for this one.
    run, target, base = (f"me/{name}-{list(KINDS).index(kind)}" for name in ("run", "model", "base"))
    push(out / "checkpoint-1", run, **passing)
    found = [model_from_the_card(run)]
    if "LoRA" in kind:
        assert "--base-model OWNER/NAME" in cli("export", run, target, code=2).stderr
        push(tmp_path / "base", "me/bases", device="none")
        ckptsync.export("me/bases", base)
        shutil.rmtree(tmp_path / "base")
    ckptsync.export(run, target, base_model=base)
    assert ModelCard.load(hf_hub_download(target, "README.md")).data.base_model == base
    for loaded in (*found, model_from_the_card(target)):
        ours, theirs = (getattr(one, "unet", one).state_dict() for one in (loaded, saved))
        assert type(loaded) is type(saved) and ours.keys() == theirs.keys()
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs if "original_module" not in name)
