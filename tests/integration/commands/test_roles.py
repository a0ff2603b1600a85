"""What a file holds, and not its name, decides what `pull --weights-only` and `export` take."""

import shutil

import numpy as np
import pytest
from huggingface_hub import HfApi
from safetensors.numpy import save_file
from support import ROOT, cli, pulled, push

import ckptsync

MATRIX = np.random.default_rng(0).standard_normal((8, 8), dtype=np.float32)
LAYER, MOMENTS = {"layer.weight": MATRIX}, {"state.0.exp_avg": MATRIX, "state.0.exp_avg_sq": MATRIX**2}


def stored(out, **files):
    (folder := out / "checkpoint-1").mkdir()
    (folder / "config.json").write_text("{}")
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors")
    push(folder, "me/run", device="none")


@pytest.mark.parametrize("tensors", [LAYER, LAYER | MOMENTS, {"model.layer.weight": MATRIX} | MOMENTS])
def test_weights_under_a_name_like_an_optimizers_are_pulled(hub, out, tensors):
    stored(out, with_optimizer=tensors, moments=MOMENTS)
    assert sorted(pulled("me/run", weights_only=True)) == ["config.json", "with_optimizer.safetensors"]


@pytest.mark.parametrize("sampler", [LAYER, {"projection": MATRIX}])
def test_export_takes_all_that_may_be_weights_and_no_state(hub, out, sampler):
    stored(out, model=LAYER, adam=MOMENTS, sampler=sampler, scheduler={"step": np.ones(1, np.int64)})
    files = ckptsync.export("me/run", "me/model").files
    assert files == ["README.md", "config.json", "model.safetensors", "sampler.safetensors"]


def test_a_model_that_is_called_sampler_is_scanned(hub, out):
    with pytest.raises(ckptsync.BadCheckpoint, match="holds NaN"):
        stored(out, model=LAYER, sampler={"layer.weight": MATRIX * np.nan})


def test_the_stubs_of_zero_3_are_not_exported_as_a_model(hub, out):
    shards = next((ROOT / "tests/fixtures/recorded").rglob("zero_pp_rank_1_*model_states.pt")).parent
    shutil.copytree(shards, out / "global_step100")
    (out / "latest").write_text("global_step100")
    push(out, "me/run", device="none")
    assert "name its transformers config" in cli("export", "me/run", "me/model", code=2).stderr
    assert not HfApi().repo_exists("me/model")
    assert pulled("me/run", weights_only=True) == pulled("me/run")


@pytest.mark.parametrize("tensors", [LAYER, {"generator.layer.weight": MATRIX} | MOMENTS])
def test_layers_in_a_file_that_is_called_an_optimizers_are_never_left_out(hub, out, tensors):
    stored(out, model=LAYER, optim_bundle=tensors, model_extra=MOMENTS, optimizer={"mu.layer.weight": MATRIX})
    assert sorted(pulled("me/run", weights_only=True)) == [
        "config.json",
        "model.safetensors",
        "optim_bundle.safetensors",
    ]
