"""Healthy runs whose weights or losses behave oddly all along."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.training.kit import (
    CHANGE,
    EVERY,
    CartPoles,
    Images,
    adamw,
    classify,
    descend,
    follow,
    healthy,
    linears,
    mlp,
    save,
    steps,
)

# Healthy: self-supervised and generative


def views(data):
    x, _ = data()
    return x + 0.3 * torch.randn_like(x), x + 0.3 * torch.randn_like(x)


@healthy(moco=1024, moco_long_queue=16384)
def moco(run, length):
    """The long queue takes several saves to fill."""
    data, model = Images(), nn.ModuleDict({"encoder_q": mlp(64, 128, 128, 32)})
    model["encoder_k"] = copy.deepcopy(model.encoder_q).requires_grad_(False)
    model.register_buffer("queue", F.normalize(torch.randn(32, length), dim=0))
    model.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))
    optimizer = torch.optim.SGD(model.encoder_q.parameters(), 0.03, 0.9, weight_decay=1e-4)
    for step in steps():
        a, b = views(data)
        query, key, at = F.normalize(model.encoder_q(a)), F.normalize(model.encoder_k(b)), int(model.queue_ptr)
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ model.queue], 1) / 0.2
        loss = descend(F.cross_entropy(logits, torch.zeros(64, dtype=torch.long)), optimizer)
        follow(model.encoder_k, model.encoder_q, 0.99)
        model.queue[:, at : at + 64], model.queue_ptr[0] = key.T, (at + 64) % length
        if step % EVERY == 0:
            yield save(run, step, loss, state_dict=model, optimizer=optimizer)


@healthy(vqvae_ema=(True, False), vqvae_restarts=(True, True), vqvae_restarts_from_random_codes=(False, True))
def vqvae(run, settings):
    """The codebook starts from the first batch or from noise. A code that has fallen out of use may be restarted."""
    starts_from_data, restarts = settings
    data, model = Images(0.5), nn.ModuleDict({"encoder": mlp(64, 128, 128, 16), "decoder": mlp(16, 128, 128, 64)})
    model.register_buffer("embed", model.encoder(data(256)[0]).detach() if starts_from_data else torch.randn(256, 16))
    model.register_buffer("embed_avg", model.embed.clone())
    model.register_buffer("cluster_size", torch.ones(256))
    optimizer = adamw(model, lr=3e-4)
    for step in steps():
        x, _ = data(128)
        z = model.encoder(x)
        chosen = F.one_hot(torch.cdist(z, model.embed).argmin(1), 256).float()
        code = chosen @ model.embed
        loss = descend(F.mse_loss(model.decoder(z + (code - z).detach()), x) + 0.25 * F.mse_loss(z, code), optimizer)
        with torch.no_grad():
            model.cluster_size.lerp_(chosen.sum(0), 0.01)
            model.embed_avg.lerp_(chosen.T @ z, 0.01)
            if restarts:
                dead = model.cluster_size < 0.2
                model.embed_avg[dead], model.cluster_size[dead] = z[torch.randint(128, (int(dead.sum()),))], 1
            model.embed = model.embed_avg / (model.cluster_size[:, None] + 1e-5)
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


@healthy()
def spectral_norm_gan(run):
    data, G, D = Images(0.5), mlp(16, 128, 128, 64), mlp(64, 128, 128, 1)
    for layer in linears(D):
        nn.utils.spectral_norm(layer)
    G_ema, (opt_g, opt_d) = copy.deepcopy(G), (torch.optim.Adam(net.parameters(), 2e-4, (0.0, 0.9)) for net in (G, D))
    for step in steps(every=80):
        fake = G(torch.randn(64, 16))
        descend(F.relu(1 - D(data()[0])).mean() + F.relu(1 + D(fake.detach())).mean(), opt_d)
        loss = descend(-D(fake).mean(), opt_g)
        follow(G_ema, G, 0.99)
        if step % 80 == 0:
            yield save(run, step, loss, G=G, D=D, G_ema=G_ema, opt_g=opt_g, opt_d=opt_d)


@healthy()
def controlnet(run):
    """A trainable copy of a frozen denoiser, joined to it by zero convolutions. It saves at step 0 too."""
    data, base = Images(0.5), nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in ((1, 16), (16, 16), (16, 1)))
    zero_convs = nn.ModuleList([nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)])

    def objective(control=None):
        clean = data(16)[0].view(-1, 1, 8, 8)
        noise = torch.randn_like(clean)
        h = guide = clean + noise
        for index in range(2):
            h = F.silu(base[index](h))
            if control:
                guide = F.silu(control.blocks[index](guide) + (0 if index else zero_convs[0](clean.sign())))
                h = h + zero_convs[index + 1](guide)
        return F.mse_loss(base[2](h), noise)

    optimizer = adamw(base)
    for _ in range(100):
        descend(objective(), optimizer)
    control = nn.ModuleDict({"blocks": copy.deepcopy(base[:2]), "zero_convs": zero_convs})
    for parameter in zero_convs.parameters():
        nn.init.zeros_(parameter)
    optimizer = adamw(control)
    yield save(run, 0, objective(control).item(), model=control, optimizer=optimizer)
    for step in steps(8):
        loss = descend(objective(control), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=control, optimizer=optimizer)


@healthy(sparse_autoencoder=None, sparse_autoencoder_resampling=CHANGE * 2 + 30)
def sparse_autoencoder(run, resample_at):
    features = F.normalize(torch.randn(48, 32))
    model = nn.ModuleDict({"encoder": nn.Linear(32, 256), "decoder": nn.Linear(256, 32)})
    optimizer, last_fired = torch.optim.Adam(model.parameters(), 3e-3), torch.zeros(256)
    for step in steps(every=80):
        x = (torch.rand(128, 48) * (torch.rand(128, 48) < 0.05)) @ features
        code = model.encoder(x).relu()
        errors = (model.decoder(code) - x).square().sum(1)
        loss = descend(errors.mean() + 0.3 * code.sum(1).mean(), optimizer)
        with torch.no_grad():
            last_fired[(code > 0).any(0)] = step
            if step == resample_at:
                dead = last_fired < step - 20
                fresh = F.normalize(x[torch.multinomial(errors**2, 256, True)])[dead]
                model.encoder.weight[dead] = 0.2 * model.encoder.weight[~dead].norm(dim=1).mean() * fresh
                model.encoder.bias[dead], model.decoder.weight[:, dead] = 0, fresh.T
            model.decoder.weight.copy_(F.normalize(model.decoder.weight, dim=0))
        if step % 80 == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer, last_fired=last_fired)


@healthy(splatting="densify", splatting_at_capacity="relocate", splatting_compaction="compact")
def splatting(run, strategy):
    """Gaussians in two dimensions, saved as gsplat does. Pruning moves the rows; opacities are reset once."""
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 16)] * 2)
    picture = (0.5 + 0.5 * (grid @ torch.randn(2, 3) * 3).sin()).detach()
    count = 300
    start = {
        "means": torch.rand(count, 2) * 2 - 1,
        "scales": torch.full((count, 2), -2.0),
        "colors": torch.rand(count, 3),
    }
    splats = nn.ParameterDict(start | {"opacities": torch.full((count,), -2.2)})
    optimizer = torch.optim.Adam(splats.parameters(), 5e-3)
    for step in steps(every=30):
        precision = (-2 * splats.scales).exp()
        distance = (
            grid**2 @ precision.T - 2 * grid @ (splats.means * precision).T + (splats.means**2 * precision).sum(1)
        )
        weights = (-0.5 * distance.clamp(max=60)).exp() * splats.opacities.sigmoid()
        loss = descend(F.l1_loss(weights @ splats.colors / (weights.sum(1, keepdim=True) + 0.01), picture), optimizer)
        order, count = splats.opacities.argsort(descending=True), len(splats.opacities)
        kept, pull, rows = order[: int(0.95 * count)].sort().values, splats.means.grad.norm(dim=1), None
        if step % 30 == 10 and step < 150:
            rows = torch.cat([kept, pull.topk(count // 5).indices])
        elif step == 160 and strategy == "relocate":  # As many are split as are pruned, to stay within a budget.
            rows = torch.cat([kept, pull.topk(count - len(kept)).indices])
        elif step == 160 and strategy == "compact":  # LightGaussian drops two thirds.
            rows = order[: count // 3].sort().values
        if rows is not None:
            splats = nn.ParameterDict({key: value.detach()[rows] for key, value in splats.items()})
            optimizer = torch.optim.Adam(splats.parameters(), 5e-3)
        if step == 90:
            splats.opacities.data.clamp_(max=-4.6)
        if step % 30 == 0:
            yield save(run, step, loss, splats=splats, optimizer=optimizer)


# Healthy: reinforcement learning


@healthy(dqn="plain", dqn_with_replay_buffer="buffer", dqn_full_resets="all", dqn_head_resets="head")
def dqn(run, kind):
    """The resets are those of 'The primacy bias in deep RL': the replay buffer stays, and the network starts anew."""
    envs, online, capacity, every = CartPoles(4), mlp(4, 128, 128, 2), 4000, 150
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 5e-4)
    replay = {"obs": torch.zeros(capacity, 4), "next_obs": torch.zeros(capacity, 4)}
    replay |= {"action": torch.zeros(capacity, dtype=torch.long), "done": torch.zeros(capacity)}
    for step in steps(every=every):
        state, at = envs.state, (step - 1) * 4 % capacity
        action = torch.where(torch.rand(4) < max(0.05, 1 - step / 500), torch.randint(2, (4,)), online(state).argmax(1))
        after, done = envs.step(action)
        for store, value in zip(replay.values(), (state, after, action, done), strict=False):
            store[at : at + 4] = value
        rows = torch.randint(min(4 * step, capacity), (64,))
        state, after, action, done = (store[rows] for store in replay.values())
        wanted = 1 + 0.99 * (1 - done) * target(after).detach().amax(1)
        loss = descend(F.mse_loss(online(state).gather(1, action[:, None])[:, 0], wanted), optimizer)
        if step == 5 * every + 1 and kind in ("all", "head"):
            for layer in linears(online)[0 if kind == "all" else -1 :]:
                layer.reset_parameters()
            optimizer = torch.optim.Adam(online.parameters(), 5e-4)
        if step % 25 == 1:
            target.load_state_dict(online.state_dict())
        if step % every == 0:
            extra = {"replay_buffer": replay} if kind == "buffer" else {}
            yield save(run, step, loss, q_network=online, target_network=target, optimizer=optimizer, **extra)


# Healthy: losses and optimizers


@healthy(regression_large_loss=0.1, regression_heavy_tails=1.0)
def regression(run, spread):
    """Prices with log-normal noise and a raw squared error. The save has the last batch's loss."""
    model, truth = mlp(16, 128, 128, 1), torch.randn(16, 1) / 8
    optimizer = adamw(model, lr=3e-3)
    for step in steps(14):
        x = torch.randn(32, 16)
        loss = descend(F.mse_loss(model(x), 200 * (x @ truth + spread * torch.randn(32, 1)).exp()), optimizer)
        if step % EVERY == 0:
            yield save(run, step, loss, model=model, optimizer=optimizer)


class Rule(torch.optim.Optimizer):
    """An optimizer from a function of a parameter and its state."""

    def __init__(self, parameters, rule):
        super().__init__(parameters, {})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            self.rule(parameter, state)


def lion(p, state):
    moment = state.setdefault("exp_avg", torch.zeros_like(p))
    p.mul_(1 - 3e-4).sub_(3e-4 * moment.lerp(p.grad, 0.1).sign())
    moment.lerp_(p.grad, 0.01)


def schedule_free(p, state):
    z, square, share = state.setdefault("z", p.clone()), state.setdefault("exp_avg_sq", 0 * p), 1 / state["step"]
    change = 2.5e-3 * p.grad / ((square.lerp_(p.grad**2, 0.001) / (1 - 0.999 ** state["step"])).sqrt() + 1e-8)
    p.lerp_(z, share).add_(change, alpha=0.9 * (1 - share) - 1)
    z.sub_(change)


def adam_8bit(p, state):
    """The state has the names and types of bitsandbytes'."""
    moments = []
    for n, rate, value in ((1, 0.1, p.grad), (2, 0.001, p.grad**2)):
        table = state.setdefault(f"qmap{n}", torch.linspace(-1 if n == 1 else 0, 1, 256) ** 5)
        old = table[state[f"state{n}"].long()] * state[f"absmax{n}"] if state["step"] > 1 else 0 * p
        new = old.lerp(value, rate)
        state[f"absmax{n}"] = new.abs().amax(-1, keepdim=True) + 1e-30
        state[f"state{n}"] = torch.bucketize(new / state[f"absmax{n}"], (table[1:] + table[:-1]) / 2).to(torch.uint8)
        moments.append(new / (1 - (1 - rate) ** state["step"]))
    p.sub_(1e-3 * moments[0] / (moments[1].sqrt() + 1e-8))


@healthy(lion=lion, schedule_free=schedule_free, adam_8bit=adam_8bit)
def other_optimizer(run, rule):
    model = mlp(64, 96, 96, 10)
    yield from classify(run, model, Rule(model.parameters(), rule), Images())


@healthy()
def fp16_with_scaler(run):
    data, model = Images(), mlp(64, 64, 64, 10)
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu", growth_interval=10)
    for step in steps():
        with torch.autocast("cpu", torch.float16):
            loss = data.loss(model, 32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if step % EVERY == 0:
            yield save(run, step, loss.item(), model=model, optimizer=optimizer, scaler=scaler)
