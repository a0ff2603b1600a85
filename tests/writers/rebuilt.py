"""Saves of the trainers that are not installed: their names, and the order of their writes."""

import io
import struct
import zipfile

from writers import LinkedTo, RenamedFrom, Save, as_json, pickled, under, weights
from writers.real import dcp_steps

TRACKER = "latest_checkpointed_iteration.txt"


def torchtitan():
    return Save("checkpoint/step-500", 500, dcp_steps("checkpoint/step-500"))


def torchtitan_export():
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    steps = [(f"sharded/shard-0000{rank}-{name}", weights(rank)) for rank in (1, 2) for name in shards]
    steps += [(name, weights(seed)) for seed, name in enumerate(shards)]
    steps += [("model.safetensors.index.json", as_json(weight_map=dict(enumerate(shards))))]
    return Save("checkpoint/step-600", 600, under("checkpoint/step-600", steps), {name for name, _ in steps[4:]})


def deepspeed(step=500, stage=2, seed=0):
    state = {"dp_world_size": 2, "global_steps": step, "ds_config": {"zero_optimization": {"stage": stage}}}
    prefixes = ("zero_pp_rank_0_", "zero_pp_rank_1_") if stage == 3 else ("",)
    name = f"global_step{step}"
    models = [(f"{name}/{prefix}mp_rank_00_model_states.pt", pickled(seed, **state)) for prefix in prefixes]
    first, second = ((f"{name}/bf16_zero_pp_rank_{r}_mp_rank_00_optim_states.pt", pickled(seed + r)) for r in (0, 1))
    # Rank 0 does not wait for rank 1.
    return Save(name, step, [*models, first, ("zero_to_fp32.py", b"pass"), ("latest", name.encode()), second])


def zero3():
    return deepspeed(stage=3)


def trainer_over_deepspeed():
    # DeepSpeed's own count can lag behind Trainer's.
    steps = [("model.safetensors", weights()), ("training_args.bin", pickled()), *deepspeed(499).steps]
    steps += [("rng_state_0.pth", pickled()), ("trainer_state.json", as_json(global_step=500, log_history=[]))]
    return Save("checkpoint-500", 500, under("checkpoint-500", steps))


def accelerate_on_two_ranks():
    steps = [("random_states_1.pkl", pickled()), ("model.safetensors", weights()), ("optimizer.bin", pickled())]
    return Save("checkpoint_0", 0, under("checkpoint_0", [*steps, ("random_states_0.pkl", pickled())]))


def megatron():
    steps = [("iter_0000100/common.pt", pickled()), *dcp_steps("iter_0000100")]
    steps += [("iter_0000100/metadata.json", as_json(sharded_backend="torch_dist"))]
    return Save("iter_0000100", 100, [(TRACKER, b"release"), *steps, (TRACKER, b"100")])


def megatron_by_rank(step=100, seed=0):
    files = [f"mp_rank_0{rank}/{name}.pt" for rank in (0, 1) for name in ("distrib_optim", "model_optim_rng")]
    name = f"iter_{step:07}"
    return Save(name, step, [*((f"{name}/{file}", pickled(seed)) for file in files), (TRACKER, b"%d" % step)])


def nemo():
    name = "gpt--val_loss=0.12-step=500-consumed_samples=4000.0-last"
    steps = [*dcp_steps(f"{name}/weights"), (f"{name}/weights/metadata.json", b"{}")]
    steps += [(f"{name}/context/io.json", b"{}")]
    return Save(name, 500, [(f"{name}-unfinished", b""), *steps, (f"{name}-unfinished", None)])


def olmo_core():
    """An asynchronous save."""
    steps = [(f"step0-tmp/train/rank{rank}.pt", pickled(rank)) for rank in (0, 1)]
    steps += [("step0", RenamedFrom("step0-tmp")), *dcp_steps("step0/model_and_optim")]
    steps += [("step0/tmpk3v_9xq1", as_json(version="2")), ("step0/.metadata.json", RenamedFrom("step0/tmpk3v_9xq1"))]
    return Save("step0", 0, steps)


def orbax():
    draft = "500.orbax-checkpoint-tmp"
    data = ["ocdbt.process_0/d/4c73dc24", "ocdbt.process_0/manifest.ocdbt", "_METADATA", "d/c22c7a3b", "manifest.ocdbt"]
    steps = [("_CHECKPOINT_METADATA", b"{}"), ("metrics/metrics", as_json(loss=0.5))]
    steps += [(f"default/{name}", name.encode() * 9) for name in data] + [("commit_success.txt", b"done")]
    return Save("500", 500, [*under(draft, steps), ("500", RenamedFrom(draft))])


def verl(step=500):
    kinds = [f"{role}/{kind}" for role in ("actor", "critic") for kind in ("model", "optim", "extra_state")]
    steps = [(f"{kind}_world_size_2_rank_{rank}.pt", pickled(step + rank)) for kind in kinds for rank in (0, 1)]
    steps += [("actor/huggingface/config.json", b"{}"), ("data.pt", pickled())]
    return Save(f"global_step_{step}", step, [*under(f"global_step_{step}", steps), (TRACKER, b"%d" % step)])


def nanogpt(step=250):
    return Save("ckpt.pt", step, [("ckpt.pt", pickled(step, iter_num=step, best_val_loss=1.5))])


def timm(epoch=3):
    steps = [("tmp.pth.tar", pickled(epoch, epoch=epoch, metric=71.5)), ("last.pth.tar", RenamedFrom("tmp.pth.tar"))]
    return Save("last.pth.tar", epoch, steps)


def timm_links(epoch=3):
    return [(name, LinkedTo("last.pth.tar")) for name in (f"checkpoint-{epoch}.pth.tar", "model_best.pth.tar")]


def _hdf5():
    """A superblock of version 0, whose third address is the end of the file."""
    head = b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0, 4, 0, 16, 0, 0, 0, 0, 0])
    return (head + struct.pack("<Qq Qq", 0, -1, 2000, -1)).ljust(2000, b"\1")


def keras(members=("metadata.json", "config.json", "model.weights.h5")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in members:
            archive.writestr(name, _hdf5() if name.endswith(".h5") else "{}")
    return Save("model_07.keras", 7, [("model_07.keras", buffer.getvalue())])


def keras_weights():
    return Save("cp-0007.weights.h5", 7, [("cp-0007.weights.h5", _hdf5())])


ALL = [
    *(torchtitan, torchtitan_export, deepspeed, zero3, trainer_over_deepspeed, accelerate_on_two_ranks, megatron),
    *(megatron_by_rank, nemo, olmo_core, orbax, verl, nanogpt, timm, keras, keras_weights),
]
