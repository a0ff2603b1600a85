"""What the parent and the worker both know. Nothing here imports torch."""

import re
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

REFERENCE = "ckptsync-reference.safetensors"
LARGEST_HEAD = 2
"""More matrices than this beside a model are another model."""
USE_LOADER = "give --loader FILE.py:FUNCTION to run a forward pass"
OUT_OF_MEMORY = "the forward pass ran out of memory; raise --check-memory, or run `ckptsync verify` on a larger machine"

VARIANT = r"model\.(fp16|bf16)\.safetensors"
BUSY = "the GPU is busy"
WRAPPER = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|module|_(?:checkpoint|fsdp)_wrapped_module)\.")
"""What torch.compile, DDP, activation checkpointing and FSDP add to the names of the tensors that they wrap."""

Kind = Literal["pretrained", "adapter", "diffusers", "dcp", "zero", "ranks", "loader", "trial"]
"""`ranks` are torch files, one or one for each rank, as FSDP leaves them. `trial` is a tiny model of our own."""


@dataclass(frozen=True)
class Target:
    """One model in a checkpoint."""

    kind: Kind
    folder: str = ""
    """Inside the checkpoint, with a slash at its end unless it is the top."""
    config: str | None = None
    """For sharded weights: the path of their transformers config, or the name of a model on the Hub."""


@dataclass(frozen=True)
class Request:
    folder: str
    names: list[str]
    targets: list[Target]
    loader: str | None
    trust_remote_code: bool
    device: str
    memory: int
    """Bytes that tensors may take on the device, unless one layer needs more."""
    host_memory: int
    probe: str | None = None
    """The text to measure a language model on, if not our own."""
    scratch: str = ""
    """A temporary folder, which the worker removes if its parent is killed."""
    converts_to: str | None = None
    """In place of a pass, the one target is written to this folder as `from_pretrained` wants it."""
    dtype: str | None = None
    """Of the floats that are written there, if not their own."""

    def path(self, target: Target) -> Path:
        return Path(self.folder, target.folder)

    def names_in(self, target: Target) -> list[str]:
        return [name.removeprefix(target.folder) for name in self.names if name.startswith(target.folder)]


Claim = Callable[[int, int], int]
"""Given the least and the most GPU memory that a pass can use, waits for its turn and returns how much it may take."""


class Stopped(Exception):
    """Ends a pass. The message is the verdict's reason, so text from elsewhere goes through `quote`."""

    outcome: Literal["failed", "skipped"]


class Failed(Stopped):
    """The checkpoint is to blame."""

    outcome = "failed"


class Skipped(Stopped):
    """Nothing is known against the checkpoint."""

    outcome = "skipped"


def variant_of(weights: str) -> str | None:
    """`fp16` for `model.fp16.safetensors`, as diffusers names the files of a pipeline."""
    named = re.match(r"\w+\.(?!safetensors|bin)(\w+)", weights)
    return named[1] if named else None


def quote(error: BaseException | str) -> str:
    """The first line of an error, without the paths, hosts and tokens that must not reach the Hub."""
    text = str(error).strip().partition("\n")[0]
    for pattern, replacement in (
        (r"\w+://[^\s'\")]+", "<url>"),
        (r"(['\"])[~.]*/[^'\"]*?([^/'\"]*)\1", r"\1\2\1"),
        (r"(?<![\w.])[~.]*/(?:[^\s/]+/)*(?=[^\s/])", ""),
        (r"\bhf_[A-Za-z0-9]{20,}", "<token>"),
        (rf"\b{re.escape(socket.gethostname().partition('.')[0])}\b(\.[\w-]+)*", "<host>"),
        (r"(?<=host=')[^']+|\b\d{1,3}(\.\d{1,3}){3}\b", "<host>"),
    ):
        text = re.sub(pattern, replacement, text)
    text = text[:200].rstrip(" .:")
    return text if isinstance(error, str) else f"{type(error).__name__}: {text}".rstrip(" :")


def proc_bytes(path: Path, field: str) -> int:
    """A size from a file such as /proc/meminfo, or 0 where a sandbox's kernel leaves it out."""
    match = re.search(rf"^{field}:\s+(\d+) kB", path.read_text(), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0
