"""The small files and links by which a trainer finds its latest save, such as Detectron2's `last_checkpoint`.

A pointer is kept as a pattern, so that it can be written anew for whichever save a job resumes from.
"""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptsync.model.destination import storable
from ckptsync.model.manifest import Pointer
from ckptsync.source.discover import model_files, names
from ckptsync.source.discover.found import Found
from ckptsync.util import secrets

LARGEST, _MOST_TRIED = 1_000, 50
_MAY_BE_ONE = re.compile(r"(?!.*best)[^.]+(\.(txt|json|ya?ml))?", re.IGNORECASE)
_SAYS_LATEST = re.compile(r"last|latest|current|recent|resume|^checkpoint$", re.IGNORECASE)

Pointers = dict[str, Pointer]
"""By path in the source."""


def by_family(founds: Iterable[Found], root: Path) -> dict[str, Pointers]:
    """For each series with numbers, those that lie beside its saves or one folder up, and name a save like them."""
    members: dict[str, list[Found]] = defaultdict(list)
    for found in founds:
        members[found.family] += [found] if found.number else []
    pointers = {family: dict(_of_a_series(saves, root)) for family, saves in members.items() if saves}
    return {family: found for family, found in pointers.items() if found}


def written_for(pointer: Pointer, save: Path, step: int | None) -> str:
    """What it must hold in order to name this save."""
    values = {"folder": str(save.parent), "name": save.name, "stem": names.stem(save.name), "step": str(step or 0)}
    return re.sub(r"<<(folder|name|stem|step)>>", lambda match: values[match[1]], pointer.text)


def _of_a_series(saves: list[Found], root: Path) -> Iterator[tuple[str, Pointer]]:
    save = root / max(saves, key=lambda found: found.saved_at).name
    steps = {str(found.number.value) for found in saves if found.number}
    for folder in (folder for folder in (save.parent, save.parent.parent) if folder.is_relative_to(root)):
        for path in _small_files(folder, save):
            with contextlib.suppress(OSError, UnicodeError):
                is_link = path.is_symlink()
                text = str(path.readlink()) if is_link else path.read_bytes().decode()
                if pattern := _as_a_pattern(text, path, save, steps):
                    yield path.relative_to(root).as_posix(), Pointer(text=pattern, is_link=is_link)


def _small_files(folder: Path, save: Path) -> Iterator[Path]:
    """Links to folders count too. A link to a file is one of the save's other names."""
    with contextlib.suppress(OSError):
        is_a_save = re.compile(_alike(save.name)).fullmatch
        others = itertools.filterfalse(is_a_save, os.listdir(folder))  # noqa: PTH208 (paths would take far longer)
        likely = (n for n in others if _MAY_BE_ONE.fullmatch(n) and storable(n) and not model_files.is_credential(n))
        for name in sorted(likely, key=lambda name: (not _SAYS_LATEST.search(name), name))[:_MOST_TRIED]:
            path = folder / name
            if not path.is_file() if path.is_symlink() else path.is_file() and path.stat().st_size <= LARGEST:
                yield path


def _as_a_pattern(text: str, path: Path, save: Path, steps: set[str]) -> str | None:
    says_latest = _SAYS_LATEST.search(path.name)
    if text.strip() in steps and says_latest:
        return text.replace(text.strip(), "<<step>>") if save.name != text.strip() else "<<name>>"
    for key, like in (("name", save.name), ("stem", names.stem(save.name))):
        if named := re.search(rf"(?P<above>[^\s\"']*/)?(?<![\w.-])(?P<name>{_alike(like)})(?![\w.-])", text):
            above = named["above"] or ""
            if not (says_latest or named[0] == text.strip().rstrip("/")) or not _leads_to(above, path, save):
                return None
            # No path of this machine is stored.
            pattern = text.replace(named[0], ("<<folder>>/" if above.startswith("/") else above) + f"<<{key}>>")
            for step in re.findall(r"\d+", named["name"])[-1:]:
                pattern = re.sub(rf"(?<![\w.-]){int(step)}(?![\w.-])", "<<step>>", pattern)
            is_private = re.search(r"(?<![\w>.])/\w", pattern) or secrets.redacted(pattern) != pattern
            return None if is_private else pattern
    return None


def _alike(name: str) -> str:
    """A pattern for this name with any other numbers."""
    return re.sub(r"\d+", r"\\d+", re.escape(name))


def _leads_to(above: str, pointer: Path, save: Path) -> bool:
    """Whether a path that begins like this is of the save's folder, and not another run's."""
    return Path(above).name == save.parent.name if Path(above).name else pointer.parent == save.parent
