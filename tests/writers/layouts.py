"""Run folders as other trainers leave them, from their saving code and from public reports, each with its right result.

A layout yields each save in turn: its step, and its files as pairs of a path and bytes. `Stray` marks a file that is no
part of the checkpoint, and `Shared` one that belongs to the newest save alone.
"""

import io
import pickle
import struct
import zipfile
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from writers import as_json, rebuilt
from writers.real import dcp_steps


@dataclass
class Stray:
    data: bytes


@dataclass
class Shared:
    data: bytes


def net(step, name="net", size=8):
    """Its values differ for each step and name, and its tensors' names for each name."""
    generator = torch.Generator().manual_seed(step * 1000 + sum(name.encode()))
    return {f"{name.rstrip('AB12')}.{n}.weight": torch.randn(size, size, generator=generator) for n in range(2)}


def adam(step):
    return {"state": {0: {"exp_avg": torch.full((8,), step / 7), "step": torch.tensor(step)}}, "param_groups": [{}]}


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def safe(tensors):
    return safetensors.torch.save(tensors)


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name.replace("__", "."), data)
    return buffer.getvalue()


def raw(step, size=4000):
    return struct.pack("<ii", 20240326, step) + np.random.default_rng(step).bytes(size)


def lerobot():
    for step in (20000, 40000, 60000):
        normaliser = "policy_preprocessor_step_3_normalizer_processor.safetensors"
        files = {
            "pretrained_model/config.json": b'{"type": "act"}',
            "pretrained_model/model.safetensors": safe(net(step)),
            "pretrained_model/policy_preprocessor.json": as_json(steps=[{}, {"state_file": normaliser}]),
            f"pretrained_model/{normaliser}": safe({"action.mean": torch.ones(6)}),
            "training_state/training_step.json": as_json(step=step),
            "training_state/rng_state.safetensors": safe({"torch_rng_state": torch.get_rng_state()}),
            "training_state/optimizer_state.safetensors": safe({"state/0/exp_avg": torch.randn(8)}),
        }
        yield step, {f"checkpoints/{step:06d}/{name}": data for name, data in files.items()}


def stable_baselines():
    for step in (1000, 2000, 3000):
        model = zipped(data=as_json(num_timesteps=step), policy__pth=saved(net(step)))
        extras = {
            f"rl_model_{extra}_{step}_steps.pkl": pickle.dumps([step]) for extra in ("replay_buffer", "vecnormalize")
        }
        yield step, {f"rl_model_{step}_steps.zip": model} | extras


def torchtune():
    for epoch in (0, 1):
        state = Shared(saved({"optimizer": adam(epoch), "epochs_run": epoch + 1}))
        model = {f"epoch_{epoch}/model.safetensors": safe(net(epoch)), f"epoch_{epoch}/config.json": b"{}"}
        yield epoch, model | {"recipe_state/recipe_state.pt": state}


def nanochat():
    for step in (1000, 2000, 3000):
        files = {f"d20/model_{step:06d}.pt": saved(net(step)), f"d20/meta_{step:06d}.json": as_json(step=step)}
        yield step, files | {f"d20/optim_{step:06d}_rank{rank}.pt": saved([adam(step + rank)]) for rank in (0, 1)}


def kohya():
    for epoch in (1, 2, 3):
        state = {
            "train_state.json": as_json(current_epoch=epoch, current_step=15 * epoch),
            "model.safetensors": safe(net(epoch)),
            "optimizer.bin": saved(adam(epoch)),
            "random_states_0.pkl": saved({"step": 0, "torch_manual_seed": torch.get_rng_state()}),
        }
        in_folder = {f"mylora-{epoch:06d}-state/{name}": data for name, data in state.items()}
        yield epoch, {f"mylora-{epoch:06d}.safetensors": safe(net(epoch))} | in_folder


def composer():
    for epoch, batch in ((0, 500), (0, 1000), (1, 1500)):
        state = {"model": net(batch), "optimizers": {"AdamW": adam(batch)}}
        yield batch, {f"ep{epoch}-ba{batch}-rank0.pt": saved({"state": state})}


def litgpt():
    for step in (1000, 2000):
        folder = f"step-{step:06d}"
        yield (
            step,
            {f"{folder}/lit_model.pth.lora": saved({"model": net(step)}), f"{folder}/model_config.yaml": b"a: 1"},
        )


def megatron_bridge():
    for step in (100, 200):
        state = saved({"step": torch.tensor(step), "consumed_train_samples": torch.tensor(8 * step)})
        shards = [*dcp_steps(folder := f"iter_{step:07d}")]
        files = dict(shards[:2]) | {f"{folder}/.metadata": shards[2][1], f"{folder}/train_state.pt": state}
        yield step, files | {"latest_train_state.pt": Stray(state)}


def verl_sft():
    for step in (10, 20):
        ranks = {f"model_world_size_2_rank_{rank}.pt": saved(net(step + rank)) for rank in (0, 1)}
        ranks |= {f"optim_world_size_2_rank_{rank}.pt": saved(adam(step)) for rank in (0, 1)}
        files = {f"global_step_{step}/{name}": data for name, data in (ranks | {"data.pt": saved({"n": step})}).items()}
        yield step, files | {rebuilt.TRACKER: Stray(b"%d" % step)}


def keras_backup():
    weights = rebuilt.keras_weights().steps[0][1]
    yield 3, {"backup/latest.weights.h5": weights, "backup/training_metadata.json": as_json(epoch=3, batch=0)}


def keras_shards():
    shards = {f"model_{shard:05d}.weights.h5": rebuilt.keras_weights().steps[0][1] for shard in range(3)}
    yield None, shards | {"model.weights.json": as_json(weight_map={"/layers/dense": list(shards)})}


def fairseq():
    for epoch, updates in ((1, 5000), (1, 10000), (2, 15000)):
        state = {"model": net(updates), "optimizer_history": [{"num_updates": updates}]}
        yield updates, {f"checkpoint_{epoch}_{updates}.pt": saved(state | {"last_optimizer_state": adam(updates)})}


def mmengine():
    for epoch in (1, 2, 3):
        state = {"meta": {"epoch": epoch, "iter": 50 * epoch}, "state_dict": net(epoch), "optimizer": adam(epoch)}
        yield 50 * epoch, {f"epoch_{epoch}.pth": saved(state), "last_checkpoint": Stray(b"epoch_%d.pth" % epoch)}


def speechbrain():
    for epoch in (1, 2):
        files = {"CKPT.yaml": b"loss: 0.5", "counter.ckpt": b"%d" % epoch, "dataloader-TRAIN.ckpt": b"None"}
        files |= {f"{name}.ckpt": saved(net(epoch, name)) for name in ("embedding_model", "classifier")}
        files |= {"optimizer.ckpt": saved(adam(epoch)), "brain.ckpt": b"avg_train_loss: 0.0\nstep: 0\n"}
        yield None, {f"save/CKPT+2026-01-01+12-0{epoch}-00+00/{name}": data for name, data in files.items()}


def cyclegan():
    for epoch in (5, 10):
        names = ("G_A", "G_B", "D_A", "D_B")
        files = {f"maps/{epoch}_net_{name}.pth": saved(net(epoch, name)) for name in names}
        yield epoch, files | {f"maps/web/images/epoch{epoch:03d}_fake_A.png": Stray(b"png")}


def basicsr():
    for step in (5000, 10000):
        files = {f"models/net_{name}_{step}.pth": saved({"params": net(step, name)}) for name in "gd"}
        yield step, files | {f"training_states/{step}.state": saved({"iter": step, "optimizers": [adam(step)]})}


def stylegan():
    for kimg in (0, 200):
        networks = pickle.dumps({"G": np.full(64, kimg, np.float32)})
        folder = "00000-stylegan3-t-afhq-gpus8-batch32-gamma8.2"
        yield (
            kimg,
            {f"{folder}/network-snapshot-{kimg:06d}.pkl": networks, f"{folder}/fakes{kimg:06d}.png": Stray(b"png")},
        )


def guided_diffusion():
    for step in (10000, 20000):
        averages = {f"ema_{rate}_{step:06d}.pt": saved(net(step + 1)) for rate in ("0.999", "0.9999")}
        yield step, {f"model{step:06d}.pt": saved(net(step)), f"opt{step:06d}.pt": saved(adam(step))} | averages


def hifi_gan():
    for step in (5000, 10000):
        rest = {"mpd": net(step, "mpd"), "optim_g": adam(step), "steps": step}
        yield step, {f"g_{step:08d}": saved({"generator": net(step)}), f"do_{step:08d}": saved(rest)}


def nnunet():
    state = {"network_weights": net(1), "optimizer_state": adam(1), "current_epoch": 50}
    yield None, {"fold_0/checkpoint_latest.pth": saved(state), "fold_0/progress.png": Stray(b"png")}


def rl_games():
    for epoch, reward in ((50, "-12.5"), (100, "3.25"), (150, "-0.5")):
        state = {"model": net(epoch), "epoch": epoch, "optimizer": adam(epoch)}
        yield epoch, {f"nn/last_Ant_ep_{epoch}_rew_{reward}.pth": saved(state)}


def ai_toolkit():
    for step in (250, 500):
        files = {f"my_lora_{step:09d}.safetensors": safe(net(step)), "config.yaml": Stray(b"job: extension")}
        yield step, files | {"optimizer.pt": Shared(saved(adam(step)))}


def llm_c():
    for step in (5000, 10000):
        states = {f"state_{step:08d}_{rank:05d}.bin": raw(step + rank + 1) for rank in (0, 1)}
        yield step, {f"model_{step:08d}.bin": raw(step)} | states | {f"DONE_{step:08d}": b""}


def nanotron():
    for step in (1000, 2000):
        piece = "model/lm_head/pp_block/model_weight_pp-rank-0-of-1_tp-rank-{}-of-2.safetensors"
        files = {piece.format(rank): safe({"data": torch.randn(4, 4)}) for rank in (0, 1)}
        files |= {f"optimizer/optimizer_pp-0-of-1_tp-{rank}-of-2.pt": saved(adam(step)) for rank in (0, 1)}
        files |= {"checkpoint_metadata.json": b"{}"}
        yield step, {f"{step}/{name}": data for name, data in files.items()} | {"latest.txt": Stray(b"%d" % step)}


def tensorflow():
    for save in (1, 2):
        files = {f"ckpt-{save}.data-00000-of-00001": raw(save), f"ckpt-{save}.index": raw(save, 40)}
        yield save, files | {"checkpoint": Stray(b'model_checkpoint_path: "ckpt-%d"' % save)}


def flax():
    for step in (100, 200):
        yield step, {f"checkpoint_{step}": b"\x83\xa6params\xa9opt_state" + raw(step)}


def paddle():
    for epoch in (1, 2):
        arrays = pickle.dumps({"fc.weight": np.full((4, 4), epoch, np.float32)})
        yield epoch, {f"epoch_{epoch}.pdparams": arrays, f"epoch_{epoch}.pdopt": pickle.dumps({"moment1": epoch})}


def networks_side_by_side():
    yield None, {f"{name}.pt": saved(net(1, name)) for name in ("actor", "critic1", "critic2")}


def networks_in_folders():
    yield None, {f"{name}/model.safetensors": safe(net(1, name)) for name in ("actor", "critic")}


def folders_of_one_step():
    for step in (100, 200):
        files = {f"{name}_{step}/model.safetensors": safe(net(step, name)) for name in ("actor", "critic")}
        yield step, files | {f"optim_{step}/state.pt": saved(adam(step))}


def dated_folders():
    for hour in (11, 12):
        files = {"generator.pt": saved(net(hour, "g")), "discriminator.pt": saved(net(hour, "d")), "vocab.txt": b"a"}
        yield None, {f"2026-03-01_{hour}-00-00/{name}": data for name, data in files.items()}


def batches_within_epochs():
    for epoch, batch in ((1, 100), (1, 200), (2, 100)):
        yield None, {f"model_epoch{epoch}_batch{batch}.pt": saved(net(epoch + batch))}


def skrl():
    for step in (100, 200, 300):
        yield step, {f"checkpoints/agent_{step}.pt": saved({"policy": net(step), "optimizer": adam(step)})}


def twin_critics():
    for step in (1000, 2000):
        yield step, {f"{name}_{step}.pt": saved(net(step, name)) for name in ("actor", "critic1", "critic2")}


def sample_factory():
    yield 819200, {"checkpoint_000000200_819200.pth": saved({"model": net(1), "train_step": 200})}
    yield 1024000, {"best_000000250_1024000_reward_21.500.pth": saved({"model": net(2), "train_step": 250})}


def openrlhf():
    for step in (10, 20):
        yield step, {f"_{name}/step{step}/model.pt": saved(net(step, name)) for name in ("actor", "critic")}


def thousands():
    for step, name in ((1000, "1k"), (1500, "1.5k"), (2000, "2k")):
        yield step, {f"model_{name}.pt": saved(net(step)), f"patients_{name}.csv": Stray(b"name")}


ALL = [
    *(skrl, twin_critics, sample_factory, openrlhf, thousands),
    *(lerobot, stable_baselines, torchtune, nanochat, kohya, composer, litgpt, megatron_bridge, verl_sft, keras_backup),
    *(keras_shards, fairseq, mmengine, speechbrain, cyclegan, basicsr, stylegan, guided_diffusion, hifi_gan, nnunet),
    *(rl_games, ai_toolkit, llm_c, nanotron, tensorflow, flax, paddle, networks_side_by_side, networks_in_folders),
    *(folders_of_one_step, dated_folders, batches_within_epochs),
]


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(getattr(data, "data", data))


def own(files, *, is_newest):
    """The paths that make the checkpoint."""
    kinds = (bytes, Shared) if is_newest else bytes
    return sorted(name for name, data in files.items() if isinstance(data, kinds))
