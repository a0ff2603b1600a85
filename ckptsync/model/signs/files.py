"""Signs in a save's files: some that the saves before it had are missing or garbled."""

from collections.abc import Iterator

from ckptsync.model.comparison import (
    Comparison,
)
from ckptsync.model.summary import file_pattern
from ckptsync.model.trouble import FAR, Level, Sign
from ckptsync.util import text

FILES = "kinds of file"


def _garbled_files(c: Comparison) -> Iterator[Sign]:
    for name in c.new.summary.garbled:
        if file_pattern(name) in c.good.summary.files:
            yield Sign(f"{name} was not scanned, as no tensors were found in it, unlike in {c.name}", Level.RUIN, FILES)


def _missing_shards(c: Comparison) -> Iterator[Sign]:
    for pattern, (count, elements) in c.good.summary.files.items():
        count_now, elements_now = c.new.summary.files.get(pattern, (count, elements))
        # Saved by fewer ranks or in larger shards, it would have as many elements as before.
        if count_now < count and elements_now < elements * (1 - 0.5 / count):
            words = f"it has {count_now} of the {count} files like {pattern} that {c.name} has"
            yield Sign(words, Level.SUSPECT, "shards")


def _missing_files(c: Comparison) -> Iterator[Sign]:
    """A piece of a save has some of the files that each of the last few had, and nothing in their place."""
    good, new, usual = c.good.entry, c.new.entry, _usual_kinds(c)
    # A trainer may be told to save the model alone, and the newest checkpoint to resume from is kept in any case.
    if not (has := new.file_kinds) or (new.is_finished and good.has_optimizer and not new.has_optimizer):
        return
    gone = [kind for kind, count in usual.items() if count and kind not in has]
    fewer = [kind for kind, count in usual.items() if 0 < has.get(kind, 0) < count and kind not in c.good.summary.files]
    if len(lacking := [*gone, *fewer]) <= len(others := has.keys() - usual.keys()):
        return
    had_fewer_ranks = new.is_finished and not gone
    words = f"it lacks {'some files like ' * (not gone)}{text.some_of(lacking, 3)}, which {c.name} has"
    yield Sign(words, Level.DOUBT if had_fewer_ranks or others else Level.SUSPECT, FILES, (sum(usual.values()), FAR))


def _usual_kinds(c: Comparison) -> dict[str, int]:
    """Of each kind that the last good save has, how many files all the last few had."""
    good, new = c.good.entry, c.new.entry
    if good.series != new.series or new.is_alias or not good.file_kinds:
        return {}
    before = [entry.file_kinds for entry in c.earlier[-3:] if entry.file_kinds and entry.series == new.series]
    return {kind: min(kinds.get(kind, 0) for kinds in [good.file_kinds, *before]) for kind in good.file_kinds}


FINDERS = (_garbled_files, _missing_shards, _missing_files)
