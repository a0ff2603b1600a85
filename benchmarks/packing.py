"""`--pack` on weights from real training: the bytes, the time beside `hf upload`, and the speed of a core."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.bench import GIGABIT, finish, link, peak_memory
from benchmarks.fine_tune import BASE, LATER, MODEL, fine_tuned
from ckptsync.packing import codec, recipe
from ckptsync.packing.layout import layouts
from ckptsync.packing.streams import Packer, Unpacker, blocks_of

_WEIGHTS = "model.safetensors"
_PUSH = ("--pack", "--device", "none", "--settle", 0)
_COPIES = 5


def _pairs():
    """By name, a base's folder and a later one."""
    published = [Path(snapshot_download(name, allow_patterns=_WEIGHTS)) for name in (MODEL, f"{MODEL}-Instruct")]
    return {"fine-tune": [fine_tuned() / f"checkpoint-{step}" for step in (BASE, LATER)], "Instruct": published}


def _weights_alone(folders, scratch):
    for step, folder in enumerate(folders, 1):
        (scratch / f"checkpoint-{step}").mkdir(parents=True)
        shutil.copyfile(folder / _WEIGHTS, scratch / f"checkpoint-{step}/{_WEIGHTS}")
        (scratch / f"checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
    return scratch / "checkpoint-1", scratch / "checkpoint-2"


def sizes(bench):
    """Bytes on the wire, as a share of the file. ZipNN and z4ai are measured too if they are installed."""

    def sent(program, *arguments):
        bench.hub.reset()
        bench.run(program, *arguments)
        return bench.hub.stats()["bytes_up"] / size

    figures = {}
    for name, folders in _pairs().items():
        with bench.scratch() as scratch:
            base, later = _weights_alone(folders, scratch)
            size = (later / _WEIGHTS).stat().st_size
            bench.fresh()
            figures[f"{name} hf"] = sent("hf", "upload", "me/plain", later)
            figures[f"{name} alone"] = sent("ckptsync", "push", base, "me/run", *_PUSH)
            figures[f"{name} against its base"] = sent("ckptsync", "push", later, "me/run", *_PUSH)
            figures |= {f"{name} {key}": value for key, value in _others(base / _WEIGHTS, later / _WEIGHTS)}
    return figures


def _others(base, later):
    earlier, data = (np.fromfile(path, np.uint8, offset=layout_of(path).spans[0].start) for path in (base, later))
    ways = {}
    if importlib.util.find_spec("zipnn"):
        from zipnn import ZipNN

        ways["ZipNN alone"] = lambda: ZipNN(threads=1).compress(data.tobytes())
        ways["ZipNN against its base"] = lambda: ZipNN(threads=1, delta_compressed_type="byte").compress(
            data.tobytes(), delta_second_data=earlier.tobytes()
        )
    if importlib.util.find_spec("z4ai"):
        import z4ai

        ways["z4ai alone"] = lambda: z4ai.compress(data.tobytes(), dtype="bf16")
        ways["z4ai against its base"] = lambda: z4ai.compress_delta(data.tobytes(), earlier.tobytes(), dtype="bf16")
    for name, way in ways.items():
        started = time.process_time()
        yield name, len(way()) / len(data)
        yield f"{name} MB/s", len(data) / 1e6 / (time.process_time() - started)


def layout_of(path):
    return layouts(path.parent, [path.name], ())[path.name]


def _five_times(folders, scratch):
    """1.35 GB from the real weights. Each copy has its values in another order, so that Xet finds nothing twice."""
    for folder in (pair := _weights_alone(folders, scratch)):
        data = (folder / _WEIGHTS).read_bytes()
        spans = layout_of(folder / _WEIGHTS).spans
        (folder / _WEIGHTS).unlink()
        for copy in range(_COPIES):
            with (folder / f"model-rank{copy}.safetensors").open("wb") as file:
                file.write(data[: spans[0].start])
                for span in spans:
                    values = np.frombuffer(data, np.uint16, span.length // 2, span.start)
                    file.write(np.roll(values.reshape(-1, 8), copy, axis=1))
        (folder / "trainer_state.json").touch()
    return pair


def _beside_hf(bench, base, later, rate, *flags):
    def sending(*command):
        def case():
            bench.fresh()
            if command[0] == "ckptsync":
                bench.run("ckptsync", "push", base, "me/run", *_PUSH)
            bench.hub.set(**link(rate))
            bench.hub.reset()
            stored, started = bench.hub.stats()["stored"], time.time()
            done = bench.run(*command)
            stats, size = bench.hub.stats(), sum(path.stat().st_size for path in later.iterdir())
            landed = next(c["at"] for c in stats["commits"] if any(".safetensors" in path for path in c["added"]))
            return {"on the Hub": landed - started, "done": done, "stored": (stats["stored"] - stored) / size}

        return case

    ours, theirs = (
        sending("ckptsync", "push", later, "me/run", *_PUSH, *flags),
        sending("hf", "upload", "me/run", later),
    )
    figures = bench.alternate(pack=ours, hf=theirs)
    return figures | {f"{key} / hf": figures[f"pack {key}"] / figures[f"hf {key}"] for key in ("on the Hub", "done")}


def update(bench, rate=GIGABIT):
    with bench.scratch() as scratch:
        return _beside_hf(bench, *_five_times(_pairs()["fine-tune"], scratch), rate)


def with_adam(bench):
    return _beside_hf(bench, *_pairs()["fine-tune"], GIGABIT)


def memory(bench):
    """The peak of a push and of a pull under each cap."""
    figures = {}
    for cap in ("500MB", "1GB"):
        bench.fresh(GIGABIT)
        with bench.scratch() as scratch:
            commands = [("push", folder, "me/run", *_PUSH) for folder in _pairs()["fine-tune"]]
            for command in (*commands, ("pull", "me/run", scratch)):
                peak = peak_memory(process := bench.start("ckptsync", *command, "--transfer-memory", cap))
                finish(process)
                figures[f"{command[0]} MB at {cap}"] = max(peak / 1e6, figures.get(f"{command[0]} MB at {cap}", 0))
    return figures


def speed(bench):
    """MB/s: of the codec and of sha256 on one core, and of a whole stream, with its reads and its sha256, on all."""
    base, later = _pairs()["fine-tune"]
    cases = {"bf16": (later / _WEIGHTS, ()), "Adam": (later / "optimizer.pt", ())}
    cases["differences"] = later / _WEIGHTS, [layout_of(base / _WEIGHTS)]
    return bench.alternate(**{name: lambda case=case: _speeds(*case) for name, case in cases.items()})


def _speeds(path, bases):
    layout, cores = layout_of(path), len(os.sched_getaffinity(0))
    chosen, seconds, records = recipe.choose(layout, bases), {}, [codec.MAGIC]
    base = chosen.base and str(chosen.base.path)

    @contextlib.contextmanager
    def timed(name):
        started = time.perf_counter()
        yield
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - started

    with path.open("rb") as file, Path(base or path).open("rb") as other:
        for block in blocks_of(chosen.stretches):
            data = file.read(block.length)
            earlier = os.pread(other.fileno(), block.length, block.base_at) * (
                block.kind == codec.BlockKind.DIFFERENCES
            )
            with timed("sha256"):
                hashlib.sha256(data)
            with timed("encode"):
                record = codec.encode(block, data, earlier)
            records.append(bytearray(record))
            body = record[codec.next_record(records[-1], 0)[1]]
            with timed("decode"):
                codec.decode(block, body, earlier)
        file.seek(0)
        with timed("pack"), Packer(base, cores) as packer:
            sum(map(len, packer.pack(file, chosen.stretches)))
    with timed("unpack"), Unpacker(layout.size, base, None, cores) as unpacker:
        for record in records:
            unpacker.feed(record)
        assert unpacker.finish() == packer.digest.hexdigest()
    return {name: layout.size / 1e6 / spent for name, spent in seconds.items()}
