"""Checkpoints that several nodes send."""

import json
import time

from benchmarks.bench import BUCKET, finish, write_tensors


def _sharded(folder, shards, size):
    names = {f"w{n}": f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)}
    for seed, (tensor, name) in enumerate(names.items()):
        write_tensors(folder / name, {tensor: (int(size) // shards // 2,)}, "BF16", seed)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def _node(bench, folder, dest, node, of, **env):
    env["XDG_STATE_HOME"] = str(bench.folder / f"home/node{node}")
    return bench.start("ckptsync", "push", folder, dest, *["--node", f"{node}/{of}"] * (of > 1), env=env)


def four_links(bench, shards=48):
    """A shared file system with shards of 35 MB, and a link of 10 MB/s for each node."""
    links = [bench.hub.port(rate=10e6) for _ in range(4)]
    with bench.scratch() as run:
        folder = _sharded(run / "step-1", shards, shards * 35e6)

        def nodes(count):
            bench.fresh()
            started = time.time()
            for process in [_node(bench, folder, "me/run", n, count, HF_ENDPOINT=links[n]) for n in range(count)]:
                finish(process)
            seconds = time.time() - started
            bench.run("ckptsync", "verify", "me/run", "--local", folder)
            return seconds

        seconds = bench.alternate(one=lambda: nodes(1), four=lambda: nodes(4))
    return seconds | {"speed-up": seconds["one"] / seconds["four"]}


def many_parts(bench):
    """64 nodes, eight of them at a time."""
    figures = {}
    with bench.scratch() as run:
        folder = _sharded(run / "step-1", 64, 6.4e6)
        for kind, dest in (("repo", "me/run"), ("bucket", BUCKET)):
            bench.fresh()
            for first in range(0, 64, 8):
                for process in [_node(bench, folder, dest, node, 64) for node in range(first, first + 8)]:
                    finish(process)
            stats = bench.hub.stats()
            bench.run("ckptsync", "verify", dest, "--local", folder)
            figures[f"{kind} API requests"] = sum(" /api/" in line for line in stats["log"])
            figures[f"{kind} resolves"] = sum("/resolve/" in line for line in stats["log"])
            figures[f"{kind} {'commits' if kind == 'repo' else 'batches'}"] = len(stats["commits"])
    return figures
