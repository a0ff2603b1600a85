"""Finds each name's step by comparing it with its siblings.

A series is a set of siblings whose names differ only in numbers or dates. Its step is the number that grows with each
save, wherever it stands. Numbers that repeat within a save are ranks or shards.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptsync.formats.roles import TensorRole, role_of_file
from ckptsync.model.naming import Counts, Field, parse
from ckptsync.source.discover import names

_ONE_SAVE = 60
"""The most seconds between the files of two ranks, where nothing else tells ranks from steps."""


class Number(NamedTuple):
    """The number by which a checkpoint's name counts saves."""

    value: int
    is_step: bool
    """The name calls it a step. Any other number gives way to a step inside the checkpoint."""
    is_deliberate: bool
    """The name says that it is a checkpoint. `model-1` does not."""


class Place(NamedTuple):
    """Where a name falls among its siblings."""

    number: Number | None = None
    label: str = ""
    tag: str = ""
    """What else sets its save apart, such as a date or a seed."""
    has_siblings: bool = False
    """Its series has other saves."""

    @property
    def key(self) -> tuple[int | None, str, str]:
        """Equal for the names of one save."""
        return self.number.value if self.number else None, self.label, self.tag


NOWHERE = Place()


def places(siblings: Iterable[str], written_at: Callable[[str], float]) -> dict[str, Place]:
    return {name: place for family in families(siblings) for name, place in _places(family, written_at)}


def families(siblings: Iterable[str]) -> list[list[str]]:
    """Each has the names that differ only in their numbers."""
    by_pattern = defaultdict(list)
    for name in siblings:
        by_pattern[parse(name).pattern, len(parse(name).fields)].append(name)
    return list(by_pattern.values())


def place_of(name: str) -> Place:
    """For a name by itself."""
    return places([name], lambda _: 0)[name]


def are_ranks(values: Collection[int]) -> bool:
    """Whether they count from 0 or 1, with at most a few that are yet to be written."""
    return min(values) <= 1 and max(values) < min(values) + 2 * len(values)


def _places(family: Sequence[str], written_at: Callable[[str], float]) -> Iterator[tuple[str, Place]]:
    rows = {name: parse(name).fields for name in family}
    if _only_sounds_like_ranks(rows):
        rows = {name: (Field(row[0].text, Counts.BARE, looks_like_a_step=True),) for name, row in rows.items()}
    step = None if names.is_small_state(family[0]) else _step_column(rows, written_at)
    keys = {name: (None if step is None else row[step].value, _remainder(row, step)) for name, row in rows.items()}
    settings = () if step is None else _settings(rows, step, written_at)
    has_siblings = len(set(keys.values())) > 1
    first_of_step: dict[int | None, str] = {}
    # Averages with several decays are saved together.
    is_average = role_of_file(family[0]) is TensorRole.AVERAGE
    for name, row in rows.items():
        value, remainder = keys[name]
        if step is None:
            tag = remainder if parse(name).is_dated or (has_siblings and not is_average) else ""
            yield name, Place(None, parse(name).label, tag, has_siblings)
            continue
        is_another = first_of_step.setdefault(value, remainder) != remainder and not is_average
        runs = [f.text for at, f in enumerate(row) if f.counts is Counts.RUNS or (at in settings and not is_average)]
        field = row[step]
        is_deliberate = field.counts >= Counts.NEXT or names.stem(name).isdigit()
        number = Number(field.value, field.counts is Counts.STEPS, is_deliberate)
        yield name, Place(number, parse(name).label, remainder if is_another else " ".join(runs), has_siblings)


def _settings(rows: dict[str, tuple[Field, ...]], step: int, written_at: Callable[[str], float]) -> set[int]:
    """The counters that tell the runs in one folder apart. Ranks count from 0 or 1, and are written together."""
    by_step = defaultdict(list)
    for name, row in rows.items():
        by_step[row[step].value].append(name)
    found = set()
    for group in (group for group in by_step.values() if len(group) > 1):
        times = sorted(map(written_at, group))
        is_one_save = all(later - earlier < _ONE_SAVE for earlier, later in itertools.pairwise(times))
        for index, column in enumerate(zip(*(rows[name] for name in group), strict=True)):
            values = {field.value for field in column if Counts.GLUED <= field.counts <= Counts.BARE}
            if len(values) > 1 and not (is_one_save and are_ranks(values)):
                found.add(index)
    return found


def _only_sounds_like_ranks(rows: dict[str, tuple[Field, ...]]) -> bool:
    """`agent_0` and `agent_1` are one save, but `agent_100` and `agent_200` are two."""
    return all(
        len(row) == 1 and row[0].counts is Counts.RANKS and row[0].value >= 10 and not re.search("rank|shard", name)
        for name, row in rows.items()
    )


def _remainder(row: Sequence[Field], step: int | None) -> str:
    """The numbers that would make another save of the same step. Beside a step, all counters are ranks or follow it."""
    apart = (f for f in row if f.counts < Counts.RANKS or (step is None and f.counts is not Counts.RANKS))
    return " ".join(field.text for field in apart)


def _step_column(rows: dict[str, tuple[Field, ...]], written_at: Callable[[str], float]) -> int | None:
    columns = list(zip(*rows.values(), strict=True))
    counters = [index for index, column in enumerate(columns) if all(f.counts >= Counts.GLUED for f in column)]
    varying = [index for index in counters if len({field.value for field in columns[index]}) > 1]
    possible = [index for index in counters if index in varying or columns[index][0].looks_like_a_step]
    # Whatever else differs between `batch32_step100` and `batch64_step100`, their step is plain.
    worded = [index for index in possible if columns[index][0].counts is Counts.STEPS]
    if len(counters) < 2:
        return next(iter(possible), None)
    times = {name: written_at(name) for name in rows}
    in_order = [
        rows[name] for name in sorted(rows, key=lambda name: (times[name], [f.text.zfill(18) for f in rows[name]]))
    ]
    is_one_burst = all(b - a < _ONE_SAVE for a, b in itertools.pairwise(sorted(times.values())))

    def likelihood(index: int) -> tuple[object, ...]:
        values, first = [row[index].value for row in in_order], in_order[0][index]
        is_large = max(values) > 9 and (index in varying or not first.is_usual_size)
        is_worded = first.counts >= Counts.NEXT
        return (
            first.counts is Counts.STEPS,
            values == sorted(values),
            is_worded,
            is_large,
            index in varying,
            max(values),
        )

    possible = [index for index in possible if index in varying or is_one_burst or not varying]
    telling = [index for index in possible if _tells_saves_apart(in_order, index, varying)]
    is_of_one_run = any(columns[index][0].counts is Counts.EPOCHS for index in varying)
    return max(telling or (() if is_of_one_run else worded), key=likelihood, default=None)


def _tells_saves_apart(rows: Sequence[Sequence[Field]], step: int, varying: Collection[int]) -> bool:
    """Whether each other counter either follows from this one or is a rank. One that starts anew each epoch fails."""
    for other in set(varying) - {step}:
        by_step = defaultdict(set)
        for row in rows:
            by_step[row[step].value].add(row[other].value)
        if rows[0][other].counts >= Counts.EPOCHS:
            counted = [value for _, values in sorted(by_step.items()) for value in values]
            if len(counted) > len(by_step) or (rows[0][other].counts is Counts.EPOCHS and counted != sorted(counted)):
                return False
        elif not all(len(values) == 1 or are_ranks(values) for values in by_step.values()):
            return False
    return True
