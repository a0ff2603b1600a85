"""Hub tokens inside files. Trainer writes one into training_args.bin when it is given `hub_token`."""

import re
from pathlib import Path

from ckptsync.errors import BadCheckpoint
from ckptsync.source import names
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.notes import Notes

_SMALL = 16_000_000

_TOKEN = re.compile(rb"(?:hf|api_org)_(?:oauth_|jwt_)?[A-Za-z0-9]{30}")


def without_tokens(candidate: Candidate, files: Files, own_token: str | None, notes: Notes) -> Files:
    """Returns the checkpoint's files without the small ones that hold a token. Raises if the weights are among them."""
    small = {name: path for name, path in files.paths().items() if files.stats[name].size <= _SMALL}
    secret = {name for name, path in small.items() if is_secret(path, f"{candidate.name}/{name}", own_token, notes)}
    if weights := next((name for name in sorted(secret) if candidate.one_file or names.is_model(name)), None):
        raise BadCheckpoint(f"{weights} holds a Hub token beside the weights; save it without the token.")
    return Files(files.folder, {name: file for name, file in files.stats.items() if name not in secret})


def is_secret(path: Path, name: str, own_token: str | None, notes: Notes) -> bool:
    """Whether the file holds a token, which is then noted under `name`."""
    if found := _holds_token(path, own_token):
        notes.add(f"{name} holds a Hub token, so it is left out")
    return found


def _holds_token(path: Path, own_token: str | None) -> bool:
    own = own_token.encode() if own_token and len(own_token) >= 7 else None
    with path.open("rb") as stream:
        window = b""
        while block := stream.read(1 << 20):
            window = window[-1000:] + block
            if ((b"hf_" in window or b"api_org_" in window) and _TOKEN.search(window)) or (own and own in window):
                return True
    return False
