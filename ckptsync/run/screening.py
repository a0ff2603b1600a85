"""Whether a file may go to a run's destination, for all that it holds."""

from pathlib import Path

from ckptsync.errors import BadCheckpoint
from ckptsync.run.run import Run, own_secrets
from ckptsync.source import secrets
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.notes import Notes
from ckptsync.util.secrets import redacted


def what_may_leave(run: Run, candidate: Candidate, files: Files, notes: Notes) -> Files:
    """Returns the checkpoint's files without those that hold a secret. Raises if one of those is weights."""
    kept = dict(files.stats)
    for name, path in files.paths().items():
        if not (secret := forbidden_in(run, path, f"{candidate.name}/{name}")):
            continue
        if candidate.one_file or name in candidate.weights:
            raise refusal(name, secret)
        notes.add(left_out(f"{candidate.name}/{name}", secret))
        del kept[name]
    return Files(files.folder, kept, files.elsewhere)


def forbidden_in(run: Run, path: Path, name: str) -> str | None:
    """The kind of secret in the file, unless there is none or it may go. `name` is the file's in the run."""
    secret = secrets.secret_in(path, name, own_secrets())
    return None if secret and allows_secrets(run) else secret


def allows_secrets(run: Run) -> bool:
    """It is asked each time, since someone may make a repo public in the middle of a run."""
    return run.settings.allow_secrets and not (run.backend.is_public() if run.backend.exists else run.settings.public)


def left_out(name: str, secret: str) -> str:
    return f"{redacted(name)} holds {secret}, so it is left out"


def refusal(name: str, secret: str) -> BadCheckpoint:
    remedy = "save it without that, or give --allow-secrets and a destination that is not public"
    return BadCheckpoint(f"{redacted(name)} holds {secret} beside the weights", remedy)
