"""Two ranks of FSDP2 train a Llama for a step, and save it in three ways, each with its logits as a reference."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from ckptsync.checks.forward.reference import save_reference

root, rank, tokens = Path(sys.argv[1]), int(os.fork() == 0), torch.arange(3, 19)[None]
dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
torch.manual_seed(0)
# An odd vocabulary makes the ranks' shares unequal.
config = transformers.LlamaConfig(
    hidden_size=64, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2, vocab_size=129
)
model = transformers.LlamaForCausalLM(config)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model(tokens, labels=tokens).loss.backward()
optimizer.step()

weights, moments = get_state_dict(model, optimizer)
dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=root / "dcp")
dcp.save({"model": weights}, checkpoint_id=root / "accelerate/pytorch_model_fsdp_0")
dcp.save({"optimizer": moments}, checkpoint_id=root / "accelerate/optimizer_0")
for folder in ("verl/actor", "full"):
    (root / folder).mkdir(parents=True, exist_ok=True)
torch.save(model.state_dict(), root / f"verl/actor/model_world_size_2_rank_{rank}.pt")
whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
with torch.no_grad():
    logits = model.eval()(tokens).logits
if not rank:
    torch.save(whole, root / "full/pytorch_model_fsdp.bin")
    for folder in ("dcp", "accelerate", "verl/actor/huggingface", "full"):
        config.save_pretrained(root / folder)
        save_reference(root / folder.partition("/")[0], tokens, logits)
dist.destroy_process_group()
# Gloo's threads can abort the interpreter as it shuts down.
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
