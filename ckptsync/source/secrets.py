"""Tokens and private keys inside files. Trainer writes its `hub_token` into training_args.bin."""

import re
from pathlib import Path

from ckptsync.errors import BadCheckpoint
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.notes import Notes

_SMALL = 16_000_000

_SECRETS = {
    "a Hub token": ((b"hf_", b"api_org_"), re.compile(rb"(?:hf|api_org)_(?:oauth_|jwt_)?[A-Za-z0-9]{30}")),
    "a private key": (
        (b"PRIVATE KEY",),
        re.compile(rb"BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,8}-----(\r?\n|\\n)[\w+/]"),
    ),
    "an access key": ((b"AKIA", b"ghp_"), re.compile(rb"\bAKIA[A-Z2-7]{16}\b|\bghp_[A-Za-z0-9]{36}")),
}
"""Each with the words without which its pattern need not be tried."""


def without_secrets(candidate: Candidate, files: Files, own_token: str | None, notes: Notes) -> Files:
    """Returns the checkpoint's files without the small ones that hold a secret. Raises if one of those is weights."""
    kept = dict(files.stats)
    for name, path in files.paths().items():
        if kept[name].size <= _SMALL and (secret := noted(path, f"{candidate.name}/{name}", own_token, notes)):
            if candidate.one_file or name in candidate.weights:
                raise BadCheckpoint(f"{name} holds {secret} beside the weights; save it without that.")
            del kept[name]
    return Files(files.folder, kept, files.elsewhere)


def noted(path: Path, name: str, own_token: str | None, notes: Notes) -> str | None:
    """The kind of secret that the file holds, if any, which is then noted under `name`."""
    if secret := _secret_in(path, own_token):
        notes.add(f"{name} holds {secret}, so it is left out")
    return secret


def _secret_in(path: Path, own_token: str | None) -> str | None:
    own = own_token.encode() if own_token and len(own_token) >= 7 else None
    with path.open("rb") as stream:
        window = b""
        while block := stream.read(1 << 20):
            window = window[-1000:] + block
            if own and own in window:
                return "a Hub token"
            for secret, (words, pattern) in _SECRETS.items():
                if any(word in window for word in words) and pattern.search(window):
                    return secret
    return None
