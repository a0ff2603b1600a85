"""Weaker evidence displaces nothing: what was not read, holds no weights, or is only a piece of a save."""

import json
import os
import sys

import numpy as np
import pytest
import ruins
from safetensors.numpy import save_file
from support import cli, contents, listed, pulled, push, push_bad, steps, tensors

import ckptsync


@pytest.mark.parametrize("suffix", ["pt", "npz"])
def test_a_file_of_random_bytes_displaces_nothing(hub, out, suffix):
    import torch

    state, file = {"layer.weight": torch.randn(8, 8)}, out / f"model_200.{suffix}"
    torch.save(state, file) if suffix == "pt" else np.savez(file, **state)
    push(out, "me/run", keep=1)
    (out / f"model_300.{suffix}").write_bytes(np.random.default_rng(0).bytes(5000))
    assert "not scanned" in str(push_bad(out, "me/run"))
    assert listed("me/run") == [(300, "suspect"), (200, "intact")]


def test_of_a_backlog_that_cannot_be_scanned_only_what_is_kept_is_sent(hub, out):
    for step in range(1, 7):
        (out / f"model_{step}.msgpack").write_bytes(np.random.default_rng(step).bytes(5000))
    assert push(out, "me/run", keep=1).sent == ["model_6.msgpack"]


def test_what_the_checking_python_cannot_read_is_shown_as_not_scanned_and_the_last_scanned_stays(hub, out, tmp_path):
    import h5py

    for step in (1, 2, 3):
        with h5py.File(out / f"model_{step}.weights.h5", "w") as file:
            file.update(ruins.weights(step))
    push(out / "model_1.weights.h5", "me/run", keep=1)
    (bare := tmp_path / "bare-python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    for step in (2, 3):
        push(out / f"model_{step}.weights.h5", "me/run", check_python=bare)
    newest, scanned = ckptsync.list_checkpoints("me/run")
    assert (newest.step, scanned.step) == (3, 1)
    assert newest.reason.startswith("not scanned") and "h5py" in newest.reason


def adapter(out, step, tensors):
    (folder := out / f"checkpoint-{step}").mkdir()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "acme/gated"}')
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    return folder


LORA = {"q_proj.lora_A.weight": np.ones((4, 16), np.float32), "lm_head.weight": np.ones((8, 16), np.float32)}


@pytest.mark.parametrize("hollow", [{}, LORA | {"lm_head.weight": np.empty(0, np.float32)}], ids=["none", "empty"])
def test_a_save_without_its_tensors_is_rejected_and_the_one_before_is_sent(hub, out, hollow, passing):
    good = adapter(out, 100, LORA)
    adapter(out, 200, hollow)
    assert "adapter_model.safetensors" in str(push_bad(out, "me/run", keep=1, **passing))
    assert (listed("me/run"), pulled("me/run")) == ([(200, "rejected"), (100, "verified")], contents(good))
    push(adapter(out, 300, LORA | {"lm_head.weight": 1.1 * LORA["lm_head.weight"]}).parent, "me/run", **passing)
    assert steps("me/run") == [300]


def test_an_empty_adapter_beside_zero_3_shards_is_sound(hub, out):
    import torch

    (shards := adapter(out, 100, {}) / "global_step100").mkdir()
    state = {"module": {"q.lora_A.weight": torch.empty(0)}, "dp_world_size": 1}
    torch.save(state, shards / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    state = {"optimizer_state_dict": {"fp32_flat_groups": [torch.randn(128)]}}
    torch.save(state, shards / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    shards.with_name("latest").write_text(shards.name)
    shards.with_name("trainer_state.json").touch()
    [checkpoint] = push(out, "me/run").checkpoints
    assert checkpoint.status == "intact" and "adapter_model.safetensors holds no tensors" in checkpoint.reason


def test_the_rank_file_that_a_crashed_trainer_left_displaces_nothing(hub, out, tmp_path):
    for rank in range(4):
        tensors(out / f"step-1/model-rank{rank}.safetensors", rank)
    push(out, "me/run", keep=1)
    tensors(first := tmp_path / "model-rank0.safetensors", 9)
    crash = 'mkdir "$1" && cp "$2" "$1" && exit 9'
    done = cli("watch", out, "me/run", "--", "sh", "-c", crash, "sh", out / "step-2", first, code=9)
    assert listed("me/run") == [(1, "intact")], done.stderr
    assert "1 of the 4 files" in str(push_bad(out, "me/run"))
    assert pulled("me/run") == contents(out / "step-1")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_only_dcp_checkpoint_with_an_optimizer_is_sent(hub, out):
    import torch
    from torch.distributed import checkpoint

    for step, more in ((1, {}), (2, {"optimizer": {"state": {"0": {"exp_avg": torch.randn(8)}}}}), (3, {})):
        state = {"model": {"layer.weight": torch.randn(8, 8)}} | more
        checkpoint.save(state, checkpoint_id=out / f"step-{step}", no_dist=True)
    push(out, "me/run", keep=1)
    assert [(c.step, c.resumable) for c in ckptsync.list_checkpoints("me/run")] == [(3, False), (2, True)]


@pytest.mark.parametrize("ahead", [3600, 400 * 86400], ids=["an hour", "a year"])
def test_file_times_in_the_future_send_no_push_backwards(hub, out, ahead):
    for step in (10, 20, 30, 40, 50):
        for path in (folder := ruins.save(out, step)).iterdir():
            os.utime(path, (folder.stat().st_mtime + ahead + step,) * 2)
    for _ in range(3):
        push(out, "me/run", keep=2)
        assert steps("me/run") == [50, 40]
