"""Where a run came from. Only what is known to be the trainer's is recorded, and never this process's own."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from ckptsync import state
from ckptsync.ledger import Entry, Ledger, Segment
from ckptsync.manifest import Save
from ckptsync.record import fingerprint, iso
from ckptsync.sync.run import Run

_PACKAGES = "torch transformers accelerate peft deepspeed lightning diffusers safetensors jax flax keras timm".split()  # noqa: SIM905
_ASK_VERSIONS = f"""
import importlib.metadata as m, json, platform
found = {{(d.metadata["Name"] or "").lower(): d.version for d in m.distributions()}}
print(json.dumps({{"python": platform.python_version(), **{{p: found[p] for p in {_PACKAGES} if p in found}}}}))
"""


def of_trainer(command: Sequence[str]) -> Segment:
    """For a trainer that we start, and that so shares our environment and our working folder."""
    began_at = time.time()
    slurm = {"slurm_job_id": "SLURM_JOB_ID", "slurm_restarts": "SLURM_RESTART_COUNT", "cluster": "SLURM_CLUSTER_NAME"}
    facts = {key: os.environ[variable] for key, variable in slurm.items() if variable in os.environ}
    script = next((Path(word) for word in command if word.endswith((".py", ".sh")) and os.path.isfile(word)), None)  # noqa: PTH113
    git = ["git", "--no-optional-locks", "-C", str(script.parent if script else Path())]
    if commit := _output([*git, "rev-parse", "HEAD"]):
        facts |= {"git_commit": commit, "git_dirty": str(bool(_output([*git, "status", "-suno"]))).lower()}
    if python := _interpreter(command[0]):
        with contextlib.suppress(ValueError):
            facts |= json.loads(_output([python, "-c", _ASK_VERSIONS]))
    return Segment(began_at=began_at, provenance=facts)


def with_history(run: Run, ledger: Ledger, save: Save, segment: Segment | None) -> Ledger:
    """The ledger, once it knows which job saved this checkpoint and what the run started from."""
    origins = _pulls(run)
    elsewhere = next((origin for origin in origins if origin["dest"] != str(run.dest)), None)
    ledger = ledger.but(started_from=ledger.started_from or elsewhere)
    if not segment or save.saved_at < segment.began_at:
        return ledger
    key = iso(segment.began_at)
    if key not in ledger.segments:
        facts = {k: v for k, v in segment.provenance.items() if k != "cluster" or not run.store.public}
        segment = segment.but(provenance=facts)
    segment = ledger.segments.get(key, segment)
    steps = [step for step in (segment.first_step, segment.last_step, save.step) if step is not None]
    segment = segment.but(first_step=min(steps, default=None), last_step=max(steps, default=None))
    return ledger.but(segments=ledger.segments | {key: segment})


def note_pull(run: Run, entry: Entry, folder: Path) -> None:
    origin = {"dest": str(run.dest), "name": entry.name, "step": entry.step, "digest": entry.digest}
    origin |= {"files": entry.files, "bytes": entry.bytes}
    note = {"folder": str(folder.resolve()), "job": os.environ.get("SLURM_JOB_ID"), "at": time.time(), "origin": origin}
    state.save(state.home() / "pulls" / f"{fingerprint(note['folder'])}.json", note)


def _pulls(run: Run) -> list[dict[str, str | int | None]]:
    """What was pulled for this run, latest first: into its source, by its SLURM job, or as --started-from says."""
    named, source = run.settings.started_from, run.settings.source
    notes = [state.load(path) for path in (state.home() / "pulls").glob("*.json")]
    notes = sorted((note for note in notes if note.keys() >= {"folder", "job", "at", "origin"}), key=lambda n: -n["at"])
    if named:
        return [note["origin"] for note in notes if note["folder"] == str(named.resolve())]
    job = os.environ.get("SLURM_JOB_ID", "none")
    return [
        n["origin"] for n in notes if n["job"] == job or (source and Path(n["folder"]).is_relative_to(source.resolve()))
    ]


def _interpreter(program: str) -> str | None:
    """The Python that will run this: itself, or the one that a launcher such as torchrun names."""
    if re.fullmatch(r"python[\d.]*", Path(program).name):
        return program
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as stream:
        if match := re.fullmatch(rb"#!(?:\S*/env )?(\S*python[\d.]*)\s*", stream.readline(300)):
            return os.fsdecode(match[1])
    return None


def _output(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
