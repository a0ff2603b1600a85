"""A repo's `.gitattributes`. It is pure.

The Hub adds a line for each large file that no line covers, and refuses such commits once the file has 10 MiB. So a
commit brings patterns of its own, which cover the same files of all later checkpoints too.
"""

import fnmatch
import re
from collections.abc import Iterable

PATH = ".gitattributes"

_TEXT = re.compile(r"\.(jsonl?|txt|ya?ml|md|[ct]sv|log|py|html|svg)$")
_HASH = re.compile(r"[0-9a-f]{16,}")


def covering(attributes: bytes, paths: Iterable[str]) -> bytes:
    """Returns it with a line for each kind of these files that has none."""
    lines = [line.split() for line in attributes.decode(errors="replace").splitlines()]
    globs = [words[0] for words in lines if "filter=lfs" in words[1:]]
    is_covered = re.compile("|".join(map(_regex, globs)) or "$^").match
    patterns = sorted({_pattern(path) for path in paths if not is_covered(f"/{path}")} - {*globs})
    added = "".join(f"{pattern} filter=lfs diff=lfs merge=lfs -text\n" for pattern in patterns).encode()
    return attributes + b"\n" * bool(added and attributes and not attributes.endswith(b"\n")) + added


def _regex(glob: str) -> str:
    """For a path with a slash before it. As in git, a pattern with no slash matches in any folder."""
    is_anywhere = glob.startswith("**/") or "/" not in glob
    return fnmatch.translate(f"*/{glob.removeprefix('**/')}" if is_anywhere else f"/{glob.lstrip('/')}")


def _pattern(path: str) -> str:
    """By its suffix, unless that would make large files of someone's own configs and logs."""
    *folders, name = path.split("/")
    if (suffix := re.search(r"(?<=.)\.[A-Za-z]\w{0,11}$", name, re.ASCII)) and not _TEXT.search(name):
        return f"*{suffix[0]}"
    if _HASH.fullmatch(name) and folders:
        return f"**/{_glob(folders[-1])}/*"
    return _glob(name)


def _glob(name: str) -> str:
    plain = re.sub(rf"({_HASH.pattern}|[^\w.=+-])+", "*", name, flags=re.ASCII)
    return re.sub(r"\d+", "[0-9]*", plain)
