"""A stand-in trainer that follows a script for each start: `scripted.py 'good nan wait' 'good exit:1' ...`.

It goes on from the step in CKPTSYNC_RESUME, and notes each start in starts.jsonl.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

log = Path("starts.jsonl")
number = len(log.read_text().splitlines()) if log.exists() else 0
ours = {name[9:].lower(): value for name, value in os.environ.items() if name[9:] in ("RESUME", "ATTEMPT", "ROLLBACKS")}
with log.open("a") as starts:
    print(json.dumps(ours), file=starts)
step = int(ours.get("resume", "-0").rpartition("-")[2])


def save(kind):
    folder, size = Path(os.environ.get("FOLDER", "out").format(number), f"checkpoint-{step}"), 64
    weights = np.random.default_rng(0).standard_normal((size, 256), dtype=np.float32)
    weights += (
        np.random.default_rng([step, 0 if "SAME_BYTES" in os.environ else number]).standard_normal(
            weights.shape, dtype=np.float32
        )
        / 100
    )
    weights[0, 0] = np.nan if kind == "nan" else 0.5
    weights[: size // 2] *= kind != "zeroed"
    folder.mkdir(parents=True)
    save_file({"layer.weight": weights}, folder / "model.safetensors")
    save_file({"state.0.exp_avg": np.full(64, step, np.float32)}, folder / "optimizer.safetensors")
    if kind != "torn":
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    time.sleep(0.6)


for word in sys.argv[1:][min(number, len(sys.argv) - 2)].split():
    what, _, value = word.partition(":")
    if what in ("good", "nan", "zeroed", "torn"):
        step += 1
        save(what)
    elif what == "rotate":
        shutil.rmtree(f"out/checkpoint-{value}")
    elif what == "rank":
        # It leaves the process group, and must be killed.
        rank = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 100"], start_new_session=True)
        Path("rank.pid").write_text(str(rank.pid))
    elif what == "wait":
        time.sleep(float(value or 100))
    elif what == "signal":
        os.kill(os.getpid(), signal.Signals[value])
    else:
        sys.exit(int(value))
