"""Runs of the kinds that most people have. Each must keep exactly N and raise no warning."""

import copy

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from benchmarks.training.kit import (
    EVERY,
    SAVES,
    CartPoles,
    Images,
    Job,
    adamw,
    classifier,
    convnet,
    descend,
    follow,
    healthy,
    mixture,
    mlp,
    per_expert,
    save,
    steps,
    with_lora,
)


@healthy(pretraining=(3e-3, EVERY), pretraining_saved_often=(1e-3, 5), pretraining_at_a_high_rate=(1e-2, 60))
def pretraining(run, settings):
    job = Job(run, lr=settings[0])
    for _ in range(SAVES):
        yield job.train(settings[1]).save()


@healthy(
    fine_tune=(False, 8, 5), fine_tune_one_example_a_step=(False, 1, 1), lora=(True, 8, 5), noisy_lora=(True, 1, 1)
)
def fine_tuning(run, settings):
    """The real Trainer, on few enough examples to overfit. Some are far easier than others."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    is_lora, batch, logging_steps = settings
    job = Job(run).train(100)
    rows = [row if index % 3 else torch.cat([row[:6], row[6].repeat(11)]) for index, row in enumerate(job.text(260))]
    data, model = [{"input_ids": r, "labels": r} for r in rows], with_lora(job.model) if is_lora else job.model
    for index in range(8):
        options = {"per_device_train_batch_size": batch, "logging_steps": logging_steps, "learning_rate": 2e-3}
        options |= {"eval_strategy": "steps", "eval_steps": 20, "warmup_steps": 30, "report_to": [], "use_cpu": True}
        arguments = TrainingArguments(str(run), max_steps=160, save_steps=20, disable_tqdm=True, **options)
        trainer = Trainer(model, arguments, train_dataset=data[:200], eval_dataset=data[200:], callbacks=[Stop])
        trainer.callback_handler.callbacks[:] = [
            c for c in trainer.callback_handler.callbacks if "Printer" not in str(c)
        ]
        trainer.train(resume_from_checkpoint=index > 0)
        yield trainer.state.global_step


@healthy()
def random_tensors(run):
    for step in range(1, 7):
        (folder := run / f"checkpoint-{100 * step}").mkdir()
        save_file({f"layer{n}.weight": torch.randn(64, 64) for n in range(4)}, folder / "model.safetensors")
        yield 100 * step


@healthy()
def classifier_that_overfits(run):
    """Its training loss goes to zero and its validation loss rises. Both are in a table beside the saves."""
    data, model, rows = Images(3), classifier(), ["epoch,train_loss,val_loss"]
    optimizer, (x, y), (held_x, held_y) = adamw(model), data(1024), data(512)
    for epoch in range(1, 11):
        losses = [descend(F.cross_entropy(model(x[at]), y[at]), optimizer) for at in torch.randint(1024, (30, 64))]
        rows.append(f"{epoch},{sum(losses) / 30:.5f},{F.cross_entropy(model(held_x), held_y).item():.5f}")
        (run / "history.csv").write_text("\n".join([*rows, ""]))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run / f"epoch_{epoch}.pt")
        yield epoch


@healthy()
def denoiser_with_a_late_average(run):
    """The loss of a batch depends on the noise that it drew. The average is a copy of the start until step 100."""
    data, model = Images(0.5), mlp(64, 128, 128, 64)
    average, optimizer = copy.deepcopy(model), adamw(model)
    for step in steps(12):
        x, level = data(8)[0], torch.rand(8, 1)
        noise = torch.randn_like(x)
        loss = descend(F.mse_loss(model((1 - level) * x + level * noise), noise), optimizer)
        follow(average, model, 1 if step < 100 else 0.98 * (step > 100))
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, ema=average, optimizer=optimizer)


@healthy()
def warm_restarts(run):
    data, model = Images(), convnet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3 * EVERY)
    for step in steps(10):
        loss = descend(data.loss(model, 256), optimizer)
        scheduler.step()
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer, scheduler=scheduler)


@healthy()
def distillation_saved_in_bf16(run):
    """The saves hold the frozen teacher too. The rate ends at zero, and the last save comes one step after another."""
    data, teacher, student = Images(), classifier().requires_grad_(False), mlp(64, 64, 64, 10)
    optimizer = adamw(student)
    for step in range(1, SAVES * EVERY + 2):
        x, _ = data()
        optimizer.param_groups[0]["lr"] = 1e-3 * max(0, 1 - step / (SAVES * EVERY))
        loss = descend(F.mse_loss(student(x), 10 * teacher(x)), optimizer)
        if step % EVERY == 0 or step > SAVES * EVERY:
            yield save(run, step, loss, teacher=teacher, student=copy.deepcopy(student).bfloat16(), optimizer=optimizer)


@healthy()
def some_saves_have_more_files(run):
    job = Job(run)
    for index in range(SAVES):
        extras = ["eval_results.json", "samples.txt", "README.md"] * (index % 3 == 0)
        yield job.train().save(lambda folder, names=extras: [(folder / name).write_text("{}") for name in names])


@healthy()
def policy_gradient(run):
    """Its loss is about zero, of either sign, and means nothing."""
    envs, policy = CartPoles(32), mlp(4, 64, 64, 2, activation=nn.Tanh)
    optimizer = adamw(policy, lr=3e-3)
    for step in steps(every=8):
        chances, ends = [], []
        for _ in range(24):
            choice = torch.distributions.Categorical(logits=policy(envs.state))
            chances.append(choice.log_prob(action := choice.sample()))
            ends.append(envs.step(action)[1])
        returns = -torch.stack(ends).flip(0).cumsum(0).flip(0)
        loss = descend(-(torch.stack(chances) * (returns - returns.mean())).mean(), optimizer)
        if step % 8 == 0:
            yield save(run, step, loss, policy=policy, optimizer=optimizer)


@healthy()
def experts_that_are_seldom_used(run):
    """With no weight decay, an expert that gets no tokens stops changing."""
    data, model = Images(), mixture(48)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in steps(12):
        loss = descend(data.loss(model, 64), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=per_expert(model), optimizer=optimizer)
