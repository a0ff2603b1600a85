"""The token that requests are made with."""

import configparser
import contextlib
import os
import time
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from ckptsync.errors import NeedsPerson
from ckptsync.util import secrets, text

_FIRST_TO_REFRESH = (1, 20)


def current_token() -> str | None:
    """Read afresh for each request, so that a replaced token needs no restart."""
    if folder := os.environ.get("CREDENTIALS_DIRECTORY"):
        with contextlib.suppress(OSError):
            if token := Path(folder, "hf_token").read_text().strip():
                return token
    try:
        return huggingface_hub.get_token()
    except Exception as error:
        # It reads files, and with HF_OIDC_RESOURCE it asks a server. Each release has errors of its own for those.
        said = secrets.redacted(str(error).strip().partition("\n")[0])[:200].rstrip(".")
        what = "correct HF_OIDC_RESOURCE" if os.environ.get("HF_OIDC_RESOURCE") else "run `hf auth login`"
        raise NeedsPerson(f"The Hub token cannot be had ({said})", f"{what}, or set HF_TOKEN") from None


def why_it_will_expire() -> str | None:
    """With the remedy, if the token is a browser login's that nothing here will refresh."""
    token, stored = current_token(), configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(OSError, ValueError, configparser.Error):
        stored.read(constants.HF_STORED_TOKENS_PATH)
    login = next((stored[name] for name in stored.sections() if stored[name].get("hf_token") == token), None)
    expires_at = login.get("expires_at", "") if login else ""
    if not (token and (expires_at.isdigit() or token.startswith("hf_oauth_"))):
        return None
    version = huggingface_hub.__version__
    if tuple(map(int, version.split(".")[:2])) < _FIRST_TO_REFRESH:
        why = f"huggingface_hub {version} cannot refresh it"
    elif not (login and login.get("refresh_token")) or token == os.environ.get("HF_TOKEN"):
        why = "a copy of a login is not refreshed"
    else:
        return None
    left = int(expires_at) - time.time() if expires_at.isdigit() else None
    when = "will expire" if left is None else f"expires in {text.duration(left)}" if left > 0 else "has expired"
    return f"the token is a browser login that {when}, and {why}; set HF_TOKEN to an access token with write access"
