"""JSON as trainers write it, and the kinds of it that name other files."""

import json
from pathlib import Path
from typing import Any

from ckptsync.formats.file import File, Torn, Unsupported
from ckptsync.formats.tree import CONTAINER_LIMIT

# Elsewhere a key called `files` is as likely to list the training data.
FILE_LISTS = ("meta.json", "metadata.json", "manifest.json")


def read_json(path: Path) -> Any:
    """The parsed file, or None for JSON Lines and for a file past the limits. Raises `Torn` or `OSError`."""
    with File(path) as file:
        try:
            return parse(file)
        except Unsupported:
            return None


def read_fields(path: Path) -> dict[str, Any]:
    """As `read_json`, for a config. Anything but an object has no fields."""
    return fields if isinstance(fields := read_json(path), dict) else {}


def parse(file: File) -> Any:
    data = file.read(0, file.size, "its text")
    # Each takes some 70 bytes of memory, however empty it is.
    if data.count(b"[") + data.count(b"{") > CONTAINER_LIMIT:
        raise Unsupported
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
        case {"weight_map": dict(shards)} if name.endswith((".index.json", ".weights.json")):
            listed = [name for shard in shards.values() for name in (shard if isinstance(shard, list) else [shard])]
        case dict(components) if name == "model_index.json":
            listed = [
                key for key, kind in components.items() if isinstance(kind, list) and len(kind) == 2 and all(kind)
            ]
        case list(modules) if name == "modules.json":
            # The folder of a Normalize module is empty.
            listed = [m.get("path") for m in modules if isinstance(m, dict) and "Normalize" not in str(m.get("type"))]
        case {"steps": list(steps)} if name.endswith("processor.json"):
            listed = [step.get("state_file") for step in steps if isinstance(step, dict)]
        case {"files": dict(groups)} if name in FILE_LISTS:
            listed = [member for group in groups.values() if isinstance(group, list) for member in group]
        case _:
            listed = []
    return [member for member in listed if isinstance(member, str) and member]
