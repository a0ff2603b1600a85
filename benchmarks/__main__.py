"""python -m benchmarks [NAME…]: measures ckptsync beside the `hf` command, against a loopback Hub."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import destinations, footprint, forward_memory, limits, nodes, packing, probe, scan, transfers
from benchmarks.bench import Bench

BENCHMARKS = {
    "upload": transfers.upload,
    "long-path": transfers.long_path,
    "unthrottled": transfers.unthrottled,
    "bucket": transfers.bucket,
    "pull": transfers.pull,
    "folder": destinations.folder,
    "s3": destinations.s3,
    "backlog": transfers.backlog,
    "unchanged": transfers.unchanged,
    "kill": transfers.kill,
    "memory": footprint.memory,
    "idle": footprint.idle,
    "sweep": footprint.sweep,
    "runs": footprint.many_runs,
    "latency": footprint.latency,
    "rollback": footprint.rollback,
    "startup": footprint.startup,
    "scaling": footprint.scaling,
    "long-backlog": footprint.long_backlog,
    "ledger": footprint.ledger,
    "training": footprint.training,
    "nodes": nodes.four_links,
    "nodes-small": lambda bench: nodes.four_links(bench, shards=24),
    "parts": nodes.many_parts,
    "nodes-at-once": limits.nodes_at_once,
    "runs-at-once": limits.runs_at_once,
    "many-files": limits.many_files,
    "max-rate": limits.max_rate,
    "no-counters": transfers.no_counters,
    "reconstructions": limits.reconstructions,
    "many-listed": limits.many_listed,
    "cut-pull": limits.cut_pull,
    "pack-sizes": packing.sizes,
    "pack-update": packing.update,
    "pack-update-slow": lambda bench: packing.update(bench, rate=25e6),
    "pack-adam": packing.with_adam,
    "pack-memory": packing.memory,
    "pack-speed": packing.speed,
    "scan": lambda bench: scan.measure(bench.folder),
    "forward": lambda bench: forward_memory.measure(bench.folder),
    "forward-shards": lambda bench: forward_memory.measure(bench.folder, as_dcp=True),
    "probe": lambda bench: probe.measure(bench.folder, arguments.runs),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
parser.add_argument("--runs", type=int, default=3, help="how many alternating runs a median is taken of")
parser.add_argument("--folder", type=Path, help="where to work; it needs 30 GB")
arguments = parser.parse_args()
if unknown := set(arguments.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {unknown.pop()}")
with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch, Bench(Path(scratch), arguments.runs) as bench:
    for name in arguments.names or BENCHMARKS:
        figures = {key: float(f"{value:.3g}") for key, value in BENCHMARKS[name](bench).items()}
        print(name, json.dumps(figures), flush=True)
