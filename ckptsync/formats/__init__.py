"""Checkpoint files, read without running their code and in bounded memory and time."""

from ckptsync.formats.contents import Contents, inspect, values
from ckptsync.formats.file import File, Torn
from ckptsync.formats.json_file import FILE_LISTS, read_fields, read_json
from ckptsync.formats.loaders import loader_in
from ckptsync.formats.outline import outline

__all__ = [
    "FILE_LISTS",
    "Contents",
    "File",
    "Torn",
    "inspect",
    "loader_in",
    "outline",
    "read_fields",
    "read_json",
    "values",
]
