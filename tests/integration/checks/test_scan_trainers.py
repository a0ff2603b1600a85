"""Checkpoints that Trainer, Lightning and two ranks of DCP really wrote."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptsync.checks.scan import merge
from ckptsync.checks.scan.worker import scan_here
from ckptsync.formats import inspect, values

TWO_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

root, rank = sys.argv[1], int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))

def sharded(first, second):
    return DTensor.from_local(torch.full((2, 4), (first, second)[rank]), mesh, [Shard(0)])

nan, inf = float("nan"), float("inf")
cases = {"sound": (0.0, 1.0, 1.0), "nan": (1.0, nan, 1.0), "zero": (0.0, 0.0, 1.0), "moment": (1.0, 1.0, nan)}
for case, (first, second, moment) in cases.items():
    state = {
        "model": {"fc.weight": sharded(first, second), "mask": sharded(-inf, -inf)},
        "optim": {"state": {"fc.weight": {"exp_avg": sharded(1.0, moment)}}},
        "step": 5,
    }
    dcp.save(state, checkpoint_id=f"{root}/{case}/dcp")
torch.save({"fc.weight": sharded(1.0, nan)}, f"{root}/rank_{rank}.pt")
dist.destroy_process_group()
# Gloo's threads can abort the interpreter as it shuts down.
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
"""


def scan_all(folder):
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return scan_here(folder, names, part=False)


def test_trainer(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    arguments = TrainingArguments(tmp_path, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]).train()
    folder = tmp_path / "checkpoint-1"
    assert [path.name for path in folder.iterdir() if not inspect(path).proved] == []
    assert values(folder / "trainer_state.json")["global_step"] == 1

    weights = load_file(folder / "model.safetensors")
    result = scan_all(folder)
    assert (result.outcome, result.bad_state, result.unread) == ("passed", None, ())
    assert (result.weights, result.has_optimizer) == (len(weights), True)

    (folder / "optimizer.pt").unlink()
    assert not scan_all(folder).has_optimizer

    weights["transformer.wte.weight"][15, 0] = math.nan
    save_file(weights, folder / "model.safetensors")
    assert scan_all(folder).reason == "tensor transformer.wte.weight in model.safetensors holds NaN"

    save_file({name: torch.zeros_like(tensor) for name, tensor in weights.items()}, folder / "model.safetensors")
    assert scan_all(folder).reason == "all weights in model.safetensors are zero"


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            self.log("val/loss", 0.25)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val/loss"}

    callbacks = [
        ModelCheckpoint(tmp_path, monitor="val/loss"),
        ModelCheckpoint(tmp_path, "plain"),
        EarlyStopping("val/loss"),
    ]
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", callbacks=callbacks, logger=False, enable_progress_bar=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 2)))

    path = tmp_path / "epoch=0-step=3.ckpt"
    found = values(path)
    assert (found["global_step"], found["epoch"], found["val/loss"]) == (3, 0, 0.25)
    assert any(value == math.inf for name, value in found.items() if name.endswith("kth_value"))
    result = scan_here(tmp_path, [path.name], part=False)
    assert (result.outcome, result.bad_state, result.weights, result.has_optimizer) == ("passed", None, 2, True)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("dcp")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", TWO_RANKS, root], env=environment, check=True, timeout=120)
    return root


def scan_by_node(folder, tmp_path, metadata_on):
    nodes = [["dcp/__0_0.distcp"], ["dcp/__1_0.distcp"]]
    nodes[metadata_on].append("dcp/.metadata")
    parts = [scan_here(folder, names, part=True) for names in nodes]
    shutil.copytree(folder, tmp_path / "metadata", ignore=shutil.ignore_patterns("*.distcp"))
    return parts, merge(parts, tmp_path / "metadata")


@pytest.mark.parametrize("metadata_on", [0, 1])
@pytest.mark.parametrize(
    ("case", "reason", "bad_state"),
    [
        ("sound", None, None),
        ("nan", "tensor model.fc.weight in dcp/__1_0.distcp holds NaN", None),
        ("zero", "all weights are zero", None),
        ("moment", None, "tensor optim.state.fc.weight.exp_avg in dcp/__1_0.distcp holds NaN"),
    ],
)
def test_dcp_gets_the_same_outcome_whole_and_in_parts(saves, tmp_path, metadata_on, case, reason, bad_state):
    whole = scan_all(saves / case)
    assert (whole.outcome, whole.reason, whole.bad_state) == ("failed" if reason else "passed", reason, bad_state)
    assert (whole.tensors, whole.weights, whole.has_optimizer) == (3, 2, True)
    parts, merged = scan_by_node(saves / case, tmp_path, metadata_on)
    assert merged == whole
    # A node can condemn its own part only if it has the names.
    assert [part.outcome for part in parts] == ["passed", "failed" if (case, metadata_on) == ("nan", 1) else "passed"]


def test_a_nan_that_no_metadata_names_is_neither_rejected_nor_vouched_for(saves):
    result = scan_here(saves / "nan", ["dcp/__1_0.distcp"], part=False)
    assert (result.outcome, result.unread) == ("unread", ("dcp/__1_0.distcp",))
    assert "no metadata names" in result.bad_state


def test_a_shard_with_a_zeroed_tail_fails(saves, tmp_path):
    shutil.copytree(saves / "sound/dcp", tmp_path, dirs_exist_ok=True)
    shard = tmp_path / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-500] + bytes(500))
    result = scan_all(tmp_path)
    assert result.outcome == "failed"
    assert result.reason.startswith("__1_0.distcp ")


def test_a_rank_s_own_file_of_dtensors(saves):
    assert scan_here(saves, ["rank_0.pt"], part=False).outcome == "passed"
    assert scan_here(saves, ["rank_1.pt"], part=False).reason == "tensor fc.weight in rank_1.pt holds NaN"
