"""Settings as people type them. Each function raises a `ValueError` that says what to write instead."""

import contextlib
import errno
import functools
import math
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from ckptsync.errors import UsageError
from ckptsync.model.destination import Destination

_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"


class Node(NamedTuple):
    """This machine's number among a job's nodes, counted from 0."""

    rank: int
    of: int

    def __str__(self) -> str:
        return f"{self.rank}/{self.of}"


class Budget(NamedTuple):
    """How much `verify --all` may download, and for how long it may begin further checks."""

    bytes: float = math.inf
    seconds: float = math.inf


def budget(value: object) -> Budget:
    """A size needs its B, since `30m` is a time."""
    with contextlib.suppress(ValueError):
        if str(value).strip().lower().endswith("b"):
            return Budget(bytes=size(value))
        if str(value).strip()[-1:].isalpha() and not str(value).strip().endswith("M"):
            return Budget(seconds=duration(value))
    raise ValueError(f"{value!r} is not a budget; write a size like 200GB, or a time like 30m")


def size(value: object) -> int:
    match = re.fullmatch(rf"{_NUMBER} *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size; write one like 20GB or 512MiB")
    base: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return int(float(match[1]) * base)


def rate(value: object) -> int | None:
    if value == "off":
        return None
    if re.search(r"bit|bps", str(value), re.I) or (limit := size(str(value).removesuffix("/s"))) < 10_000:
        raise ValueError(f"{value!r} is not a rate of 10kB or more; write bytes a second, like 20MB, or off")
    return limit


def duration(value: object) -> float:
    units = {"ms": 0.001, "sec": 1, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400}
    piece, text = rf"{_NUMBER} *({'|'.join(units)}) *", str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{piece})+", text):
        raise ValueError(f"{value!r} is not a time; write one like 30s, 5m or 1h30m")
    return sum(float(number) * units[unit] for number, unit in re.findall(piece, text))


def count(value: object) -> int | str:
    if value in ("all", "off"):
        return str(value)
    if not re.fullmatch(r"0*[1-9][0-9_]{0,20}", str(value)):
        raise ValueError(f"{value!r} is not a whole number of 1 or more; give one, or lift the rule with all or off")
    return int(str(value).replace("_", ""))


def switch(value: object) -> bool:
    if (word := str(value).lower()) not in ("on", "true", "off", "false"):
        raise ValueError(f"{value!r} is neither on nor off; write one of those")
    return word in ("on", "true")


def steps(value: object) -> tuple[int, ...] | str:
    listed = re.split(r"[,\s]+", ",".join(texts(value)).strip(", "))
    if listed in (["off"], [""]):
        return "off"
    if not all(re.fullmatch("[0-9]{1,18}", step) for step in listed):
        raise ValueError(f"{value!r} is not a list of steps; write one like 1000,5000")
    return tuple(sorted(set(map(int, listed))))


def grouping(value: object) -> str:
    words = set(re.split(r"[,\s]+", ",".join(texts(value)).strip(", ")))
    # The saves of one line are always of one folder and one model.
    if words == {"folder", "model"}:
        return "line"
    if len(words) > 1 or not words <= {"line", "folder", "model", "none"}:
        raise ValueError(f"{value!r} is not a grouping; write line, folder, model or none")
    return words.pop()


def ratio(value: object) -> float | str:
    if value == "off":
        return "off"
    if not re.fullmatch(_NUMBER, str(value)) or float(str(value)) <= 1:
        raise ValueError(f"{value!r} is not a ratio above 1; write one like 1.05, or off")
    return float(str(value))


def texts(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | Path) and str(item) for item in items):
        raise ValueError(f"{value!r} is not text; give a string or a list of strings")
    return tuple(map(str, items))


def conditions(value: object) -> tuple[str, ...]:
    for condition in texts(value):
        if not re.fullmatch(r"[^:/][^:]*(:[^=]+=.*)?", condition) or ".." in condition.split(":")[0].split("/"):
            raise ValueError(f"{condition!r} is not a condition; write FILE or FILE:KEY.PATH=VALUE, for a file inside")
    return texts(value)


def patterns(value: object) -> tuple[str, ...]:
    for pattern in texts(value):
        is_inside = not pattern.startswith("/") and ".." not in pattern.split("/")
        if not is_inside or "**" in pattern or re.search("[{}]", pattern.replace("{step}", "", 1)):
            raise ValueError(
                f"{pattern!r} is not a pattern; write a path inside SOURCE with one {{step}}, like ckpt_{{step}}.*"
            )
    return tuple(map(os.path.normpath, texts(value)))


def labels(value: object) -> dict[str, str]:
    if isinstance(value, dict):
        return {unicode(key): unicode(text) for key, text in value.items()}
    if not all(re.match("[^=]+=", label) for label in texts(value)):
        raise ValueError(f"{value!r} is not a label; write KEY=VALUE")
    return dict(unicode(label).split("=", 1) for label in texts(value))


def unicode(value: object) -> str:
    """For what is stored on the Hub. A shell in another locale can pass bytes that are no text."""
    if re.search("[\ud800-\udfff]", str(value)):
        raise ValueError(f"{str(value)!a} is not UTF-8; write it in that encoding")
    return str(value)


def device(value: object) -> str:
    if not re.fullmatch(r"auto|none|cpu|cuda(:[0-9]+)?", str(value)):
        raise ValueError(f"{value!r} is not a device; write auto, cuda, cuda:N, cpu or none")
    return str(value)


def home(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 (Path raises on a name such as ~x that is nobody's home)


def path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path; give one")
    absolute = Path(os.path.normpath(Path(home(os.fspath(value))).absolute()))
    try:
        absolute.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ValueError(f"{value} leads through a loop of links; choose another folder") from None
    return absolute


def loader(value: object) -> str:
    file, _, function = str(value).rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise ValueError(f"{value!r} is not a loader; write FILE.py:FUNCTION")
    if not path(file).is_file():
        raise ValueError(f"{file} does not exist; correct the path")
    return f"{path(file)}:{function}"


def model_config(value: object) -> str:
    if path(value).is_file() or (path(value) / "config.json").is_file():
        return str(path(value))
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(value)) or str(value).endswith(".json") or path(value).exists():
        raise ValueError(f"{value} is no config.json, no folder with one and no model on the Hub; correct it")
    return str(value)


def probe(value: object) -> Path:
    if len(text_in(path(value)).split()) < 2:
        raise ValueError(f"{value} has no text to measure; give a file with a few sentences")
    return path(value)


@functools.cache
def text_in(file: Path) -> str:
    """As much of its start as can be used. It is read once, so that a run's figures can be compared."""
    if not file.is_file():
        raise ValueError(f"{file} is not a file; correct the path")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            start = stream.read(8_000)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{file} cannot be read as UTF-8 text ({error}); save it as that") from None
    if "\0" in start:
        raise ValueError(f"{file} is not UTF-8 text; save it as that")
    return start.strip()


def command(value: object) -> str:
    words = texts(value) if isinstance(value, list | tuple) else shlex.split(str(value))
    if not (words and shutil.which(words[0])):
        raise ValueError(f"{value!r} does not start with a program that can be run; check its path and its x bit")
    return shlex.join(words)


def program(value: object) -> str:
    if not (found := shutil.which(home(str(value)))):
        raise ValueError(f"{value!r} is not a program; give the path of a Python")
    return str(path(found))


def destination(value: object) -> Destination:
    try:
        return Destination.parse(str(value.absolute() if isinstance(value, Path) else value))
    except UsageError as error:
        raise ValueError(str(error)) from None


def node(value: object) -> Node:
    if value == "auto":
        # torchrun first: under srun it runs once on each node, and knows better how many nodes the job has.
        pairs = [("GROUP_RANK", "GROUP_WORLD_SIZE"), ("SLURM_NODEID", "SLURM_STEP_NUM_NODES")]
        for rank, of in [*pairs, ("SLURM_NODEID", "SLURM_JOB_NUM_NODES"), ("SLURM_NODEID", "SLURM_NNODES")]:
            if rank in os.environ and of in os.environ:
                return node(f"{os.environ[rank]}/{os.environ[of]}")
        raise ValueError("neither torchrun nor srun has named this node; start under one of them, or write K/N")
    match = re.fullmatch("([0-9]{1,4})/([0-9]{1,4})", str(value))
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"{value!r} is not a node; write K/N with K from 0 to N-1, or auto")
    return Node(int(match[1]), int(match[2]))


def address(value: object) -> tuple[str, int]:
    host, _, port = str(value).rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError(f"{value!r} is not an address; write a port like 9470, or HOST:PORT")
    return host.strip("[]") or "127.0.0.1", int(port)


def url(value: object) -> str:
    # The value is a secret, so the message does not repeat it.
    if not re.fullmatch(r"https?://[^\s/]+\S*", str(value)):
        raise ValueError("it is not a URL; give one that starts with https://")
    return str(value)
