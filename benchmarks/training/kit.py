"""The data, models and ways of saving that the cases share.

A case is a generator function. It writes one save at a time into a run folder, and yields that save's step. A ruined
one has `last_healthy`: the step of the last healthy save before its fault, if there is one. CASES_SEED is the seed.
"""

import functools
import itertools
import json
import math
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

HEALTHY, RUINED = {}, {}
SAVES, EVERY = 9, 40
CHANGE = 5 * EVERY
"""A change of regime, or a fault, comes after the save of this step. The run has some history by then."""


def _seeded(function, *args):
    @functools.wraps(function)
    def case(run):
        torch.set_num_threads(1)
        torch.manual_seed(int(os.environ.get("CASES_SEED", 0)))
        yield from function(Path(run), *args)

    return case


def healthy(**variants):
    """Registers a case under its own name, or once for each `name=argument`."""

    def register(function):
        cases = {name: _seeded(function, argument) for name, argument in variants.items()}
        HEALTHY.update(cases or {function.__name__: _seeded(function)})
        return function

    return register


def ruined(last_healthy=CHANGE, **variants):
    def register(function):
        cases = {name: _seeded(function, argument) for name, argument in variants.items()}
        for name, case in (cases or {function.__name__: _seeded(function)}).items():
            case.last_healthy, RUINED[name] = last_healthy, case
        return function

    return register


# Data, models and ways of saving


class Images:
    """Ten classes of noisy 8 x 8 pictures."""

    def __init__(self, noise=2.0):
        self.means, self.noise = torch.randn(10, 64), noise

    def __call__(self, count=64):
        labels = torch.randint(10, (count,))
        return (self.means[labels] + self.noise * torch.randn(count, 64)) / math.hypot(1, self.noise), labels

    def loss(self, model, count=128):
        x, y = self(count)
        return F.cross_entropy(model(x), y)


class Text:
    """A Markov chain over 64 tokens, whose entropy is about 1.9."""

    def __init__(self):
        self.next = torch.randint(64, (64, 7))

    def __call__(self, count=8, length=17):
        tokens = [torch.randint(64, (count,))]
        for choice in torch.randint(7, (length - 1, count)):
            tokens.append(self.next[tokens[-1], choice])
        return torch.stack(tokens, 1)


class CartPoles:
    """The classic task, several at once."""

    def __init__(self, count):
        self.state, self.age = torch.rand(count, 4) * 0.1 - 0.05, torch.zeros(count)

    def step(self, action):
        _, speed, angle, spin = self.state.T
        push = (20.0 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - angle.cos() ** 2 / 11))
        after = self.state + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
        done = (after[:, 0].abs() > 2.4) | (after[:, 2].abs() > 0.21) | (self.age >= 499)
        self.state = torch.where(done[:, None], torch.rand_like(after) * 0.1 - 0.05, after)
        self.age = (self.age + 1) * ~done
        return after, done.float()


def mlp(*sizes, activation=nn.ReLU):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def classifier():
    return mlp(64, 128, 128, 128, 10)


def convnet():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    blocks = (*block(1, 8, 1), *block(8, 16, 2), *block(16, 32, 2))
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *blocks, nn.Flatten(), nn.Linear(128, 10))


def llama(vocabulary=128):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, max_position_embeddings=512, **sizes))


def linears(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def adamw(*modules, lr=1e-3):
    return torch.optim.AdamW([p for module in modules for p in module.parameters() if p.requires_grad], lr)


def descend(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


@torch.no_grad()
def follow(average, model, decay):
    for slow, fast in zip(average.parameters(), model.parameters(), strict=False):
        slow.lerp_(fast, 1 - decay)


def steps(saves=SAVES, every=EVERY):
    return range(1, saves * every + 1)


def save(run, step, loss, **parts):
    """One torch file with everything, as most home-made trainers write it."""
    state = {key: part.state_dict() if hasattr(part, "state_dict") else part for key, part in parts.items()}
    torch.save({"step": step, "loss": loss, **state}, run / f"ckpt_{step}.pt")
    return step


def classify(run, model, optimizer, data, after_step=lambda step: None, every=EVERY):
    for step in steps(every=every):
        loss = descend(data.loss(model), optimizer)
        after_step(step)
        if step % every == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


class Job:
    """A language model's run, saved in the layout of transformers' Trainer."""

    def __init__(self, run, model=None, lr=3e-3, shard_size="1GB"):
        self.run, self.model, self.lr, self.shard_size = run, model or llama(), lr, shard_size
        self.text, self.step, self.log = Text(), 0, []
        self.vocabulary = {f"w{index}": index for index in range(128)}
        self.start_optimizer()

    def start_optimizer(self):
        self.optimizer = adamw(self.model, lr=self.lr)
        self.start_scheduler()

    def start_scheduler(self):
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: min((n + 1) / 20, 1 - n / 800))

    def train(self, count=EVERY, update=True, lr=None, after_step=lambda step: None):
        losses = []
        for _ in range(count):
            tokens = self.text()
            loss = self.model(input_ids=tokens, labels=tokens).loss
            losses.append(loss.item())
            self.step += 1
            if update:
                loss.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 1)
                if lr is not None:
                    self.optimizer.param_groups[0]["lr"] = lr
                self.optimizer.step()
                after_step(self.step)
                self.optimizer.zero_grad()
                self.scheduler.step()
        self.log.append({"step": self.step, "loss": sum(losses[-10:]) / len(losses[-10:])})
        return self

    def folder(self, step=None):
        return self.run / f"checkpoint-{step or self.step}"

    def save(self, damage=lambda folder: None):
        from tokenizers import Tokenizer, models

        folder = self.folder()
        self.model.save_pretrained(folder, max_shard_size=self.shard_size)
        Tokenizer(models.WordLevel(self.vocabulary, "w0")).save(str(folder / "tokenizer.json"))
        torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")
        torch.save(self.scheduler.state_dict(), folder / "scheduler.pt")
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
        damage(folder)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": self.step, "log_history": self.log}))
        return self.step

    def saves(self, count=CHANGE // EVERY, damage=lambda folder: None, **training):
        for _ in range(count):
            yield self.train(**training).save(damage)


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", **settings))


class Experts(nn.Module):
    """One routed layer. Its experts are stored in three fused tensors."""

    def __init__(self, count, width=16):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(count, width, width) / width**0.5) for _ in range(3))

    def forward(self, x):
        chance, chosen = self.router(x).softmax(1).max(1)
        hidden = F.silu(x[:, None] @ self.gate[chosen]) * (x[:, None] @ self.up[chosen])
        return x + chance[:, None] * (hidden @ self.down[chosen])[:, 0]


def mixture(experts, layers=2):
    return nn.Sequential(nn.Linear(64, 16), *(Experts(experts) for _ in range(layers)), nn.Linear(16, 10))


def per_expert(model):
    """The state dict with a tensor for each expert, as Mixtral and DeepSeek store it."""
    state = model.state_dict()
    for key in [key for key, value in state.items() if value.ndim == 3]:
        layer, part = key.split(".")
        state |= {f"{layer}.experts.{n}.{part}.weight": value.clone() for n, value in enumerate(state.pop(key))}
    return dict(state)
