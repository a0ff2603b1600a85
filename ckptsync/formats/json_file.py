"""JSON as trainers write it, and the kinds of it that name other files."""

import json
from pathlib import Path
from typing import Any

from ckptsync.formats.file import File, Torn, Unsupported

# Elsewhere a key called `files` is as likely to list the training data.
_FILE_LISTS = ("meta.json", "metadata.json", "manifest.json")


def read_json(path: Path) -> Any:
    """The parsed file, or None for JSON Lines and for a file past the limits. Raises `Torn` or `OSError`."""
    with File(path) as file:
        try:
            return parse(file)
        except Unsupported:
            return None


def parse(file: File) -> Any:
    data = file.read(0, file.size, "its text")
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if (error.msg, error.lineno, error.colno) == ("Extra data", 2, 1):
            raise Unsupported from error
        raise Torn(f"is not complete JSON (line {error.lineno})" if text else "is empty") from error
    except (ValueError, RecursionError) as error:
        raise Unsupported from error


def named_files(name: str, document: Any) -> list[str]:
    match document:
        case {"weight_map": dict(shards)} if name.endswith(".index.json"):
            listed = list(shards.values())
        case {"files": dict(groups)} if name in _FILE_LISTS:
            listed = [member for group in groups.values() if isinstance(group, list) for member in group]
        case _:
            listed = []
    return [member for member in listed if isinstance(member, str)]
