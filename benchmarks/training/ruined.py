"""Ruined runs. Each fault lasts for at least three saves, so that --keep 2 would remove the last healthy one."""

import copy
import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.training.kit import (
    CHANGE,
    EVERY,
    Images,
    Job,
    adamw,
    classifier,
    descend,
    follow,
    llama,
    mixture,
    mlp,
    per_expert,
    ruined,
    save,
    steps,
    with_lora,
)


@ruined(frozen_updates_skipped={"update": False}, frozen_lr_zero={"lr": 0.0})
def frozen(run, training):
    job = Job(run)
    yield from job.saves()
    yield from job.saves(3, **training)


@ruined(last_healthy=None)
def lora_b_still_zero(run):
    """The optimizer was built before the adapter, so it trains nothing."""
    job = Job(run)
    job.model = with_lora(job.model)
    yield from job.saves(4)


@ruined(shard_from_an_earlier_step=False, shard_from_another_run=True)
def stale_shard(run, is_foreign):
    job = Job(run, shard_size="60KB")
    yield from job.saves()
    with tempfile.TemporaryDirectory() as other:
        source = job.folder(2 * EVERY)
        if is_foreign:
            stranger = Job(Path(other), shard_size="60KB")
            source = stranger.folder(stranger.train(CHANGE).save())
        shard = sorted(source.glob("model-*.safetensors"))[1]
        yield from job.saves(3, lambda folder: shutil.copy2(shard, folder / shard.name))


@ruined(
    optimizer_zeroed=lambda state, old: {key: value * (key == "step") for key, value in state.items()},
    optimizer_from_another_step=lambda state, old: old,
    optimizer_wrong_shape=lambda state, old: {k: v[: len(v) // 2].clone() if v.ndim else v for k, v in state.items()},
    optimizer_negative_second_moment=lambda state, old: state | {"exp_avg_sq": -state["exp_avg_sq"]},
    optimizer_huge_second_moment=lambda state, old: state | {"exp_avg_sq": state["exp_avg_sq"] + 1e30},
    control_optimizer_nan=lambda state, old: state | {"exp_avg_sq": state["exp_avg_sq"] * math.nan},
)
def bad_optimizer(run, change):
    def damage(folder):
        saved, old = (torch.load(where / "optimizer.pt") for where in (folder, job.folder(EVERY)))
        saved["state"] = {index: change(state, old["state"][index]) for index, state in saved["state"].items()}
        torch.save(saved, folder / "optimizer.pt")

    job = Job(run)
    yield from job.saves()
    yield from job.saves(3, damage)


@ruined(
    restarted_step={"step"},
    restarted_scheduler={"scheduler"},
    restarted_optimizer={"optimizer"},
    restarted_all_but_weights={"step", "optimizer", "scheduler"},
    control_restarted_weights={"weights"},
    control_restarted_everything={"step", "optimizer", "scheduler", "weights"},
)
def failed_resume(run, lost):
    job = Job(run)
    yield from job.saves()
    if "weights" in lost:
        job.model.load_state_dict(llama().state_dict())
    if "optimizer" in lost:
        job.optimizer.state.clear()
    if "scheduler" in lost:
        job.start_scheduler()
    if "step" in lost:
        job.step, job.log = 0, []
    yield from job.saves(3)


@ruined(spike_while_the_loss_still_falls=0, spike_after_a_plateau=150)
def spike_from_garbage_data(run, head_start):
    """The loader gives random tokens from now on, so the loss goes from 2 to 8 and the model forgets."""
    job = Job(run, llama(2000))
    if head_start:
        job.train(head_start)
        job.step, job.log = 0, []
    yield from job.saves()
    job.text = lambda: torch.randint(2000, (8, 17))
    yield from job.saves(3)


@ruined(last_healthy=None)
def first_save_diverged(run):
    yield from Job(run, lr=10.0).saves(4)


@ruined(last_healthy=None)
def first_save_alone_is_garbage(run):
    """Only the first file is wrong. The four saves after it are healthy, and should be accepted."""
    job = Job(run)
    garbage = {key: 1e4 * torch.randn_like(value) for key, value in job.model.state_dict().items()}
    yield from job.saves(1, lambda folder: save_file(garbage, folder / "model.safetensors", {"format": "pt"}))
    yield from job.saves(4)


@ruined(last_healthy=EVERY, second_save_diverged="diverged", second_save_initialised_anew="anew")
def second_save(run, fault):
    job = Job(run)
    yield from job.saves(1)
    if fault == "anew":
        job.model.load_state_dict(llama().state_dict())
    yield from job.saves(3, lr=1.0 if fault == "diverged" else None)


@ruined(expert_anew_of_2000_tensors=168, control_expert_anew_of_200_tensors=16)
def expert_anew(run, experts):
    data, model = Images(), mixture(experts, layers=4)
    optimizer = adamw(model)
    for step in steps(8):
        loss = descend(data.loss(model, 32), optimizer)
        if step == CHANGE + 1:
            busiest = optimizer.state[model[1].up]["exp_avg_sq"].sum((1, 2)).argmax()
            for parameter in (model[1].gate, model[1].up, model[1].down):
                parameter.data[busiest] = torch.randn(16, 16) / 4
        if step % EVERY == 0:
            (folder := run / f"step_{step}").mkdir()
            save_file(per_expert(model), folder / "model.safetensors")
            torch.save(optimizer.state_dict(), folder / "optimizer.pt")
            (folder / "state.json").write_text(json.dumps({"step": step, "loss": loss}))
            yield step


@ruined()
def control_layer_zeroed_and_trained_on(run):
    """The block stays dead, since neither matrix gets a gradient, but the loss soon recovers."""
    job = Job(run)
    yield from job.saves()
    for parameter in job.model.model.layers[1].mlp.parameters():
        parameter.data.zero_()
        job.optimizer.state.pop(parameter)
    yield from job.saves(3)


@ruined()
def tokenizer_changed(run):
    job = Job(run)
    yield from job.saves()
    job.vocabulary = dict(zip(job.vocabulary, torch.randperm(128).tolist(), strict=False))
    yield from job.saves(3)


@ruined(labels_go_bad_slowly=0.08, labels_go_bad_quickly=0.3)
def labels_go_bad(run, share):
    """A larger share of each batch is random tokens after each save, so no one save is much worse than the last."""
    job = Job(run, llama(1000)).train(200)
    job.step, job.log, text = 0, [], job.text
    yield from job.saves()
    for index in range(1, 5):
        job.text = lambda p=share * index: torch.where(torch.rand(8, 17) < p, torch.randint(1000, (8, 17)), text())
        yield from job.saves(1)


@ruined()
def evaluation_near_chance(run):
    """The loader repeats one batch. The training loss falls, and only a table beside the saves shows the harm."""
    job, rows = Job(run, llama(500)), ["step,Val_Loss"]
    held_out = job.text(64)
    for index in range(8):
        if index == 5:
            job.text, job.lr = job.text(1).clone, 2e-2
        job.train(lr=job.lr)
        rows.append(f"{job.step},{job.model(input_ids=held_out, labels=held_out).loss.item():.4f}")
        (run / "eval.csv").write_text("\n".join([*rows, ""]))
        torch.save(
            {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, run / f"step_{job.step}.pt"
        )
        yield job.step


@ruined(average_initialised_anew="anew", average_zeroed="zeros", average_no_longer_updated="still")
def bad_average(run, fault):
    data, model = Images(), classifier()
    average, optimizer = copy.deepcopy(model), adamw(model)
    for step in steps(8):
        loss = descend(data.loss(model), optimizer)
        if step == CHANGE + 1 and fault != "still":
            average.load_state_dict({k: v * (fault == "anew") for k, v in classifier().state_dict().items()})
        if step <= CHANGE or fault == "anew":
            follow(average, model, 0.95 if step <= CHANGE else 0.9999)
        if step % EVERY == 0:
            (folder := run / f"step_{step}").mkdir()
            save_file(model.state_dict(), folder / "model.safetensors")
            save_file(average.state_dict(), folder / "ema.safetensors")
            torch.save({"optimizer": optimizer.state_dict(), "loss": loss}, folder / "optimizer.pt")
            yield step


@ruined(killed_after_two_files=2, killed_after_four_files=4)
def pieces(run, count):
    """The trainer runs out of memory at the same point of each save."""
    data, model = Images(), classifier()
    optimizer = adamw(model)
    for step in steps(8):
        loss = descend(data.loss(model), optimizer)
        if step % EVERY == 0:
            files = {"model.pt": model.state_dict(), "optim.pt": optimizer.state_dict(), "loader.pt": {"at": step}}
            files |= {"rng.pt": torch.get_rng_state(), "progress.pt": {"step": step, "loss": loss}}
            (folder := run / f"step_{step}").mkdir()
            for name, state in [*files.items()][: count if step > CHANGE else None]:
                torch.save(state, folder / name)
            yield step


@ruined()
def all_labels_masked(run):
    """The loss is 0, and only weight decay changes the weights."""
    data, model = Images(4), classifier()
    optimizer = adamw(model)
    for step in steps(8):
        loss = descend(data.loss(model) * (step <= CHANGE), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


@ruined()
def config_changed(run):
    job = Job(run)
    yield from job.saves()
    job.model.config.rms_norm_eps = 1e-2
    yield from job.saves(3)


@ruined()
def half_the_layers_stop_training(run):
    job = Job(run)
    yield from job.saves()
    job.model.model.layers[0].requires_grad_(False)
    yield from job.saves(3)


@ruined(rate_too_high_with_no_loss=None, rate_too_high_with_a_text_log="train.log")
def rate_too_high(run, log):
    data, model = Images(), classifier()
    optimizer = adamw(model)
    for step in steps(8):
        optimizer.param_groups[0]["lr"] = 1e-3 if step <= CHANGE else 0.05
        loss = descend(data.loss(model), optimizer)
        if log and step % 5 == 0:
            with (run / log).open("a") as lines:
                print(f"iter {step}: loss {loss:.4f}, time 1.2ms", file=lines)
        if step % EVERY == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run / f"ckpt_{step}.pt")
            yield step


@ruined()
def small_network_not_restored(run):
    """A resume forgets to load the smaller of two networks."""
    data, actor, critic = Images(), classifier(), mlp(64, 32, 32, 10)
    optimizer = adamw(actor, critic)
    for step in steps(8):
        if step == CHANGE + 1:
            critic.load_state_dict(mlp(64, 32, 32, 10).state_dict())
        loss = data.loss(actor)
        descend(loss + data.loss(critic), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss.item(), actor=actor, critic=critic, optimizer=optimizer)


@ruined(
    saved_with_noise=lambda name, w: w + w.std() * torch.randn_like(w),
    saved_with_one_matrix_transposed=lambda name, w: w.T.contiguous() if "0.self_attn.o_proj" in name else w,
    saved_with_one_matrix_scaled=lambda name, w: w / 8 if "1.mlp.up_proj" in name else w,
)
def fault_in_saving(run, change):
    """The model in memory is sound, and so is the logged loss."""

    def damage(folder):
        weights = load_file(path := folder / "model.safetensors")
        save_file(
            {k: change(k, w.clone()) if w.ndim == 2 else w.clone() for k, w in weights.items()}, path, {"format": "pt"}
        )

    job = Job(run)
    yield from job.saves()
    yield from job.saves(3, damage)


@ruined(last_healthy=7 * EVERY)
def harmless_change_and_then_ruin(run):
    """The first trouble is never accepted, and must not take the second one's fallback."""
    job = Job(run)
    yield from job.saves(3)
    job.start_scheduler()
    yield from job.saves(4)
    yield from job.saves(4, lr=0.1)
