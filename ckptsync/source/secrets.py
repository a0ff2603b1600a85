"""Whether a file holds a secret. Trainer writes its `hub_token` into training_args.bin."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from ckptsync.errors import BadCheckpoint
from ckptsync.formats.file import File, Torn
from ckptsync.formats.texts import texts
from ckptsync.util import secrets

_VOCABULARY = re.compile(r"(tokenizer|tekken|.*vocab.*|merges|dict.*)\.(json|txt|bpe|yml)|.*\.(model|tiktoken|spm)")
"""Any word of a corpus can be in one of these, `password=admin` among them."""


def secret_in(path: Path, name: str, own: Mapping[str, str]) -> str | None:
    """The kind of secret in the file, or in the name that it would be stored under, if there is one.

    `own` has this process's secrets, each with its kind.
    """
    is_vocabulary, is_code = _VOCABULARY.fullmatch(name.rpartition("/")[2]), name.endswith(".py")
    if found := next(secrets.by_form(name.encode(errors="replace")), None):
        return found.kind
    with File(path) as file:
        try:
            for text in texts(file, secrets.may_name_one):
                if kind := next((kind for secret, kind in own.items() if secret.encode() in text), None):
                    return kind
                named = () if is_vocabulary else secrets.by_name(text, is_code=is_code)
                if found := next(itertools.chain(secrets.by_form(text), named), None):
                    return found.kind
        except Torn as torn:
            raise BadCheckpoint(f"{name} {torn}", "try again") from None
    return None
