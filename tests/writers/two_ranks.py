"""Two ranks of DCP save into `whole` and `torn`. Then they rewrite `torn`, and rank 1 fails before it writes."""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

root, rank = sys.argv[1], int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))


class Failing(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if rank:
            raise OSError("no space left")
        return super().write_data(plan, planner)


def state(value):
    return {"model": {"w": DTensor.from_local(torch.full((2, 4), value + rank), mesh, [Shard(0)])}}


for name in ("whole", "torn"):
    dcp.save(state(1.0), checkpoint_id=f"{root}/{name}")
time.sleep(0.05)
with contextlib.suppress(dcp.CheckpointException):
    dcp.save(state(5.0), storage_writer=Failing(f"{root}/torn"))
dist.destroy_process_group()
# Gloo's threads can abort the interpreter as it shuts down.
os._exit(0 if rank else os.waitstatus_to_exitcode(os.wait()[1]))
