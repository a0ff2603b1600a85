"""python -m benchmarks.health: false alarms on real training, and misses on ruined saves.

Each save is written to disk, scanned, and compared as `push` would compare it. Nothing is uploaded. The language models
learn the text of Python's standard library, and the fine-tunes start from SmolLM2-135M, which is downloaded.
"""

import argparse
import collections
import copy
import itertools
import math
import re
import sysconfig
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from ckptsync.checks.scan.worker import scan_here
from ckptsync.model import health
from ckptsync.model.comparison import Summarised
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Order

TEXT = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
BYTES = torch.frombuffer(bytearray(TEXT), dtype=torch.uint8).long()


def saved(weights, step, loss=None, generation=0):
    """The checkpoint as the comparison sees it, or `None` if the scan rejects it."""
    with tempfile.TemporaryDirectory() as folder:
        save_file(
            {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()},
            Path(folder, "model.safetensors"),
        )
        summary = scan_here(Path(folder), ["model.safetensors"], part=False).summary
    facts = {"name": f"step-{step}", "folder": f"step-{step}", "digest": "0" * 64, "bytes": 0, "files": 1}
    metrics = {} if loss is None else {"loss": loss}
    entry = Entry(**facts, step=step, saved_at=0, found_at=0, order=Order(generation, step, 0), metrics=metrics)
    return summary and Summarised(entry, summary)


def small_llama(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 3, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))


def text_loss(model, tokens=BYTES, rows=8, length=48):
    batch = tokens[torch.randint(len(tokens) - length, (rows, 1)) + torch.arange(length)]
    return model(batch, labels=batch).loss


def train(model, steps, rate, *, start=0, loss_of=text_loss, optimizer=None):
    """Yields each step and its loss. `rate` gives the learning rate for a step."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for step in range(start + 1, start + steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step, loss.item()


def every(interval, model, steps, generation=0):
    return [saved(model.state_dict(), step, loss, generation) for step, loss in steps if step % interval == 0]


def cosine(peak, warm_up, total):
    return lambda step: peak * min(step / warm_up, 0.5 + 0.5 * math.cos(math.pi * step / total))


class Pretraining:
    """One run from scratch, with a save every ten steps. Most of the other runs branch off from it."""

    STEPS = 2000

    def __init__(self, seed, peak):
        self.seed, self.peak, model = seed, peak, small_llama(seed)
        self.saves, self.models = {0: saved(model.state_dict(), 0)}, {}
        average, self.averages = (
            torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda a, b, _: 0.995 * a + 0.005 * b),
            [],
        )
        for step, loss in train(model, self.STEPS, cosine(peak, 200, self.STEPS)):
            average.update_parameters(model)
            if step % 10 == 0 or step.bit_count() == 1:
                self.saves[step] = saved(model.state_dict(), step, loss)
            if step % 100 == 0:
                self.models[step] = copy.deepcopy(model)
                self.averages.append(saved(average.module.state_dict(), step))

    def at(self, steps):
        return [self.saves[step] for step in steps]

    def branch(self, step):
        """The model at that step, and the saves that led up to it."""
        return copy.deepcopy(self.models[step]), self.at(range(100, step + 1, 100))


def branches(base):
    """Healthy runs, each as its kind and its saves."""
    end, peak = base.STEPS, base.peak
    for interval in (10, 100, 500, 1000):
        yield "From scratch with warm-up, saves 10 to 1,000 steps apart", base.at(range(0, end + 1, interval))
    for steps in (
        [0, *(2**n for n in range(11))],
        [10, 20, 30, 130, 1130],
        [100, 200, 1600],
        [10, 20, 2000],
        [200, 400, 2000],
    ):
        yield "Saves near and then far apart", base.at(steps)
    yield "EMA weights", base.averages
    yield "EMA weights", base.averages[4::5]
    for factor in (1, 3):
        model, before = base.branch(end)
        steps = train(model, 300, lambda _, rate=factor * peak: rate, start=end)
        yield "A restarted learning rate", before + every(100, model, steps)
    for step in (200, 1500):
        model, _ = base.branch(step)
        yield (
            "A rollback",
            base.branch(end)[1] + every(100, model, train(model, 200, lambda _: peak / 3, start=step), 1),
        )

    model, before = base.branch(1000)
    model.resize_token_embeddings(320, mean_resizing=False)
    model.lm_head.weight.data[256:] = 0
    yield "A resized vocabulary", before + every(100, model, train(model, 200, lambda _: peak / 3, start=1000))

    dtypes = itertools.cycle([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
    cast = zip(base.models.items(), dtypes, strict=False)
    yield (
        "A change of dtype",
        [saved({n: t.to(dtype) for n, t in m.state_dict().items()}, step) for (step, m), dtype in cast],
    )

    model, _ = base.branch(1000)
    nn.init.normal_(model.lm_head.weight, std=0.02)
    model.model.requires_grad_(False)
    saves = every(50, model, train(model, 150, lambda _: peak / 3))
    for start, part in ((150, model.model.layers[-1]), (300, model)):
        part.requires_grad_(True)
        saves += every(50, model, train(model, 150, lambda _: peak, start=start))
    yield "Unfreezing", saves

    model, saves = base.branch(1000)
    for step, share in ((1100, 0.5), (1200, 0.8), (1300, 0.95)):
        collections.deque(train(model, 50, lambda _: peak / 3))
        for matrix in (tensor.data for tensor in model.parameters() if tensor.dim() == 2):
            matrix[matrix.abs() < matrix.abs().quantile(share)] = 0
        saves.append(saved(model.state_dict(), step))
    yield "Magnitude pruning", saves


def convolutions(seed):
    """A BatchNorm network that tells ten noisy patterns apart. Adam's L2 penalty takes unused weights to denormals."""
    torch.manual_seed(seed)
    shapes = torch.randn(10, 3, 8, 8)

    def loss_of(model):
        labels = torch.randint(10, (32,))
        return nn.functional.cross_entropy(model(shapes[labels] + 3 * torch.randn(32, 3, 8, 8)), labels)

    for kind, rate, options in ((torch.optim.SGD, 0.1, {"momentum": 0.9}), (torch.optim.Adam, 3e-3, {})):
        blocks = [(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))]
        model = nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(128, 10))
        optimizer = kind(model.parameters(), weight_decay=1e-3, **options)
        steps = train(model, 3000, lambda step: rate / 10 ** (step // 2000), loss_of=loss_of, optimizer=optimizer)  # noqa: B023
        saves = every(50, model, steps)
        yield from (("BatchNorm, with SGD and with Adam and L2", saves[gap - 1 :: gap]) for gap in (1, 5, 20))


def random_tensors(seed):
    torch.manual_seed(seed)
    for shapes in ([(4, 4)], [(8, 8), (8,)], [(10_000,)], [(64, 64)] * 6, [(2, 2)] * 20):
        for draw in (torch.randn, torch.rand):
            saves = [saved({f"w{n}": draw(shape) for n, shape in enumerate(shapes)}, step) for step in range(1, 21)]
            yield "Fresh random tensors at every step", saves


def fine_tunes():
    import peft

    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(TEXT[:300_000].decode(errors="ignore")).input_ids
    )
    load = lambda suffix="": transformers.AutoModelForCausalLM.from_pretrained(name + suffix, dtype=torch.float32)  # noqa: E731
    loss_of = lambda model: text_loss(model, tokens, 1, 32)  # noqa: E731
    model = load()
    saves = [saved(model.state_dict(), 0), *every(4, model, train(model, 16, cosine(5e-5, 6, 30), loss_of=loss_of))]
    yield "A fine-tune of SmolLM2-135M, and its published one", saves
    yield "A fine-tune of SmolLM2-135M, and its published one", [*saves, saved(load("-Instruct").state_dict(), 20)]

    model = peft.get_peft_model(load(), peft.LoraConfig(target_modules="all-linear"))
    steps = itertools.chain([(0, None)], train(model, 40, cosine(1e-3, 10, 60), loss_of=loss_of))
    saves = [saved(peft.get_peft_model_state_dict(model), step, loss) for step, loss in steps]
    yield from (("LoRA from its zero start", saves[::gap]) for gap in (1, 5, 20))
    yield "LoRA from its zero start", [saves[step] for step in (0, 1, 2, 10, 40)]


def ruins(base, step):
    """Each kind of ruin, as the weights and the logged loss of the save after `step`."""
    healthy, matrix = base.models[step + 100].state_dict(), "model.layers.1.mlp.up_proj.weight"
    loss = base.saves[step + 100].entry.metrics["loss"]

    def one(change, name=matrix):
        return healthy | {name: change(healthy[name].clone())}, loss

    def each(change):
        return {name: change(tensor) if tensor.dim() == 2 else tensor for name, tensor in healthy.items()}, loss

    def flipped(bit):
        weights, _ = one(torch.clone)
        weights[matrix].view(torch.int32)[7, 7] ^= 1 << bit
        return weights, loss

    def swapped(name):
        return re.sub(r"(?<=layers\.)[12]", lambda layer: str(3 - int(layer[0])), name)

    for rate in (0.1, 1.0):
        model, _ = base.branch(step)
        *_, (_, last_loss) = train(model, 100, lambda _: rate)  # noqa: B023
        yield "Diverged, with its loss logged", (model.state_dict(), last_loss)
        yield "Diverged, with no loss logged", (model.state_dict(), None)
    yield "Initialised anew", (small_llama(base.seed + 100).state_dict(), None)
    yield "One matrix initialised anew", one(lambda w: 0.02 * torch.randn_like(w))
    yield "One layer zeroed", ({n: t * (".layers.1." not in n) for n, t in healthy.items()}, loss)
    yield "One norm zeroed", one(torch.zeros_like, "model.norm.weight")
    yield "4 kB of a matrix zeroed", one(lambda w: w.flatten().index_fill(0, torch.arange(3000, 4024), 0).view(w.shape))
    yield "A matrix of denormals", one(lambda w: w * 1e-40)
    yield "The top exponent bit of one weight flipped", flipped(30)
    yield "One weight of 1,000", one(lambda w: w.index_put((torch.tensor(5), torch.tensor(5)), torch.tensor(1e3)))
    yield "A tensor missing", ({name: tensor for name, tensor in healthy.items() if name != matrix}, loss)
    yield "All matrices scaled by 16 or 1/16", each(lambda w: w * 16)
    yield "All matrices scaled by 16 or 1/16", each(lambda w: w / 16)
    yield "All matrices transposed in place", each(lambda w: w.T.reshape(w.shape))
    yield "Two layers swapped", ({swapped(name): tensor for name, tensor in healthy.items()}, loss)
    yield "Noise as large as the weights", each(lambda w: w + w.std() * torch.randn_like(w))
    yield "A low mantissa bit of one weight flipped", flipped(10)


def trials(runs):
    """Each sequence of saves, with its kind and whether its last save is ruined."""
    for seed, peak in list(enumerate((3e-3, 1e-2, 1e-3)))[:runs]:
        base = Pretraining(seed, peak)
        for kind, saves in itertools.chain(branches(base), convolutions(seed), random_tensors(seed)):
            yield kind, saves, False
        for step in (400, 1000, 1800):
            for kind, (weights, loss) in ruins(base, step):
                yield kind, [*base.branch(step)[1], saved(weights, step + 100, loss)], True
    yield from ((kind, saves, False) for kind, saves in fine_tunes())


def count(trials, show):
    """For the healthy kinds and for the ruined, how often each outcome came."""
    healthy, ruined = collections.defaultdict(collections.Counter), collections.defaultdict(collections.Counter)
    for kind, saves, is_ruined in trials:
        if not saves[-1]:
            ruined[kind]["ruined"] += 1
            continue
        assessed = list(zip(saves, health.follow(None, saves), strict=True))
        for save, (found, *_) in assessed[-1:] if is_ruined else assessed[1:]:
            (ruined if is_ruined else healthy)[kind][found.outcome] += 1
            if show and found.outcome != ("ruined" if is_ruined else "follows"):
                print(f"{kind}, {save.entry.name}: {found.outcome}, {found.reason}")
    return healthy, ruined


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="how many of the three runs from scratch to make")
    parser.add_argument("--show", action="store_true", help="print each false alarm, warning and miss")
    asked = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    healthy, ruined = count(trials(asked.runs), asked.show)
    print("| Healthy training | Saves compared | Held | Warned of |\n|---|--:|--:|--:|")
    for kind, counts in healthy.items():
        print(f"| {kind} | {counts.total():,} | {counts['ruined']} | {counts['unusual']} |")
    print("\n| Ruin | Saves | Held or rejected | Only warned of | Missed |\n|---|--:|--:|--:|--:|")
    for kind, counts in ruined.items():
        missed = counts.total() - counts["ruined"] - counts["unusual"]
        print(f"| {kind} | {counts.total()} | {counts['ruined']} | {counts['unusual']} | {missed} |")
