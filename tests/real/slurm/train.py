"""A stand-in trainer: `train.py [OUT NODE]`, or `train.py goes-bad`.

It saves the step after the highest one in its folder, and ends if that is $LAST_STEP. Otherwise it waits for SIGTERM,
and saves once more. What it finds and does goes to notes-NODE.jsonl, since srun drops output once it is signalled.
"""

import functools
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import support

# Long enough for a second signal to arrive, and for SLURM to kill a job whose shell did not wait.
SECONDS_TO_SAVE = 2


def save(out, step, node=None):
    """A whole checkpoint, or one node's part of it. The bytes depend only on the step and the node."""
    if node is None:
        return support.save(out, step)
    folder = out / f"checkpoint-{step}"
    support.tensors(folder / f"model-rank{node}.safetensors", 10 * step + node)
    support.tensors(folder / f"optimizer-rank{node}.safetensors", 1000 + 10 * step + node, name="state.0.exp_avg")
    return folder


def hashes(folder):
    return {name: hashlib.sha256(data).hexdigest() for name, data in support.contents(folder).items()}


def barrier(name, node):
    """Waits for the other node, if there is one."""
    if node is not None:
        Path(f"barrier-{name}-{node}").touch()
        support.until(Path(f"barrier-{name}-{1 - node}").exists)


def save_in_step(out, step, node):
    """Ranks save together, and ckptsync relies on that: it tells by their times whether two parts are one save."""
    barrier(f"before-{step}", node)
    save(out, step, node)
    barrier(f"after-{step}", node)


def note_on(node, **values):
    with Path(f"notes-{node or 0}.jsonl").open("a") as notes:
        notes.write(json.dumps(values) + "\n")


def go_bad(out, task):
    """Two tasks in one folder. In the first start, the second save has a NaN and they train on."""
    step = int(os.environ.get("CKPTSYNC_RESUME", "-0").rpartition("-")[2])
    note_on(task, resumed_from=step, pid=os.getpid())
    barrier(f"start-{step}", task)
    for later in range(step + 1, 3) if task == 0 else ():
        support.save(out, later, nan=(step, later) == (0, 2))
        time.sleep(1)
    time.sleep(0 if step else 600)


def train(out, node):
    note, sigterms = functools.partial(note_on, node), []
    signal.signal(signal.SIGTERM, lambda number, _: sigterms.append(number))
    step = max((int(folder.name.removeprefix("checkpoint-")) for folder in out.glob("checkpoint-*")), default=0)
    note(resumed_from=step, resumed_files=hashes(out / f"checkpoint-{step}"))
    save_in_step(out, step + 1, node)
    note(saved=step + 1)
    if step + 1 < int(os.environ["LAST_STEP"]):
        while not sigterms:
            time.sleep(0.05)
        time.sleep(SECONDS_TO_SAVE)
        save_in_step(out, step + 2, node)
        note(saved=step + 2, sigterms=len(sigterms))


if __name__ == "__main__":
    if sys.argv[1:] == ["goes-bad"]:
        go_bad(Path("out"), int(os.environ["SLURM_PROCID"]))
    else:
        train(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else train(Path("out"), None)
