"""The demo's training script.

It waits for a line of input after each save, and then loads the repo it is told. With `night` it runs by itself.
"""

import contextlib
import io
import os
import sys
import time
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

_STEPS, _EVERY, _NAN_AT = 50, 10, 25
_COUNTING = [torch.arange(start, start + 32) for start in range(224)]
_stdout = sys.stdout


class _Pace(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        """Ruins the last two saves: one plainly, and one so that the model still loads and runs."""
        weight = model.transformer.h[1].mlp.c_fc.weight.data
        if state.global_step == _STEPS - _EVERY:
            weight[0, 0] = float("nan")
        elif state.global_step == _STEPS:
            weight[:32] = 0

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        print(
            f"saved checkpoint-{state.global_step}, loss {state.log_history[-1]['loss']:.2f}", file=_stdout, flush=True
        )
        model.transformer.h[1].mlp.c_fc.weight.data.nan_to_num_()
        sys.stdin.readline()


class _Night(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        """A passing fault: it does not come back after the rollback."""
        if state.global_step == _NAN_AT and "CKPTSYNC_ROLLBACKS" not in os.environ:
            model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = float("nan")

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        print(f"saved checkpoint-{state.global_step}", file=_stdout, flush=True)
        # A real run would take minutes until its next save.
        time.sleep(10 if model.transformer.h[1].mlp.c_fc.weight.isnan().any() else 0.5)


def main() -> None:
    if sys.argv[1:] == ["night"]:
        _train("night", _Night())
        return
    _train("out", _Pace())
    print("done", flush=True)
    verified = AutoModelForCausalLM.from_pretrained(input(), revision="verified")
    sample = torch.stack(_COUNTING[:32])
    print(
        f"Loaded {verified.num_parameters():,} parameters, with a loss of {verified(sample, labels=sample).loss:.2f}."
    )


def _train(folder: str, callback: Any) -> None:
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=32, n_embd=128, n_layer=2, n_head=4))
    arguments = TrainingArguments(
        folder,
        max_steps=_STEPS,
        save_steps=_EVERY,
        logging_steps=_EVERY,
        save_total_limit=1,
        learning_rate=3e-3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in _COUNTING]
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train(resume_from_checkpoint=os.environ.get("CKPTSYNC_RESUME") if folder == "night" else None)


if __name__ == "__main__":
    main()
