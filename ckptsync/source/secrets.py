"""Hub tokens inside files. Trainer writes one into training_args.bin when it is given `hub_token`."""

import re
from pathlib import Path

SMALL = 16_000_000

_TOKEN = re.compile(rb"(?:hf|api_org)_(?:oauth_|jwt_)?[A-Za-z0-9]{30}")


def holds_token(path: Path, own_token: str | None) -> bool:
    own = own_token.encode() if own_token and len(own_token) >= 7 else None
    with path.open("rb") as stream:
        window = b""
        while block := stream.read(1 << 20):
            window = window[-1000:] + block
            if ((b"hf_" in window or b"api_org_" in window) and _TOKEN.search(window)) or (own and own in window):
                return True
    return False
