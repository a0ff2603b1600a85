"""Runs the real trainers, and records each file as it appears."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from writers import RenamedFrom, Save

TOKEN = "hf_" + "aB3" * 11 + "x"


def _scratch():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
    return Path(folder)


@contextlib.contextmanager
def recording():
    """Looks at a new folder whenever a function that may have written to it returns."""
    root, steps, seen = _scratch(), [], {}
    writes = functools.cache(re.compile("save|json|card").search)

    def look():
        for path in sorted(filter(Path.is_file, root.rglob("*")), key=lambda path: path.stat().st_mtime_ns):
            name, data = str(path.relative_to(root)), path.read_bytes()
            if data and seen.get(name) != data:
                steps[:] = [step for step in steps if step[0] != name] + [(name, data)]
                seen[name] = data

    sys.setprofile(lambda frame, event, _: event == "return" and writes(frame.f_code.co_name) and look())
    try:
        yield root, steps
    finally:
        sys.setprofile(None)
    look()


def new_trainer(folder, *, adapter=False, callbacks=(), **arguments):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    if adapter:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True))
    defaults = {"max_steps": 2, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    arguments = TrainingArguments(folder, **defaults | arguments)
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))


def _trained(**arguments):
    trainer = new_trainer(_scratch(), **arguments)
    with recording() as (root, steps):
        trainer.args.output_dir = str(root)
        trainer.train()
    return Save("checkpoint-2", 2, steps)


@functools.cache
def trainer():
    return _trained(logging_steps=1, eval_strategy="steps", eval_steps=2, hub_token=TOKEN)


@functools.cache
def peft():
    return _trained(adapter=True)


def new_accelerator(folder, **project):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    naming = ProjectConfiguration(str(folder), **{"automatic_checkpoint_naming": True} | project)
    accelerator, model = Accelerator(cpu=True, project_config=naming), torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    return accelerator


@functools.cache
def accelerate():
    new_accelerator(_scratch())  # Imports are slow while a recording is on.
    with recording() as (root, steps):
        new_accelerator(root, iteration=3).save_state()
    return Save("checkpoints/checkpoint_3", 3, steps)


@functools.cache
def _unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (2,)}
    return UNet2DModel(4, layers_per_block=1, norm_num_groups=1, add_attention=False, **blocks)


@functools.cache
def diffusers():
    """As its example scripts do, with a hook that saves the models into subfolders."""
    unet, accelerator = _unet(), new_accelerator(_scratch(), automatic_checkpoint_naming=False)

    def hook(_models, weights, folder):
        weights.clear()
        for name in ("unet_ema", "unet"):
            unet.save_pretrained(Path(folder, name))

    accelerator.register_save_state_pre_hook(hook)
    with recording() as (root, steps):
        accelerator.save_state(root / "checkpoint-500")
    return Save("checkpoint-500", 500, steps)


@functools.cache
def pipeline():
    from diffusers import DDPMPipeline, DDPMScheduler

    pipeline = DDPMPipeline(_unet(), DDPMScheduler())
    with recording() as (root, steps):
        pipeline.save_pretrained(root / "pipeline")
    return Save("pipeline", None, steps)


@functools.cache
def two_ranks():
    root, environment = _scratch(), os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, Path(__file__).with_name("two_ranks.py"), root], env=environment, check=True)
    return root


def dcp_steps(folder):
    shards = ("__1_0.distcp", "__0_0.distcp")
    steps = [(f"{folder}/{name}", (two_ranks() / "whole" / name).read_bytes()) for name in (*shards, ".metadata")]
    draft = f"{folder}/.metadata.tmp"
    return [*steps[:2], (draft, steps[2][1]), (f"{folder}/.metadata", RenamedFrom(draft))]


def dcp():
    return Save("state", None, dcp_steps("state"))


@functools.cache
def lightning_run():
    """Three epochs of two steps. Their `val/loss` is 0.5, 0.25 and 0.75, and the best two are kept."""
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            self.log("train_loss", float(self.global_step + 1))
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log_dict({"val/loss": (0.5, 0.25, 0.75)[self.current_epoch], "val_acc": self.current_epoch / 4})

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    root, data = _scratch(), torch.utils.data.DataLoader(torch.ones(2, 2))
    callbacks = [
        ModelCheckpoint(root / "ranked", monitor="val/loss", save_top_k=2),
        ModelCheckpoint(root / "all", save_top_k=-1, save_last=True),
        ModelCheckpoint(root / "slashed", "{step}-{val/loss:.1f}", save_top_k=-1, every_n_epochs=2),
    ]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = {"max_epochs": 3, "accelerator": "cpu", "log_every_n_steps": 1, "logger": CSVLogger(root)}
    Trainer(callbacks=callbacks, **quiet, **options).fit(Model(), data, data)
    return root


def lightning():
    name = "epoch=1-step=4.ckpt"
    return Save(name, 4, [(name, (lightning_run() / "ranked" / name).read_bytes())])


@functools.cache
def torch_save():
    with recording() as (root, steps):
        torch.save(torch.nn.Linear(4, 4).state_dict(), root / "model_00700.pt")
    return Save("model_00700.pt", 700, steps)


ALL = [trainer, peft, accelerate, diffusers, pipeline, dcp, lightning, torch_save]
