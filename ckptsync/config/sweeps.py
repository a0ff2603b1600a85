"""A sweep: a SOURCE with wildcards and a DEST with `{name}`, which give each matching folder a run of its own."""

import glob
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from ckptsync.config.schema import Settings


def root(settings: Settings) -> Path:
    """The folder below which all its checkpoints lie."""
    assert settings.source
    return _split(settings.source)[0] if settings.dest.is_sweep else settings.source


def lacks_a_name(settings: Settings) -> bool:
    """Whether SOURCE has wildcards, and DEST would put all that they match in one place."""
    wild = _split(settings.source)[1] if settings.source and not settings.dest.is_sweep else ()
    return any("*" in segment or "?" in segment for segment in wild)


def expanded(configured: Iterable[Settings]) -> list[Settings]:
    """Returns the runs, with one for each folder that a sweep matches now.

    A folder or a destination is used once, and a run that is written out by itself comes before any sweep.
    """
    runs = [settings for settings in configured if not settings.dest.is_sweep]
    taken = {place for settings in runs for place in _places(settings)}
    for sweep in (settings for settings in configured if settings.dest.is_sweep and settings.source):
        for run in _members(sweep):
            if taken.isdisjoint(places := _places(run)):
                taken.update(places)
                runs.append(run)
    return runs


def _members(sweep: Settings) -> list[Settings]:
    assert sweep.source
    top, wild = _split(sweep.source)
    if not wild:
        return [sweep.model_copy(update={"dest": sweep.dest.named([top.name])})]
    members = []
    matches = [top / match for match in glob.glob("/".join(wild), root_dir=top)]  # noqa: PTH207 (it skips hidden ones)
    # A link such as `latest` comes after the folder that it leads to.
    for folder in sorted(filter(os.path.isdir, matches), key=lambda folder: (folder.is_symlink(), folder)):
        segments = zip(folder.relative_to(top).parts, wild, strict=True)
        names = [segment for segment, pattern in segments if glob.has_magic(pattern)]
        if not any(fnmatchcase(name, pattern.rstrip("/")) for name in names for pattern in sweep.exclude):
            members.append(sweep.model_copy(update={"source": folder, "dest": sweep.dest.named(names)}))
    return members


def _split(source: Path) -> tuple[Path, tuple[str, ...]]:
    """The part before the first wildcard, and the rest. A folder that is really called `[old]` is no wildcard."""
    for depth, segment in enumerate(source.parts):
        if glob.has_magic(segment) and not os.path.lexists(Path(*source.parts[: depth + 1])):
            return Path(*source.parts[:depth]), source.parts[depth:]
    return source, ()


def _places(run: Settings) -> set[str]:
    return {str(run.dest), *([os.path.realpath(run.source)] if run.source else ())}
