"""The demo's training script. It waits for a line of input after each save, and then loads the repo it is told."""

import contextlib
import io
import sys
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

_STEPS, _EVERY = 50, 10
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


def main() -> None:
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=32, n_embd=128, n_layer=2, n_head=4))
    counting = [torch.arange(start, start + 32) for start in range(224)]
    arguments = TrainingArguments(
        "out",
        max_steps=_STEPS,
        save_steps=_EVERY,
        logging_steps=_EVERY,
        save_total_limit=1,
        learning_rate=3e-3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in counting]
    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(model, arguments, train_dataset=data, callbacks=[_Pace()]).train()
    print("done", flush=True)
    verified = AutoModelForCausalLM.from_pretrained(input(), revision="verified")
    sample = torch.stack(counting[:32])
    print(
        f"Loaded {verified.num_parameters():,} parameters, with a loss of {verified(sample, labels=sample).loss:.2f}."
    )


if __name__ == "__main__":
    main()
