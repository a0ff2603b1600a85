"""Healthy runs that prune, quantise, merge or begin a second stage."""

import copy
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from benchmarks.training.healthy import Rule
from benchmarks.training.kit import (
    CHANGE,
    EVERY,
    SAVES,
    Images,
    Job,
    Text,
    adamw,
    classifier,
    classify,
    descend,
    healthy,
    linears,
    llama,
    mlp,
    save,
    steps,
    with_lora,
)

# Healthy: sparsity, pruning and quantisation


def proximal_l1(p, state):
    p.copy_(F.softshrink(p - 0.5 * p.grad, 2e-4))


def ftrl(p, state):
    z, n = state.setdefault("z", 0 * p), state.setdefault("n", 0 * p)
    gradient = 256 * p.grad
    z += gradient - ((n + gradient**2).sqrt() - n.sqrt()) / 0.1 * p
    n += gradient**2
    p.copy_(torch.where(gradient != 0, -F.softshrink(z, 0.01) / ((1 + n.sqrt()) / 0.1), p))


@healthy(embeddings_l1=proximal_l1, embeddings_ftrl=ftrl, embeddings_evicted=None)
def sparse_embeddings(run, rule):
    """Clicks on ids with a long tail. With no rule it is Adagrad, and rows that were not seen are cleared once."""
    model, truth = nn.ModuleDict({"table": nn.Embedding(2000, 32), "top": mlp(128, 64, 32, 1)}), torch.randn(2000)
    nn.init.normal_(model.table.weight, std=0.02)
    sparse = Rule(model.table.parameters(), rule) if rule else torch.optim.Adagrad(model.table.parameters(), 0.05)
    dense, seen = adamw(model.top, lr=3e-3), torch.zeros(2000)
    for step in steps():
        ids = torch.multinomial(torch.arange(1.0, 2001) ** -1.5, 1024, True).view(256, 4)
        logits, clicks = model.top(model.table(ids).flatten(1))[:, 0], truth[ids].sum(1).sigmoid().bernoulli()
        loss, seen[ids] = descend(F.binary_cross_entropy_with_logits(logits, clicks), sparse, dense), step
        if not rule and step == CHANGE + 20:
            model.table.weight.data[seen < step - 50] = 0
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizers=[sparse.state_dict(), dense.state_dict()])


@healthy(dead_relus_adam_l2=torch.float32, dead_relus_saved_in_fp16=torch.float16)
def dead_relus(run, dtype):
    """Adam with a strong L2 penalty takes the weights of dead units to nothing."""
    data, model = Images(), mlp(64, 128, 128, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-2)
    for step in steps(every=400):
        loss = descend(data.loss(model, 32), optimizer)
        if step % 400 == 0:
            yield save(run, step, loss, model=copy.deepcopy(model).to(dtype), optimizer=optimizer)


def structured(layer):
    prune.ln_structured(layer, "weight", 0.3, n=2, dim=0)


def two_of_four(layer):
    groups = layer.weight.detach().abs().view(-1, 4)
    prune.custom_from_mask(layer, "weight", (groups >= groups.sort().values[:, 2:3]).view_as(layer.weight))


def unstructured(layer):
    prune.l1_unstructured(layer, "weight", 0.8)


@healthy(prune_structured=structured, prune_2_of_4=two_of_four, prune_unstructured=unstructured)
def pruning(run, method):
    """torch.nn.utils.prune for three saves, and then prune.remove. It trains on for three more."""
    model = classifier()

    def after_step(step):
        for layer in linears(model)[:-1]:
            if step == 3 * EVERY + 1:
                method(layer)
            elif step == 7 * EVERY:
                prune.remove(layer, "weight")

    yield from classify(run, model, adamw(model), Images(), after_step)


@healthy(qat_from_the_start=1, qat_from_mid_run=3 * EVERY + 1)
def qat(run, start):
    """The last save is the model converted to int8."""
    from torch.ao import quantization

    data, model = Images(), nn.Sequential(quantization.QuantStub(), *mlp(64, 96, 96, 10), quantization.DeQuantStub())
    for step in steps(8):
        if step == start:
            model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
            quantization.prepare_qat(model, inplace=True)
        if step in (1, start):
            optimizer = adamw(model)
        loss = descend(data.loss(model), optimizer)
        if step == 8 * EVERY:
            quantization.convert(model.eval(), inplace=True)
            yield save(run, step, data.loss(model).item(), model=model)
        elif step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


# Healthy: adapters, stages and resumes


@healthy(relora_save_at_merge=0, relora_save_after_merge=10)
def relora(run, offset):
    """Every 100 steps the adapters are merged and begun anew. The save has the base weights too."""
    job = Job(run).train(30)
    job.model = with_lora(job.model)
    for name, parameter in job.model.named_parameters():
        parameter.requires_grad_("base_layer" not in name)
    job.start_optimizer()
    job.step = 0

    def merge(step):
        if (step + offset) % 100 == 0:
            for layer in (layer for layer in job.model.modules() if hasattr(layer, "lora_A")):
                layer.base_layer.weight.data += layer.get_delta_weight("default").detach()
                layer.reset_lora_parameters("default", True)
            job.optimizer.state.clear()

    for _ in range(11):
        job.train(20, after_step=merge)
        yield save(run, job.step, job.log[-1]["loss"], model=job.model, optimizer=job.optimizer)


@healthy()
def lora_merged_for_stage_two(run):
    """The saves hold the base with its adapters, and then the merged model, which is trained in full."""
    job = Job(run, with_lora(Job(run).train(30).model))
    for index in range(SAVES):
        if index == 5:
            job.model = job.model.merge_and_unload().requires_grad_()
            job.start_optimizer()
        job.train(20)
        yield save(run, job.step, job.log[-1]["loss"], model=job.model, optimizer=job.optimizer)


@healthy(new_head_same_shape=("head", 10), new_head_other_shape=("head", 20), new_head_other_name=("probe", 5))
def second_stage(run, head):
    """A second task, with a new head on the same body."""
    data, (name, classes) = Images(), head
    model = nn.ModuleDict({"body": mlp(64, 128, 128, 128), "head": nn.Linear(128, 10)})
    optimizer, meaning, current = adamw(model), torch.arange(10), "head"
    for step in steps():
        if step == CHANGE + 1:
            del model["head"]
            model[name], meaning, current = nn.Linear(128, classes), torch.randperm(10) % classes, name
            optimizer = adamw(model, lr=3e-4)
        x, y = data(128)
        loss = descend(F.cross_entropy(model[current](model.body(x).relu()), meaning[y]), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


@healthy(curriculum_mean_loss="mean", curriculum_summed_loss="sum")
def curriculum(run, reduction):
    """Sequences of 4 tokens, and then of 64. The loss is a mean over tokens, or a sum over each sequence."""
    text, model = Text(), nn.Sequential(nn.Embedding(64, 32), *mlp(32, 64, 64))
    optimizer = adamw(model, lr=3e-3)
    for step in steps():
        tokens = text(16, 4 if step <= CHANGE else 64)
        total = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction=reduction)
        loss = descend(total / 16 if reduction == "sum" else total, optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


@healthy(reshard_slices="slices", reshard_flat="flat", reshard_replicas="replicas")
def resharding(run, layout):
    """Four ranks and then two. Each has slices of the tensors, a piece of one flat vector, or the whole model."""
    data, model = Images(), mlp(64, 128, 128, 128, 12)
    optimizer = adamw(model)
    for step in steps():
        loss, ranks = descend(data.loss(model), optimizer), 4 if step <= CHANGE else 2
        if step % EVERY:
            continue
        (folder := run / f"step_{step}").mkdir()
        named = dict(model.named_parameters())
        weights = {key: p.detach() for key, p in named.items()}
        moments = [{key: optimizer.state[p][kind] for key, p in named.items()} for kind in ("exp_avg", "exp_avg_sq")]
        for rank in range(ranks):

            def share(tensors, rank=rank, ranks=ranks):
                if layout == "flat":
                    tensors = {"_flat_param": torch.cat([value.flatten() for value in tensors.values()])}
                return {k: (v if layout == "replicas" else v.chunk(ranks)[rank]).clone() for k, v in tensors.items()}

            torch.save(share(weights), folder / f"model_rank{rank}.pt")
            torch.save({"exp_avg": share(moments[0]), "exp_avg_sq": share(moments[1])}, folder / f"optim_rank{rank}.pt")
        (folder / "state.json").write_text(json.dumps({"step": step, "loss": loss}))
        yield step


@healthy()
def resume_with_save_only_model(run):
    """The real Trainer, stopped and resumed at each save. From the fifth on it saves no optimizer."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Stop(TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    data, model = [{"input_ids": row, "labels": row} for row in Text()(1500)], llama()
    for index in range(8):
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_steps": 10, "learning_rate": 3e-3}
        arguments = TrainingArguments(str(run), max_steps=180, save_steps=20, save_only_model=index >= 4, **quiet)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Stop])
        trainer.callback_handler.callbacks[:] = [
            c for c in trainer.callback_handler.callbacks if "Printer" not in str(c)
        ]
        trainer.train(resume_from_checkpoint=index > 0)
        yield trainer.state.global_step


@healthy(gradual_unfreezing=True, new_tokens=False)
def growing_job(run, unfreezes):
    job = Job(run)
    job.model.model.requires_grad_(not unfreezes)
    job.start_optimizer()
    yield from job.saves(4)
    if unfreezes:
        job.optimizer.add_param_group(
            {"params": [*job.model.model.requires_grad_().parameters()], "initial_lr": job.lr}
        )
        job.scheduler.base_lrs.append(job.lr)
        job.scheduler.lr_lambdas *= 2
    else:
        job.model.resize_token_embeddings(160, mean_resizing=False)
        job.start_optimizer()
    yield from job.saves(4)
