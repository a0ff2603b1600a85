"""One job segment, which saves at each of $SAVE_AT. It goes on from out/, or else from the DCP checkpoint in start/."""

import json
import os
import shutil
from pathlib import Path

import torch
from configuration_lm import Config
from modeling_lm import LanguageModel

out, job, config = Path("out"), os.environ["SLURM_JOB_ID"], Config()
model = LanguageModel(config)
if saved := sorted(out.glob("step_*")):
    model.load_state_dict(torch.load(saved[-1] / "pytorch_model.bin"))
else:
    import torch.distributed.checkpoint as dcp

    dcp.load({"model": model.state_dict()}, checkpoint_id="start", no_dist=True)

(out / "launch").mkdir(parents=True, exist_ok=True)
(out / "launch" / f"{job}.json").write_text(json.dumps({"job": job, "lr": 0.1}))

for step in map(int, os.environ["SAVE_AT"].split()):
    tokens = torch.arange(64)
    loss = torch.nn.functional.cross_entropy(model(tokens), tokens + 1)
    loss.backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
    model.zero_grad()
    with (out / "metrics.jsonl").open("a") as metrics:
        print(json.dumps({"step": step, "loss": loss.item()}), file=metrics)

    (folder := out / f"step_{step:08}").mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(vars(config)))
    for code in ("configuration_lm.py", "modeling_lm.py"):
        shutil.copy(Path(__file__).with_name(code), folder)
    (folder / "manifest.json").write_text(json.dumps({"step": step, "run_id": "trajectory-01", "slurm_job_id": job}))
