"""A real Trainer, on one rank or under torchrun, to which things happen: `night.py OUT [WHAT:STEP[:STARTS]]...`.

WHAT is `kill`, `nan`, `diverge` or `hang`. It happens at that step, in a `watch`'s first STARTS starts, by default one.
The final weights and loss go to result.json, and each start is noted in starts.jsonl.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

STEPS, EVERY = 80, 10
ATTEMPT = int(os.environ.get("CKPTSYNC_ATTEMPT", 0))


class Mishaps(TrainerCallback):
    def __init__(self, words):
        parts = ([*word.split(":"), 1] for word in words)
        self.at = {int(step): what for what, step, starts, *_ in parts if int(starts) > ATTEMPT}
        self.is_diverging = False

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        match self.at.get(state.global_step + 1):
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
            case "nan":
                model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = torch.nan
            case "diverge":
                self.is_diverging = True
        for group in optimizer.param_groups if self.is_diverging else ():
            group["lr"] = 2.0

    def on_save(self, *_, **__):
        time.sleep(float(os.environ.get("PAUSE", 0.7)))


def main(out, *mishaps):
    leads, resume = os.environ.get("RANK", "0") == "0", os.environ.get("CKPTSYNC_RESUME")
    if leads:
        with Path("starts.jsonl").open("a") as starts:
            print(json.dumps({"attempt": ATTEMPT, "from": resume and Path(resume).name}), file=starts)
    transformers.set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))
    data = [{"input_ids": row, "labels": row} for row in (torch.arange(start, start + 16) for start in range(48))]
    arguments = TrainingArguments(
        out,
        max_steps=STEPS,
        save_steps=EVERY,
        save_total_limit=2,
        logging_steps=2,
        learning_rate=3e-3,
        use_cpu=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Mishaps(mishaps)])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    if leads:
        weights = hashlib.sha256(b"".join(t.numpy().tobytes() for t in model.state_dict().values())).hexdigest()
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        Path("result.json").write_text(json.dumps({"weights": weights, "loss": losses[-1]}))
    if "RANK" in os.environ:
        # gloo now and then aborts when the interpreter shuts down.
        torch.distributed.barrier()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
