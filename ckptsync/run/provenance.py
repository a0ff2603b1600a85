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

from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.manifest import Save
from ckptsync.model.record import fingerprint, iso
from ckptsync.run.run import Run
from ckptsync.util import state

_PACKAGES = "torch transformers accelerate peft deepspeed lightning diffusers safetensors jax flax keras timm".split()  # noqa: SIM905
_ASK_VERSIONS = f"""
import contextlib, importlib.metadata as m, json, platform
found = {{"python": platform.python_version()}}
for package in {_PACKAGES}:
    with contextlib.suppress(m.PackageNotFoundError):
        found[package] = m.version(package)
print(json.dumps(found))
"""

Origin = dict[str, str | int | None]


def of_trainer(command: Sequence[str]) -> Segment:
    """For a trainer that we start, and that so shares our environment and our working folder."""
    began_at = time.time()
    slurm = {"slurm_job_id": "SLURM_JOB_ID", "slurm_restarts": "SLURM_RESTART_COUNT", "cluster": "SLURM_CLUSTER_NAME"}
    facts = {key: os.environ[variable] for key, variable in slurm.items() if variable in os.environ}
    facts |= _code_version(command)
    if python := interpreter(command[0]):
        with contextlib.suppress(ValueError):
            facts |= json.loads(_output([python, "-c", _ASK_VERSIONS]) or "")
    return Segment(began_at=began_at, provenance=facts)


def with_history(run: Run, ledger: Ledger, save: Save, starts: Sequence[Segment]) -> Ledger:
    """The ledger, once it knows which job saved this checkpoint and what the run started from."""
    ledger = with_endings(run, ledger.replace(started_from=ledger.started_from or _origin(run, ledger)), starts)
    # Some disks keep whole seconds.
    saved_by = save.saved_at + (save.saved_at % 1 == 0)
    if not (start := next((start for start in reversed(starts) if start.began_at <= saved_by), None)):
        return ledger
    segment = _as_stored(run, ledger, start)
    steps = [step for step in (segment.first_step, segment.last_step, save.step) if step is not None]
    segment = segment.replace(first_step=min(steps, default=None), last_step=max(steps, default=None))
    return ledger.replace(segments=ledger.segments | {_key(start): segment})


def with_endings(run: Run, ledger: Ledger, starts: Sequence[Segment]) -> Ledger:
    """The ledger, once it knows how each of these starts ended, even one that saved nothing."""
    changed = {}
    for start in (start for start in starts if start.ending):
        ending = {name: getattr(start, name) for name in ("ended_at", "ending", "exit_code", "reason")}
        if (segment := _as_stored(run, ledger, start).replace(**ending)) != ledger.segments.get(_key(start)):
            changed[_key(start)] = segment
    return ledger.replace(segments=ledger.segments | changed) if changed else ledger


def _key(start: Segment) -> str:
    return iso(start.began_at)


def _as_stored(run: Run, ledger: Ledger, start: Segment) -> Segment:
    if stored := ledger.segments.get(_key(start)):
        return stored
    return start.without_its_cluster() if "cluster" in start.provenance and run.backend.is_public() else start


def note_pull(run: Run, entry: Entry, folder: Path) -> None:
    """Leaves a note on this machine, from which a run that starts from that folder learns its origin."""
    origin = {"dest": str(run.dest), "name": entry.name, "step": entry.step, "digest": entry.digest}
    origin |= {"files": entry.files, "bytes": entry.bytes}
    note = {"folder": str(folder.resolve()), "job": os.environ.get("SLURM_JOB_ID"), "origin": origin}
    state.save(state.home() / "pulls" / f"{fingerprint(note['folder'])}.json", note)


def _origin(run: Run, ledger: Ledger) -> Origin | None:
    """The other run's checkpoint that was pulled for this one: where --started-from says, or else by circumstance."""
    named, source, is_first = run.settings.started_from, run.settings.source, len(ledger.checkpoints) == 1
    notes = [state.load(path) for path in (state.home() / "pulls").glob("*.json")]
    notes = [n for n in notes if n.keys() >= {"folder", "job", "origin"} and n["origin"]["dest"] != str(run.dest)]
    if named:
        origin = next((note["origin"] for note in notes if note["folder"] == str(named.resolve())), None)
        if not origin and is_first:
            run.log.warning(
                "the receipt will not say where the run started",
                cause=f"no other run's checkpoint is known to have been pulled into {named}; pull it there again",
            )
        return origin
    job = os.environ.get("SLURM_JOB_ID", "none")
    origins: dict[str, Origin] = {
        note["origin"]["digest"]: note["origin"]
        for note in notes
        if note["job"] == job or (source and Path(note["folder"]).is_relative_to(source.resolve()))
    }
    # A job may also pull a teacher or a baseline, so one among several, or one that came later, proves nothing.
    return next(iter(origins.values())) if len(origins) == 1 and is_first else None


def _code_version(command: Sequence[str]) -> dict[str, str]:
    """The commit of the repository that tracks the command's script or, if it names none, the working folder."""
    script = next((Path(word) for word in command if word.endswith((".py", ".sh")) and os.path.isfile(word)), None)  # noqa: PTH113
    folder, name = (script.resolve().parent, script.resolve().name) if script else (Path(), ".")
    git = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder)]
    # Code can lie inside a repository that knows nothing of it, such as one of a home folder's dotfiles.
    if not (_output([*git, "ls-files", "--", name]) and (commit := _output([*git, "rev-parse", "HEAD"]))):
        return {}
    changes = _output([*git, "status", "--porcelain", "--untracked-files=no"])
    return {"git_commit": commit} | ({} if changes is None else {"git_dirty": str(bool(changes)).lower()})


def interpreter(program: str) -> str | None:
    """The Python that will run this: itself, or the one that a launcher such as torchrun names."""
    if re.fullmatch(r"python[\d.]*", Path(program).name):
        return program
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as stream:
        if match := re.fullmatch(rb"#!(?:\S*/env )?(\S*python[\d.]*)\s*", stream.readline(300)):
            return os.fsdecode(match[1])
    return None


def _output(command: Sequence[str]) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, timeout=10, check=True)
    except (OSError, UnicodeError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
